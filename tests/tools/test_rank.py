"""tools/rank.py on a chain whose values are known."""

import csv
from pathlib import Path

import numpy as np
import pytest
import rank
from ranking import candidates
from scripts import load
from support import ROOT, TINY, rollouts, save

import bc
from offline_rl.runs import checkpoints

QUICK = ["steps=1500", "hidden_dims=16", "members=3", "discount=0.5", "lr=3e-3"]


def chain(path="chain.npz"):
    """Four steps, each paying 10 times its action, from 0 to 2. The last is a true end."""
    age, actions = np.arange(1200) % 4, np.random.default_rng(0).uniform(0, 2, 1200)
    return save(path, observations=np.eye(4)[age], actions=actions, rewards=10 * actions, terminals=age == 3)


def constant(name, action, **options):
    """A run whose policy always takes this action."""
    options = dict(dataset="chain.npz", hidden_dims=(4,), max_steps=1, action_low=0, action_high=2) | options
    saved = bc.Checkpoint.read(bc.train(bc.Config(**options, save_dir=f"runs/{name}")))
    arrays = saved.arrays | checkpoints.named({"scale": bc.Scale(**saved.scale)})
    arrays["state/actor/params/head/Dense_1/kernel"] = 0 * arrays["state/actor/params/head/Dense_1/kernel"]
    arrays["state/actor/params/head/Dense_1/bias"] = 0 * arrays["state/actor/params/head/Dense_1/bias"] + action - 1
    checkpoints.write_checkpoint(saved.path, saved.header, {name: np.asarray(x) for name, x in arrays.items()})


def ranking(*arguments):
    assert rank.main([*arguments]) == 0
    with open("ranking/ranking.csv") as file:
        return list(csv.DictReader(file))


def test_values_on_a_chain_are_its_known_ones_with_and_without_chunks(capsys):
    chain()
    for name, action, options in [
        ("low", 0.4, {}),
        ("=top", 1.7, dict(n_seeds=2)),
        ("chunks", 1.0, dict(horizon_length=3, frame_stack=2)),
    ]:
        constant(name, action, **options)
    rows = ranking("runs", *QUICK)
    assert [(row["run"], row["step"], row["seed"]) for row in rows] == [
        ("runs/=top", "1", "0"), ("runs/=top", "1", "1"), ("runs/chunks", "1", "0"), ("runs/low", "1", "0")
    ]  # fmt: skip
    np.testing.assert_allclose([float(row["value"]) for row in rows], 18.75 * np.array([1.7, 1.7, 1, 0.4]), rtol=0.04)
    distances = np.sqrt(1 / 3 + np.array([0.7, 0.7, 0, 0.6]) ** 2)
    np.testing.assert_allclose([float(row["action_distance"]) for row in rows], distances, rtol=0.06)
    assert ["cannot be told" in row["remarks"] for row in rows] == [False, True, False, False]
    text = capsys.readouterr().out
    assert float(next(line for line in text.splitlines() if "own return" in line).split()[0]) == pytest.approx(
        18.75, abs=1
    )
    assert "have not settled" not in text and Path("ranking/ranking.png").read_bytes().startswith(b"\x89PNG")

    assert "not settled" in ranking("runs/low", "steps=50", "tau=0.01", "hidden_dims=16", "members=2")[0]["remarks"]
    Path("ranking/ranking.csv").write_text("my notes")
    assert rank.main(["runs"]) == 2 and Path("ranking/ranking.csv").read_text() == "my notes"


def test_kept_checkpoints_of_a_fork_with_cameras_are_ranked():
    Path("elsewhere").mkdir()
    Path("elsewhere/mine.py").write_bytes((ROOT / "bc.py").read_bytes())
    fork = load(Path("elsewhere/mine.py").absolute())
    options = dict(dataset=save(**rollouts("TwoCameras-v0", 4)), encoder="impala_debug", policy="flow", flow_steps=1)
    fork.train(fork.Config(**options, **TINY, max_steps=4, keep_interval=2, save_dir="=run"))
    Path("data.npz").rename("moved.npz")
    quick = ["=run", "steps=50", "hidden_dims=4", "members=2", "dataset=moved.npz"]
    assert rank.main(quick) == 2
    rows = ranking(*quick, "script=elsewhere/mine.py")
    assert sorted((row["run"], row["step"]) for row in rows) == [("'=run", "2"), ("'=run", "4")]
    assert all(-100 < float(row["value"]) < 0 for row in rows)


def test_runs_on_other_data_or_without_rewards_are_refused(capsys):
    chain()
    constant("a", 1)
    constant("b", 1, dataset=save(observations=np.eye(4), actions=np.arange(4.0), episode=np.zeros(4)))
    for arguments, message in (
        (["runs"], "different data"),
        (["runs/b"], "has no rewards"),
        (["runs/a", "dataset=other.npz"], "is not the data"),
    ):
        save("other.npz", **dict(np.load("chain.npz")) | dict(rewards=np.ones(1200)))
        assert rank.main(arguments) == 2 and message in capsys.readouterr().err
    assert not Path("ranking").exists()


def test_the_baseline_of_cut_episodes_is_a_value_with_no_time_limit(capsys):
    age = np.arange(400) % 4  # The first step costs 8, and each later one pays 3.
    arrays = dict(observations=age > 0, actions=np.ones(400), rewards=np.where(age, 3.0, -8.0), dones=age == 3)
    run = bc.train(bc.Config(max_steps=1, save_dir="run", **TINY), arrays)
    assert rank.main(["run"]) == 2 and "give that file as dataset=" in capsys.readouterr().err
    (row,) = ranking(f"../{Path.cwd().name}/{run}", *QUICK, f"dataset={save(**arrays)}", "dones_are=timeouts")
    baseline = next(line for line in capsys.readouterr().out.splitlines() if "own return" in line).split()[0]
    assert [float(row["value"]), float(baseline)] == pytest.approx([-5, -5], rel=0.03)


def test_runs_that_read_one_file_differently_or_whose_script_changed_are_refused(capsys):
    chain()
    constant("a", 1)
    (first,) = candidates.find_candidates([Path("runs")], kept=True)

    def changed(**options):
        return first._replace(header=first.header | dict(config=first.config | options))

    tasks = [changed(env_name=f"cube-single-play-singletask-task{k}-v0") for k in (1, 2)]
    for pair, name in (tasks, "env_name"), ([first, changed(action_key="other")], "action_key"):
        with pytest.raises(bc.InputError, match=f"has {name}="):
            candidates.shared_data(pair)
    assert candidates.shared_data([first, changed(dones_are="both")])[0]["dones_are"] == "both"

    for name in ("best/1.msgpack", "best/2.msgpack", "bc.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(Path("runs/a/checkpoint.msgpack").read_bytes())
    assert len(candidates.find_candidates(list(Path("best").iterdir()), kept=True)) == 2
    assert rank.main(["runs"]) == 2 and "trained with other code" in capsys.readouterr().err
