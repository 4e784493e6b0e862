"""Folders and globs: read as one file, or one file at a time."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from support import TINY, arrays_of, assert_same_arrays, columns, load, read_log, rollouts, save, transitions

import iql
from offline_rl.replay.shards import Shards


def write_parts(arrays, cuts, without=()):
    Path("parts").mkdir()
    for i, rows in enumerate(np.split(np.arange(len(arrays["actions"])), cuts)):
        part = {key: x[rows] for key, x in arrays.items() if key not in without}
        if i % 2:
            with h5py.File(f"parts/episode_{i + 8}.hdf5", "w") as file:
                file.update(part)
        else:
            save(f"parts/episode_{i + 8}.npz", **part)
    for stray in ("README.md", "._episode_8.npz"):
        Path("parts", stray).write_text("not data")


def everything(**options):
    config, data, facts = load(**options)
    return columns(transitions(config, data.scale, data.train)), facts


@pytest.mark.parametrize("dataset", ["parts", "parts/", "parts/episode_*", "**/episode_*"])
def test_a_folder_of_episodes_gives_the_transitions_of_one_file(dataset):
    arrays = rollouts("OddSteering-v0", 4)
    write_parts(arrays, [10, 20, 30], without=("timeouts", "terminals"))
    (ours, facts), (theirs, whole) = everything(dataset=dataset), everything(dataset=save("all [1].npz", **arrays))
    np.testing.assert_array_equal(ours, theirs)
    assert facts | {"sha256": ""} == whole | {"sha256": ""}


def test_marks_count_rows_within_their_own_file():
    Path("parts").mkdir()
    for i in range(2):
        save(f"parts/{i}.npz", observations=np.arange(5), actions=np.ones(5), rewards=np.ones(5), episode_ends=[2, 5])
    assert load(dataset="parts")[1].train.ages.tolist() == [0, 1, 0, 1, 2] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(timeouts=None), "episode_10.npz has no timeouts"),
        (dict(rewards=np.ones(9)), r"episode_10.npz: rewards has the shape \(9,\), but actions has 10 rows"),
        (dict(rewards=np.r_[np.ones(9), np.nan]), "episode_10.npz: rewards is NaN.* in row 9"),
        (dict(actions=np.ones((10, 2))), r"episode_10.npz: a row of actions has the shape \(2,\)"),
    ],
)
def test_a_bad_file_is_named(change, message):
    write_parts(rollouts("Steering-v0", 3), [10, 20])
    changed = dict(np.load("parts/episode_10.npz")) | change
    save("parts/episode_10.npz", **{key: x for key, x in changed.items() if x is not None})
    with pytest.raises(iql.InputError, match=message):
        load(dataset="parts")
    with pytest.raises(iql.InputError, match="There is no file in parts/x"):
        load(dataset="parts/x*")


@pytest.mark.parametrize("rewards", ["standardize_reward", "normalize_reward"])
def test_shards_are_measured_and_hashed_as_a_whole(rewards):
    arrays = rollouts("OddSteering-v0", 9)
    arrays["rewards"][:10] = 0
    write_parts(arrays, [10, 60])
    options = {"dataset": "parts", rewards: True}
    (_, whole, facts), (_, sharded, same) = load(**options), load(**options, shard_interval=5)
    assert same == facts | {"mean_return": pytest.approx(facts["mean_return"])}
    assert sharded.scale.mean + sharded.scale.origin == pytest.approx(whole.scale.mean + whole.scale.origin, abs=1e-5)
    for name in ("std", "low", "high", "reward"):
        np.testing.assert_allclose(getattr(sharded.scale, name), getattr(whole.scale, name), rtol=1e-6)


def test_each_file_takes_its_turn_and_no_more_than_two_are_held(monkeypatch):
    Path("parts").mkdir()
    for i, n in enumerate([20, 7, 31, 20]):  # Padding would show as a reward of 0.
        save(
            f"parts/{i}.npz",
            observations=np.zeros(n),
            actions=np.zeros(n),
            rewards=np.full(n, i + 1),
            terminals=np.ones(n),
        )
    update, load_file, alive, held = iql.update, Shards.load, [], []

    def spy(config, state, batch, key, clock):
        state, metrics = update(config, state, batch, key, clock)
        return state, metrics | {"least": batch.rewards.min(), "most": batch.rewards.max()}

    def counted(shards, index):
        data = load_file(shards, index)
        alive.append(data.train.observations)
        held.append(sum(not file.is_deleted() for file in alive))
        return data

    monkeypatch.setattr(iql, "update", spy)
    monkeypatch.setattr(Shards, "load", counted)
    options = TINY | dict(dataset="parts", env_name="Counter-v0", shard_interval=4, reward_scale=1, offline_fraction=1)
    log = read_log(iql.train(iql.Config(**options | dict(max_steps=18, online_steps=6, log_interval=2, batch_size=50))))
    assert [row["least"] for row in log] == [row["most"] for row in log] == [1, 1, 2, 2, 3, 3, 4, 4, 1, 1, 2, 2]
    assert max(held) == 2


def test_a_sharded_run_resumes_exactly_and_notices_a_change_in_any_file():
    write_parts(rollouts("Steering-v0", 12), [30, 80])
    options = TINY | dict(dataset="parts", shard_interval=4, validation_fraction=0.3, horizon_length=2, log_interval=5)
    options |= dict(opt_decay_schedule=False, max_steps=20)
    whole = iql.train(iql.Config(**options))
    iql.train(iql.Config(**options | dict(max_steps=10, save_dir="cut")))
    resumed = iql.train(iql.Config(**options, save_dir="cut", n_jitted_updates=3))
    assert_same_arrays(arrays_of(resumed), arrays_of(whole))
    assert read_log(resumed) == read_log(whole) and "validation_q_mean" in read_log(whole)[0]

    save("parts/episode_8.npz", **rollouts("Steering-v0", 3, seed=50))
    with pytest.raises(iql.InputError, match="The dataset has changed"):
        iql.train(iql.Config(**options | dict(max_steps=30, save_dir="cut")))


def test_a_damaged_file_and_a_shard_without_a_chunk_are_named_before_training():
    write_parts(rollouts("Steering-v0", 3), [2, 20])
    with pytest.raises(iql.InputError, match="episode_8.npz has no episode with the horizon_length=3"):
        load(dataset="parts", shard_interval=5, horizon_length=3)
    path = Path(save("parts/episode_10.npz", **rollouts("Steering-v0", 100)))
    path.write_bytes(path.read_bytes()[:7000] + b"flipped" + path.read_bytes()[7007:])
    with pytest.raises(iql.InputError, match="episode_10.npz is cut short or damaged"):
        load(dataset="parts")
