"""Trains d3rlpy's defaults on a file, and then answers observations with actions, each a line of JSON.

    python d3rlpy_policy.py cql|iql|rebrac DATASET UPDATES SEED

It runs in d3rlpy's own interpreter, so that the panel's simulators score every contestant alike.
"""

import json
import os
import sys

import d3rlpy
import numpy as np


def flat(observations: np.ndarray) -> np.ndarray:
    """Its default image encoder needs 36 pixels a side, so the panel's small images become vectors from 0 to 1."""
    return observations.reshape(len(observations), -1).astype(np.float32) / (255 if observations.ndim == 4 else 1)


def main(algorithm: str, dataset: str, updates: str, seed: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # d3rlpy logs to standard output
    data = np.load(dataset)
    terminals = data["terminals"].astype(bool)
    timeouts = data["timeouts"].astype(bool) & ~terminals
    episodes = d3rlpy.dataset.MDPDataset(
        flat(data["observations"]),
        data["actions"],
        data["rewards"],
        terminals,
        timeouts,
        action_space=d3rlpy.ActionSpace.CONTINUOUS,
    )
    d3rlpy.seed(int(seed))
    config = dict(cql=d3rlpy.algos.CQLConfig, iql=d3rlpy.algos.IQLConfig, rebrac=d3rlpy.algos.ReBRACConfig)[algorithm]
    learner = config(action_scaler=d3rlpy.preprocessing.MinMaxActionScaler()).create()  # Its actors span only ±1.
    silent = dict(logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)
    learner.fit(episodes, n_steps=int(updates), n_steps_per_epoch=int(updates), **silent)
    for line in sys.stdin:
        print(json.dumps(learner.predict(flat(np.array(json.loads(line)))).tolist()), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
