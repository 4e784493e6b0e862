"""Several devices, and the paths that only accelerators take, on a CPU."""

import json
import threading

import jax
import jax.extend
import numpy as np
import pytest
from support import ROOT, TINY, arrays_of, assert_same_arrays, launch, load, read_log, rollouts, save, words

import iql
import rebrac
from offline_rl.runs import directory, schedule
from offline_rl.runs.logbook import Logbook

# JAX's device count is fixed at start-up, so this is a process.
PROGRAM = """
import json, sys
import jax, rebrac

def spy(config, learners, data, step):
    print(json.dumps(dict(
        seeds={shard.device.id: shard.data.tolist() for shard in learners.seed.addressable_shards},
        split=all(x.addressable_shards[0].data.shape[0] == 2 for x in jax.tree.leaves(learners)),
        whole=all(x.is_fully_replicated and len(x.devices()) == 2 for x in jax.tree.leaves(data)),
        online=learners.ring is not None,
    )))
    return measure(config, learners, data, step)

measure, rebrac.measure = rebrac.measure, spy
sys.exit(rebrac.main(sys.argv[1:]))
"""


def test_seeds_are_split_over_devices_match_one_device_and_resume_on_it():
    options = TINY | dict(dataset=save(**rollouts("Pendulum-v1", 2)), env_name="Pendulum-v1", max_traj_length=5)
    options |= dict(n_seeds=4, max_steps=10, online_steps=12, online_bc_decay=False, sampling="prioritized")
    process = launch("-c", PROGRAM, *words(options), "save_dir=split", JAX_NUM_CPU_DEVICES="3", PYTHONPATH=str(ROOT))
    together = rebrac.train(rebrac.Config(**options))
    output, errors = process.communicate()
    assert process.returncode == 0, errors

    seen = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    expected = dict(seeds={"0": [0, 1], "1": [2, 3]}, split=True, whole=True)  # 4 seeds: 2 of 3 devices
    assert seen == [expected | dict(online=False), expected | dict(online=True)]
    for kind in ("train", "eval"):
        ours, theirs = ([[x or 0 for x in row.values()] for row in read_log(run, kind)] for run in ("split", together))
        np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=1e-4)
    rebrac.train(rebrac.Config(**options | dict(save_dir="split", online_steps=13)))
    assert [(row["step"], row["seed"]) for row in read_log("split")[-4:]] == [(23, seed) for seed in range(4)]


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def test_an_accelerator_compiles_the_loop_for_two_lengths_at_most(accelerator):
    config, step, calls = iql.Config(max_steps=1234, log_interval=150, eval_interval=410, keep_interval=333), 17, []
    while step < config.max_steps:
        calls += schedule.loop_calls(config, step, step := schedule.block_end(config, step))
    assert {length for _, length in calls} == {1, 100}
    assert [first + i for first, length in calls for i in range(length)] == list(range(17, 1234))


OVERLAPPED = TINY | dict(max_steps=30, log_interval=4, eval_interval=10, max_traj_length=5, n_seeds=2, hidden_dims=(4,))


def test_an_accelerators_path_gives_the_logs_and_weights_of_a_cpus(monkeypatch):
    options = OVERLAPPED | dict(online_steps=6, online_bc_decay=False, utd=2)
    on_cpu = rebrac.train(rebrac.Config(**options))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    overlapped = rebrac.train(rebrac.Config(**options))
    for kind in ("train", "eval"):
        ours, theirs = ([[x or 0 for x in row.values()] for row in read_log(run, kind)] for run in (overlapped, on_cpu))
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)
    for name, x in arrays_of(on_cpu).items():
        np.testing.assert_allclose(arrays_of(overlapped)[name], x, rtol=1e-3, atol=1e-5, err_msg=name)


def test_training_goes_on_during_saves_and_evaluations_and_resumes_exactly(accelerator, monkeypatch):
    whole = iql.train(iql.Config(**OVERLAPPED))
    trained_on, write, training = threading.Event(), directory.write_checkpoint, Logbook.training

    def slow_write(path, header, arrays):  # The first evaluation comes after this save.
        assert header["step"] != 10 or trained_on.wait(60)
        write(path, header, arrays)

    def noted(log, metrics):
        training(log, metrics)
        if log.step == 16:
            trained_on.set()

    def killed(log, step, played):
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(directory, "write_checkpoint", slow_write)
        patch.setattr(Logbook, "training", noted)
        patch.setattr(Logbook, "evaluation", killed)
        iql.train(iql.Config(**OVERLAPPED, save_dir="cut"))
    assert iql.Checkpoint.read("cut").header["step"] == 10 and read_log("cut")[-1]["step"] >= 16
    resumed = iql.train(iql.Config(**OVERLAPPED, save_dir="cut", n_jitted_updates=3))
    assert read_log(resumed) == read_log(whole) and read_log(resumed, "eval") == read_log(whole, "eval")
    assert_same_arrays(arrays_of(resumed), arrays_of(whole))


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def test_float32_on_a_tpu_asks_for_float32_products(monkeypatch):
    config, data, _ = load(dataset=save(**rollouts("Dot-v0", 1)), encoder="impala_debug", **TINY)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")  # The TPU runtime is not started.
    learners = iql.new_learners.eval_shape(config, data)
    program = jax.make_jaxpr(iql.train_offline, static_argnums=(0, 4))(config, learners, data, 0, 2)
    products = [x for x in equations(program.jaxpr) if "precision" in x.params]
    assert {x.primitive.name for x in products} == {"dot_general", "conv_general_dilated"}
    assert {precision for x in products for precision in x.params["precision"]} == {jax.lax.Precision.HIGHEST}
