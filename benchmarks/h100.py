"""Compiles JAX programs for an H100 on a machine with no GPU, and counts what they would ask of it. Nothing runs.

It needs the cuda extra, and JAX_PLATFORMS=cpu.
"""

import re
from collections import Counter
from functools import cache
from typing import Any

import jax
from jax.experimental import topologies

CARD = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048 core_count: 132 fpus_per_core: 128
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98 device_memory_size: 84942979072
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0" dnn_version: "9.10.0"
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } device_description_str: "NVIDIA H100 80GB HBM3"
"""
LAUNCHES = {"fusion", "custom-call", "copy", "sort"}
NAME = r"%([\w.-]+)"


@cache
def card() -> Any:
    return topologies.get_topology_desc("", "cuda", target_config=CARD, topology="1x1x1").devices[0]


def on_card(tree: Any) -> Any:
    """The shapes of the tree's arrays, placed on the card."""
    place = jax.sharding.SingleDeviceSharding(card())
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), jax.eval_shape(lambda: tree))


def per_update(lowered: Any, updates: int) -> dict[str, float]:
    """Kernel launches, the longest chain of them that depend on each other, and waits for the host."""
    counts = count(lowered.compile().as_text())
    return {name: counts[name] / updates for name in ("launches", "chain", "waits")}


def count(hlo: str) -> Counter[str]:
    """For one call. A loop of unknown length is taken to run once, and a conditional to take each branch in turn.

    Both copy their condition to the host, which is a wait.
    """
    bodies = dict(re.findall(rf"^(?:ENTRY )?{NAME} [^\n]*\{{\n(.*?)^\}}", hlo, re.M | re.S))

    def scaled(counts: Counter[str], factor: float) -> Counter[str]:
        return Counter({name: n * factor for name, n in counts.items()})

    def of_instruction(operation: str, attributes: str) -> Counter[str]:
        parts = [name for name in re.findall(NAME, attributes) if name in bodies]
        if operation in LAUNCHES:
            return Counter(launches=1, chain=1)
        if operation == "while":
            condition, body = parts
            if known := re.search(r'known_trip_count":\{"n":"(\d+)"', attributes):
                return scaled(of_body(body), int(known[1]))
            return of_body(body) + of_body(condition) + Counter(waits=1)
        if operation in ("conditional", "call", "async-start"):
            inside = scaled(sum(map(of_body, parts), Counter()), 1 / len(parts))
            return inside + Counter(waits=int(operation == "conditional"))
        return Counter()

    def of_body(name: str) -> Counter[str]:
        total: Counter[str] = Counter()
        depths: dict[str, int] = {}
        for line in bodies[name].splitlines():
            result, operation, operands, attributes = re.findall(rf"{NAME} = .*?[\])}}] ([a-z-]+)\((.*?)\)(.*)", line)[
                0
            ]
            own = of_instruction(operation, attributes)
            before = max((depths.get(operand, 0) for operand in re.findall(NAME, operands)), default=0)
            depths[result] = before + own.pop("chain", 0)
            total += own
        return total + Counter(chain=max(depths.values()))

    return of_body(re.findall(rf"^ENTRY {NAME}", hlo, re.M)[0])
