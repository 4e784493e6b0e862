"""Runs jobs on this machine: one on each GPU or, without any, on each core."""

import importlib.util
import os
import shutil
import subprocess
import sys
import time
from typing import NamedTuple

from sweeping.jobs import Job, stop


class Slot(NamedTuple):
    cores: list[int]
    gpu: str | None  # as CUDA_VISIBLE_DEVICES names it

    @property
    def variables(self) -> dict[str, str]:
        """MuJoCo does not read CUDA's variable, and would render every job on the first GPU."""
        if self.gpu is None:
            return {}
        numbers = [str(number) for number, uuid in enumerate(gpu_uuids()) if uuid.startswith(self.gpu)]
        number = self.gpu if self.gpu.isdigit() else next(iter(numbers), "0")
        return {
            "CUDA_VISIBLE_DEVICES": self.gpu,
            "MUJOCO_EGL_DEVICE_ID": os.environ.get("MUJOCO_EGL_DEVICE_ID", number),
        }


def gpu_uuids() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    result = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return [] if result.returncode else result.stdout.split()


def visible_gpus() -> list[str]:
    """The GPUs that JAX would use, found without opening any."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return []
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return listed.partition("-1,")[0].removesuffix("-1").replace(",", " ").split()  # -1 ends CUDA's list
    return gpu_uuids() if importlib.util.find_spec("jax_plugins") else []


def uses_tpu() -> bool:
    """One process takes all of a machine's TPU chips."""
    return os.environ.get("JAX_PLATFORMS") != "cpu" and importlib.util.find_spec("libtpu") is not None


def slots(limit: int) -> list[Slot]:
    """As many as there are GPUs or, without any, cores. They share out the cores that this process may use."""
    cores = sorted(os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1))
    gpus = visible_gpus()
    n = 1 if uses_tpu() else min(limit, len(cores), len(gpus) or limit)
    return [Slot(cores[i * len(cores) // n : (i + 1) * len(cores) // n], gpus[i] if gpus else None) for i in range(n)]


def run_here(jobs: list[Job], limit: int | None) -> None:
    waiting, free = jobs[::-1], slots(min(limit or len(jobs), len(jobs)))[::-1]
    running: dict[subprocess.Popen, tuple[Job, Slot]] = {}
    try:
        while waiting or running:
            while waiting and free:
                job, slot = waiting.pop(), free.pop()
                job.begin()
                running[job.start(slot.cores, env=slot.variables)] = job, slot
                print(f"started  {job.path.name} on", f"GPU {slot.gpu}" if slot.gpu else f"cores {slot.cores}")
            time.sleep(0.1)
            for process in [process for process in running if process.poll() is not None]:
                job, slot = running.pop(process)
                job.end(process.returncode)
                free.append(slot)
                left = len(waiting) + len(running)
                print(f"{'FAILED' if process.returncode else 'done':8} {job.path.name} ({left} left)")
    finally:
        if running:
            try:
                print("Stopping: the running jobs save first. A second Ctrl-C kills them.")
            finally:  # Ctrl-C also ends a `| tee`, and then printing fails.
                stop(list(running))
