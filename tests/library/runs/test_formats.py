"""Runs written in any format must open in every later release. Never regenerate them: migrate on reading.

Each in `format_1/` is `<script>.py dataset=data.npz env_name=Counter-v0 hidden_dims=[2] batch_size=2 eval_episodes=1
max_steps=2 online_steps=4 random_steps=0 utd=1 sampling=prioritized`, with `online_bc_decay=false`
for ReBRAC and `recipe=sac offline_fraction=0.5` for SAC. `actions.json` holds what each policy first did for [1].
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import SCRIPTS, read_log, save, script

import iql

FOLDER = Path(__file__).parent / "format_1"


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_format_1_policy_acts_as_it_did(name):
    expected = json.loads((FOLDER / "actions.json").read_text())[name]
    np.testing.assert_allclose(script(name).load_policy(FOLDER / name)([1]), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_format_1_run_opens_whole_for_resuming(name):
    shutil.copytree(FOLDER, ".", dirs_exist_ok=True)
    module, before = script(name), read_log(name)
    options = json.loads((FOLDER / name / "run.json").read_text())["config"]
    assert read_log(module.train(module.Config(**options))) == before  # Resuming compares every array's name and shape.
    if name == "iql":
        extended = module.train(module.Config(**options | dict(online_steps=6)))
        assert [row["step"] for row in read_log(extended)] == [2, 6, 8]


def test_the_command_that_began_a_format_1_run_goes_on_with_the_settings_of_that_release():
    shutil.copytree(FOLDER, ".", dirs_exist_ok=True)
    command = "dataset=data.npz env_name=Counter-v0 hidden_dims=[2] batch_size=2 eval_episodes=1 max_steps=2"
    assert iql.main([*command.split(), "online_steps=6", "sampling=prioritized", "save_dir=iql"]) == 0
    before, after = (json.loads(Path(folder, "iql/run.json").read_text()) for folder in (FOLDER, "."))
    assert after["config"].items() >= (before["config"] | dict(online_steps=6)).items()
    assert not after["config"]["standardize_reward"] and after["id"] == before["id"]
    assert [part["versions"]["mujoco"] for part in (*after["earlier"], after)] == ["3.2.7", "4.2.0"]


def test_a_format_2_run_acts_as_it_did_and_goes_on():
    """`format_2/command.txt` made it, and `actions.json` holds what it did for the observation [1.7e9 + 2]."""
    shutil.copytree(FOLDER.with_name("format_2"), ".", dirs_exist_ok=True)
    expected = json.loads(Path("actions.json").read_text())
    np.testing.assert_allclose(iql.load_policy("iql")([1.7e9 + 2]), expected, rtol=1e-4, atol=1e-6)
    assert iql.main(Path("command.txt").read_text().replace("online_steps=4", "online_steps=6").split()) == 0
    assert [row["step"] for row in read_log("iql")] == [2, 6, 8]


def test_restoring_reads_other_data_as_today_and_names_data_of_another_width():
    assert iql.Config(restore_path=FOLDER / "iql").literal_data
    assert not iql.Config(restore_path=FOLDER / "iql", dataset="other.npz").literal_data
    wide = save(observations=np.ones((4, 3)), actions=np.zeros(4), rewards=np.ones(4), terminals=np.ones(4))
    options = dict(restore_path=FOLDER.with_name("format_2") / "iql", env_name=None, extra_keys=())
    with pytest.raises(iql.InputError, match=r"checkpoint is for observations \(1,\)"):
        iql.train(iql.Config(dataset=wide, **options))
