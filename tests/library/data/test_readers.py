"""One log gives the same transitions in every format, and what is broken is named."""

import json
import pickle
import re
import shutil
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import writers
from support import TINY, arrays_of, assert_same_arrays, columns, load, transitions

import bc
import iql
from offline_rl.data.formats import video

WITH_CAMERAS = {
    "hdf5": writers.hdf5,
    "folder": writers.folder,
    **{f"robomimic mode {mode}": partial(writers.robomimic, mode=mode) for mode in range(3)},
    "d3rlpy": writers.d3rlpy,
    "lerobot v3.0": writers.lerobot,
    "lerobot v2.1": partial(writers.lerobot, version="v2.1"),
    "lerobot images": partial(writers.lerobot, kind="image"),
}
WITHOUT = WITH_CAMERAS | {"csv": writers.csv, "parquet": writers.parquet, "lists": writers.parquet_of_lists}


def seen(dataset, module=iql, **options):
    config, data, _ = load(module, dataset=dataset, horizon_length=2, frame_stack=2, **options)
    return columns(transitions(config, data.scale, data.train))


@pytest.mark.parametrize("name", WITHOUT)
def test_vectors_give_the_same_transitions(name):
    log = writers.make_log(cameras=False)
    np.testing.assert_array_equal(seen(WITHOUT[name](log)), seen(writers.npz(log)))


@pytest.mark.parametrize("size", [None, 10])
@pytest.mark.parametrize("name", WITH_CAMERAS)
def test_cameras_give_the_same_transitions(name, size):
    log = writers.make_log()
    np.testing.assert_array_equal(
        seen(WITH_CAMERAS[name](log), image_size=size), seen(writers.npz(log), image_size=size)
    )


def test_files_and_arrays_in_memory_give_the_same_run_and_the_arrays_are_left_alone():
    log, options = writers.make_log(), TINY | dict(encoder="impala_debug", max_steps=3)
    arrays = writers.flat(log)
    nested = {key: x for key, x in arrays.items() if "/" not in key}
    nested["obs"] = {key.partition("/")[2]: x for key, x in arrays.items() if "/" in key}
    assert bc.Config(image_size=8, p_aug=0.5).encoder is None  # until it meets the arrays
    run = bc.train(bc.Config(**options, save_dir="run"), data=nested)
    assert_same_arrays(arrays, writers.flat(log))
    assert_same_arrays(arrays_of(run), arrays_of(bc.train(bc.Config(**options, dataset=writers.lerobot(log)))))
    assert json.loads((run / "run.json").read_text())["config"]["recipe"] == "tuned"
    with pytest.raises(bc.InputError, match="dataset has changed"):
        bc.train(
            bc.Config(**options | dict(max_steps=4), save_dir="run"), data=nested | {"actions": -arrays["actions"]}
        )
    with pytest.raises(bc.InputError, match="arrays in memory"):
        bc.train(bc.Config(restore_path=run, max_steps=1))


def test_arrays_in_memory_can_be_scored_in_an_environment():
    arrays = dict(obs=[0, 1, 2], action=[0.1, 0.2, 0.3], reward=[1, 2, 3], terminated=[0, 0, 1])
    config = iql.Config(env_name="Counter-v0", max_steps=2, **TINY)
    assert (iql.train(config, data=arrays) / "eval.csv").exists()
    with pytest.raises(iql.InputError, match="Counter-v0 has no data"):
        iql.train(config)


def test_a_run_says_what_it_understood(capsys):
    load(dataset=writers.robomimic(writers.make_log()))
    text = capsys.readouterr().out
    assert "43 rows in 11 episodes, of which 6 end for real, and 5 are cut" in text
    assert "state (3,), top (16, 24, 3), wrist (16, 16, 3)" in text and "from 0 to 1" in text


def test_bounds_are_the_users_and_the_data_is_clipped_to_them():
    path = writers.npz(writers.make_log(cameras=False))
    _, data, facts = load(dataset=path, action_low=-25, action_high=[25, 100])
    assert (data.scale.low.tolist(), data.scale.high.tolist()) == ([-25, -25], [25, 100])
    assert 0.2 < facts["clipped_actions"] < 0.5
    for options, message in (dict(action_low=[1, 2, 3]), "has 3 numbers"), (dict(action_low=99), "leave no room"):
        with pytest.raises(iql.InputError, match=message):
            load(dataset=path, **options)


def test_a_pickle_is_never_opened():
    Path("buffer.pkl").write_bytes(pickle.dumps({}))
    with pytest.raises(iql.InputError, match="Pickles are never opened"):
        load(dataset="buffer.pkl")


# ---- robomimic and d3rlpy


def test_success_that_holds_for_many_rows_ends_no_episode():
    log = writers.make_log((6, 6), cameras=False)
    log[0]["rewards"][3:], log[0]["terminals"][3:] = 1, True
    for mode in (0, 2):
        table = load(dataset=writers.robomimic(log, mode=mode))[1].train
        assert table.ages.tolist() == [*range(6)] * 2 and np.flatnonzero(~table.masks).tolist() == [3, 4, 5]


@pytest.mark.parametrize("change", [lambda r, k: r - 1, lambda r, k: r * (k + 1)])
def test_a_last_done_counts_with_any_sparse_reward_and_is_not_guessed_with_a_dense_one(change):
    log = writers.make_log(cameras=False)
    sparse = [x | {"rewards": change(x["rewards"], k)} for k, x in enumerate(log)]
    assert load(dataset=writers.robomimic(sparse))[2]["terminals"] == 6
    with pytest.raises(iql.InputError, match="demo_0 is ambiguous.*dones_are"):
        load(dataset=writers.robomimic([x | {"rewards": -np.abs(x["actions"][:, 0])} for x in log]))


def test_masks_choose_the_training_and_validation_episodes():
    masks = dict(train=[10, 2, 0], valid=[1], better=[2, 3, 4], better_train=[4], better_valid=[3], worse=[5, 99])
    path = writers.robomimic(writers.make_log(cameras=False), masks=masks)
    data = load(dataset=path)[1]
    assert data.train.ages.tolist() == [*range(5), *range(4), *range(4)] and len(data.validation.ages) == 3
    data = load(dataset=path, robomimic_mask="better")[1]
    assert (len(data.train.ages), len(data.validation.ages)) == (2, 6)
    for mask, message in ("worse", "demo_99, which is missing"), ("bettr", "Did you mean better"):
        with pytest.raises(iql.InputError, match=message):
            load(dataset=path, robomimic_mask=mask)


def test_a_folder_of_robomimic_files_is_one_log():
    log = writers.make_log(cameras=False)
    Path("operators").mkdir()
    for name, episodes in ("a", log[:4]), ("b", log[4:]):
        writers.robomimic(episodes, f"operators/{name}.hdf5")
    np.testing.assert_array_equal(seen("operators"), seen(writers.npz(log)))


@pytest.mark.parametrize(
    ("write", "entry", "value", "message"),
    [
        (
            writers.robomimic,
            "data/demo_3/obs/state",
            np.zeros((5, 3)),
            r"demos.hdf5, demo_3: obs/state has the shape \(5, 3\)",
        ),
        (writers.robomimic, "data/demo_3/obs/state", np.full((6, 3), np.nan), "demo_3: obs/state is NaN"),
        (writers.robomimic, "data/demo_3/obs", None, "demo_3 has no obs"),
        (writers.d3rlpy, "actions_7", None, "dump.h5, episode 7: actions_7 is missing"),
        (writers.d3rlpy, "rewards_7", np.zeros((9, 1)), "dump.h5, episode 7: rewards has the shape"),
    ],
)
def test_a_bad_episode_is_named(write, entry, value, message):
    with h5py.File(path := write(writers.make_log(cameras=False)), "a") as file:
        del file[entry]
        file.update({} if value is None else {entry: value})
    with pytest.raises(iql.InputError, match=message):
        load(dataset=path)


# ---- LeRobot

VIDEO, ROWS = (
    Path("arm/videos/observation.images.top/chunk-000/file-001.mp4"),
    Path("arm/data/chunk-000/file-001.parquet"),
)


def cut(path, share):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])


def shorten_a_vector():
    rows = pq.read_table(ROWS).to_pydict()
    rows["action"][3] = [1.0]
    pq.write_table(pa.table(rows), ROWS)


BROKEN = {
    r"file-001.mp4.* episode [67]": lambda: cut(VIDEO, 0.7),
    r"file-001.mp4, which holds episode 4, is cut short": lambda: cut(VIDEO, 0.01),
    r"file-001.mp4 has no frame for step 1 of the 5 in episode 7": lambda: writers.write_video(
        VIDEO, np.zeros((10, 16, 24, 3), "u1")
    ),
    r"file-001.mp4 is missing, and with it episode 4.*observation_keys": VIDEO.unlink,
    r"file-001.parquet is missing, and with it episode 4": ROWS.unlink,
    r"file-001.parquet, which holds episode 4, is cut short": lambda: cut(ROWS, 0.5),
    r"file-001.parquet has 4 rows of episode 7, and should have 5": lambda: pq.write_table(
        pq.read_table(ROWS)[:-1], ROWS
    ),
    r"file-001.parquet, episode 5: action changes its length": shorten_a_vector,
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_recording_names_the_file_and_the_episode(message):
    writers.lerobot(writers.make_log())
    BROKEN[message]()
    with pytest.raises(iql.InputError, match=message):
        load(dataset="arm")


def test_a_camera_that_is_left_out_needs_no_video_and_no_encoder():
    writers.lerobot(writers.make_log())
    shutil.rmtree("arm/videos")
    for key in ("state", "observation.state"):
        config, data, _ = load(dataset="arm", observation_keys=[key])
        assert config.encoder is None and data.train.observations.shape == (43, 3)


def test_frames_are_decoded_once_and_the_cache_is_never_trusted_blindly(monkeypatch):
    decode, decoded = video.Video.decode, []
    monkeypatch.setattr(video.Video, "decode", lambda *a, **k: decoded.append(decode(*a, **k)))
    first = seen(writers.lerobot(writers.make_log()))
    assert (seen("arm") == first).all() and len(decoded) == 22

    entries = sorted(Path("xdg_cache_home").rglob("*.npz"))
    content = entries[0].read_bytes()
    entries[0].write_bytes(content[:400] + bytes([content[400] ^ 1]) + content[401:])
    cut(entries[1], 0.5)
    assert (seen("arm") == first).all() and len(decoded) == 24
    writers.write_video(VIDEO, np.zeros((14, 16, 24, 3), np.uint8))
    assert (seen("arm") != first).any() and len(decoded) == 28
    monkeypatch.setattr(video, "MOST_CACHED", 60_000)
    seen("arm")
    assert sum(file.stat().st_size for file in Path("xdg_cache_home").rglob("*.npz")) <= 60_000


def test_frames_too_large_for_memory_are_refused_with_the_option_that_helps():
    info = Path(writers.lerobot(writers.make_log()), "meta/info.json")
    info.write_text(info.read_text().replace("[16, 24, 3]", "[480000, 640000, 3]"))
    with pytest.raises(iql.InputError, match="needs .* GB of memory.*a smaller image_size"):
        load(dataset="arm")


def test_done_at_what_looks_like_a_time_limit_must_be_explained():
    log = writers.make_log((9, 9, 4, 3), cameras=False)  # two at the limit, a success, and one interrupted
    log[1]["terminals"][-1] = True
    with pytest.raises(iql.InputError, match="ambiguous.*dones_are"):
        load(dataset=writers.lerobot(log))
    assert [load(dataset="arm", dones_are=kind)[2]["terminals"] for kind in ("terminals", "timeouts", "both")] == [
        3,
        0,
        1,
    ]
    assert load(bc, dataset="arm")[2]["transitions"] == 25


def test_only_cloning_takes_data_without_rewards():
    path = writers.lerobot(writers.make_log(cameras=False), rewards=False)
    assert load(bc, dataset=path, hold_out=0)[2]["transitions"] == 43
    with pytest.raises(iql.InputError, match="has no rewards.*bc.py"):
        load(dataset=path)


# ---- CSV


def european(text):
    return text.replace(",", ";").replace(".", ",")


def annotated(text):
    return "".join(f"{i or ''},{line},{'é' if i else 'note'},\n" for i, line in enumerate(text.splitlines()))


SAVED = {
    "semicolons and decimal commas": european,
    "tabs": lambda text: text.replace(",", "\t"),
    "byte-order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "capitals": str.upper,
    "empty rows": lambda text: text.replace("\n", "\n\n,,,,,,,\n ,\n", 5),
    "a title": lambda text: european("Run 3, 2024,,,,,,,\n,,,,,,,\n" + text),
    "units": lambda text: text.replace("\n", "\nm,m/s,rad,N,Nm,points,flag,count\n", 1),
    "sep line": lambda text: "sep=;\n" + european(text),
    "spaces": lambda text: text.replace(",", " , ").replace("obs_", "Obs "),
    "quotes": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "an index, notes and an empty column": annotated,
    "named episodes": lambda text: re.sub(r",(\d+)\n", r",run \1\n", text),
    "columns in another order": lambda text: "\n".join(",".join(line.split(",")[::-1]) for line in text.splitlines()),
}  # fmt: skip


@pytest.mark.parametrize("name", SAVED)
def test_a_csv_as_it_is_saved_reads_as_the_clean_one(name):
    clean = Path(writers.csv(writers.make_log(cameras=False)))
    Path("saved.csv").write_text(SAVED[name](clean.read_text()), "utf-8", newline="")
    np.testing.assert_array_equal(seen("saved.csv"), seen(clean))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("obs;action;reward;episode\n1,234;0,5;1;0\n2,500;0,1;1;0\n", "obs is '1,234' in row 0.*decimals or thousands"),
        ("obs,action,reward,episode\n1,0.5,1,0\n,0.1,1,0\n", "obs is '' in row 1"),
        ("obs,action,reward,episode\n1,0.5,1,0\n2,#N/A,1,0\n", "action is '#N/A' in row 1"),
        ("obs,action,reward,episode\n1,0.5,1,0\n2,0.1,1\n", "more or fewer cells"),
        ("obs,action_0,action_grip,reward,episode\n1,1,0.5,1,0\n", "action_key=action_0,action_grip"),
        ("obs_0,obs_2,action,reward,episode\n1,1,0.5,1,0\n", "but not number 1"),
        ("obs,action,reward,Reward,episode\n1,0.5,1,2,0\n", "two columns called Reward"),
        ("x,action,reward,episode\n1,0.5,1,0\n", "has no observations.*observation_keys"),
        ("1,0.5,1,0\n2,0.1,1,0\n", "names above its numbers"),
        ("obs,action\n1,2\n".encode("utf-16").decode("latin-1"), "CSV in UTF-8"),
    ],
)
def test_an_unclear_csv_is_refused_with_the_cause(text, message):
    Path("log.csv").write_text(text, "latin-1")
    with pytest.raises(iql.InputError, match=message):
        load(dataset="log.csv")


def test_options_name_a_tables_columns():
    Path("log.csv").write_text("t,speed,pos_0,pos_1,gas,steer,gain,episode\n0,3,1,2,0.5,7,4,a\n1,6,4,5,0.7,8,2,a\n")
    options = dict(observation_keys=["pos", "speed"], action_key="steer,gas", reward_key="Gain", reward_scale=1)
    data = load(dataset="log.csv", normalize_state=False, **options)[1]
    assert data.train.observations.tolist() == [[1, 2, 3], [4, 5, 6]] and data.train.rewards.tolist() == [4, 2]
    assert data.scale.low.tolist() == [7, 0.5]


def test_named_actions_keep_the_files_order_and_next_states_are_not_observed():
    names = "state_0,state_1,state_next_0,state_next_1,action_x1,action_y1,action_x2,reward,episode"
    Path("log.csv").write_text(f"{names}\n1,2,3,4,10,20,30,1,0\n")
    data = load(dataset="log.csv", normalize_state=False)[1]
    assert data.scale.low.tolist() == [10, 20, 30] and data.train.observations.tolist() == [[1, 2], [3, 4]]
