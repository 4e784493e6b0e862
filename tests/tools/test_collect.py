"""Rebuilt OGBench data, and recordings of trained policies."""

from pathlib import Path

import collect
import numpy as np
import pytest
from support import ROOT, TINY, launch, load, rollouts, save

import iql


def test_rebuilt_data_loads_in_ogbench_and_depends_only_on_the_seed():
    import ogbench

    process = launch(ROOT / "tools/collect.py", "cube-single-play-singletask-v0", "episodes=2", "seed=3")
    expected = collect.oracle_episode("cube-single-play-v0", 3, 1)  # here its first episode, there perhaps its second
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    with np.load("rebuilt/cube-single-play-v0.npz") as file:
        for key, x in expected.items():
            np.testing.assert_array_equal(file[key][1001:], x, err_msg=key)
        assert not np.array_equal(file["qpos"][0], file["qpos"][1001]) and np.abs(file["actions"]).max() <= 1
        assert file["qpos"][:, 16].max() > 0.1  # The cube is lifted.

    name = "cube-single-play-singletask-v0"
    _, train, validation = ogbench.make_env_and_datasets(name, dataset_path="rebuilt/cube-single-play-v0.npz")
    facts = load(env_name=name, data_dir="rebuilt")[2]
    assert (len(train["rewards"]), len(validation["rewards"])) == (2000, 1000)
    assert (facts["transitions"], facts["validation_transitions"]) == (2000, 1000)


def test_noisy_data_has_random_actions_and_still_lifts_a_cube(monkeypatch):
    monkeypatch.setattr(collect, "LENGTH", 120)
    episode = collect.oracle_episode("cube-double-noisy-v0", 0, 0)
    assert episode["qpos"][:, [16, 23]].max() > 0.1 and episode["terminals"].nonzero()[0].tolist() == [119]
    assert np.abs(np.diff(episode["actions"], axis=0)).max() > 1


def test_a_recording_holds_the_policys_actions_and_trains(capsys):
    data = save(**rollouts("Falling-v0", 3))
    run = iql.train(iql.Config(**TINY, dataset=data, env_name="Falling-v0", max_steps=2))
    assert collect.main([str(run), "episodes=3"]) == 0 and "4.0 ± 0.0 over 3" in capsys.readouterr().out
    clean = dict(np.load("recorded.npz"))
    assert clean["terminals"].tolist() == [False, True] * 3 and not clean["timeouts"].any()
    assert clean["next_observations"].ravel().tolist() == [1, 2] * 3
    np.testing.assert_allclose(clean["actions"], iql.load_policy(run)(clean["observations"]), atol=1e-6)
    assert load(dataset="recorded.npz", env_name="Falling-v0")[2]["transitions"] == 6

    assert collect.main([str(run), "episodes=200", "noise=0.01", "out=noisy.npz"]) == 0
    noisy = np.load("noisy.npz")
    assert (noisy["actions"] - iql.load_policy(run)(noisy["observations"])).std() == pytest.approx(0.01, rel=0.2)

    before = Path("recorded.npz").read_bytes()
    assert collect.main([str(run)]) == 2 and "recorded.npz exists" in capsys.readouterr().err
    assert Path("recorded.npz").read_bytes() == before


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["cube-singel-play-v0"], "Did you mean cube-single-play-v0?"),
        (["cube-single-play-v0", "episode=3"], "Did you mean episodes?"),
        (["cube-single-play-v0", "episodes=0"], "episodes=0"),
        (["cube-single-play-v0", "noise=1"], "only for recording a run"),
        (["."], "There is no checkpoint"),
    ],
)
def test_bad_input_is_named(arguments, message, capsys):
    assert collect.main(arguments) == 2 and message in capsys.readouterr().err and not list(Path().iterdir())


def test_it_starts_without_the_modules_that_windows_lacks():
    code = "import sys; sys.modules['fcntl'] = None; import collect; sys.exit(collect.main(['--help']))"
    process = launch("-c", code, PYTHONPATH=f"{ROOT}:{ROOT / 'tools'}")
    assert "episodes=" in process.communicate()[0] and process.returncode == 0
