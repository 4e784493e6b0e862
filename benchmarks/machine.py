"""Prints, as JSON, the hardware, the versions, and the best rate of matrix products that XLA reaches here."""

import importlib.metadata
import json
import os
import platform
import re
import time
from pathlib import Path

import jax
import jax.numpy as jnp

PACKAGES = {"jax", "jaxlib", "flax", "optax", "distrax", "numpy", "gymnasium", "mujoco", "ogbench"}
CHAIN = 8


def product_rate(rows: int, width: int, dtype: str) -> float:
    """FLOP/s in a chain of products with float32 sums: the best of half a second's tries."""

    @jax.jit
    def chain(x: jax.Array, w: jax.Array) -> jax.Array:
        for _ in range(CHAIN):
            x = jnp.matmul(x.astype(dtype), w, preferred_element_type=jnp.float32)
        return x

    key = jax.random.key(0)
    x, w = jax.random.normal(key, (rows, width)), (jax.random.normal(key, (width, width)) / width**0.5).astype(dtype)
    chain(x, w).block_until_ready()
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.5:
        began = time.perf_counter()
        chain(x, w).block_until_ready()
        times.append(time.perf_counter() - began)
    return CHAIN * 2 * rows * width**2 / min(times)


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text() if info.exists() else "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    host = f"{cores} cores of {model[1] if model else platform.machine()}"
    return host if jax.default_backend() == "cpu" else f"{jax.devices()[0].device_kind}, {host}"


if __name__ == "__main__":
    on_cpu = jax.default_backend() == "cpu"
    shapes = [(256, 512), (1024, 1024)] if on_cpu else [(4096, 4096), (8192, 8192)]
    flops = {dtype: max(product_rate(*shape, dtype) for shape in shapes) for dtype in ("float32", "bfloat16")}
    installed = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
    versions = {"python": platform.python_version()} | {x: installed[x] for x in sorted(PACKAGES & installed.keys())}
    facts = dict(hardware=hardware(), on_cpu=on_cpu, flops=flops, versions=versions)
    print(json.dumps(facts | dict(xla_flags=os.environ.get("XLA_FLAGS", ""))))
