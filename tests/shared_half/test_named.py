"""Cameras and vectors together."""

import gymnasium as gym
import jax
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer
from support import SCRIPTS, TINY, columns, load, read_log, rollouts, save, script, transitions

import bc
import iql
from offline_rl.simulators.simulator import Simulator

CAMERAS = TINY | dict(env_name="TwoCameras-v0", encoder="impala_debug")
PARTS = ("state", "top", "wrist")


def observation(arrays, rows):
    return {name: arrays[f"observations/{name}"][rows] for name in PARTS}


def test_frames_stay_bytes_and_are_stored_once_and_only_vectors_are_standardised():
    arrays = rollouts("TwoCameras-v0", 3)
    config, data, _ = load(dataset=save(**arrays), frame_stack=2)
    assert config.encoder == "impala_small" and len(data.train.observations) == 24 + 3
    batch, state = transitions(config, data.scale, data.train), arrays["observations/state"]
    assert batch.observations["top"].dtype == np.uint8 and batch.observations["wrist"].shape == (24, 8, 12, 2)
    np.testing.assert_array_equal(batch.next_observations["top"][..., 3:], arrays["next_observations/top"])
    np.testing.assert_allclose(batch.observations["vectors"][:, 2:], (state - state.mean(0)) / state.std(0), atol=1e-5)

    cropped = iql.random_crop(batch, jax.random.key(0), 1.0).observations
    assert all((cropped[name] != batch.observations[name]).any() for name in ("top", "wrist"))
    np.testing.assert_array_equal(cropped["vectors"], batch.observations["vectors"])


@pytest.mark.parametrize("name", [*SCRIPTS, "bc"])
def test_every_network_of_every_script_has_an_encoder_for_each_camera(name):
    module = script(name)
    config, data, _ = load(module, dataset=save(**rollouts("TwoCameras-v0", 2)), horizon_length=2, **CAMERAS)
    states = module.new_learners.eval_shape(config, data).state
    batch = jax.eval_shape(lambda: module.example_batch(config, data.scale))
    functions = module.partial(module.act, config), module.partial(module.update, config)
    module.contract.check(*functions, states, batch, module.Clock(0, 0, True), config.learns_values)
    encoders = [net.params["encoder"] for net in states if isinstance(net, module.Net)]
    assert encoders and all(len(encoder) == 2 for encoder in encoders)


def test_online_training_resuming_and_the_policy_with_stacks_crops_and_chunks():
    arrays = rollouts("TwoCameras-v0", 3)
    options = CAMERAS | dict(
        dataset=save(**arrays), frame_stack=2, p_aug=0.5, horizon_length=2, image_size=8, max_steps=2
    )
    iql.train(iql.Config(**options, online_steps=5, save_dir="run"))
    run = iql.train(iql.Config(**options, online_steps=14, save_dir="run"))
    assert read_log(run)[-1]["exploration_length"] == 8 and read_log(run, "eval")[-1]["length"] == 8
    assert iql.Checkpoint.read(run).arrays["ring/table/observations/wrist"][0, :5].std() > 10

    policy = iql.load_policy(run)
    batch = policy(observation(arrays, slice(3)))
    first = observation(arrays, 0)
    spelled = {"observation.images.top": first["top"].transpose(2, 0, 1), "observation.state": list(first["state"])}
    for one in first, spelled | {"wrist": first["wrist"], "task": "pick"}:
        policy.reset()
        np.testing.assert_allclose(policy(one), batch[0], atol=1e-6)
    for wrong, message in [
        ({"top": first["top"], "state": first["state"], "wirst": first["wrist"]}, "has no wrist.*Did you mean wirst"),
        (first | {"state": np.zeros(3)}, r"takes state in the shape \(2,\), not \(3,\)"),
        (first | {"top": first["wrist"]}, "takes top in the shape"),
        (first | {"top": first["top"] / 255}, "top: an encoder takes images of whole numbers"),
        (first | {"state": np.zeros((3, 2))}, "equally many rows"),
        (first["top"], "takes a dictionary of state"),
    ]:
        with pytest.raises(iql.InputError, match=message):
            policy(wrong)


def test_image_size_gives_the_data_the_simulator_and_the_policy_the_same_frames():
    config = iql.Config(dataset="data.npz", image_size=6, **CAMERAS)
    simulator = Simulator(iql.open_task(config, True).blueprint)
    live, raw = simulator.reset(0), simulator.raw
    save(**{f"observations/{name}": [x] for name, x in raw.items()}, actions=[[0.0, 0]], rewards=[1], terminals=[1])
    data = load(dataset="data.npz", image_size=6, **CAMERAS)[1]
    given, _ = iql.View.of(config, True).batch(raw, data.scale.mean.shape, data.scale.layout)
    for name in ("top", "wrist"):
        assert live[name].shape[:2] == (6, 6) and live[name].mean() == pytest.approx(raw[name].mean(), abs=4)
        np.testing.assert_array_equal(data.train.observations[name][0], live[name])
        np.testing.assert_array_equal(given[name][0], live[name])


def test_one_camera_alone_is_a_plain_image_and_two_need_no_vector():
    arrays = rollouts("TwoCameras-v0", 2)
    named, plain = (
        save(**arrays),
        {key.removesuffix("/top"): x for key, x in arrays.items() if "/" not in key or "top" in key},
    )
    tables = [load(dataset=named, observation_keys=["top"]), load(dataset=save("plain.npz", **plain))]
    np.testing.assert_array_equal(*(columns(transitions(config, data.scale, data.train)) for config, data, _ in tables))
    run = bc.train(bc.Config(dataset=named, observation_keys=["wrist", "top"], max_steps=1, **CAMERAS))
    assert bc.load_policy(run)(observation(arrays, 0)).shape == (2,)


def test_the_data_and_the_simulator_must_agree_on_the_parts():
    path = save(**rollouts("Beacon-v0", 2))
    with pytest.raises(iql.InputError, match=r"The data has state \(2,\), top .*, but TwoCameras-v0 has .*wrist"):
        load(dataset=path, env_name="TwoCameras-v0")
    assert load(dataset=path, env_name="TwoCameras-v0", observation_keys=["top", "state"])[1].scale.layout.is_split
    with pytest.raises(iql.InputError, match="top holds images: choose an encoder"):
        load(env_name="Beacon-v0", max_steps=0, online_steps=9)


@pytest.mark.filterwarnings("ignore:.*is set to None")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minaris_image_dictionaries_load_as_a_file_does_by_name_and_by_folder(data_format):
    arrays, buffers = rollouts("TwoCameras-v0", 2), []
    for rows in slice(8), slice(8, 16):
        frames = {
            name: np.concatenate([x, arrays[f"next_observations/{name}"][rows][-1:]])
            for name, x in observation(arrays, rows).items()
        }
        steps = dict(actions="actions", rewards="rewards", terminations="terminals", truncations="timeouts")
        buffers.append(EpisodeBuffer(observations=frames, **{key: arrays[name][rows] for key, name in steps.items()}))
    dataset = minari.create_dataset_from_buffers(
        "cameras-v0", buffers, gym.make("TwoCameras-v0"), data_format=data_format
    )
    sources = (
        dict(dataset=save(**arrays), env_name="TwoCameras-v0"),
        dict(env_name="cameras-v0"),
        dict(dataset=dataset.storage.data_path.parent),
    )
    expected, *others = (
        columns(transitions(config, data.scale, data.train)) for config, data, _ in (load(**x) for x in sources)
    )
    for found in others:
        np.testing.assert_array_equal(found, expected)


def test_cloning_needs_both_the_camera_and_the_vector():
    env, rows = gym.make("Beacon-v0").unwrapped, []
    for seed in range(600):
        rows.append((env.reset(seed=seed)[0], np.clip(env.light - env.position, -0.4, 0.4)))
    data = {f"obs/{name}": np.array([row[0][name] for row in rows]) for name in ("top", "state")}
    data |= dict(actions=np.array([row[1] for row in rows]), episode=np.arange(600))
    options = dict(hidden_dims=(32,), batch_size=32, max_steps=600, lr=3e-3, encoder="impala_debug", image_size=8)
    both, camera = (
        read_log(bc.train(bc.Config(**options, observation_keys=keys), data))[-1] for keys in (None, ["top"])
    )
    assert both["validation_action_mse"] < 0.1 and camera["validation_action_mse"] > 0.3
