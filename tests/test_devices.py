"""Seeds spread over several devices. JAX's device count is fixed at start-up, so these runs are processes."""

import json

import numpy as np
from support import ROOT, TINY, launch, read_log, rollouts, save, words

import rebrac

PROGRAM = """
import json, sys
import jax, rebrac

def spy(config, learners, data):
    loop = rebrac.hot(rebrac.train_offline).lower(config, learners, data, 1).compile().as_text()
    print(json.dumps(dict(
        seeds={shard.device.id: shard.data.tolist() for shard in learners.seed.addressable_shards},
        split=all(x.addressable_shards[0].data.shape[0] == 2 for x in jax.tree.leaves(learners)),
        whole=all(x.is_fully_replicated and len(x.devices()) == 2 for x in jax.tree.leaves(data)),
        gathers="all-gather" in loop,
        online=learners.ring is not None,
    )))
    return measure(config, learners, data)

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
    expected = dict(seeds={"0": [0, 1], "1": [2, 3]}, split=True, whole=True, gathers=False)  # 4 seeds: 2 of 3 devices
    assert seen == [expected | dict(online=False), expected | dict(online=True)]
    for kind in ("train", "eval"):
        ours, theirs = ([[x or 0 for x in row.values()] for row in read_log(run, kind)] for run in ("split", together))
        np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=1e-4)
    rebrac.train(rebrac.Config(**options | dict(save_dir="split", online_steps=13)))
    assert [(row["step"], row["seed"]) for row in read_log("split")[-4:]] == [(23, seed) for seed in range(4)]
