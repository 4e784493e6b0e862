"""The command line: parsing, help and refusals."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import ROOT, configured, launch, read_log, script

import cql
import iql


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("max_steps=1e6", 1_000_000),
        ("max_steps=1_000", 1000),
        ("seed=010", 10),
        ("tau=1e-05", 1e-5),
        ("tau=.005", 0.005),
        ("reward_bias=-05", -5),
        ("hidden_dims=[256,256]", (256, 256)),
        ("hidden_dims=(8, 16, 32)", (8, 16, 32)),
        ("hidden_dims=(64,)", (64,)),
        ("hidden_dims=64", (64,)),
        ("layer_norm=False", False),
        ("data_size=null", None),
        ("run_group=no", "no"),
        ("run_group=null", "null"),
        ("run_group=007", "007"),
        ("save_dir=a #b=${c}", "a #b=${c}"),
    ],
)
def test_values_parse(argument, value):
    assert getattr(configured(iql, argument), argument.partition("=")[0]) == value


def test_infinite_limits_parse_and_survive_json():
    config = configured(cql, "cql_clip_diff_min=-inf")
    assert cql.Config.exactly(**json.loads(config.model_dump_json())).cql_clip_diff_min == -float("inf")


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("iql", "max_step=5", "Did you mean max_steps?"),
        ("iql", "seed 3", "name=value"),
        ("iql", "--seed", "needs a value"),
        ("iql", "--sed 3", "Did you mean seed?"),
        ("iql", "seed=1 --seed 2", "seed is given twice"),
        ("iql", "config=none.yaml", "no file none.yaml"),
        ("iql", "dataset=. max_steps=1", "no file in ."),
        ("sac", "env_name=Endless-v0", "max_traj_length"),
        ("iql", "discount=1.5", "discount=1.5"),
        ("iql", "max_steps=2.5", "max_steps=2.5"),
        ("iql", "max_steps=yes", "max_steps=yes"),
        ("iql", "max_steps=", "max_steps="),
        ("iql", "beta=nan", "beta=nan"),
        ("iql", "hidden_dims=[]", "hidden_dims"),
        ("iql", "hidden_dims=[64,0]", "hidden_dims"),
        ("iql", "recipe=orignal", "'original', 'fql'"),
        ("iql", "env_name=hopper-medum-v2", "Did you mean hopper-medium-v2?"),
        ("iql", "env_name=Hoper-v5", "Did you mean Hopper-v5?"),
        ("iql", "env_name=Hoper-v5 dataset=x.npz", "Did you mean Hopper-v5?"),
        ("iql", "env_name=Hopper-v5", "has no data"),
        ("iql", "dataset=missing.npz", "no file missing.npz"),
        ("iql", "dataset=x.npz online_steps=5", "online_steps needs a simulator"),
        ("iql", "max_steps=0", "Nothing to do"),
        ("iql", "p_aug=0.5", "needs an encoder"),
        ("iql", "legacy_simulator=true", "only for D4RL"),
        ("iql", "online_steps=5 opt_decay_schedule=true", "opt_decay_schedule"),
        ("iql", "restore_path=nowhere", "no checkpoint at nowhere"),
        ("cql", "cql_clip_diff_min=5 cql_clip_diff_max=1", "cannot exceed"),
        ("cql", "cql_clip_diff_min=nan", "cql_clip_diff_min"),
        ("sac", "num_target_qs=3", "num_target_qs"),
        ("sac", "env_name=CartPole-v1", "not discrete"),
        ("sac", "env_name=Hopper-v5 offline_fraction=0.5", "offline_fraction needs data"),
        ("sac", "online_steps=1e9 buffer_size=1e9 n_seeds=64", "buffer_size"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(name, arguments, message, capsys):
    assert script(name).main(arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert os.listdir() == []


def test_options_may_be_written_in_any_of_the_usual_ways():
    expected = configured(iql, "beta=2", "layer_norm=true", "reward_bias=-1")
    assert configured(iql, "--beta=2", "--layer-norm", "--reward_bias", "-1", "beta=2.0") == expected


YAML = "beta: 2  # β\nhidden_dims: [8, 16]\nseed: 010\nrun_group: no\ndata_size:\ntau: 1e-3\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_of_options_comes_before_the_command_line(encoding, newline):
    Path("base.yaml").write_text(YAML, encoding, newline=newline)
    expected = iql.Config(beta=3, hidden_dims=(8, 16), seed=10, run_group="no", data_size=None, tau=0.001)
    assert configured(iql, "beta=3", "config=base.yaml") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"beta: [1", "base.yaml is not YAML"),
        (b"run_group: caf\xe9", "in UTF-8 or UTF-16"),
        (b"- beta", "a line for each option"),
        (b"agent:\n  beta: 1", "line 1: an option takes a value"),
        (b"betta: 1", "Did you mean beta?"),
        (b"beta: 1\nbeta: 2", "beta is given twice"),
        (b"beta: 0,5", "beta=0,5"),
    ],
)
def test_a_bad_file_of_options_is_named(content, message, capsys):
    Path("base.yaml").write_bytes(content)
    assert iql.main(["config=base.yaml"]) == 2 and message in capsys.readouterr().err


def test_help_lists_every_option_with_its_default_and_meaning(capsys):
    module = cql
    assert module.main(["--help"]) == 0
    text = capsys.readouterr().out
    for option, field in module.Config.model_fields.items():
        assert f"\n  {option}=" in text and field.description and field.description in text
    assert "discount=0.99" in text and "(uniform, epoch, prioritized)" in text


def test_a_copy_under_another_name_runs_alone(tmp_path):
    shutil.copy(ROOT / "iql.py", "my fork.py")
    process = launch("my fork.py", "max_steps=3", "hidden_dims=[4]", "eval_episodes=1", PYTHONPATH="")
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    assert "tuned for the built-in task" in output and "50,000 transitions" in output and "3/3" in errors
    (run,) = (tmp_path / "runs").iterdir()
    assert read_log(run, "eval")[0]["return"] < -100
