"""The runs' data as fitted Q evaluation needs it, and what each candidate would do in it."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from scripts import loaded_once

from offline_rl.data.arrays import slices
from offline_rl.data.formats import memory
from offline_rl.data.frames import resized
from offline_rl.data.named import each, leaves
from offline_rl.errors import DivergedError, InputError
from offline_rl.tasks.opening import open_task
from ranking.fitting import Problem

DATA_OPTIONS = (
    "env_name", "dataset", "data_dir", "shard_interval", "observation_keys", "action_key", "reward_key", "dones_are",
    "robomimic_mask", "image_size", "action_low", "action_high", "allow_outliers", "literal_data", "encoder",
)  # fmt: skip
THUMBNAIL = 8  # pixels a side, at which the evaluating network sees each camera
MOST_STARTS, COMPARED_ROWS = 1000, 1000
MOST_ACTIONS = 100_000  # for each candidate. With fewer transitions, one that samples draws up to four at each.


class Experience:
    """Windows of `chunk_length` steps, cut by the scripts' own loader, with raw rewards divided by one factor."""

    def __init__(self, run: dict[str, Any], trained_on: dict[str, Any], chunk_length: int, **options: Any) -> None:
        script = loaded_once(Path(__file__).resolve().parents[2] / "iql.py")
        options |= {name: run[name] for name in DATA_OPTIONS if name in run and name not in options}
        options |= dict(horizon_length=chunk_length, normalize_state=True, standardize_reward=True, eval_episodes=0)
        config, from_memory = script.Config.exactly(**options), run["dataset"] == memory.NAME
        if config.dataset == memory.NAME:
            raise InputError("These runs were trained on arrays in memory. Save them, and give that file as dataset=.")
        data, facts = script.load_data(config, open_task(config, config.encoder is not None), None)
        same_return = np.isclose(facts["mean_return"], trained_on["mean_return"], 1e-6, 0)
        if not (same_return if from_memory else facts["sha256"] == trained_on["sha256"]):  # Arrays hash unlike a file.
            raise InputError(f"{config.dataset or config.env_name} is not the data that the runs were trained on.")
        self.scale, self.table, table = data.scale, data.train, data.train
        if len(table.observations) > 2**24:
            raise InputError("The data has over 16M rows. Rank runs that were trained with shard_interval.")

        # With each observation replaced by its number, a batch says which ones a window's frame stacks hold.
        numbers = table._replace(observations=np.arange(len(table.observations), dtype=np.float32)[:, None])
        batch = jax.jit(script.gather, static_argnums=0)(
            config, self.scale._replace(mean=0, std=1), numbers, table.rows
        )
        now, after = (np.asarray(x).astype(np.int32) for x in (batch.observations, batch.next_observations))
        rng, first = np.random.default_rng(0), table.ages[table.rows] == 0
        self.starts = rng.permutation(np.flatnonzero(first))[:MOST_STARTS]
        self.compared = rng.integers(len(now), size=COMPARED_ROWS)
        self.real = np.asarray(batch.real)[self.compared]
        self.next_actions = np.asarray(batch.next_actions)
        self.goes_on = np.asarray((batch.has_next_action == 1) | (batch.masks == 0))  # or needs no next action
        cut = np.logical_and.reduceat(table.masks, np.flatnonzero(table.ages == 0))
        self.own_return = None if cut.any() else float(table.returns[table.rows[first]].mean() / self.scale.reward)
        self.draws = int(np.clip(MOST_ACTIONS // len(now), 1, 4))
        one_step = table.rewards[table.rows]
        self.problem = Problem(
            self.features(), now, after, batch.actions, batch.rewards, config.discount * batch.masks, now[self.starts],
            limits=np.float32([min(table.rewards.min(), 0), max(table.rewards.max(), 0)]) / (1 - config.discount),
            unit=np.float32(np.abs(table.returns[table.rows]).mean() + np.abs(one_step).mean()),
        )  # fmt: skip
        self.episodes = np.cumsum(first) - 1

    def features(self) -> np.ndarray:
        parts = []
        for x in leaves(self.table.observations):
            if x.dtype == np.uint8:
                small = np.concatenate([resized(x[rows], x.ndim - 1, THUMBNAIL) for rows in slices(x)], dtype="f4")
                parts.append((small - small.mean(axis=0)) / max(small.std(axis=0).max(), 1))
            else:
                parts.append((x - self.scale.mean) / self.scale.std)
        return np.concatenate([x.reshape(len(x), -1) for x in parts], axis=1)

    def actions(self, policy: Any, stacks: np.ndarray) -> np.ndarray:
        """What a policy does after these stacks of observations, in the units of the data's stored actions."""
        size, results = 64 if policy.config.encoder else 250, []
        for start in range(0, len(stacks), size):
            numbers = np.resize(stacks[start : start + size], (size, stacks.shape[1]))  # one shape, so one compilation
            frames = self.table.observations[numbers[:, -policy.config.frame_stack :]]
            raw = each(lambda x: x if x.dtype == np.uint8 else x + self.scale.origin.astype(np.float64), frames)
            if isinstance(raw, np.ndarray):  # A simulator may have given a flat file's observations another shape.
                raw = raw.reshape(*raw.shape[:2], *policy.scale.mean.shape)
            results.append(np.array(planned(policy, raw), np.float32).reshape(-1, self.scale.low.size))
        if not np.isfinite(actions := np.concatenate(results)).all():
            raise DivergedError("The policy's actions are not finite")
        return self.scale.to_unit(actions).reshape(-1, self.problem.actions.shape[1])[: len(stacks)]

    def behaviour(self, policy: Any) -> tuple[np.ndarray, np.ndarray, float]:
        """Its actions after each window and at each start, and their root-mean-square distance from the data's."""
        problem = self.problem
        compared, again = (self.actions(policy, problem.now[self.compared]) for _ in range(2))
        draws = 1 if np.array_equal(compared, again) else self.draws
        after, first = ([self.actions(policy, x) for _ in range(draws)] for x in (problem.after, problem.starts))
        squares = self.real * (compared - np.asarray(problem.actions)[self.compared]) ** 2
        repeats = self.draws // draws
        return np.stack(after * repeats), np.stack(first * repeats), float(np.sqrt(squares.sum() / self.real.sum()))

    def own_behaviour(self) -> tuple[np.ndarray, np.ndarray]:
        """The same two for whatever recorded the data."""
        first = np.asarray(self.problem.actions)[self.starts]
        return np.stack([self.next_actions] * self.draws), np.stack([first] * self.draws)


def planned(policy: Any, frames: Any) -> Any:
    if hasattr(policy, "plan"):
        return policy.plan(policy.scale.stored(policy.config, frames))
    policy.reset()  # A fork of release 0.1 takes one frame at a time, and has no chunks.
    return [policy(frames[:, k]) for k in range(frames.shape[1])][-1]
