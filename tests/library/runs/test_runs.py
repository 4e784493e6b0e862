"""Run directories: logs, seeds, resuming, restoring and failing."""

import errno
import hashlib
import importlib.metadata
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import filelock
import numpy as np
import pytest
from support import ROOT, TINY, arrays_of, assert_same_arrays, launch, read_log, rollouts, save, snapshot, words

import iql
import rebrac


@pytest.fixture
def options():
    """One program for most tests, so that it compiles once."""
    path = save(**rollouts("Pendulum-v1", 3))
    return TINY | dict(dataset=path, env_name="Pendulum-v1", max_traj_length=5, max_steps=25, log_interval=7)


def train(options, module=rebrac, **changes):
    return module.train(module.Config(**options | changes))


def assert_same_run(a, b):
    assert read_log(a) == read_log(b) and read_log(a, "eval") == read_log(b, "eval")
    assert_same_arrays(arrays_of(a), arrays_of(b))


def test_intervals_count_steps_and_the_last_step_is_logged_evaluated_and_saved(options):
    run = train(options, n_jitted_updates=8, eval_interval=10, keep_interval=11)
    assert [row["step"] for row in read_log(run)] == [7, 14, 21, 25]
    assert [(row["step"], row["length"], row["score"]) for row in read_log(run, "eval")] == [
        (step, 5, None) for step in (10, 20, 25)
    ]
    assert all(row["steps_per_second"] > 0 and row["actor_loss"] for row in read_log(run, speed=True))
    assert sorted(os.listdir(run / "checkpoints")) == ["step_11.msgpack", "step_22.msgpack"]
    arrays, info = arrays_of(run), json.loads((run / "run.json").read_text())
    assert arrays["state/critic/opt_state/0/count"] == 25 and arrays["state/actor/opt_state/0/count"] == 13
    assert info["config"].keys() == rebrac.Config.model_fields.keys() and info["versions"]["mujoco"] == "4.2.0"
    assert (info["dataset"]["transitions"], info["dataset"]["episodes"]) == (600, 3)
    assert info["dataset"]["sha256"] == hashlib.sha256(Path(options["dataset"]).read_bytes()).hexdigest()


def test_block_size_and_reporting_never_change_the_weights(options):
    run = train(options)
    assert_same_run(run, train(options, n_jitted_updates=3))
    other = train(options, n_jitted_updates=1, log_interval=2, eval_interval=3)
    assert_same_arrays(arrays_of(run), arrays_of(other))


def test_a_seed_among_others_matches_that_seed_alone(options):
    together, alone = (train(options, online_steps=12, **seeds) for seeds in (dict(seed=4, n_seeds=2), dict(seed=5)))
    rows = read_log(together)
    assert [(row["step"], row["seed"]) for row in rows] == [(i, j) for i in (7, 14, 21, 25, 28, 35, 37) for j in (4, 5)]
    assert rows[-3] == pytest.approx(read_log(alone)[-2], rel=2e-3, abs=1e-5)
    assert rows[-1]["q_mean"] != rows[-2]["q_mean"]
    action = rebrac.load_policy(together, seed=5)([1, 0, 0])
    np.testing.assert_allclose(action, rebrac.load_policy(alone)([1, 0, 0]), atol=1e-4)


@pytest.mark.parametrize("sampling", ["uniform", "epoch", "prioritized"])
def test_an_extended_run_equals_a_longer_one(options, sampling):
    options |= dict(sampling=sampling, eval_interval=7, save_dir="short")
    train(options, max_steps=7)
    assert_same_run(train(options, n_jitted_updates=4), train(options, save_dir="long"))


def test_a_finished_run_is_left_as_it_is(options):
    before = snapshot(train(options, save_dir="run"))
    assert snapshot(train(options, save_dir="run", eval_episodes=100)) == before


def test_an_extended_run_records_the_versions_and_the_code_of_both_parts(options, monkeypatch):
    first = json.loads((train(options, save_dir="run", max_steps=7) / "run.json").read_text())
    Path("rebrac.py").write_bytes((ROOT / "rebrac.py").read_bytes() + b"# edited")
    monkeypatch.setattr(rebrac, "__file__", "rebrac.py")
    monkeypatch.setattr(importlib.metadata, "version", lambda package: "99")
    options |= dict(max_traj_length=4)
    second = json.loads((train(options, save_dir="run") / "run.json").read_text())
    assert second["versions"]["mujoco"] == "99" and second["script_sha256"] != first["script_sha256"]
    earlier = {name: first[name] for name in ("versions", "script_sha256")}
    assert second["earlier"] == [dict(until_step=7, config=dict(max_traj_length=5), **earlier)]


def test_a_fork_cannot_take_over_a_run_but_can_start_from_it(options, monkeypatch):
    before = snapshot(train(options, save_dir="run"))
    monkeypatch.setattr(rebrac, "__file__", shutil.copy(ROOT / "rebrac.py", "fork.py"))
    with pytest.raises(rebrac.InputError, match="written by rebrac.py, not fork.py"):
        train(options, save_dir="run", max_steps=30)
    assert read_log(train(options, restore_path="run", save_dir="forked")) and snapshot("run") == before


@pytest.mark.parametrize(
    "saved_again",
    [
        lambda text: text.rstrip().encode(),
        lambda text: (text + ",,,\n").encode(),
        lambda text: text.rstrip().replace("\n", "\r\n").replace("\n7,", "\n7.00E+00,").encode("utf-8-sig"),
    ],
)
def test_logs_that_a_spreadsheet_saved_lose_nothing_and_resume(options, saved_again):
    options |= dict(eval_interval=7)
    for file in train(options, save_dir="run", max_steps=14).glob("*.csv"):
        file.write_bytes(saved_again(file.read_text()))
    assert_same_run(train(options, save_dir="run"), train(options))


def test_an_online_run_resumes_with_its_buffer_and_a_larger_one(options):
    options |= dict(save_dir="run", online_bc_decay=False, sampling="prioritized")
    before = arrays_of(train(options, online_steps=12))
    after = arrays_of(train(options, online_steps=50))
    assert after["ring/size"] == 50 and after["state/critic/opt_state/0/count"] == 75
    np.testing.assert_array_equal(after["ring/table/observations"][:, :15], before["ring/table/observations"])
    assert after["ring/table/ages"][0, 12:17].tolist() == [0, 1, 2, 0, 1]  # the cut episode keeps its last observation
    assert after["ring/table/has_next_action"][0, 12:14].tolist() == [True, False]
    assert np.count_nonzero(after["ring/priorities/sums/0"]) == 50


def test_killed_runs_end_like_one_that_never_stopped(options):
    options |= dict(max_steps=2000, log_interval=50, save_interval=70, eval_interval=500, n_jitted_updates=9)
    whole, log = train(options, save_dir="whole"), Path("killed/train.csv")
    command = [ROOT / "rebrac.py", *words(options), "save_dir=killed"]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it, and so would its children.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    for rows, number in ((3, signal.SIGKILL), (9, signal.SIGTERM), (15, signal.SIGINT), (21, signal.SIGHUP)):
        process = launch(*command)
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") > rows):
            time.sleep(0.002)
        process.send_signal(number)
        errors = process.communicate()[1]
        assert process.returncode == (-9 if number == signal.SIGKILL else 128 + number) and "Traceback" not in errors
        if number != signal.SIGKILL:  # These save first.
            assert rebrac.Checkpoint.read("killed").header["step"] >= read_log("killed")[-1]["step"]
    with log.open("a") as file:
        file.write("1")  # what a kill in the middle of a row leaves
    Path("killed/.checkpoint.msgpack.partial").write_bytes(b"half")
    assert_same_run(train(options, save_dir="killed", n_jitted_updates=100), whole)


def test_a_signal_waits_for_a_checkpoint_unless_it_is_ignored(options, monkeypatch):
    measure, heard = rebrac.measure, []

    def signalled(config, learners, data, step):
        signal.raise_signal(signal.SIGUSR1 if step == 14 else signal.SIGUSR2)
        return measure(config, learners, data, step)

    monkeypatch.setattr(rebrac, "measure", signalled)
    before = signal.signal(signal.SIGUSR1, lambda *_: heard.append(rebrac.Checkpoint.read("run").header["step"]))
    ignored = signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    train(options, save_dir="run")
    signal.signal(signal.SIGUSR1, before), signal.signal(signal.SIGUSR2, ignored)
    assert heard == [14]


def test_an_evaluation_that_was_cut_short_is_done_again(options):
    run = train(options, save_dir="run")
    expected = read_log(run, "eval")
    (run / "eval.csv").write_bytes((run / "eval.csv").read_bytes()[:-5])
    assert read_log(train(options, save_dir="run"), "eval") == expected


def test_changes_are_refused_by_name_and_leave_the_run_alone(options):
    options |= dict(save_dir="run", online_steps=12, online_bc_decay=True)
    before = snapshot(train(options))
    for changes, message in [
        (dict(alpha_actor=2), "alpha_actor="),
        (dict(max_steps=30), "max_steps=25"),
        (dict(online_steps=20), "the schedule online_bc_decay"),
        (dict(dataset=save("other.npz", **rollouts("Pendulum-v1", 3, seed=9))), "dataset has changed"),
    ]:
        with pytest.raises(rebrac.InputError, match=message):
            train(options, **changes)
    with pytest.raises(iql.InputError, match="written by rebrac.py"):
        train({name: x for name, x in options.items() if name != "online_bc_decay"}, iql)
    with filelock.FileLock("run/.run.lock"), pytest.raises(rebrac.InputError, match="Another process"):
        train(options)
    assert snapshot("run") == before


def test_a_folders_other_files_are_never_overwritten(options):
    Path("mine").mkdir()
    Path("mine/train.csv").write_text("precious")
    with pytest.raises(rebrac.InputError, match="train.csv"):
        train(options, save_dir="mine")
    Path("mine/train.csv").rename("mine/notes.txt")
    assert (train(options, save_dir="mine") / "notes.txt").read_text() == "precious"


def test_a_full_disk_leaves_the_last_checkpoint_whole(options, monkeypatch, capsys):
    train(options, save_dir="run", max_steps=7)

    def fsync(descriptor):
        if os.fstat(descriptor).st_size > 6000:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    assert rebrac.main([*words(options), "save_dir=run"]) == 1 and "No space left" in capsys.readouterr().err
    assert rebrac.Checkpoint.read("run").header["step"] == 7 and not list(Path("run").glob("*.partial"))


def test_a_damaged_checkpoint_is_named(options):
    file = train(options) / "checkpoint.msgpack"
    whole = file.read_bytes()
    flipped = bytearray(whole)
    flipped[whole.index(arrays_of(file)["state/actor/params/head/layers_0/Dense_0/kernel"].tobytes())] ^= 1
    for content in (b"", whole[:-20], bytes(flipped), b"\x80\x04pickle", b"\x81\xa1a\x01"):
        file.write_bytes(content)
        with pytest.raises(rebrac.InputError, match="checkpoint.msgpack is damaged"):
            rebrac.load_policy(file.parent)


def test_restoring_evaluates_or_starts_a_new_run_from_the_weights(options):
    source = train(options, keep_interval=25, activation="tanh")
    only_evaluated = train(dict(restore_path=source / "checkpoints/step_25.msgpack", max_steps=0, online_steps=0))
    assert read_log(only_evaluated, "eval") == [read_log(source, "eval")[0] | {"step": 0}]

    old = arrays_of(source)
    new = arrays_of(train(dict(restore_path=source, max_steps=1, lr=1e-6)))
    assert new["state/critic/opt_state/0/count"] == 1
    for name in filter(lambda name: "/params/" in name, old):
        np.testing.assert_allclose(new[name], old[name], atol=1e-3)
    for changes, message in [(dict(hidden_dims=(9,)), "other networks"), (dict(activation="relu"), "activation=tanh")]:
        with pytest.raises(rebrac.InputError, match=message):
            train(dict(restore_path=source, **changes))


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(options, capsys):
    assert iql.main(words(options | dict(critic_lr=1e30, seed=7, save_dir="run"))) == 1
    assert "seed 7 stopped being finite in steps 1 to 7" in capsys.readouterr().err
    assert all(np.isfinite(x).all() for x in arrays_of("run").values()) and not Path("run/eval.csv").exists()
    assert "steps 1 to 7" in json.loads(Path("run/run.json").read_text())["diverged"]


def test_a_cosine_schedule_cannot_be_extended(options):
    options |= dict(recipe="original")
    train(options, iql, save_dir="run")
    with pytest.raises(iql.InputError, match="max_steps cannot change: the schedule opt_decay_schedule"):
        train(options, iql, save_dir="run", max_steps=50)


def test_wandb_resumes_as_the_same_run_and_its_failures_do_not_end_training(options, monkeypatch, capsys):
    import wandb

    for variable in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(variable, str(Path.cwd()))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    options |= dict(save_dir="run", wandb="offline", video_episodes=1)
    train(options, max_steps=7)
    run = train(options)
    files = list(run.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{json.loads((run / 'run.json').read_text())['id']}.wandb"}
    assert all(b"train/q_mean" in file.read_bytes() and b"eval/return" in file.read_bytes() for file in files)
    assert len(list(run.glob("wandb/offline-run-*/files/media/**/*.mp4"))) == 2
    wandb.teardown()

    def outage(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(wandb, "init", outage)
    assert read_log(train(options, save_dir="other"))[-1]["step"] == 25 and "no route" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="counts Linux's memory maps")
def test_runs_in_one_process_do_not_pile_up_compiled_code():
    counts = []
    for i in range(3):
        iql.train(iql.Config(max_steps=2, beta=i, **TINY))
        counts.append(len(Path("/proc/self/maps").read_text().splitlines()))
    assert counts[2] - counts[1] < 100  # A run's code takes about 1,000 of the 65,530 that Linux allows.
