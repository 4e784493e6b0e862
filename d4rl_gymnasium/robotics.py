"""What is taken from gymnasium-robotics, imported without its notice about the rewards that adroit.py corrects."""

import contextlib
import io
from pathlib import Path

with contextlib.redirect_stderr(io.StringIO()):
    import gymnasium_robotics
    from gymnasium_robotics.envs import adroit_hand
    from gymnasium_robotics.envs.franka_kitchen import kitchen_env
    from gymnasium_robotics.utils import mujoco_utils

ASSETS = Path(gymnasium_robotics.__file__).parent / "envs" / "assets"

__all__ = ["ASSETS", "adroit_hand", "kitchen_env", "mujoco_utils"]
