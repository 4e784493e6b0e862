"""The one place where environments are made, for evaluation, online training, video and data collection."""

import dataclasses
import enum
import importlib
import os
import sys
import types
import warnings
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

RENDERING_HELP = "With no display, MuJoCo needs EGL (apt install libegl1 libgl1-mesa-dri) or MUJOCO_GL=osmesa."


def make_env(env: str | EnvSpec, old_physics: bool = False, **options: Any) -> gym.Env:
    """`gymnasium.make`. OGBench's environments, and others with `old_physics`, step as on MuJoCo 3.2."""
    spec = find_spec(env) if isinstance(env, str) else env
    entry_point = str(spec.entry_point)
    if entry_point.startswith("gymnasium_robotics") or "gymnasium_robotics" in sys.modules:
        repair_robotics()
    is_ogbench = entry_point.startswith("ogbench.")
    if is_ogbench:  # These are harmless, but they read as errors.
        warnings.filterwarnings("ignore", ".*(precision lowered|X11: The DISPLAY)")
    if is_ogbench or old_physics:
        kwargs = spec.kwargs | {"original": entry_point}
        spec = dataclasses.replace(spec, entry_point="offline_rl.simulators.physics:create", kwargs=kwargs)
    made = gym.make(spec, **options)
    return ClosesRenderer(made) if is_ogbench else made


def find_spec(name: str) -> EnvSpec:
    """`module:Name-v0` first imports the module that registers it. A name without a version is its latest."""
    module, _, name = name.rpartition(":")
    if module:
        importlib.import_module(module)
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == name]
    return max(versions, key=lambda spec: spec.version or 0) if versions else gym.spec(name)


def prepare_rendering() -> None:
    """Call this before MuJoCo is imported."""
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")


def repair_robotics() -> None:
    """gymnasium-robotics' Fetch and Kitchen compare joint types with NumPy integers, which MuJoCo's never equal."""
    import mujoco

    from d4rl_gymnasium.robotics import mujoco_utils

    joint_types = enum.IntEnum("mjtJoint", {name: int(x) for name, x in mujoco.mjtJoint.__members__.items()})  # type: ignore[misc]
    mujoco_utils.mujoco = types.SimpleNamespace(**vars(mujoco) | {"mjtJoint": joint_types})


class ClosesRenderer(gym.Wrapper):
    """OGBench leaves its renderer open, which holds memory and prints a traceback at exit."""

    def close(self) -> None:
        for renderer in (vars(self.unwrapped).get(name) for name in ("_renderer", "custom_renderer")):
            if renderer and renderer._gl_context:
                renderer._gl_context.make_current()  # or closing may free another renderer's buffers
                renderer.close()
        super().close()
