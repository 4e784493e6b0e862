"""Times tools/export.py, and then one action in ONNX Runtime and from load_policy.

    python benchmarks/acting.py

The policies are untrained, which changes no time. Each is called on one observation at a time, as on a robot.
"""

import importlib
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnxruntime

ROOT = Path(__file__).resolve().parent.parent
LARGE = dict(hidden_dims=(512,) * 4)
POLICIES: list[tuple[str, str, tuple[int, ...], dict[str, Any]]] = [
    ("IQL, 256 × 2", "iql", (17,), {}),
    ("FQL, 512 × 4", "fql", (17,), LARGE),
    ("IFQL, 512 × 4, best of 32", "ifql", (17,), LARGE | dict(flow_steps=10)),
    ("BC on a 96 × 96 camera", "bc", (96, 96, 3), dict(encoder="impala_small")),
]


def milliseconds(call: Callable[[], Any]) -> float:
    call()
    return 1000 * median(timeit.repeat(call, number=1, repeat=100))


def measure(name: str, shape: tuple[int, ...], options: dict[str, Any]) -> str:
    script, rng = importlib.import_module(name), np.random.default_rng(0)
    observations = rng.integers(256, size=(20, *shape)).astype(np.uint8 if len(shape) == 3 else np.float32)
    data = dict(observations=observations, actions=rng.uniform(-1, 1, (20, 6)), rewards=np.ones(20))
    with redirect_stdout(sys.stderr):
        config = script.Config(**options, max_steps=1, batch_size=2, save_dir=name)
        run = script.train(config, data | dict(timeouts=np.arange(20) == 19))
    began = time.perf_counter()
    subprocess.run([sys.executable, ROOT / "tools/export.py", run, f"out={name}.onnx"], check=True, stdout=sys.stderr)
    seconds = time.perf_counter() - began

    policy, session = script.load_policy(run), onnxruntime.InferenceSession(f"{name}.onnx")
    widths = {noise.name: noise.shape[1] for noise in session.get_inputs()[1:]}

    def in_onnx() -> Any:
        noise = {name: rng.standard_normal((1, width), np.float32) for name, width in widths.items()}
        return session.run(None, {"observation": observations[:1], **noise})

    in_jax = milliseconds(lambda: policy(observations[0]))
    return f"{seconds:.0f} | {milliseconds(in_onnx):.2g} | {in_jax:.2g}"


def main() -> None:
    print("| Policy | Export, s | ONNX Runtime, ms | `load_policy`, ms |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        for title, name, shape, options in POLICIES:
            print(f"| {title} | {measure(name, shape, options)} |", flush=True)


if __name__ == "__main__":
    main()
