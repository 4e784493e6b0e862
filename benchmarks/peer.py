"""Runs a peer's own main program, and writes a train.csv and an eval.csv like ours for timing.py to follow.

    python peer.py JOB_AS_JSON [PROGRAM ARGUMENT ...]

Stand-ins take the place of d4rl, gym and wandb. They supply the data and the simulator, and tell the stopwatch where
the program is. Libraries are imported only where needed: the launch is timed, and d3rlpy's interpreter has no JAX.
"""

import json
import runpy
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

Job = SimpleNamespace  # see commands.command


class Stopwatch:
    """Times training and evaluation apart. `wait` returns once the device has finished all that was sent to it."""

    def __init__(self, job: Job, wait: Callable[[], object]) -> None:
        self.job, self.wait = job, wait
        self.step = self.last_step = 0
        self.began, self.evaluating = time.perf_counter(), False
        Path(job.folder).mkdir(exist_ok=True)
        Path(job.folder, "train.csv").write_text("step,seed,steps_per_second\n")
        Path(job.folder, "eval.csv").write_text("step,seed,evaluation_seconds\n")

    def lap(self) -> float:
        self.wait()
        before, self.began = self.began, time.perf_counter()
        return self.began - before

    def write(self, name: str, value: float) -> None:
        with Path(self.job.folder, name).open("a") as file:
            file.write(f"{self.step},{self.job.seed},{value}\n")

    def trained(self) -> None:
        """Writes a row after the first block and at each interval. In between, the host may run ahead."""
        interval = self.job.rate_interval
        if not self.last_step or self.step // interval > self.last_step // interval:
            self.write("train.csv", (self.step - self.last_step) / self.lap())
            self.last_step = self.step

    def begin_evaluation(self) -> None:
        if not self.evaluating:
            self.lap()
            self.evaluating = True

    def logged(self, *_: Any, **__: Any) -> None:
        """Every peer logs as soon as an evaluation is over."""
        if self.evaluating:
            self.write("eval.csv", self.lap())
            self.evaluating = False


def wait_for_jax() -> None:
    import jax

    jax.block_until_ready(jax.live_arrays())


def stand_in(name: str, **attributes: Any) -> None:
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(attributes)


def stand_in_wandb(log: Callable[..., None]) -> None:
    run = SimpleNamespace(project="speed", url="", save=lambda _: None)
    idle = dict.fromkeys(("init", "finish", "Settings"), lambda *_, **__: run)
    media = {name: type(name, (), {}) for name in ("Image", "Video", "Histogram")}
    stand_in("wandb", log=log, run=run, **idle, **media)


def watch_progress_bar(watch: Stopwatch) -> None:
    """JAX-CORL's and the FQL repository's main loops run over a tqdm bar, one block at a time."""
    import tqdm

    class Bar(tqdm.tqdm):
        def __iter__(self) -> Iterator[Any]:
            for item in super().__iter__():
                watch.step += watch.job.block
                yield item
                watch.trained()

    tqdm.tqdm = Bar  # type: ignore[misc]


def stand_in_d4rl(job: Job, on_reset: Callable[[], None]) -> None:
    """Gives JAX-CORL and Unifloral the file's data, and a Gymnasium simulator behind gym's old interface."""
    data = dict(np.load(job.dataset))

    class OldEnv:
        def __init__(self, env: Any = None) -> None:
            self.env, self.env_fns = env, getattr(env, "env_fns", [lambda: self])
            self.action_space = self.single_action_space = SimpleNamespace(shape=data["actions"].shape[1:])
            self.single_observation_space = SimpleNamespace(shape=data["observations"].shape[1:])
            self.spec = SimpleNamespace(max_episode_steps=0)  # Without a simulator, evaluations end at once.

        def reset(self) -> Any:
            on_reset()
            return self.env and self.env.reset()[0]

        def step(self, action: Any) -> tuple:
            observation, reward, terminated, truncated, info = self.env.step(np.asarray(action))
            return observation, reward, terminated | truncated, info

        def get_normalized_score(self, returns: float) -> float:
            return returns

        def close(self) -> None:
            self.env.close()

    def make(_: str, num_envs: int = 0) -> OldEnv:
        if not job.env_name:
            return OldEnv()
        import gymnasium

        one = partial(gymnasium.make, job.env_name)  # gym.vector.make gives each simulator a process
        return OldEnv(gymnasium.vector.AsyncVectorEnv([one] * num_envs, context="fork") if num_envs else one())

    stand_in("gym", Env=OldEnv, make=make, vector=SimpleNamespace(make=make))
    stand_in("d4rl", qlearning_dataset=lambda _: data, get_normalized_score=lambda _, returns: returns)


def prepare_jax_corl(job: Job, watch: Stopwatch) -> None:
    watch_progress_bar(watch)
    stand_in_d4rl(job, watch.begin_evaluation)
    stand_in_wandb(watch.logged)


def prepare_unifloral(job: Job, watch: Stopwatch) -> None:
    def on_reset() -> None:  # Its loop is one scan, one evaluation and one log.
        watch.step += job.block
        watch.write("train.csv", job.block / watch.lap())
        watch.begin_evaluation()

    stand_in_d4rl(job, on_reset)
    stand_in_wandb(watch.logged)


def prepare_fql(job: Job, watch: Stopwatch) -> None:
    import gymnasium
    import tqdm

    def episodes(n: int) -> range:
        """Its evaluation loop. Where the second evaluation is timed, one episode is enough to compile the first."""
        watch.begin_evaluation()
        return range(1 if job.eval_interval == 1 == watch.step else n)

    watch_progress_bar(watch)
    tqdm.trange = episodes  # type: ignore[assignment]
    stand_in_wandb(watch.logged)
    if job.env_name:
        import ogbench

        ogbench.make_env_and_datasets = partial(ogbench.make_env_and_datasets, dataset_path=job.dataset)
        return

    data = dict(np.load(job.dataset))
    data |= dict(masks=1 - data["terminals"].astype(np.float32), terminals=data.pop("timeouts").astype(np.float32))
    observation = data["observations"][0]

    class Idle(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 255, observation.shape, observation.dtype)

        def reset(self, **_: Any) -> tuple:  # type: ignore[override]
            return observation, {}

    stand_in("ogbench", make_env_and_datasets=lambda _, env_only=False: Idle() if env_only else (Idle(), data, data))


def prepare_qc(job: Job, watch: Stopwatch) -> None:
    stand_in("envs.robomimic_utils", is_robomimic_env=lambda _: False)
    prepare_fql(job, watch)


def count_first_update(job: Job) -> None:
    """Ends the program at its compiled update, with a line of counts for it. Unifloral's is a scan."""
    import h100
    import jax

    jit, scan = jax.jit, jax.lax.scan

    def report(function: Callable, *arguments: Any, **switches: bool) -> None:
        """The mean over both values of a switch, such as whether the actor moves."""
        variants = [partial(function, **{name: x}) for name in switches for x in (False, True)] or [partial(function)]
        counts = [h100.per_update(jit(variant).lower(*h100.on_card(arguments)), job.block) for variant in variants]
        print(json.dumps({name: np.mean([x[name] for x in counts]) for name in counts[0]}))
        sys.exit(0)

    def counting_jit(function: Callable, **options: Any) -> Callable:
        if getattr(function, "__name__", "") == "update":  # the FQL repository's
            return lambda *arguments, **switches: report(function, *arguments, **switches)
        if getattr(function, "__name__", "") == "update_n_times":  # JAX-CORL's, whose last argument is its config
            return lambda *arguments: report(lambda *arrays: function(*arrays, arguments[-1]), *arguments[:-1])
        return jit(function, **options)

    def counting_scan(step: Callable, state: Any, *rest: Any, **options: Any) -> Any:
        if getattr(step, "__name__", "") == "_train_step":
            report(lambda state: scan(step, state, *rest, **options), state)
        return scan(step, state, *rest, **options)

    jax.jit, jax.lax.scan = counting_jit, counting_scan  # type: ignore[assignment]


def run_d3rlpy(job: Job) -> None:
    """A library has no main program, so this is the call to `fit` that a user would write."""
    import d3rlpy
    import torch

    if gpu := torch.cuda.is_available():
        torch.set_float32_matmul_precision("high")  # TF32, as is JAX's default
    watch = Stopwatch(job, torch.cuda.synchronize if gpu else lambda: None)
    mlp = partial(d3rlpy.models.VectorEncoderFactory, job.hidden)
    config = {
        "cql": partial(d3rlpy.algos.CQLConfig, alpha_learning_rate=0.0),  # no Lagrange multiplier
        "iql": partial(d3rlpy.algos.IQLConfig, value_encoder_factory=mlp()),
        "rebrac": d3rlpy.algos.ReBRACConfig,
    }[job.algorithm](
        batch_size=job.batch,
        actor_encoder_factory=mlp(),
        critic_encoder_factory=mlp(use_layer_norm=job.algorithm == "rebrac"),
        compile_graph=gpu and not job.launch,  # faster updates, but a later first one
    )

    def callback(_: Any, epoch: int, step: int) -> None:
        watch.step = step
        watch.trained()

    data = np.load(job.dataset)
    columns = {key: data[key] for key in ("observations", "actions", "rewards", "terminals", "timeouts")}
    config.create(device="cuda:0" if gpu else "cpu:0").fit(
        d3rlpy.dataset.MDPDataset(**columns),
        n_steps=job.steps,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
        show_progress=False,
        callback=callback,
    )


def main() -> None:
    job, sys.argv = Job(**json.loads(sys.argv[1])), sys.argv[2:]
    if job.peer == "d3rlpy":
        return run_d3rlpy(job)
    if job.counted:
        count_first_update(job)
    sys.path[0] = str(Path(sys.argv[0]).parent)
    prepare = dict(jax_corl=prepare_jax_corl, unifloral=prepare_unifloral, fql=prepare_fql, qc=prepare_qc)[job.peer]
    prepare(job, Stopwatch(job, wait_for_jax))
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
