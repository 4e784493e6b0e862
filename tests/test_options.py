"""The command line: parsing, help and refusals."""

import os
import shutil

import pytest
from support import ROOT, SCRIPTS, launch, read_log, script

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
    assert getattr(iql.Config(**iql.parse([argument])), argument.partition("=")[0]) == value


def test_infinite_limits_parse_and_survive_json():
    config = cql.Config(**cql.parse(["cql_clip_diff_min=-inf"]))
    assert cql.Options.model_validate_json(config.model_dump_json()).cql_clip_diff_min == -float("inf")


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("iql", "max_step=5", "Did you mean max_steps?"),
        ("iql", "--seed 3", "name=value"),
        ("iql", "discount=1.5", "discount=1.5"),
        ("iql", "max_steps=2.5", "max_steps=2.5"),
        ("iql", "max_steps=yes", "max_steps=yes"),
        ("iql", "max_steps=", "max_steps="),
        ("iql", "beta=nan", "beta=nan"),
        ("iql", "hidden_dims=[]", "hidden_dims"),
        ("iql", "hidden_dims=[64,0]", "hidden_dims"),
        ("iql", "recipe=orignal", "'original' or 'fql'"),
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


@pytest.mark.parametrize("name", SCRIPTS)
def test_help_lists_every_option_with_its_default_and_meaning(name, capsys):
    module = script(name)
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
