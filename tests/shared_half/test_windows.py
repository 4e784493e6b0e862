"""n-step windows and chunks against a plain loop over episodes, and how chunks are played."""

import dataclasses

import jax
import numpy as np
import pytest
from support import TINY, arrays_of, assert_same_arrays, load, outcome, read_log, rollouts, save, transitions

import fql
import iql
import sac
from offline_rl.runs.checkpoints import overwrite

RAW = dict(env_name="Counter-v0", normalize_state=False, reward_scale=1, allow_outliers=True, discount=0.5)


def expected(episode, t, h, chunks, stack=1, finished=True):
    """The window from step t of an episode, which is a list of (observation, action, reward, true end), or None."""
    steps = episode[t : t + h]
    k = next((i + 1 for i, step in enumerate(steps) if step[3]), len(steps))
    ended, c = steps[k - 1][3], h if chunks else 1
    if k < h and not ended and (chunks or not finished):
        return None
    following = [step[1] for step in episode[t + k : t + k + c]]
    seen = [step[0] for step in episode] + [episode[-1][0] + 1]
    return dict(
        observations=[seen[max(t - back, 0)] for back in range(stack)][::-1],
        next_observations=[seen[max(t + k - back, 0)] for back in range(stack)][::-1],
        rewards=sum(0.5**i * step[2] for i, step in enumerate(steps[:k])),
        masks=0 if ended else 0.5 ** (k - 1),
        real=[i < len(steps) for i in range(c)],
        actions=[step[1] for step in steps[:c]],
        has_next_action=len(following) == c,
        next_actions=following if len(following) == c else [0] * c,
    )


def random_episodes(seed, n):
    """Observations count up through them all, so that each names its step."""
    rng, episodes, count = np.random.default_rng(seed), [], 0
    for length in rng.integers(1, 9, n):
        ends = np.arange(length) == (length - 1 if rng.random() < 0.5 else -1)
        episodes.append(
            list(
                zip(
                    count + np.arange(length),
                    rng.uniform(-0.9, 0.9, length),
                    rng.normal(size=length),
                    ends,
                    strict=True,
                )
            )
        )
        count += length + 1
    return episodes


def assert_windows(batch, windows, skipped=()):
    assert len(batch.rewards) == len(windows)
    for row, window in enumerate(windows):
        for name in window.keys() - skipped:
            found = np.ravel(getattr(batch, name)[row])[: np.size(window[name])]
            np.testing.assert_allclose(found, window[name], atol=1e-5, err_msg=f"{name} of window {row}")


def saved(episodes):
    observations, actions, rewards, terminals = np.array(sum(episodes, [])).T
    index = np.repeat(range(len(episodes)), [len(episode) for episode in episodes])
    columns = dict(observations=observations, next_observations=observations + 1, actions=actions, rewards=rewards)
    return save(**columns, terminals=terminals, episode_index=index)


@pytest.mark.parametrize(
    ("end", "chunks", "rewards", "masks"),
    [("terminals", True, [3, 4, 4], [0, 0, 0]), ("timeouts", False, [3, 4, 4, 16, 16], [0.25, 0.5, 1, 0.5, 1]),
     ("timeouts", True, [3], [0.25])],
)  # fmt: skip
def test_windows_worked_by_hand(end, chunks, rewards, masks):
    steps = np.arange(5.0)
    seen = steps + 10 * (steps > 2)
    path = save(observations=seen, next_observations=seen + 1, actions=steps / 9, rewards=2**steps, **{end: steps == 2})
    config, data, _ = load(dataset=path, horizon_length=3, action_chunking=chunks, **RAW)
    batch = transitions(config, data.scale, data.train)
    assert batch.rewards.tolist() == rewards and batch.masks.tolist() == masks


@pytest.mark.parametrize(("seed", "h", "chunks", "stack"), [(0, 3, True, 1), (1, 4, False, 3), (2, 5, True, 2)])
def test_a_datasets_windows_match_a_loop_over_its_episodes(seed, h, chunks, stack):
    episodes = random_episodes(seed, 40)
    config, data, _ = load(dataset=saved(episodes), horizon_length=h, action_chunking=chunks, frame_stack=stack, **RAW)
    windows = [expected(episode, t, h, chunks, stack) for episode in episodes for t in range(len(episode))]
    assert_windows(transitions(config, data.scale, data.train), list(filter(None, windows)))


@pytest.mark.parametrize("chunks", [True, False])
def test_no_window_covers_a_dropped_or_held_out_row(chunks):
    episodes = random_episodes(3, 40)
    options = dict(dataset=saved(episodes), data_size=61, validation_fraction=0.3, **RAW)
    (_, single, _), (config, data, _) = load(**options), load(**options, horizon_length=3, action_chunking=chunks)
    for plain, table in zip(single[1:], data[1:], strict=True):
        kept = set(plain.observations[plain.rows, 0])
        parts = [[step for step in episode if step[0] in kept] for episode in episodes]
        assert plain is single.validation or any(0 < len(a) < len(b) for a, b in zip(parts, episodes, strict=True))
        windows = [expected(part, t, 3, chunks) for part in parts for t in range(len(part))]
        batch = transitions(config, data.scale, table)
        assert_windows(batch, list(filter(None, windows)), skipped={"has_next_action", "next_actions"})


def test_a_last_row_without_a_successor_is_in_no_window():
    steps = np.arange(8.0)
    path = save(observations=steps, actions=steps / 9, rewards=np.ones(8), timeouts=steps == 3)
    config, data, _ = load(dataset=path, horizon_length=3, action_chunking=False, **RAW)
    assert transitions(config, data.scale, data.train).next_observations.ravel().tolist() == [3, 3, 3, 7, 7, 7]


def test_a_window_stops_at_a_true_end_though_the_recording_goes_on():
    config, data, _ = load(dataset=saved([[(t, t / 9, 2**t, False) for t in range(5)]]), horizon_length=3, **RAW)
    steps = iql.Steps(None, None, None, terminals=np.array([0, 1, 0, 0, 1], bool), ends=np.arange(5) == 4)
    table = data.train._replace(masks=~steps.terminals, **iql.windows(config, steps, np.arange(5), ""))
    batch = transitions(config, data.scale, table)
    assert batch.rewards.tolist() == [2, 2, 12, 16, 16] and not batch.masks.any()
    assert batch.real.sum(axis=1).tolist() == [3, 3, 3, 2, 1]


def test_filler_is_distributed_as_the_datas_actions_and_says_nothing_of_the_end():
    actions = np.random.default_rng(0).uniform(-0.2, 0.9, 2000)
    path = save(observations=np.zeros(2000), actions=actions, rewards=np.ones(2000), terminals=np.ones(2000))
    config, data, _ = load(dataset=path, horizon_length=3, **RAW)
    chunks = transitions(config, data.scale, data.train, np.random.default_rng(1).integers(2000, size=2000)).actions
    np.testing.assert_allclose(chunks.mean(axis=0), 0.35, atol=0.03)
    np.testing.assert_allclose(np.corrcoef(chunks.T), np.eye(3), atol=0.07)


@pytest.mark.parametrize(("h", "chunks", "sampling"), [(3, True, "prioritized"), (4, False, "uniform")])
def test_a_wrapping_ring_holds_the_newest_whole_windows_and_none_across_its_head(h, chunks, sampling):
    options = dict(horizon_length=h, action_chunking=chunks, sampling=sampling, frame_stack=2, buffer_size=10)
    config, data, _ = load(env_name="Counter-v0", discount=0.5, max_steps=0, online_steps=999, **options)
    ring = jax.tree.map(lambda x: x[0], iql.new_rings(config, data.scale))

    @jax.jit
    def store(ring, action, step):
        return ring.with_action(action).store(step, 2, np.float32(1), iql.completed_windows(config, step))

    earlier = []
    for number, episode in enumerate(random_episodes(h, 30)):
        ring, abandoned = ring.begin_episode(episode[0][0]), number % 7 == 3  # as when a run resumes
        for t, (observation, action, reward, terminal) in enumerate(episode):
            ended = t == len(episode) - 1 and (terminal or not abandoned)
            step = outcome(reward, ended, t, [observation + 1], [observation + 1])._replace(terminated=terminal)
            ring = store(ring, action, step)
            own = list(filter(None, (expected(episode[: t + 1], i, h, chunks, 2, ended) for i in range(t + 1))))
            windows, size = earlier + own, int(ring.size)
            assert ring.count == len(windows) and min(len(windows), 2) <= size <= 10
            assert ring.priorities is None or ring.priorities.total() == size
            rows = np.asarray(ring.table.rows)[np.arange(ring.count - 10, ring.count) % 10]
            batch = jax.tree.map(lambda x, size=size: x[10 - size :], transitions(config, data.scale, ring.table, rows))
            assert_windows(batch, windows[len(windows) - size :])
        earlier += own


def test_each_row_of_a_mixed_batch_comes_from_one_side_of_the_seam():
    path = save(observations=np.zeros(9), actions=np.zeros(9), rewards=np.full(9, 100), timeouts=np.arange(9) == 8)
    options = TINY | RAW | dict(dataset=path, max_steps=0, online_steps=9, horizon_length=2, batch_size=200)
    checkpoint = iql.Checkpoint.read(iql.train(iql.Config(**options)))
    config, data, _ = load(**options)
    shapes = iql.new_learners.eval_shape(config, data)._replace(ring=iql.new_rings.eval_shape(config, data.scale))
    learner = jax.tree.map(lambda x: x[0], overwrite(shapes, checkpoint.everything_for(shapes)))
    batch, _ = jax.jit(iql.sample, static_argnums=0)(config, data, learner, jax.random.key(0))
    assert set(batch.rewards.tolist()) == {150, 3}


# ---- Acting


def numbered(monkeypatch, module):
    """Makes each plan's actions tell the observation that it was made at, and their place in it."""

    def act(config, state, observations, key, explore):
        return (observations[:, -1:] + np.arange(config.chunk_length) / 10) / 100

    monkeypatch.setattr(module, "act", act)
    jax.clear_caches()


def test_exploration_plays_whole_chunks_and_plans_anew_after_random_steps_resets_and_resuming(monkeypatch):
    numbered(monkeypatch, sac)
    options = TINY | dict(env_name="Endless-v0", max_traj_length=7, horizon_length=3, random_steps=2, save_dir="run")
    sac.train(sac.Config(online_steps=11, **options))  # in mid-chunk
    arrays = arrays_of(sac.train(sac.Config(online_steps=15, **options)))
    taken = (100 * arrays["ring/table/actions"][0, :, 0]).round(1).astype(float)
    np.testing.assert_allclose(taken[2:7], [2, 2.1, 2.2, 5, 5.1], atol=1e-5)
    np.testing.assert_allclose(taken[8:12], [0, 0.1, 0.2, 3], atol=1e-5)
    np.testing.assert_allclose(taken[13:17], [0, 0.1, 0.2, 3], atol=1e-5)
    assert arrays["ring/count"] == 5 + 2 + 2


def test_a_policy_plans_once_a_chunk_for_each_row_in_the_environments_units(monkeypatch):
    numbered(monkeypatch, iql)
    config, data, _ = load(env_name="Steering-v0", max_steps=0, online_steps=9, horizon_length=3, frame_stack=2)
    policy, played = iql.Policy(config, None, data.scale, 0), []
    for t in range(7):
        if t == 4:
            policy.reset([1])
        played.append(2 * policy(np.full((2, 1), t))[:, 0])  # Its actions reach 50.
    np.testing.assert_allclose(
        np.transpose(played), [[0, 0.1, 0.2, 3, 3.1, 3.2, 6], [0, 0.1, 0.2, 3, 4, 4.1, 4.2]], atol=1e-5
    )
    assert policy.calls == 4
    policy.reset()
    assert 2 * policy([9]) == pytest.approx(9)


def test_an_evaluation_plans_once_a_chunk_though_its_episodes_end_at_different_times(monkeypatch):
    numbered(monkeypatch, iql)
    config, data, _ = load(env_name="Uneven-v0", max_steps=0, online_steps=9, horizon_length=4, eval_episodes=9)
    task, policy = dataclasses.replace(iql.open_task(config, False), width=3), iql.Policy(config, None, data.scale, 0)
    with iql.Evaluator(config, task) as evaluator, evaluator.playing(0, 0) as episodes:
        results = iql.play(policy, episodes)
    lengths = [int(episode["length"]) for episode in results]
    assert len(results) == 9 and len(set(lengths)) > 3
    for episode, n in zip(results, lengths, strict=True):  # Each step pays its action.
        assert 100 * episode["return"] == pytest.approx(sum(t - t % 4 + t % 4 / 10 for t in range(n)), abs=1e-3)
    assert policy.calls <= sum(-(-n // 4) for n in lengths) / 3 + 3


def test_chunks_train_on_pixels_with_priorities_and_seeds_and_resume_exactly():
    options = TINY | dict(dataset=save(**rollouts("Dot-v0", 3)), env_name="Dot-v0", encoder="impala_debug", p_aug=0.5)
    options |= dict(frame_stack=2, horizon_length=3, sampling="prioritized", n_seeds=2, flow_steps=2, online_steps=12)
    options |= dict(actor_type="best_of_n", num_samples=2, max_steps=6, warmup_steps=5)
    whole = fql.train(fql.Config(**options))
    fql.train(fql.Config(**options | dict(max_steps=4, online_steps=0, save_dir="cut")))
    assert_same_arrays(arrays_of(fql.train(fql.Config(**options, save_dir="cut"))), arrays_of(whole))
    assert arrays_of(whole)["state/flow/opt_state/0/count"].tolist() == [6 + 7] * 2
    assert read_log(whole, "eval")[-1]["length"] == 10 and fql.load_policy(whole)(np.zeros((8, 8, 1))).shape == (1,)


# ---- Rewards and refusals


def test_sparse_rewards_come_after_the_scale_and_bias_offline_and_online():
    path = save(observations=np.zeros(3), actions=np.zeros(3), rewards=[2, 1.9, -5], terminals=np.ones(3))
    options = TINY | dict(dataset=path, env_name="Counter-v0", sparse_reward=True, reward_scale=0.7, reward_bias=-1.4)
    assert load(**options)[1].train.rewards.tolist() == [0, -1, -1]
    for bias, reward in (-1.4, 0), (-9, -1):  # The environment pays 2.
        arrays = arrays_of(iql.train(iql.Config(**options | dict(max_steps=0, online_steps=3, reward_bias=bias))))
        assert arrays["ring/table/rewards"][0, :3].tolist() == [reward] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(sparse_reward=True), "sparse_reward would turn a reward of 2 into -1"),
        (dict(sparse_reward=True, dataset=None, max_steps=0, online_steps=9), "sparse_reward would turn a reward of 2"),
        (dict(sparse_reward=True, normalize_reward=True), "sparse_reward would undo normalize_reward"),
        (dict(horizon_length=4), "data.npz has no episode with the horizon_length=4"),
        (dict(horizon_length=4, dataset=None, max_steps=0, online_steps=9), "cut after 3 steps.*horizon_length=4"),
        (dict(shard_interval=5, sampling="epoch"), "sampling=epoch.*shard_interval"),
        (dict(shard_interval=5, data_size=3), "data_size.*shard_interval"),
        (dict(shard_interval=5, dataset=None, env_name=None), "shard_interval needs a folder"),
    ],
)
def test_what_cannot_work_is_refused_by_name(options, message):
    with pytest.raises(iql.InputError, match=message):
        iql.train(iql.Config(**TINY | dict(dataset=save(**rollouts("Counter-v0", 2)), env_name="Counter-v0") | options))
