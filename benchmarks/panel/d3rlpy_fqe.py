"""Estimates exported policies' values with d3rlpy's FQE, and prints them as JSON.

    python d3rlpy_fqe.py DATASET UPDATES POLICY.onnx ...

It has its defaults, on data that is standardised as ours is. It runs in d3rlpy's own interpreter.
"""

import json
import sys
from types import SimpleNamespace
from typing import Any

import d3rlpy
import numpy as np
import onnxruntime
import torch


def main(dataset: str, updates: str, *policies: str) -> None:
    data, rng, values = dict(np.load(dataset)), np.random.default_rng(0), []
    mean, std = data["observations"].mean(axis=0), data["observations"].std(axis=0) + 1e-6
    low, high = data["actions"].min(axis=0), data["actions"].max(axis=0)
    observations, terminals = (data["observations"] - mean) / std, data["terminals"]
    starts = observations[np.append(True, data["ends"][:-1])]
    actions, rewards = (
        2 * (data["actions"] - low) / (high - low) - 1,
        data["rewards"] / np.sqrt(np.mean(data["rewards"] ** 2)),
    )
    episodes = d3rlpy.dataset.MDPDataset(
        observations, actions, rewards, terminals, data["ends"] & ~terminals, action_space=d3rlpy.ActionSpace.CONTINUOUS
    )
    alone = onnxruntime.SessionOptions()
    alone.intra_op_num_threads = 1  # or its idle threads would spin while torch works

    for policy in policies:
        session = onnxruntime.InferenceSession(policy, alone)

        def act(x: Any, session: Any = session) -> Any:
            first, *noise = session.get_inputs()
            feed = {first.name: np.asarray(x) * std + mean}
            feed |= {each.name: rng.standard_normal((len(x), each.shape[1]), np.float32) for each in noise}
            return torch.from_numpy(2 * (session.run(None, feed)[0] - low) / (high - low) - 1)

        d3rlpy.seed(0)
        algo: Any = SimpleNamespace(impl=SimpleNamespace(predict_best_action=act))
        fqe = d3rlpy.ope.FQE(algo, d3rlpy.ope.FQEConfig())
        silent = dict(logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)
        fqe.fit(episodes, n_steps=int(updates), n_steps_per_epoch=int(updates), **silent)
        values.append(float(fqe.predict_value(starts, act(starts).numpy()).mean()))
    print(json.dumps(values))


if __name__ == "__main__":
    main(*sys.argv[1:])
