"""Resolved options against the published tables, which are typed in again here by row."""

import math
import re
from typing import get_args

import pytest

import cql
import fql
import ifql
import iql
import rebrac
import sac
from d4rl_gymnasium import TASKS

MODULES = [cql, fql, ifql, iql, rebrac, sac]
each_module = pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
WIDE, MILLION = (512,) * 4, 1_000_000
RAW = dict(reward_scale=1, reward_bias=0, normalize_reward=False)
OWN_FILE = dict(dataset="x.npz", env_name="Pendulum-v1")


def assert_has(config, **expected):
    assert {name: getattr(config, name) for name in expected} == expected


def assert_only_changes(config, **changes):
    """The task changes these options of the recipe, and no others."""
    plain = type(config)(**OWN_FILE, recipe=config.recipe, normalize_state=False, **RAW).model_dump()
    for name in ("env_name", "dataset", "eval_interval"):
        del plain[name]
    assert_has(config, **plain | changes)


def is_borrowed(config):
    return "none are published for this task; the nearest" in config._origin


def recipes(module):
    return get_args(module.AlgoConfig.model_fields["recipe"].annotation)


# ---- Recipes ---------------------------------------------------------------------------------------------------------

IQL = dict(
    actor_layer_norm=False, actor_dropout=0, max_weight=100, actor_loss="awr", actor_lr=3e-4, critic_lr=3e-4,
    value_lr=3e-4, tau=0.005,
)  # fmt: skip
FLOW = dict(flow_steps=10, lr=3e-4, tau=0.005, hidden_dims=WIDE, layer_norm=True, actor_layer_norm=False)
REBRAC = dict(
    layer_norm=True, actor_layer_norm=False, alpha_actor=0.1, alpha_critic=0.01, normalize_q_loss=True,
    actor_noise=0.2, actor_noise_clip=0.5, actor_freq=2, tanh_squash=True, critic_lr=None, tau=0.005, bc_floor=0,
    actor_fc_scale=0.01,
)  # fmt: skip
SAC = dict(
    lr=3e-4, tau=0.005, init_temperature=1, target_entropy=None, target_entropy_multiplier=0.5, actor_q_agg="mean",
    q_agg="min", num_target_qs=2, state_dependent_std=True, tanh_squash=True, actor_layer_norm=False, max_steps=0,
    online_steps=MILLION,
)  # fmt: skip
NARROW_SAC = dict(SAC, activation="relu", actor_fc_scale=1, log_std_min=-20, backup_entropy=True)
CQL = dict(
    qf_lr=3e-4, cql_min_q_weight=5, cql_lagrange=False, cql_target_action_gap=1, backup_entropy=False, bc_steps=0,
    td_loss="l2", cql_n_actions=10, cql_importance_sample=True, cql_temp=1, cql_clip_diff_min=-math.inf,
    cql_clip_diff_max=math.inf, use_cql=True, use_automatic_entropy_tuning=True, alpha_multiplier=1,
    target_entropy=None, soft_target_update_rate=0.005, optimizer_type="adam", activation="relu", weight_decay=0,
    policy_log_std_multiplier=1, policy_log_std_offset=-1, cql_min_q_weight_online=None, failure_reward=None,
)  # fmt: skip
RECIPES = {
    (iql, "original"): dict(
        IQL, activation="relu", layer_norm=False, init="orthogonal", tanh_mean=True, const_std=False, expectile=0.7,
        beta=3, advantage_critic="target", opt_decay_schedule=True,
    ),
    (iql, "fql"): dict(
        IQL, hidden_dims=WIDE, activation="gelu", layer_norm=True, init="glorot", tanh_mean=False, const_std=True,
        expectile=0.9, beta=10, advantage_critic="online", opt_decay_schedule=False,
    ),
    (ifql, "fql"): dict(FLOW, expectile=0.9, num_samples=32),
    (fql, "fql"): dict(FLOW, alpha=10, q_agg="mean", normalize_q_loss=False, actor_type="one_step", num_samples=32),
    (rebrac, "original"): dict(
        REBRAC, hidden_dims=(256,) * 3, activation="relu", init="fanin", lr=1e-3, batch_size=1024, explore_noise=0.03,
        explore_clip=None, online_bc_decay=True, offline_fraction=0.5,
    ),
    (rebrac, "fql"): dict(
        REBRAC, hidden_dims=WIDE, activation="gelu", init="glorot", lr=3e-4, explore_noise=0.2, explore_clip=0.5,
        online_bc_decay=False,
    ),
    (sac, "sac"): dict(NARROW_SAC, layer_norm=False, num_qs=2, offline_fraction=0, random_steps=10_000),
    (sac, "rlpd"): dict(NARROW_SAC, layer_norm="pre", num_qs=10, utd=20, offline_fraction=0.5, random_steps=5000),
    (sac, "rlpd_fql"): dict(
        SAC, hidden_dims=WIDE, activation="gelu", layer_norm=True, actor_fc_scale=0.01, log_std_min=-5, num_qs=2,
        backup_entropy=False, offline_fraction=0.5,
    ),
    (cql, "jaxcql"): dict(CQL, orthogonal_init=False, policy_lr=3e-4, cql_max_target_backup=False, calibrate=False),
    (cql, "calql"): dict(
        CQL, orthogonal_init=True, policy_lr=1e-4, cql_max_target_backup=True, calibrate=True, offline_fraction=0.5
    ),
}  # fmt: skip


@pytest.mark.parametrize(("module", "recipe"), RECIPES, ids=lambda x: getattr(x, "__name__", x))
def test_recipes(module, recipe):
    shared = dict(RAW, hidden_dims=(256, 256), actor_hidden_dims=None, batch_size=256, discount=0.99, utd=1)
    shared |= dict(max_steps=MILLION, online_steps=0, offline_fraction=None, random_steps=0, data_size=None)
    shared |= dict(horizon_length=1, sparse_reward=False, warmup_steps=0, num_qs=2, q_pessimism=None)
    assert set(module.AlgoConfig.model_fields) - set(shared | RECIPES[module, recipe]) == {"recipe"}
    assert_has(module.Config(**OWN_FILE, recipe=recipe), **shared | RECIPES[module, recipe])


@pytest.mark.parametrize(
    ("module", "task", "recipe"),
    [
        *((module, OWN_FILE, "tuned") for module in (cql, fql, ifql, iql, rebrac)),
        (iql, dict(env_name="mujoco/hopper/medium-v0"), "tuned"),
        (iql, dict(env_name="Hopper-v5", max_steps=0, online_steps=5), "original"),
        (sac, OWN_FILE, "rlpd"),
        (sac, dict(env_name="HalfCheetah-v5"), "sac"),
        (sac, {}, "sac"),
    ],
)
def test_default_recipes(module, task, recipe):
    assert module.Config(**task).recipe == recipe


# ---- OGBench ---------------------------------------------------------------------------------------------------------

OGBENCH = {  # discount, FQL's alpha and q_agg, IQL's beta, ReBRAC's two betas, IFQL's N
    "antmaze-large-navigate": (0.99, 10, "min", 10, 0.003, 0.01, 32),
    "antmaze-giant-navigate": (0.995, 10, "min", 10, 0.003, 0.01, 32),
    "humanoidmaze-medium-navigate": (0.995, 30, "mean", 10, 0.01, 0.01, 32),
    "humanoidmaze-large-navigate": (0.995, 30, "mean", 10, 0.01, 0.01, 32),
    "antsoccer-arena-navigate": (0.995, 10, "mean", 1, 0.01, 0.01, 64),
    "cube-single-play": (0.99, 300, "mean", 1, 1, 0, 32),
    "cube-double-play": (0.99, 300, "mean", 0.3, 0.1, 0, 32),
    "cube-triple-play": (0.995, 300, "mean", 10, 0.03, 0, 32),
    "scene-play": (0.99, 300, "mean", 10, 0.1, 0.01, 32),
    "puzzle-3x3-play": (0.99, 1000, "mean", 10, 0.3, 0.01, 32),
    "puzzle-4x4-play": (0.99, 1000, "mean", 3, 0.3, 0.01, 32),
    "visual-cube-single-play": (0.99, 300, "mean", 1, 1, 0, 32),
    "visual-cube-double-play": (0.99, 100, "mean", 0.3, 0.1, 0, 32),
    "visual-scene-play": (0.99, 100, "mean", 10, 0.1, 0.01, 32),
    "visual-puzzle-3x3-play": (0.99, 300, "mean", 10, 0.3, 0.01, 32),
    "visual-puzzle-4x4-play": (0.99, 300, "mean", 3, 0.3, 0.01, 32),
}
FINE_TUNING = {  # FQL's alpha, and Cal-QL's options
    "humanoidmaze-medium-navigate": (100, dict(cql_lagrange=True, cql_target_action_gap=0.8, hidden_dims=WIDE)),
    "antsoccer-arena-navigate": (30, dict(cql_lagrange=True, cql_target_action_gap=0.2, hidden_dims=WIDE)),
    "cube-double-play": (300, dict(cql_lagrange=False, cql_min_q_weight=0.01, hidden_dims=(256,) * 4)),
    "scene-play": (300, dict(cql_lagrange=False, cql_min_q_weight=0.01, hidden_dims=(256,) * 4)),
    "puzzle-4x4-play": (1000, dict(cql_lagrange=False, cql_min_q_weight=0.003, hidden_dims=(256,) * 4)),
}


@pytest.mark.parametrize("env", OGBENCH)
def test_ogbench(env):
    discount, alpha, q_agg, beta, beta_a, beta_c, samples = OGBENCH[env]
    common = dict(discount=discount, eval_episodes=50, eval_interval=100_000)
    if env.startswith("visual"):
        common |= dict(max_steps=500_000, encoder="impala_small", frame_stack=3, p_aug=0.5)
    rows = {
        fql: dict(recipe="fql", alpha=alpha, q_agg=q_agg),
        iql: dict(recipe="fql", beta=beta, hidden_dims=(256,) * 4 if re.match("cube|scene|puzzle", env) else WIDE),
        rebrac: dict(recipe="fql", alpha_actor=beta_a, alpha_critic=beta_c),
        ifql: dict(recipe="fql", num_samples=samples),
        sac: dict(recipe="rlpd_fql", q_agg="mean", max_steps=0),
    }
    for module, row in rows.items():
        for suffix in ("", "-task1", "-task5"):
            config = module.Config(env_name=f"{env}-singletask{suffix}-v0")
            assert_only_changes(config, **common | row)
            assert module is sac or not is_borrowed(config)


@pytest.mark.parametrize("env", FINE_TUNING)
def test_ogbench_fine_tuning(env):
    (alpha, calql), name = FINE_TUNING[env], f"{env}-singletask-v0"
    for module in (fql, ifql, iql, rebrac):
        changes = dict(online_steps=MILLION) | (dict(alpha=alpha) if module is fql else {})
        expected = module.Config(env_name=name).model_dump() | changes
        assert_has(module.Config(env_name=name, online_steps=MILLION), **expected)
    for recipe in ("calql", "jaxcql"):
        config = cql.Config(env_name=name, recipe=recipe, online_steps=MILLION)
        assert_has(config, **calql, reward_scale=10, reward_bias=0, offline_fraction=0.5, cql_max_target_backup=True)
        assert_has(config, discount=OGBENCH[env][0], calibrate=recipe == "calql", max_steps=MILLION)
        assert ("untuned for plain CQL" in config._origin) == (recipe == "jaxcql")
        assert not is_borrowed(config)


# ---- D4RL ------------------------------------------------------------------------------------------------------------

QUALITIES = ["random", "medium", "expert", "medium-expert", "medium-replay", "full-replay"]
MAZES = ["umaze", "umaze-diverse", "medium-play", "medium-diverse", "large-play", "large-diverse"]
SOURCES = ["human", "cloned", "expert"]


def table(columns, version, **rows):
    return {f"{row}-{column}-{version}": x for row in rows for column, x in zip(columns, rows[row], strict=True)}


LOCOMOTION = table(  # ReBRAC's two betas
    QUALITIES,
    "v2",
    halfcheetah=[(0.001, 0.1), (0.001, 0.01), (0.01, 0.01), (0.01, 0.1), (0.01, 0.001), (0.001, 0.1)],
    hopper=[(0.001, 0.01), (0.01, 0.01), (0.1, 0.1), (0.1, 0.01), (0.05, 0.5), (0.01, 0.01)],
    walker2d=[(0.01, 0), (0.05, 0.1), (0.01, 0.5), (0.01, 0.01), (0.05, 0.01), (0.01, 0.01)],
)
ANTMAZE = table(  # ReBRAC's two betas, FQL's alpha
    MAZES,
    "v2",
    antmaze=[
        (0.003, 0.002, 10), (0.003, 0.001, 10), (0.001, 0.0005, 10), (0.001, 0, 10), (0.002, 0.001, 3),
        (0.002, 0.002, 3),
    ],
)  # fmt: skip
ADROIT = table(  # ReBRAC's two betas, FQL's alpha, IFQL's N
    SOURCES,
    "v1",
    pen=[(0.1, 0.5, 10000, 32), (0.05, 0.5, 10000, 32), (0.01, 0.01, 3000, 32)],
    door=[(0.1, 0.1, 30000, 32), (0.01, 0.1, 30000, 128), (0.05, 0.01, 30000, 32)],
    hammer=[(0.01, 0.5, 30000, 32), (0.1, 0.5, 10000, 32), (0.01, 0.01, 30000, 32)],
    relocate=[(0.1, 0.01, 10000, 128), (0.1, 0.01, 30000, 32), (0.05, 0.01, 30000, 32)],
)
CORL = dict(hidden_dims=(256,) * 3, orthogonal_init=True, normalize_state=True, state_std_offset=1e-3)
FQL_PAPER = dict(max_steps=500_000, eval_episodes=50, eval_interval=100_000)


def assert_published(module, name, recipe, **changes):
    config = module.Config(env_name=name)
    assert_only_changes(config, recipe=recipe, **changes)
    assert "none are published" not in config._origin


@pytest.mark.parametrize("name", LOCOMOTION)
def test_locomotion(name):
    assert_published(iql, name, "original", normalize_reward=True)
    assert_published(rebrac, name, "original", alpha_actor=LOCOMOTION[name][0], alpha_critic=LOCOMOTION[name][1])
    scaled = name == "hopper-medium-v2"
    assert_published(cql, name, "jaxcql", **CORL, cql_min_q_weight=10, policy_lr=3e-5, normalize_reward=scaled)
    assert_published(sac, name, "rlpd", online_steps=250_000)


@pytest.mark.parametrize("name", ANTMAZE)
def test_antmaze(name):
    beta_a, beta_c, alpha = ANTMAZE[name]
    assert_published(iql, name, "original", expectile=0.9, beta=10, reward_bias=-1, eval_episodes=100)
    rates = dict(lr=3e-4, critic_lr=5e-5, batch_size=256, discount=0.999, reward_scale=100, eval_episodes=100)
    assert_published(rebrac, name, "original", **rates, alpha_actor=beta_a, alpha_critic=beta_c)
    assert_published(fql, name, "fql", **FQL_PAPER, alpha=alpha, reward_bias=-1)
    assert_published(ifql, name, "fql", **FQL_PAPER, reward_bias=-1)
    for module in (fql, ifql):
        expected = module.Config(env_name=name).model_dump() | dict(max_steps=MILLION, online_steps=MILLION)
        assert_has(module.Config(env_name=name, online_steps=MILLION), **expected)

    rlpd = dict(hidden_dims=(256,) * 3, num_target_qs=1, backup_entropy=False, online_steps=300_000)
    assert_published(sac, name, "rlpd", **rlpd, reward_bias=-1, eval_episodes=100)
    assert_only_changes(sac.Config(env_name=name, recipe="rlpd_fql"), q_agg="mean", reward_bias=-1, eval_episodes=50)

    both = dict(cql_lagrange=True, cql_target_action_gap=0.8, cql_max_target_backup=True, policy_lr=1e-4)
    both |= dict(orthogonal_init=True, reward_scale=10, reward_bias=-5, failure_reward=0, eval_episodes=100)
    corl = dict(hidden_dims=(256,) * 5, actor_hidden_dims=(256,) * 3, cql_clip_diff_min=-200)
    assert_published(cql, name, "jaxcql", **both, **corl)
    calql = cql.Config(env_name=name, recipe="calql")
    assert_only_changes(calql, **both, hidden_dims=(256,) * 4, actor_hidden_dims=(256,) * 2)


@pytest.mark.parametrize("name", ADROIT)
def test_adroit(name):
    beta_a, beta_c, alpha, samples = ADROIT[name]
    assert_published(iql, name, "original", beta=0.5, actor_dropout=0.1)
    assert_published(rebrac, name, "original", lr=3e-4, batch_size=256, alpha_actor=beta_a, alpha_critic=beta_c)
    assert_published(fql, name, "fql", **FQL_PAPER, alpha=alpha, q_agg="min")
    assert_published(ifql, name, "fql", **FQL_PAPER, num_samples=samples)
    assert_published(cql, name, "jaxcql", **CORL, cql_min_q_weight=1, policy_lr=1e-4)
    assert_published(sac, name, "rlpd_fql", q_agg="min", eval_episodes=50)


@pytest.mark.parametrize(("env", "alpha"), [("pen", 1000), ("door", 1000), ("hammer", 1000), ("relocate", 10000)])
def test_adroit_fine_tuning(env, alpha):
    task = dict(env_name=f"{env}-cloned-v1", online_steps=MILLION)
    assert_has(fql.Config(**task), alpha=alpha, q_agg="min", max_steps=MILLION, offline_fraction=None)
    assert_has(ifql.Config(**task), num_samples=128, max_steps=MILLION, offline_fraction=None)
    assert_has(iql.Config(**task), opt_decay_schedule=False, beta=0.5)
    assert_has(rebrac.Config(**task), alpha_actor=ADROIT[task["env_name"]][0], offline_fraction=0.5)


@pytest.mark.parametrize("recipe", ["jaxcql", "calql"])
def test_cql_adroit_fine_tuning(recipe):
    config = cql.Config(env_name="pen-cloned-v1", online_steps=MILLION, recipe=recipe)
    assert_has(config, **RAW, cql_min_q_weight=1, cql_lagrange=False, cql_max_target_backup=True, policy_lr=1e-4)
    assert_has(config, hidden_dims=(256,) * 3, cql_clip_diff_min=-200, normalize_state=False)


@pytest.mark.parametrize("name", ["maze2d-umaze-v1", "maze2d-medium-v1", "maze2d-large-v1"])
def test_maze2d(name):
    assert_published(iql, name, "original", normalize_state=True, state_std_offset=1e-3)
    assert_published(rebrac, name, "original", lr=3e-4, batch_size=256, alpha_actor=0.003, alpha_critic=0.001)
    lagrange = dict(cql_lagrange=True, cql_target_action_gap=5)
    assert_published(cql, name, "jaxcql", **CORL, **lagrange, cql_min_q_weight=10, policy_lr=3e-5)


def test_kitchen():
    assert_published(iql, "kitchen-mixed-v0", "original", beta=0.5, actor_dropout=0.1)


@pytest.mark.parametrize("module", [iql, rebrac])
def test_the_fql_recipe_on_antmaze_takes_its_own_reward_and_not_the_other_recipes_row(module):
    config = module.Config(env_name="antmaze-large-play-v2", recipe="fql")
    assert_has(config, reward_bias=-1, reward_scale=1, discount=0.99, hidden_dims=WIDE)
    assert "none are published" in config._origin


@each_module
def test_every_d4rl_name_resolves_under_every_recipe(module):
    for name in TASKS:
        assert module.identify(name, None).benchmark == "d4rl"
        for recipe in recipes(module):
            for phase in ({}, dict(online_steps=5)):
                assert module.Config(env_name=name, recipe=recipe, **phase)._origin.startswith(f"recipe {recipe}; ")


# ---- Tasks without settings, and precedence --------------------------------------------------------------------------


@each_module
@pytest.mark.parametrize(
    ("env", "nearest"),
    [
        ("pointmaze-medium-navigate", "antmaze-large-navigate"),
        ("antmaze-teleport-navigate", "antmaze-large-navigate"),
        ("antmaze-large-stitch", "antmaze-large-navigate"),
        ("humanoidmaze-giant-navigate", "humanoidmaze-large-navigate"),
        ("antsoccer-medium-navigate", "antsoccer-arena-navigate"),
        ("cube-double-noisy", "cube-double-play"),
        ("puzzle-4x6-play", "puzzle-4x4-play"),
    ],
)
def test_other_ogbench_tasks_borrow_and_say_so(module, env, nearest):
    config, lender = (module.Config(env_name=f"{name}-singletask-v0") for name in (env, nearest))
    assert_has(config, **lender.model_dump(exclude={"env_name"}))
    assert is_borrowed(config)


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("hopper-medium-v2", [fql, ifql]),
        ("ant-medium-v2", [fql, ifql, iql, rebrac, cql]),
        ("maze2d-large-v1", [fql, ifql, sac]),
        ("kitchen-mixed-v0", [fql, ifql, rebrac, cql, sac]),
        ("cube-single-play-singletask-v0", [cql]),
        ("antmaze-large-navigate-singletask-v0", [cql]),
        ("visual-antmaze-large-navigate-singletask-v0", MODULES),
    ],
)
def test_borrowed_settings_are_announced(name, modules):
    assert [module.__name__ for module in modules if not is_borrowed(module.Config(env_name=name))] == []


@pytest.mark.parametrize(
    ("module", "option"),
    [(cql, "cql_min_q_weight"), (fql, "alpha"), (ifql, "num_samples"), (iql, "beta"), (rebrac, "alpha_actor")],
)
def test_own_data_is_told_what_to_tune(module, option):
    for task in (OWN_FILE, dict(dataset="x.npz"), dict(env_name="mujoco/hopper/medium-v0")):
        assert f"tune {option} first" in module.Config(**task)._origin


@each_module
@pytest.mark.parametrize("name", ["D4RL/pen/human-v2", "open-door-v0", "my/antmaze-umaze-v2", "hopper-medium-v2-mine"])
def test_a_familiar_substring_does_not_select_a_family(module, name):
    expected = module.Config(**OWN_FILE).model_dump(exclude={"env_name", "dataset"})
    assert_has(module.Config(env_name=name), **expected)


@each_module
def test_a_local_copy_keeps_its_tasks_settings(module):
    for name in ("door-human-v1", "scene-play-singletask-v0"):
        expected = module.Config(env_name=name).model_dump(exclude={"dataset"})
        assert_has(module.Config(env_name=name, dataset="x.hdf5"), **expected)


@each_module
def test_the_built_in_task_has_settings_that_own_files_do_not_inherit(module):
    assert "built-in" in module.Config()._origin and "built-in" not in module.Config(**OWN_FILE)._origin
    assert module.Config().hidden_dims != module.Config(**OWN_FILE).hidden_dims
    assert module.Config(env_name="Pendulum-v1").model_dump() == module.Config().model_dump()


def test_given_options_beat_the_task_even_when_they_equal_a_default():
    config = iql.Config(env_name="antmaze-large-play-v2", beta=3, reward_bias=0, eval_episodes=10)
    assert_has(config, beta=3, reward_bias=0, eval_episodes=10, expectile=0.9)
    assert "expectile=0.9" in config._origin and "beta" not in config._origin
    assert_has(rebrac.Config(env_name="antmaze-umaze-v2", critic_lr=None, discount=0.99), critic_lr=None, discount=0.99)
    assert_has(fql.Config(env_name="visual-scene-play-singletask-v0", p_aug=0, max_steps=7), p_aug=0, max_steps=7)
    assert_has(cql.Config(**OWN_FILE, recipe="calql", calibrate=False), calibrate=False, orthogonal_init=True)


def test_iql_expectile_and_target_rate_are_separate():
    assert_has(iql.Config(**OWN_FILE, recipe="original", tau=0.1), tau=0.1, expectile=0.7)
    assert_has(iql.Config(**OWN_FILE, recipe="original", expectile=0.8), tau=0.005, expectile=0.8)


def test_hidden_dims_clears_a_published_actor_size():
    def sizes(**given):
        config = cql.Config(env_name="antmaze-large-play-v2", **given)
        return config.hidden_dims, config.actor_dims

    assert sizes(hidden_dims=(8, 8)) == ((8, 8), (8, 8))
    assert sizes(hidden_dims=(8, 8), actor_hidden_dims=(4,)) == ((8, 8), (4,))
    assert sizes(actor_hidden_dims=(4,)) == ((256,) * 5, (4,))


def test_sac_trains_offline_when_asked():
    assert_has(sac.Config(dataset="x.npz", max_steps=100), max_steps=100, online_steps=0)
    assert_has(sac.Config(env_name="hopper-medium-v2", max_steps=100, online_steps=7), max_steps=100, online_steps=7)


@pytest.mark.parametrize(
    ("module", "given", "option"),
    [
        (iql, dict(opt_decay_schedule=True, online_steps=5), "opt_decay_schedule"),
        (sac, dict(num_qs=2, num_target_qs=3), "num_target_qs"),
        (cql, dict(cql_clip_diff_min=1, cql_clip_diff_max=0), "cql_clip_diff_min"),
        (cql, dict(cql_clip_diff_min=math.nan), "cql_clip_diff_min"),
    ],
)
def test_contradictory_options_are_refused(module, given, option):
    with pytest.raises(module.InputError, match=option):
        module.Config(**OWN_FILE, **given)


def test_a_short_sac_run_is_not_all_random_steps():
    assert sac.Config(env_name="Hopper-v5", online_steps=5000).random_steps == 500
    assert sac.Config(env_name="Hopper-v5", online_steps=50_000).random_steps == 10_000
    assert sac.Config(env_name="Hopper-v5", online_steps=5000, random_steps=5000).random_steps == 5000


@pytest.mark.parametrize("recipe", ["tuned", "original"])
def test_rebrac_on_images_takes_the_authors_pixel_set_up(recipe):
    config = rebrac.Config(**OWN_FILE, recipe=recipe, encoder="impala_small")
    assert_has(config, actor_layer_norm=True, lr=3e-4, batch_size=256)
