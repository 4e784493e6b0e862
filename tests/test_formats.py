"""Runs written in format 1 must open in every later release. Never regenerate `format_1/`: migrate on reading.

Each is `<script>.py dataset=data.npz env_name=Counter-v0 hidden_dims=[2] batch_size=2 eval_episodes=1 max_steps=2
online_steps=4 random_steps=0 utd=1 sampling=prioritized`, with `online_bc_decay=false` for ReBRAC and `recipe=sac
offline_fraction=0.5` for SAC. `actions.json` holds what each policy first did for the observation [1].
"""

import json
import shutil

import numpy as np
import pytest
from support import ROOT, SCRIPTS, read_log, script

FOLDER = ROOT / "tests" / "format_1"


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
