"""Undoes what MuJoCo has changed since D4RL's data was recorded, for any model."""

import mujoco
import numpy as np

RK4_WEIGHTS = np.array([1, 2, 2, 1]) / 6


def restore_contacts(spec: mujoco.MjSpec) -> None:
    """Before 3.5, a contact took the larger of its geoms' margins. Now it takes their sum."""
    solid = [geom for geom in spec.geoms if geom.contype or geom.conaffinity]
    margin = max(geom.margin for geom in solid) / 2
    spec.default.geom.margin = margin  # for walls that are added later
    for geom in solid:
        geom.margin = margin
    restore_convex_collisions(spec.option)


def restore_convex_collisions(option: mujoco.MjOption) -> None:
    """Before 3.3, libccd found one contact for each pair of convex shapes."""
    option.disableflags |= mujoco.mjtDisableBit.mjDSBL_NATIVECCD | mujoco.mjtDisableBit.mjDSBL_MULTICCD
    option.ccd_iterations = 50


def restore_capsule_masses(spec: mujoco.MjSpec) -> None:
    """Before 2.1.2, MuJoCo weighed a capsule as a cylinder that is longer by half a radius at each end."""
    for index, body in enumerate(spec.bodies):
        body.name = body.name or f"body{index}"  # compiling reorders the bodies
    total_mass = spec.compiler.settotalmass
    spec.compiler.settotalmass = -1  # It is deprecated, and using it writes a log file.
    twin = spec.copy()
    for geom in twin.geoms:
        if geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE:
            geom.type = mujoco.mjtGeom.mjGEOM_CYLINDER
            extra = geom.size[0] / 2
            if np.isnan(geom.fromto[0]):
                geom.size[1] += extra
            else:
                axis = geom.fromto[3:] - geom.fromto[:3]
                geom.fromto += extra * np.concatenate([-axis, axis]) / np.linalg.norm(axis)
    model = twin.compile()
    if total_mass > 0:
        mujoco.mj_setTotalmass(model, total_mass)
    spec.compiler.inertiafromgeom = mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_FALSE
    for body in spec.bodies[1:]:
        old = model.body(body.name)
        body.mass, body.inertia, body.ipos, body.iquat = old.mass[0], old.inertia, old.ipos, old.iquat
        body.explicitinertial = True


def classic_rk4(model: mujoco.MjModel, data: mujoco.MjData, ctrl: np.ndarray, n_frames: int) -> None:
    """Steps as MuJoCo's RK4 did before 4.0, which changed how it turns a free joint, and has no flag to undo that."""
    qpos, qvel, qacc, warmstart = data.qpos, data.qvel, data.qacc, data.qacc_warmstart
    h, velocities, accelerations = model.opt.timestep, np.empty((4, model.nv)), np.empty((4, model.nv))
    data.ctrl[:] = ctrl
    for _ in range(n_frames):
        start_qpos, start_qvel = qpos.copy(), qvel.copy()
        for stage, length in enumerate((h / 2, h / 2, h, h)):
            mujoco.mj_forwardSkip(model, data, 0, stage > 0)  # skips nothing but the later stages' sensors
            velocities[stage], accelerations[stage], warmstart[:] = qvel, qacc, qacc
            velocity, acceleration = qvel, qacc
            if stage == 3:
                velocity, acceleration = RK4_WEIGHTS @ velocities, RK4_WEIGHTS @ accelerations
            qpos[:] = start_qpos
            mujoco.mj_integratePos(model, qpos, velocity, length)
            mujoco.mju_addScl(qvel, start_qvel, acceleration, length)
        data.time += h
