"""tools/rank.py on a chain whose values are known."""

import csv
from pathlib import Path

import numpy as np
import pytest
import rank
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


def test_the_baseline_of_cut_episodes_is_comparable_with_a_value(capsys):
    save(
        "chain.npz",
        observations=np.zeros(40),
        actions=np.ones(40),
        rewards=np.full(40, 3),
        timeouts=np.arange(40) % 4 == 3,
    )
    constant("a", 1)
    assert float(ranking("runs", *QUICK, "discount=0.5")[0]["value"]) == pytest.approx(6, rel=0.02)
    assert next(line for line in capsys.readouterr().out.splitlines() if "own return" in line).split()[0] == "6"
