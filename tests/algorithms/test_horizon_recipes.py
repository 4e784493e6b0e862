"""recipe=qc and recipe=qam against their papers' tables."""

import pytest
from support import script
from sweeping.task_sets import TASK_SETS


def config(name, recipe, domain, **options):
    kind = "navigate" if "maze" in domain else "play"
    return script(name).Config(env_name=f"{domain}-{kind}-singletask-task2-v0", recipe=recipe, **options)


@pytest.mark.parametrize(
    ("domain", "sparse", "alphas", "n"),
    [
        ("scene", True, (300, 100, 300), 32),
        ("puzzle-3x3", True, (100, 100, 300), 64),
        ("cube-double", False, (300, 100, 300), 32),
        ("cube-triple", False, (300, 100, 100), 32),
        ("cube-quadruple", False, (300, 100, 100), 32),
    ],
)
def test_qc(domain, sparse, alphas, n):
    variants = [config("fql", "qc", domain, **x) for x in (dict(horizon_length=1), dict(action_chunking=False), {})]
    assert tuple(x.alpha for x in variants) == alphas and [x.num_samples for x in variants] == [4, 4, n]
    assert (variants[2].chunk_length, variants[2].actor_type, variants[2].q_agg) == (5, "one_step", "mean")
    everyone = {name: config(name, "qc", domain) for name in ("fql", "ifql", "iql", "rebrac", "sac")}
    for name, x in everyone.items():
        assert (x.sparse_reward, x.discount, x.hidden_dims, x.batch_size) == (sparse, 0.99, (512,) * 4, 256)
        assert (x.max_steps, x.online_steps) == (0 if name == "sac" else 10**6, 10**6)
        assert x.first_online_update - x.max_steps == (5000 if name == "sac" else 4999)
        assert (x.eval_episodes, x.eval_interval) == (50, 100_000) and "none are published" not in x._origin
        assert x.shard_interval == (1000 if domain == "cube-quadruple" else None)
    assert everyone["iql"].beta == (10 if sparse else 0.3) and everyone["rebrac"].alpha_actor == 0.1
    assert (everyone["sac"].num_target_qs, everyone["sac"].offline_fraction) == (10, 0.5)


@pytest.mark.parametrize(
    ("domain", "alpha", "expectile", "rebrac"),
    [
        ("antmaze-large", 3, 0.9, (0.01, 0)), ("antmaze-giant", 3, 0.8, (0.01, 0)),
        ("humanoidmaze-medium", 30, 0.7, (0.01, 0)), ("humanoidmaze-large", 30, 0.8, (0.01, 0.1)),
        ("scene", 300, 0.9, (0.03, 0)), ("puzzle-3x3", 300, 0.95, (0.1, 0)), ("puzzle-4x4", 1, 0.9, (0.01, 0.2)),
        ("cube-double", 300, 0.9, (0.01, 0)), ("cube-triple", 30, 0.95, (0.01, 0.2)),
        ("cube-quadruple", 100, 0.95, (0.01, 0.2)),
    ],
)  # fmt: skip
def test_qam(domain, alpha, expectile, rebrac):
    fql, ifql, third = everyone = [config(name, "qam", domain) for name in ("fql", "ifql", "rebrac")]
    assert (fql.alpha, ifql.expectile, (third.alpha_actor, third.actor_noise)) == (alpha, expectile, rebrac)
    for x in everyone:
        assert (x.num_qs, x.q_pessimism) == (10, 0 if "humanoid" in domain else 0.5)
        assert (x.chunk_length, x.online_steps) == (1 if "maze" in domain else 5, 500_000)
        assert x.discount == (0.995 if "humanoid" in domain or "giant" in domain else 0.99)
        assert x.sparse_reward == domain.startswith(("scene", "puzzle"))
        assert bool(x.shard_interval) == (domain in ("puzzle-4x4", "cube-quadruple"))


def test_a_task_outside_a_paper_says_so():
    assert "nearest are those of cube-double" in config("fql", "qc", "cube-single")._origin
    assert "none are published" in config("fql", "qc", "antmaze-large")._origin
    own = script("fql").Config(dataset="mine.npz", recipe="qam")
    assert (own.horizon_length, own.num_qs, own.online_steps) == (5, 10, 0)


@pytest.mark.parametrize(("recipe", "count"), [("qc", 25), ("qam", 50)])
def test_sweeps_know_each_papers_tasks(recipe, count):
    origins = {
        name: script("fql").Config(env_name=name, recipe=recipe)._origin for name in TASK_SETS[f"ogbench-{recipe}"]
    }
    assert len(origins) == count and not any("none are published" in origin for origin in origins.values())
