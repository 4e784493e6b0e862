"""What is measured: the rows of the table, and the random data that they train on."""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from flops import update_flops


class Task(NamedTuple):
    name: str
    observation: tuple[int, ...]
    action: int
    transitions: int
    env_name: str | None = None  # None: no simulator on either side

    def dataset(self, folder: Path) -> Path:
        """Writes random episodes, once. Every contestant reads this same file."""
        path, rng, n = folder / f"{self.name}.npz", np.random.default_rng(0), self.transitions
        if path.exists():
            return path
        shape = (n + 1, *self.observation)
        states = rng.integers(0, 256, shape, np.uint8) if self is PIXELS else rng.standard_normal(shape, np.float32)
        ends = np.arange(n) % 1000 == 999
        steps: dict = dict(observations=states[:-1], actions=rng.uniform(-1, 1, (n, self.action)).astype(np.float32))
        if self is CUBE:  # OGBench's layout. Rewards are computed from qpos.
            steps |= dict(terminals=ends, qpos=rng.standard_normal((n, 21), np.float32))
            np.savez(path.with_stem(f"{self.name}-val"), **{key: x[:1000] for key, x in steps.items()})
        else:
            steps |= dict(next_observations=states[1:], rewards=rng.standard_normal(n, np.float32))
            steps |= dict(terminals=np.zeros(n, bool), timeouts=ends)
        np.savez(path, **steps)
        return path


VECTORS = Task("vectors", (17,), 6, 100_000)
PIXELS = Task("pixels", (64, 64, 3), 6, 2000)
CHEETAH = Task("cheetah", (17,), 6, 100_000, "HalfCheetah-v5")
CUBE = Task("cube", (28,), 5, 100_000, "cube-single-play-singletask-v0")
FRAME_STACK = 3


class Row(NamedTuple):
    name: str
    kind: Literal["updates", "online", "launch", "evaluation", "experiment", "seeds"]
    algorithm: str
    hidden: tuple[int, ...]
    task: Task
    peers: str
    options: str = ""  # ours, to match the peers' networks and losses
    batch: int = 256
    on_cpu: bool = True  # whether it runs there without being named
    chunk: int = 1
    best_of: int = 0  # flow samples, where the critics choose among them

    @property
    def title(self) -> str:
        name = "ReBRAC" if self.algorithm == "rebrac" else self.algorithm.upper()
        task = "64x64x3 pixels" if self.task is PIXELS else self.task.env_name
        if self.chunk > 1:
            name = f"QC best-of-{self.best_of}" if self.best_of else f"QC-{name}"
        parts = [f"{name} {self.hidden[0]}x{len(self.hidden)}", self.batch != 256 and f"batch {self.batch}", task]
        return ", ".join(part for part in parts if part)

    @property
    def flops(self) -> int:
        shape = self.task.observation
        shape = (*shape[:-1], shape[-1] * FRAME_STACK) if self.task is PIXELS else shape
        return update_flops(self.algorithm, self.hidden, self.batch, shape, self.task.action * self.chunk, self.best_of)


SMALL, DEEP, LARGE = (256,) * 2, (256,) * 3, (512,) * 4
ROWS = [
    Row("cql",            "updates",    "cql",    SMALL, VECTORS, "jax_corl d3rlpy"),
    Row("fql",            "updates",    "fql",    LARGE, VECTORS, "fql"),
    Row("iql_large",      "updates",    "iql",    LARGE, VECTORS, "fql", "recipe=fql"),
    Row("ifql",           "updates",    "ifql",   LARGE, VECTORS, "fql"),
    Row("rebrac_large",   "updates",    "rebrac", LARGE, VECTORS, "fql", "recipe=fql"),
    Row("sac",            "updates",    "sac",    LARGE, VECTORS, "fql", "recipe=rlpd_fql"),
    Row("iql",            "updates",    "iql",    SMALL, VECTORS, "jax_corl unifloral d3rlpy"),
    Row("rebrac",         "updates",    "rebrac", DEEP,  VECTORS, "unifloral d3rlpy", batch=1024),
    Row("pixels",         "updates",    "fql",    LARGE, PIXELS,  "fql"),
    Row("qc_fql",         "updates",    "fql",    LARGE, VECTORS, "qc", chunk=5),
    Row("qc_best",        "updates",    "fql",    LARGE, VECTORS, "qc", chunk=5, best_of=32),
    Row("online_fql",     "online",     "fql",    LARGE, CUBE,    "fql", "alpha=10"),
    Row("online_sac",     "online",     "sac",    LARGE, CUBE,    "fql", "recipe=rlpd_fql q_agg=min"),
    Row("online_qc",      "online",     "fql",    LARGE, CUBE,    "qc", chunk=5),
    Row("launch_cql",     "launch",     "cql",    SMALL, VECTORS, "jax_corl d3rlpy"),
    Row("launch_fql",     "launch",     "fql",    LARGE, VECTORS, "fql"),
    Row("launch_iql",     "launch",     "iql",    SMALL, VECTORS, "jax_corl unifloral d3rlpy"),
    Row("eval_fql",       "evaluation", "fql",    LARGE, CUBE,    "fql"),
    Row("eval_ifql",      "evaluation", "ifql",   LARGE, CUBE,    "fql"),
    Row("eval_qc_fql",    "evaluation", "fql",    LARGE, CUBE,    "qc", chunk=5),
    Row("eval_qc_best",   "evaluation", "fql",    LARGE, CUBE,    "qc", chunk=5, best_of=32),
    Row("eval_iql",       "evaluation", "iql",    SMALL, CHEETAH, "jax_corl unifloral"),
    Row("experiment_iql", "experiment", "iql",    SMALL, CHEETAH, "jax_corl unifloral"),
    Row("experiment_fql", "experiment", "fql",    LARGE, CUBE,    "fql", "alpha=10", on_cpu=False),
    Row("seeds_iql",      "seeds",      "iql",    SMALL, VECTORS, "", on_cpu=False),
    Row("seeds_fql",      "seeds",      "fql",    LARGE, VECTORS, "", on_cpu=False),
]  # fmt: skip
