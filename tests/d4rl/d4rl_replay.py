"""Replays steps recorded in D4RL's own simulator. Run with a folder of recordings, it prints the errors."""

import sys
from pathlib import Path

import mujoco
import numpy as np

import d4rl_gymnasium

RECORDINGS = Path(__file__).parent / "recordings"


def replay(path: Path, **kwargs: object) -> dict[str, np.ndarray]:
    """Per recorded step: the largest observation error, the reward error, and whether termination differs."""
    env = d4rl_gymnasium.make(path.stem, **kwargs).unwrapped
    recording = dict(np.load(path))
    errors = []
    for index in range(len(recording["action"])):
        row = {key: value[index] for key, value in recording.items()}
        env.reset(seed=0)
        if "body_pos" in row:
            env.model.body_pos, env.model.body_quat = row["body_pos"], row["body_quat"]
            env.model.site_pos = row["site_pos"]
        env.set_state(row["qpos"], row["qvel"])
        if "observation" in row:
            env.measured = row["observation"][:30]
        observation, reward, terminated, _, _ = env.step(row["action"])
        expected = row["next_observation"]
        if "next_qpos" in row:  # kitchen's observations are noisy, so compare what they are readings of
            observation[:30], expected[:30] = env.data.qpos, row["next_qpos"]
        errors.append((abs(observation - expected).max(), abs(reward - row["reward"]), terminated != row["terminated"]))
    return dict(zip(["observation", "reward", "terminated"], np.transpose(errors), strict=True))


if __name__ == "__main__":
    print(f"MuJoCo {mujoco.__version__}: steps, observation error (median, 90%, max), reward error, wrong terminations")
    for path in sorted(Path(sys.argv[1] if sys.argv[1:] else RECORDINGS).glob("*.npz")):
        errors = replay(path)
        figures = [*np.quantile(errors["observation"], [0.5, 0.9, 1]), errors["reward"].max()]
        columns = " ".join(f"{figure:8.0e}" for figure in figures)
        print(f"{path.stem:24}{len(errors['reward']):5} {columns} {errors['terminated'].sum():3.0f}")
