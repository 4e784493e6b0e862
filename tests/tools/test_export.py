"""The exported graph against the loaded policy. Weights are random, since training adds nothing to the comparison."""

import json
import subprocess
import sys
from pathlib import Path

import export
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from cases import random_weights
from exporting.tracing import PureFunction
from onnx import TensorProto, helper
from support import TINY, load, rollouts, save, script

import bc
import iql
from offline_rl.data.frames import resized

CAMERAS = dict(env_name="TwoCameras-v0", encoder="impala_debug")
CASES = {
    "iql": dict(env_name="OddSteering-v0", frame_stack=2, activation="elu"),
    "iql-pixels": dict(env_name="Dot-v0", encoder="impala_debug", frame_stack=3),
    "cql": dict(horizon_length=2, activation="silu"),
    "sac": dict(env_name="Target-v0"),
    "rebrac": dict(CAMERAS, image_size=6),
    "fql": dict(horizon_length=3),
    "fql-best": dict(CAMERAS, actor_type="best_of_n", num_samples=3, flow_steps=2, horizon_length=2, frame_stack=2),
    "ifql": dict(num_samples=4, flow_steps=3, num_qs=3),
    "bc": dict(policy="gaussian"),
    "bc-flow": dict(CAMERAS, policy="flow", flow_steps=3, observation_keys=["top", "wrist"]),
}


def random_policy(module, env_name="Pendulum-v1", **options):
    arrays = rollouts(env_name, 4)
    config, data, _ = load(module, dataset=save(**arrays), env_name=env_name, hidden_dims=(32, 32), **options)
    state = jax.tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), module.new_learners.eval_shape(config, data).state)
    nets = [x and x.replace(params=random_weights(x.params, np.random.default_rng(0))) for x in state]
    raw = {key.partition("/")[2] or "observation": x for key, x in arrays.items() if key.startswith("observations")}
    return module.Policy(config, type(state)(*nets), data.scale, 0), raw


def session_of(module, policy):
    return onnxruntime.InferenceSession(export.build(PureFunction(module, policy), {}).SerializeToString())


@pytest.mark.parametrize("name", CASES)
def test_the_graph_gives_the_policys_actions_at_any_batch_size(name):
    module = script(name.partition("-")[0])
    policy, raw = random_policy(module, **CASES[name])
    config, session, rng = policy.config, session_of(module, policy), np.random.default_rng(0)
    rows = rng.integers(len(next(iter(raw.values()))), size=(config.frame_stack, 5))
    frames = [{key: x[row] for key, x in raw.items()} for row in rows]
    for frame in frames:  # The last call plans, with the whole stack.
        policy.rollout.taken, policy.calls = np.full(5, config.chunk_length), 0
        policy(frame.get("observation", frame))
    expected = policy.rollout.chunks

    feed = {key: np.stack([x[key] for x in frames], 1) if len(frames) > 1 else frames[0][key] for key in raw}
    draws = getattr(config, "num_samples", 1) if name in ("ifql", "fql-best") else 1
    noise = jax.random.normal(module.key_for(np.uint32(0), "act", 1), (draws, 5, expected[0].size))
    feed["noise"] = np.asarray(noise).swapaxes(0, 1).reshape(5, -1)
    assert ("noise" in [x.name for x in session.get_inputs()]) == ("fql" in name or "flow" in name)
    half_range = (policy.scale.high - policy.scale.low) / 2
    assert (expected / half_range).std(axis=0).max() > 0.003
    for n in (1, 5):
        (found,) = session.run(None, {x.name: feed[x.name][:n] for x in session.get_inputs()})
        assert found.shape == (n, *[config.chunk_length] * (config.chunk_length > 1), *half_range.shape)
        np.testing.assert_allclose(found.reshape(expected[:n].shape) / half_range, expected[:n] / half_range, atol=1e-4)


@pytest.mark.parametrize(("shape", "size"), [((48, 64, 3), 10), ((7, 9), 12), ((84, 84, 1), 64)])
def test_the_graph_resizes_any_frame_exactly_as_the_data_was(shape, size):
    graph = export.Graph(None, "frames")
    result = export.resized(graph, "frames", 2 + len(shape), size)
    frames, output = (helper.make_tensor_value_info(name, TensorProto.UINT8, None) for name in ("frames", result))
    body = helper.make_graph(graph.nodes, "resize", [frames], [output], list(graph.constants.values()))
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", export.OPSET)], ir_version=export.IR_VERSION)
    images = np.random.default_rng(0).integers(0, 256, (3, 2, *shape), np.uint8)
    (found,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"frames": images})
    np.testing.assert_array_equal(found, resized(images, len(shape), size))


def test_a_fork_that_draws_in_a_loop_gets_new_noise_in_each_pass(monkeypatch):
    def act(config, state, observations, key, explore):
        def step(i, x):
            return x + 0.1 * jax.random.normal(jax.random.fold_in(key, i), x.shape)

        return jax.lax.fori_loop(0, 3, step, jax.random.uniform(key, (len(observations), 1), maxval=0.2))

    monkeypatch.setattr(iql, "act", act)
    session = session_of(iql, random_policy(iql)[0])
    (action,) = session.run(None, dict(observation=np.zeros((1, 3), "f4"), noise=np.float32([[0, 1, 2, -1]])))
    assert action.item() == pytest.approx(2 * (0.1 + 0.2))


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda x, key: jnp.sort(x)[:, :1], r"operation sort \(.*test_export.py, line"),
        (lambda x, key: x[:, :1] * jax.random.bernoulli(key), "only jax.random.normal and uniform"),
    ],
)
def test_what_cannot_be_exported_is_named(act, message, monkeypatch):
    monkeypatch.setattr(iql, "act", lambda config, state, observations, key, explore: act(observations, key))
    with pytest.raises(iql.InputError, match=message):
        session_of(iql, random_policy(iql)[0])


ALONE = """
import json, sys
sys.modules.update(dict.fromkeys(["jax", "flax", "onnx", "offline_rl"]))  # none can be imported
import numpy, onnxruntime
session = onnxruntime.InferenceSession("robot/policy.onnx")
(actions,) = session.run(None, {"observation": [[0, 1, 0.5]]})
print(json.dumps([session.get_modelmeta().custom_metadata_map, actions.tolist()]))
"""


def test_the_tool_writes_a_file_that_runs_alone_unless_its_check_fails(monkeypatch, capsys):
    run = bc.train(
        bc.Config(dataset=save(**rollouts("Pendulum-v1", 1)), max_steps=30, n_seeds=2, horizon_length=2, **TINY)
    )
    assert export.main([str(run), "out=robot/policy.onnx", "seed=1"]) == 0
    about, actions = json.loads(subprocess.check_output([sys.executable, "-c", ALONE]))
    policy, about = bc.load_policy(run, 1), {name: json.loads(text) for name, text in about.items()}
    np.testing.assert_allclose(actions[0], [policy([0, 1, 0.5]) for _ in range(2)], atol=1e-5)
    assert about["inputs"] == {"observation": dict(dtype="float32", shape=["batch", 3])}
    assert (about["chunk_length"], about["source"]["seed"], about["source"]["step"]) == (2, 1, 30)
    assert export.main([str(run), "out=robot/policy.onnx"]) == 2 and "exists" in capsys.readouterr().err

    monkeypatch.setitem(sys.modules["exporting.translation"].SAME, "tanh", "Sigmoid")
    assert export.main([str(run)]) == 1 and not Path("policy.onnx").exists()
