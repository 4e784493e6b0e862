"""Files as people really save them load like the clean file, and ambiguous or broken ones are named."""

import io
import json
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import TINY, columns, configured, launch, load, read_log, rollouts, save, transitions

import fql
import iql
from offline_rl.data.named import Layout
from offline_rl.data.observations import View
from offline_rl.simulators.simulator import Simulator


def clean():
    rng = np.random.default_rng(0)
    observations = rng.integers(0, 100, (3, 5, 3)).astype(np.float32)
    return dict(
        observations=observations[:, :-1].reshape(12, 3),
        next_observations=observations[:, 1:].reshape(12, 3),
        actions=rng.integers(0, 100, (12, 2)).astype(np.float32),
        rewards=rng.integers(0, 5, 12).astype(np.float32),
        terminals=np.arange(12) == 3,
        timeouts=np.isin(np.arange(12), [7, 11]),
    )


def write(name, arrays, compressed=False):
    if name.lower().endswith(".npz"):
        with open(name, "wb") as file:
            (np.savez_compressed if compressed else np.savez)(file, **arrays)
    else:
        with h5py.File(name, "w") as file:
            for key, x in arrays.items():
                file.create_dataset(key, data=x, compression="gzip" if compressed else None)
    return name


def batch_of(path):
    config, data, _ = load(dataset=path)
    return columns(transitions(config, data.scale, data.train))


def each(change):
    return lambda arrays: {key: change(x) for key, x in arrays.items()}


RENAMED = {"terminals": "terminations", "timeouts": "truncations"}
SHORT = dict(observations="obs", next_observations="next_obs", actions="action", rewards="reward")
SHORT |= dict(terminals="terminated", timeouts="truncated")
VARIANTS = {
    **{
        dtype: each(lambda x, dtype=dtype: x.astype(dtype))
        for dtype in ("f2", "f8", ">f4", ">f8", "g", "u1", "i1", ">i8")
    },
    "columns": each(lambda x: x.reshape(12, -1)),
    "fortran": each(np.asfortranarray),
    "gymnasium names": lambda a: {RENAMED.get(key, key): x for key, x in a.items()},
    "short names": lambda a: {SHORT[key]: x for key, x in a.items()},
    "capitals": lambda a: {key.upper(): x for key, x in a.items()},
    "other reward unit": lambda a: a | {"rewards": a["rewards"] * 1e4},
    "huge offset": lambda a: a | {k: a[k].astype(float) + 1.7e12 for k in ("observations", "next_observations")},
    "extra keys": lambda a: (
        a | {"infos/qpos": np.full(5, np.nan), "masks": np.ones((12, 4, 4)), "dones": a["terminals"] | a["timeouts"]}
    ),
    "last episode unflagged": lambda a: a | {"timeouts": np.arange(12) == 7},
    "other units": lambda a: a | {k: a[k] * 1e4 - 3e5 for k in ("observations", "next_observations", "actions")},
    "tiny units": lambda a: a | {k: a[k] * 1e-9 for k in ("observations", "next_observations", "actions")},
    "matrices": lambda a: a | {k: a[k].reshape(12, 3, 1) for k in ("observations", "next_observations")},
}


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_loads_like_the_clean_file(variant, suffix):
    expected = batch_of(save(**clean()))
    np.testing.assert_allclose(batch_of(write("variant" + suffix, VARIANTS[variant](clean()))), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["A.NPZ", "b.HDF5", "c.H5", "démo #2 ${x} [a=b].npz", "démo #2 %s.hdf5"])
@pytest.mark.parametrize("compressed", [False, True])
def test_names_and_compression_do_not_matter(name, compressed):
    path = configured(iql, f"dataset={write(name, clean(), compressed)}").dataset
    np.testing.assert_array_equal(batch_of(path), batch_of(save(**clean())))


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_nothing_is_unpickled():
    assert batch_of(save(**clean(), notes=np.array([Trap()]))).shape[0] == 12
    with pytest.raises(iql.InputError, match="rewards is not a plain array"):
        load(dataset=save(**clean() | {"rewards": np.array([Trap()] * 12)}))
    assert not Path("unpickled").exists()


def without(*keys):
    return {key: x for key, x in clean().items() if key not in keys}


def spoiled(key, row, value):
    arrays = clean()
    arrays[key] = arrays[key].astype(float)
    arrays[key][row] = value
    return arrays


def test_other_marks_that_agree_with_terminals_are_harmless():
    ends = np.arange(12) % 4 == 3
    steps = without("timeouts") | {"terminals": ends}
    marks = {"dones": ends, "is_first": np.roll(ends, 1), "is_last": ends, "truncated": np.zeros(12)}
    np.savez("plain.npz", **steps)
    np.savez("marked.npz", **steps, **marks)
    np.testing.assert_array_equal(batch_of("plain.npz"), batch_of("marked.npz"))


ENDS = np.arange(12) % 4 == 3
MARKS = {
    "episode_index": [5] * 4 + [2] * 4 + [5] * 4,
    "episode": np.repeat([b"a", b"b", b"c"], 4),
    "episode_ends": [4, 8, 12],
    "Episode_End": [3, 7, 11],
    "is_last": ENDS,
    "episode_starts": [0, 4, 8],
    "is_first": np.roll(ENDS, 1),
    "dones": ENDS,
    "time_outs": ENDS & (np.arange(12) > 3),
}


@pytest.mark.parametrize("mark", MARKS)
def test_any_usual_mark_ends_episodes_as_timeouts_do(mark):
    expected = batch_of(save(**without("next_observations")))
    np.testing.assert_array_equal(
        batch_of(save(**without("next_observations", "timeouts"), **{mark: MARKS[mark]})), expected
    )


def test_a_jump_in_the_successors_ends_an_episode():
    np.testing.assert_array_equal(batch_of(save(**without("timeouts"))), batch_of(save(**clean())))


def test_shuffled_rows_keep_their_stored_successors_and_nothing_crosses_them():
    order = np.array([5, 0, 9, 2, 7, 4, 11, 1, 6, 10, 3, 8])
    shuffled = {SHORT[key]: x[order] for key, x in clean().items()}
    config, data, _ = load(dataset=save(**shuffled), normalize_state=False, reward_scale=1, frame_stack=2)
    batch = transitions(config, data.scale, data.train)
    np.testing.assert_array_equal(batch.next_observations, np.hstack([shuffled["obs"], shuffled["next_obs"]]))
    np.testing.assert_array_equal(batch.observations, np.tile(shuffled["obs"], 2))
    assert not batch.has_next_action.any() and (batch.returns == batch.rewards).all()


def test_a_successor_that_is_the_state_after_a_reset_is_no_transition():
    arrays = clean() | {"next_observations": np.roll(clean()["observations"], -1, axis=0)}
    assert load(dataset=save(**arrays))[1].train.rows.tolist() == [0, 1, 2, 3, 4, 5, 6, 8, 9, 10]


def test_frames_with_channels_first_are_the_same_frames():
    frames = np.random.default_rng(0).integers(0, 256, (12, 16, 16, 9), np.uint8)
    last, first = (without("next_observations") | {"observations": x} for x in (frames, frames.transpose(0, 3, 1, 2)))
    np.testing.assert_array_equal(batch_of(save(**first)), batch_of(save(**last)))


def test_a_flat_file_for_an_unsorted_dictionary_must_say_its_order():
    arrays = without("next_observations") | dict(observations=np.tile([3.0, 0, 2, 1], (12, 1)), actions=np.zeros(12))
    options = dict(dataset=save(**arrays), env_name="Maze-v0", normalize_state=False)
    with pytest.raises(iql.InputError, match=r"ambiguous.*observation_keys=\[observation,goal/z,goal/a\]"):
        load(**options)
    config = iql.Config(**options, observation_keys=("observation", "goal/z", "goal/a"))
    assert Simulator(iql.open_task(config, False).blueprint).reset(0).tolist() == [3, 0, 2, 1]


BAD = {
    "has no rewards": without("rewards"),
    "ambiguous: dones": without("terminals", "timeouts") | {"dones": np.zeros(12)},
    "OGBench's layout": without("rewards", "timeouts") | {"qpos": np.zeros((12, 3))},
    "without masks": without("timeouts") | {"masks": np.ones(12)},
    "to say where its episodes end": without("terminals", "timeouts"),
    "episode_ends is neither a flag": without("timeouts") | {"episode_ends": [4, 8]},
    "every reward is 0": clean() | {"rewards": np.zeros(12)},
    r"rewards has the shape \(11,\), but actions has 12": clean() | {"rewards": np.zeros(11)},
    "one number per step": clean() | {"rewards": np.zeros((12, 2))},
    "differ in shape": clean() | {"next_observations": np.zeros((12, 4))},
    "observations is NaN or infinite .* row 5": spoiled("observations", 5, np.nan),
    "rewards is NaN or infinite .* row 2": spoiled("rewards", 2, 1e300),
    "terminals is neither 0 nor 1 in row 4": spoiled("terminals", 4, 0.99),
    "is empty": {key: x[:0] for key, x in clean().items()},
    "actions is not a plain array": clean() | {"actions": np.array([b"left"] * 12)},
    "look discrete": clean() | {"actions": np.arange(12) % 3},
}


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
@pytest.mark.parametrize("message", BAD)
def test_bad_content_is_named(message, suffix):
    with pytest.raises(iql.InputError, match=message):
        load(dataset=write("bad" + suffix, BAD[message]))


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
@pytest.mark.parametrize("share", [0, 0.5, 0.98])
def test_an_empty_or_truncated_file_is_named(share, suffix):
    path = Path(write("cut" + suffix, clean()))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(iql.InputError, match=f"cut{suffix} is empty, cut short or damaged"):
        load(dataset=path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(env_name="Counter-v0"), r"observations have the shape \(3,\), but Counter-v0's have \(1,\)"),
        (dict(env_name="Pendulum-v1"), "actions have 2 numbers, but Pendulum-v1's have 1"),
        (dict(env_name="CartPole-v1"), "not discrete"),
        (dict(encoder="impala"), "encoder needs images"),
        (dict(validation_fraction=0.9), "leaves none"),
        (dict(dataset="dta.npz"), "Did you mean data.npz"),
    ],
)
def test_data_that_does_not_fit_is_named(options, message):
    with pytest.raises(iql.InputError, match=message):
        load(**{"dataset": save(**clean())} | options)


def test_equal_returns_cannot_be_normalised():
    with pytest.raises(iql.InputError, match="normalize_reward"):
        load(dataset=save(**clean() | {"rewards": np.ones(12)}), normalize_reward=True)


def test_images_of_any_type_become_bytes_but_fractions_are_refused():
    arrays = rollouts("Dot-v0", 1)
    floats = arrays | {key: arrays[key].astype(float) for key in ("observations", "next_observations")}
    stored = load(dataset=save(**floats), encoder="impala_debug")[1].train.observations
    assert stored.dtype == np.uint8 and len(stored) == 11
    np.testing.assert_array_equal(stored[:10], arrays["observations"])
    for divisor in (255, 256):
        with pytest.raises(iql.InputError, match="from 0 to 255"):
            load(dataset=save(**floats | {"observations": floats["observations"] / divisor}), encoder="impala_debug")


def test_data_too_large_for_memory_is_refused_from_its_declared_size():
    with h5py.File(write("huge.h5", without("observations")), "a") as file:
        file.create_dataset("observations", (10**12, 3), "f4", chunks=(10, 3))
    with zipfile.ZipFile(write("huge.npz", without("observations")), "a") as file:
        np.lib.format.write_array_header_1_0(
            header := io.BytesIO(), dict(descr="<f4", fortran_order=False, shape=(10**12, 3))
        )
        file.writestr("observations.npy", header.getvalue())
    for path in ("huge.h5", "huge.npz"):
        with pytest.raises(iql.InputError, match="needs 12,000.0 GB"):
            load(dataset=path)


@pytest.mark.parametrize("successors", [False, True])
def test_loading_peaks_under_twice_the_float32_arrays(successors):
    n = 400_000
    observations = np.random.default_rng(0).random((n + 1, 17))
    arrays = dict(observations=observations[:-1], actions=np.zeros((n, 6)), rewards=np.ones(n))
    arrays |= dict(terminals=np.arange(n) % 1000 == 999) | (
        dict(next_observations=observations[1:]) if successors else {}
    )
    path = save(**arrays)
    tracemalloc.start()
    load(dataset=path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 4 * sum(x.size for x in arrays.values())


def test_a_loaded_policy_acts_in_the_users_units_in_a_new_process():
    arrays = clean()
    arrays |= {key: arrays[key] + 100 for key in ("observations", "next_observations", "actions")}
    run = fql.train(fql.Config(dataset=save(**arrays), max_steps=5, seed=3, n_seeds=2, validation_fraction=0.3, **TINY))
    Path("data.npz").unlink()
    assert not (run / "eval.csv").exists() and read_log(run)[0]["validation_critic_loss"] > 0

    code = f"import fql; p = fql.load_policy({str(run)!r}, seed=4); print([p([150] * 3).tolist() for _ in range(2)])"
    output, errors = launch("-c", code, PYTHONPATH=str(Path(fql.__file__).parent)).communicate()
    policy = fql.load_policy(run, seed=4)
    first, second = policy([150] * 3), policy([150] * 3)
    assert json.loads(output) == [first.tolist(), second.tolist()], errors
    assert (first != second).any() and (first != fql.load_policy(run)([150] * 3)).any()

    actions = policy(np.full((50, 3), 150))
    assert actions.shape == (50, 2) and len(np.unique(actions, axis=0)) > 10  # fresh noise for each row
    assert (actions >= arrays["actions"].min(axis=0)).all() and (actions <= arrays["actions"].max(axis=0)).all()
    with pytest.raises(fql.InputError, match=r"shape \(3,\), not \(6,\)"):
        policy(np.zeros(6))
    with pytest.raises(fql.InputError, match="no seed 0"):
        fql.load_policy(run, seed=0)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_batch_of_grey_frames_is_not_taken_for_channels(rows):
    batch, single = View(images=True).batch(np.zeros((rows, 84, 84), np.uint8), (84, 84), Layout())
    assert batch.shape == (rows, 84, 84) and not single
