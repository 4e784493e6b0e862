"""Gives OGBench's and Minari's environments the physics of MuJoCo 3.2, on which their data was recorded."""

from functools import partial
from itertools import product
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv
from gymnasium.envs.registration import load_env_creator

from d4rl_gymnasium.engine import classic_rk4, restore_convex_collisions


def create(original: str, **options: Any) -> gym.Env:
    """An entry point for Gymnasium: what the entry point `original` makes, with the old physics."""
    creator: Any = load_env_creator(original)
    if original.startswith("ogbench.manipspace"):
        return type(creator.__name__, (RobotArm, creator), {})(**options)
    env = creator(**options)
    for part in (env, *vars(env).values()):  # gymnasium-robotics' mazes and kitchen hold their simulator
        if isinstance(part, MujocoEnv):
            restore_body(part)
    return env


def restore_body(env: Any) -> None:
    model = env.model
    model.geom_margin[:] /= 2  # Before 3.5, a contact took the larger of its geoms' margins. Now it takes their sum.
    restore_convex_collisions(model.opt)
    if model.opt.integrator == int(mujoco.mjtIntegrator.mjINT_RK4) and model.nq > model.nv:  # it has a quaternion
        env._step_mujoco_simulation = partial(step_free_body, model, env.data)


def step_free_body(model: mujoco.MjModel, data: mujoco.MjData, ctrl: np.ndarray, n_frames: int) -> None:
    classic_rk4(model, data, ctrl, n_frames)
    mujoco.mj_rnePostConstraint(model, data)  # the contact forces, which Gymnasium's ant observes


class RobotArm:
    """Goes before one of OGBench's manipulation environments among a class's bases. It edits only the model, so a
    step costs what it did.

    Damping. An actuator's damping used to be integrated implicitly even when its force was saturated (until 3.5), or
    spread over two fingers (until 4.2). The Euler integrator treats a joint's damping so, and nothing else. So each
    joint gets its actuator's damping, and a tendon with the opposite damping cancels the force.

    Boxes. Before 3.4, two boxes reported half their depth. The gripper's pads make up for that with softer contacts.
    """

    _arm_jnts: list[Any]
    _gripper_jnts: list[Any]
    _arm_actuator_ids: np.ndarray
    _gripper_actuator_ids: np.ndarray
    _model: mujoco.MjModel

    def build_mjcf_model(self) -> Any:
        scene = super().build_mjcf_model()  # type: ignore[misc]
        for joint in self.driven_joints():
            scene.tendon.add("fixed", name=f"undamp_{joint.name}").add("joint", joint=joint, coef=1)

        geoms = {geom.name: geom for geom in scene.find_all("geom") if geom.name}
        left, right = ([geoms[f"{side}_pad1"], geoms[f"{side}_pad2"]] for side in ("left", "right"))
        cubes = [geom for name, geom in geoms.items() if name.startswith("object_")]
        for pad, box in (*product(left + right, cubes), *product(left, right)):
            scene.contact.add("pair", geom1=pad, geom2=box)
        return scene

    def post_compilation(self) -> None:
        super().post_compilation()  # type: ignore[misc]
        model = self._model
        restore_convex_collisions(model.opt)

        model.opt.integrator = mujoco.mjtIntegrator.mjINT_EULER
        arm = -model.actuator_biasprm[self._arm_actuator_ids, 2]
        finger = -model.actuator_biasprm[self._gripper_actuator_ids[0], 2] / 4  # through a tendon's coefficient of 1/2
        for joint, damping in zip(self.driven_joints(), [*arm, finger, finger], strict=True):
            model.joint(joint.full_identifier).damping[0] += damping
            model.tendon_damping[model.tendon(f"undamp_{joint.name}").id] = -damping

        for pair, geoms in enumerate(np.column_stack([model.pair_geom1, model.pair_geom2])):
            pads = geoms[model.geom_priority[geoms] > 0]  # whose parameters the contact would have had
            model.pair_dim[pair] = model.geom_condim[pads].max()
            model.pair_friction[pair] = model.geom_friction[pads].max(axis=0)[[0, 0, 1, 2, 2]]
            model.pair_solref[pair] = model.geom_solref[pads[0]] * [1, 2**0.5]  # half the stiffness
            model.pair_solimp[pair] = model.geom_solimp[pads[0]] * [1, 1, 2, 1, 1]  # twice the width

    def driven_joints(self) -> list[Any]:
        return self._arm_jnts + [joint for joint in self._gripper_jnts if joint.name.endswith("driver_joint")]
