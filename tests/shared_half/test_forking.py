"""What a fork can rely on: further columns, debugging, early complaints, and the library's public names."""

import gzip
import importlib
import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, TINY, arrays_of, launch, read_log, rollouts, save

import iql

FORKS = ROOT / "tests" / "forks"


def test_extra_columns_reach_the_losses_with_their_own_rows_offline_and_online(monkeypatch):
    arrays = rollouts("Passing-v0", 4)
    count = arrays["next_observations"][:, 0]
    path = save(**arrays, **{"infos/cost": np.c_[count, -np.ones(12)]})
    update = iql.update

    def with_costs(config, state, batch, key, clock):
        state, metrics = update(config, state, batch, key, clock)
        assert batch.extras["infos/cost"].shape == (8, 2)
        return state, metrics | {"mismatch": jnp.abs(batch.extras["infos/cost"][:, 0] - batch.next_observations[:, 0])}

    monkeypatch.setattr(iql, "update", with_costs)
    options = dict(extra_keys=("infos/cost",), max_steps=2, online_steps=9, offline_fraction=0.5, normalize_state=False)
    run = iql.train(iql.Config(dataset=path, env_name="Passing-v0", **TINY, **options))
    assert [row["mismatch"] for row in read_log(run)] == [0, 0]
    assert iql.load_policy(run)([1]).shape == (1,)
    with pytest.raises(iql.InputError, match="has no infos/cots.*Did you mean infos/cost"):
        iql.train(iql.Config(dataset=path, extra_keys=("infos/cots",)))
    with pytest.raises(iql.InputError, match=r"needs extra_keys=\[infos/cost\]"):
        iql.train(iql.Config(dataset=path))


def test_a_setting_for_a_removed_option_is_blamed_on_the_script(monkeypatch):
    monkeypatch.setitem(iql.BUILTIN, "gone", 1)
    with pytest.raises(iql.InputError, match="RECIPES or `published` sets gone"):
        iql.Config()


def test_in_debug_a_loss_sees_numbers_and_the_result_is_the_compiled_one(monkeypatch):
    options = TINY | dict(dataset=save(**rollouts("Counter-v0", 2)), max_steps=2)
    compiled, loss, seen = arrays_of(iql.train(iql.Config(**options))), iql.value_loss, []

    def value_loss(*arguments):
        value, metrics = loss(*arguments)
        seen.append((float(value), f"{value:.3f}"))
        return value, metrics

    monkeypatch.setattr(iql, "value_loss", value_loss)
    eager = arrays_of(iql.train(iql.Config(**options, debug=True, n_seeds=3)))
    assert len(seen) == 3 and all(f"{number:.3f}" == text for number, text in seen)  # two updates, and the log's row
    for name, x in compiled.items():
        np.testing.assert_allclose(eager[name], x, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("function", "spoil", "message"),
    [
        ("act", lambda x: jnp.stack([x, x], axis=1), r"one action for each observation, here of shape \(1, 1\)"),
        ("act", lambda x: x[:1], r"here of shape \(8, 1\), not the shape \(1, 1\)"),
        ("update", lambda x: x[0], "the new state and a dictionary of metrics"),
        ("update", lambda x: (x[0], {}), "td_error for each row"),
        ("update", lambda x: (x[0]._replace(target_critic=x[0].critic), x[1]), "target_critic/opt_state.* was absent"),
    ],
)
def test_a_wrong_result_is_refused_before_training(function, spoil, message, monkeypatch):
    original = getattr(iql, function)
    monkeypatch.setattr(iql, function, lambda *arguments: spoil(original(*arguments)))
    with pytest.raises(iql.InputError, match=message):
        iql.train(iql.Config(**TINY, dataset=save(**rollouts("Counter-v0", 2)), save_dir="run"))
    assert not Path("run").exists()


def test_a_frozen_fork_still_trains_resumes_and_acts(monkeypatch):
    """It uses every name that the scripts take from the library. If this fails, users' forks have broken too."""
    monkeypatch.syspath_prepend(FORKS)
    fork = importlib.import_module("frozen")
    data = save(**rollouts("Target-v0", 300))
    command = (
        f"dataset={data} env_name=Target-v0 hidden_dims=16 max_steps=400 sampling=prioritized save_dir=run".split()
    )
    assert fork.main([*command, "online_steps=2"]) == 0 and fork.main([*command, "online_steps=5"]) == 0
    assert [row["step"] for row in read_log("run", "eval")] == [400, 402, 405]
    np.testing.assert_allclose(fork.load_policy("run")([0, 0]), [75, -1], rtol=0.3)


def test_a_copy_of_a_script_from_release_0_1_resumes_its_run():
    shutil.copytree(ROOT / "tests/library/runs/format_1", ".", dirs_exist_ok=True)
    Path("ifql.py").write_bytes(gzip.decompress((FORKS / "ifql_0_1.py.gz").read_bytes()))
    options = json.loads(Path("ifql/run.json").read_text())["config"] | dict(online_steps=6)
    process = launch("-c", f"import toys, ifql; assert ifql.FORMAT == 1; ifql.train(ifql.Config(**{options}))")
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    assert [row["step"] for row in read_log("ifql")] == [2, 6, 8]
