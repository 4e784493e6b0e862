"""How rows become transitions: successors, masks, next actions, returns, splits and units."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import columns, load, save, transitions

import cql
import iql


def loaded(options=None, **arrays):
    n = len(arrays["observations"])
    arrays = dict(actions=np.linspace(-1, 1, n), rewards=np.ones(n), terminals=np.zeros(n)) | arrays
    config, data, facts = load(
        dataset=save(**arrays), **{"normalize_state": False, "standardize_reward": False} | (options or {})
    )
    return transitions(config, data.scale, data.train), data, facts


def pairs(batch):
    return list(zip(batch.observations[:, 0].tolist(), batch.next_observations[:, 0].tolist(), strict=True))


def test_a_successor_never_comes_from_the_next_episode():
    rows = dict(observations=[0, 1, 10, 11], timeouts=[0, 1, 0, 1])
    stored, derived = loaded(**rows, next_observations=[1, 2, 11, 12])[0], loaded(**rows)[0]
    assert pairs(stored) == [(0, 1), (1, 2), (10, 11), (11, 12)] and stored.masks.tolist() == [1] * 4
    assert pairs(derived) == [(0, 1), (10, 11)] and derived.masks.tolist() == [1] * 2


@pytest.mark.parametrize("terminals", [[0, 0, 1], [0, 1, 1, 1, 0, 1]])
def test_terminal_rows_are_kept(terminals):
    batch = loaded(observations=range(len(terminals)), rewards=terminals, terminals=terminals)[0]
    assert batch.rewards.tolist() == terminals and (1 - batch.masks).tolist() == terminals


def test_the_return_range_counts_whole_episodes_before_any_row_is_dropped():
    rows = dict(observations=range(12), rewards=np.repeat([1, 2, 5], 4), timeouts=[0, 0, 0, 1] * 3)
    batch = loaded(dict(normalize_reward=True), **rows)[0]
    np.testing.assert_allclose(batch.rewards, np.repeat([1, 2, 5], 3) * 1000 / (20 - 4))
    assert loaded(dict(normalize_reward=True, data_size=2), **rows)[1].scale.reward == 1000 / 16


def test_rewards_are_scaled_and_then_shifted():
    batch = loaded(dict(reward_scale=10, reward_bias=-5), observations=[0, 1], rewards=[0, 1], terminals=[0, 1])[0]
    assert batch.rewards.tolist() == [-5, 5]


def test_a_next_action_never_comes_from_the_next_episode():
    rows = dict(observations=range(6), actions=[0.1, 0.2, 0.3, 0.7, 0.8, 0.9], timeouts=[0, 0, 1] * 2)
    batch = loaded(dict(env_name="Counter-v0"), **rows)[0]
    np.testing.assert_allclose(batch.next_actions[:, 0], [0.2, 0.3, 0.8, 0.9])
    assert batch.has_next_action.all()
    assert loaded(**rows, next_observations=[1, 2, 9, 4, 5, 9])[0].has_next_action.tolist() == [1, 1, 0, 1, 1, 0]


def test_actions_are_clipped_to_the_environments_box_and_the_share_is_reported(capsys):
    rows = dict(observations=np.zeros((2, 2)), actions=[[75, -1], [150, -2]], terminals=[1, 1])
    batch, _, facts = loaded(dict(env_name="Target-v0"), **rows)
    np.testing.assert_allclose(batch.actions, [[0.5, -0.5], [1 - 1e-5, -1 + 1e-5]])
    assert facts["clipped_actions"] == 0.25 and "25.00%" in capsys.readouterr().out


def test_columns_that_never_vary_stay_finite():
    observations = np.stack([np.full(50, 0.1), np.arange(50.0)], axis=1)
    batch, data, _ = loaded(dict(normalize_state=True), observations=observations, actions=observations)
    assert not batch.observations[:, 0].any() and not batch.actions[:, 0].any()
    np.testing.assert_allclose([batch.observations[:, 1].mean(), batch.observations[:, 1].std()], [0, 1], atol=1e-6)
    assert data.scale.actions(np.ones((1, 2)))[0, 0].tolist() == [np.float32(0.1), 49]


def test_validation_holds_out_whole_episodes_whatever_the_seed():
    rows = dict(observations=range(100), terminals=np.arange(100) % 5 == 4)
    options = dict(validation_fraction=0.2, normalize_state=True)
    (_, data, facts), (_, other, _) = (loaded(options | dict(seed=seed), **rows) for seed in (0, 1))
    assert (facts["transitions"], facts["episodes"], facts["validation_transitions"]) == (80, 16, 20)
    assert not set(data.train.rows // 5) & set(data.validation.rows // 5)
    assert data.validation.rows.tolist() == other.validation.rows.tolist()
    assert data.scale.mean[0] == pytest.approx(data.train.rows.mean())


def test_all_data_is_used_unless_a_size_is_given():
    n = 1_200_000
    path = save(observations=np.arange(n), actions=np.zeros(n), rewards=np.ones(n), terminals=np.arange(n) % 100 == 99)
    assert load(dataset=path)[2]["transitions"] == n
    facts = load(dataset=path, data_size=250)[2]
    assert (facts["transitions"], facts["episodes"]) == (250, 3)


def test_a_failed_episode_of_a_sparse_task_is_valued_as_failing_forever():
    flags = dict(terminals=[0, 0, 0, 1], timeouts=[0, 1, 0, 0])
    path = save(
        observations=range(4), next_observations=range(1, 5), actions=np.zeros(4), rewards=[0, 0, 0, 1], **flags
    )
    data = load(cql, dataset=path, failure_reward=0, reward_scale=10, reward_bias=-5)[1]
    np.testing.assert_allclose(data.train.returns, [-500, -500, -5 + 0.99 * 5, 5], atol=1e-4)


def test_what_fails_after_a_visit_to_the_goal_is_valued_as_failing_forever():
    goal = np.isin(np.arange(1000), range(400, 410))
    arrays = dict(observations=np.zeros((1000, 29)), actions=np.zeros((1000, 8)), rewards=goal, terminals=goal)
    path = save(**arrays, timeouts=np.arange(1000) == 999)
    returns = load(cql, env_name="antmaze-umaze-v2", dataset=path, recipe="calql")[1].train.returns
    np.testing.assert_allclose(returns[[900, 990, 998, 399, 400]], [-500, -500, -500, -5 + 0.99 * 5, 5], atol=1e-3)


def plain_loop(observations, actions, rewards, terminals, timeouts, successors, stack, discount):
    """The loader's rules, one episode and one row at a time."""
    episodes, result = [[]], []
    for i in range(len(rewards)):
        episodes[-1].append(i)
        jumps = successors is not None and successors[i] != observations[(i + 1) % len(rewards)]
        if terminals[i] or timeouts[i] or jumps:
            episodes.append([])
    for episode in filter(None, episodes):
        kept = [i for i in episode if i != episode[-1] or terminals[i] or successors is not None]
        for i in kept:
            frames = [observations[max(i - back, episode[0])] for back in reversed(range(stack))]
            last = i == episode[-1]
            successor = successors[i] if successors is not None else observations[i if last else i + 1]
            future = sum(discount ** (j - i) * rewards[j] for j in kept if j >= i)
            following = [0, 0] if last else [actions[i + 1], 1]
            result.append(
                [*frames, actions[i], rewards[i], *frames[1:], successor, not terminals[i], *following, future]
            )
    return np.array(result, float)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    flags=st.lists(st.sampled_from([(0, 0)] * 4 + [(1, 0), (0, 1), (1, 1)]), min_size=1, max_size=24),
    stored=st.sampled_from([None, "chained", "unrelated"]),
    stack=st.integers(1, 4),
)
def test_the_loader_agrees_with_a_plain_loop(flags, stored, stack):
    n, rng = len(flags), np.random.default_rng(len(flags))
    observations, actions, rewards = rng.uniform(-0.9, 0.9, (3, n)).astype(np.float32)
    terminals, timeouts = np.array(flags).T
    successors = rng.normal(size=n).astype(np.float32) if stored else None
    if stored == "chained":
        successors = np.where(terminals | timeouts, successors, np.roll(observations, -1))
    expected = plain_loop(observations, actions, rewards, terminals, timeouts, successors, stack, 0.9)

    arrays = dict(observations=observations, actions=actions, rewards=rewards, terminals=terminals, timeouts=timeouts)
    path = save(**arrays, **({"next_observations": successors} if stored else {}))
    options = dict(dataset=path, env_name="Counter-v0", frame_stack=stack, discount=0.9, normalize_state=False)
    options |= dict(reward_scale=1)
    if not len(expected):
        with pytest.raises(iql.InputError, match="no transition"):
            load(**options)
        return
    config, data, _ = load(**options)
    padded = jax.tree.map(lambda x: np.resize(x, (64, *x.shape[1:])), data.train)  # one shape, so one compilation
    batch = transitions(config, data.scale, padded)
    np.testing.assert_allclose(columns(batch)[: len(data.train.rows), :-2], expected, atol=1e-5)
