"""What the online phase stores, and that frame stacks agree between sampling and acting."""

import imageio.v2 as imageio
import jax
import numpy as np
import pytest
from support import ROOT, TINY, arrays_of, launch, load, outcome, read_log, rollouts, save, transitions

import iql
import sac


def stored(run, module=iql):
    """The first seed's online transitions, oldest first."""
    saved = module.Checkpoint.read(run)
    table = iql.Table(*(saved.arrays[f"ring/table/{name}"][0] for name in iql.Table._fields[:-3]), extras={})
    count, size = saved.arrays["ring/count"][0], saved.arrays["ring/size"][0]
    rows = table.rows[np.arange(count - size, count) % len(table.rows)]
    return transitions(saved.config(module.Config), iql.Scale(**saved.scale), table, rows)


def test_online_rows_get_the_datasets_transforms_and_a_timeout_keeps_its_true_successor():
    data = dict(observations=[0, 4], next_observations=[0, 4], actions=[0, 0], rewards=[0, 4000], terminals=[1, 1])
    options = dict(max_steps=2, online_steps=7, log_interval=2, normalize_reward=True, discount=0.5)
    run = iql.train(iql.Config(dataset=save(**data), env_name="Counter-v0", **options, **TINY))
    batch = stored(run)
    assert (2 * batch.observations[:, 0] + 2).tolist() == [0, 1, 2, 0, 1, 2, 0]  # the data has mean 2 and deviation 2
    assert (2 * batch.next_observations[:, 0] + 2).tolist() == [1, 2, 3, 1, 2, 3, 1]
    assert batch.masks.all() and (batch.rewards == 0.5).all()
    assert batch.returns.tolist() == [0.875, 0.75, 0.5] * 2 + [-np.inf]
    assert batch.has_next_action.tolist() == [1, 1, 0, 1, 1, 0, 0]
    np.testing.assert_array_equal(batch.next_actions[[0, 1, 3, 4]], batch.actions[[1, 2, 4, 5]])
    assert np.abs(batch.actions).max() < 1

    # The exploration columns appear after the first row was written, and stay raw.
    log = read_log(run)
    assert [(row["step"], row["exploration_return"]) for row in log] == [
        (2, None),
        (4, None),
        (6, 6),
        (8, 6),
        (9, None),
    ]
    assert [(row["step"], row["return"]) for row in read_log(run, "eval")] == [(2, 6), (9, 6)]


def test_random_steps_do_not_update_and_then_each_step_makes_utd_updates():
    options = dict(online_steps=10, random_steps=6, utd=3, buffer_size=4, keep_interval=3, max_traj_length=5)
    run = sac.train(sac.Config(env_name="Falling-v0", **options, **TINY))
    arrays, batch = arrays_of(run), stored(run, sac)
    assert arrays["state/critic/opt_state/0/count"] == 12 and arrays["state/actor/opt_state/0/count"] == 4
    assert batch.observations[:, 0].tolist() == [0, 1, 0, 1] and batch.masks.tolist() == [1, 0, 1, 0]
    third, sixth, ninth = (sac.load_policy(run / f"checkpoints/step_{n}.msgpack")([1]) for n in (3, 6, 9))
    assert third == sixth != ninth


def test_an_offline_run_holds_no_buffer_and_an_online_step_copies_none():
    config, data, _ = load(dataset=save(**rollouts("Counter-v0", 2)), env_name="Counter-v0", online_steps=10**6, **TINY)
    learners = iql.new_learners.eval_shape(config, data)
    assert learners.ring is None
    for sampling, horizon in ("uniform", 1), ("prioritized", 1), ("prioritized", 3):
        config = config.model_copy(update=dict(sampling=sampling, horizon_length=horizon, action_chunking=False))
        learners = iql.new_learners.eval_shape(config, data)._replace(ring=iql.new_rings.eval_shape(config, data.scale))
        arguments = (
            config,
            learners,
            data,
            np.zeros((1, 6), np.float32),
            np.zeros((1, 1, 1)),
            10**6,
            iql.devices.Static(1),
        )
        memory = iql.compiled(iql.online_step).lower(*arguments).compile().memory_analysis()
        assert memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes < 10**6


@pytest.mark.parametrize(("length", "sampling"), [(10, "uniform"), (1, "prioritized"), (3, "uniform")])
def test_a_wrapped_ring_never_serves_an_overwritten_frame(length, sampling):
    options = dict(encoder="impala_debug", frame_stack=3, buffer_size=16, sampling=sampling)
    config, data, _ = load(env_name="Dot-v0", max_steps=0, online_steps=100, **options)
    ring = jax.tree.map(lambda x: np.asarray(x)[0], iql.new_rings(config, data.scale))
    ring, store, frame, expected = ring._replace(head=0), jax.jit(iql.Ring.store, static_argnums=2), 0, []
    for step in range(70):  # Every frame is filled with its own number.
        age, ended = step % length, step % length == length - 1
        expected.append([frame - min(back, age) for back in (2, 1, 0)] + [frame + 1])
        step_taken = outcome(0, ended, age, [frame + 1] * 64, [frame + 1 + ended] * 64)
        ring, frame = jax.device_get(store(ring, step_taken, 3, np.float32(1))), frame + 1 + ended

        rows = ring.table.rows[np.arange(ring.count - 16, ring.count) % 16]
        batch = transitions(config, data.scale, ring.table, rows)
        assert batch.observations[-ring.size :, 0, 0].tolist() == [x[:3] for x in expected[-ring.size :]]
        assert batch.next_observations[-ring.size :, 0, 0].tolist() == [x[1:] for x in expected[-ring.size :]]
        assert ring.size == min(step + 1, 16) if length == 10 else ring.size >= min(step + 1, 9)
        assert ring.priorities is None or ring.priorities.sums[-1].sum() == ring.size


def test_the_sampler_and_the_policy_build_the_same_stacks():
    arrays = rollouts("Dot-v0", 2)
    config, data, _ = load(dataset=save(**arrays), encoder="impala_debug", frame_stack=3, **TINY)
    batch = transitions(config, data.scale, data.train)
    shapes = iql.new_learners.eval_shape(config, data).state
    policy = iql.Policy(config, jax.tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), shapes), data.scale, 0)
    for i, observation in enumerate(arrays["observations"]):
        if i % 10 == 0:
            policy.reset()
        policy(observation)
        np.testing.assert_array_equal(data.scale.inputs(policy.rollout.frames)[0], batch.observations[i])
        if i % 10:
            np.testing.assert_array_equal(batch.observations[i], batch.next_observations[i - 1])


@pytest.mark.parametrize("resets", [([0], [2]), (np.array([0, 2]),), ([True, False, True], [])])
def test_a_policy_restarts_the_stacks_of_just_the_rows_that_are_reset(resets, monkeypatch):
    config, data, _ = load(dataset=save(**rollouts("Counter-v0", 2)), frame_stack=2, normalize_state=False)
    monkeypatch.setattr(iql, "policy_actions", lambda config, structure, leaves, frames, calls: frames[:, :1])
    policy = iql.Policy(config, None, data.scale, 0)
    policy(np.full((3, 1), 7))
    for rows in resets:
        policy.reset(rows)
    assert policy(np.zeros((3, 1))).ravel().tolist() == [0, 7, 0]


def test_videos_keep_every_third_frame_and_the_last_and_are_not_scored():
    options = dict(env_name="Dot-v0", encoder="impala_debug", frame_stack=2, p_aug=0.5, max_traj_length=8, utd=2)
    run = sac.train(sac.Config(online_steps=4, random_steps=2, video_episodes=1, save_dir="a #1 é", **options, **TINY))
    with imageio.get_reader(run / "videos/step_4_seed_0_episode_0.mp4") as reader:
        frames = np.array(list(reader.iter_data()))
    assert frames.shape == (4, 32, 32, 3)  # steps 1, 4, 7 and 8
    columns = frames.mean(axis=(1, 3))[:, 2::4].argmax(axis=1)
    assert (np.diff(columns) % 8).tolist() in ([3, 3, 1], [5, 5, 7])
    assert [row["length"] for row in read_log(run, "eval")] == [8]


def test_an_environment_that_cannot_render_is_refused_before_training():
    with pytest.raises(sac.InputError, match="cannot be filmed.*libegl1"):
        sac.train(sac.Config(env_name="Counter-v0", video_episodes=1))


def test_a_bad_step_is_blamed_on_the_environment_and_the_run_resumes(capsys):
    arguments = "env_name=toys:Glitchy-v0 online_steps=12 random_steps=2 hidden_dims=8 eval_episodes=0 save_dir=run"
    assert sac.main(arguments.split()) == 1
    assert "Glitchy-v0 returned the reward nan at step 8 of seed 0" in capsys.readouterr().err
    assert sac.Checkpoint.read("run").header["step"] == 7 and np.isfinite(stored("run", sac).rewards).all()
    assert sac.main(arguments.split()) == 0 and read_log("run")[-1]["step"] == 12


def test_online_training_runs_without_assertions():
    process = launch("-O", ROOT / "sac.py", "online_steps=3", "random_steps=1", "hidden_dims=4", "eval_episodes=0")
    assert "3/3" in process.communicate()[1] and process.returncode == 0


def test_a_run_whose_very_first_online_step_fails_stays_resumable(capsys):
    arguments = ["env_name=toys:Broken-v0", "online_steps=5", "hidden_dims=8", "eval_episodes=0", "save_dir=run"]
    for _ in range(2):
        assert sac.main(arguments) == 1 and "reward nan at step 1 " in capsys.readouterr().err


def test_a_short_sac_run_keeps_its_random_steps_when_it_is_extended():
    options = dict(env_name="Counter-v0", hidden_dims=(8,), eval_episodes=0, save_dir="run")
    sac.train(sac.Config(online_steps=10, **options))
    assert sac.Config(online_steps=30, **options).random_steps == 1
