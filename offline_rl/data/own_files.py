"""A user's own file: the usual spellings of its keys, and the ways in which it may mark episodes."""

from contextlib import suppress

import numpy as np

from offline_rl.data.arrays import slices
from offline_rl.data.checks import as_flags, check_column
from offline_rl.data.files import GYMNASIUM_NAMES, ArrayFile
from offline_rl.data.folders import Files
from offline_rl.data.plausibility import require_plausible
from offline_rl.data.steps import Origin, Recording, Steps
from offline_rl.errors import InputError
from offline_rl.options.housekeeping import Housekeeping

SPELLINGS = {
    "observations": ["observation", "obs", "states", "state"],
    "next_observations": ["next_observation", "next_obs", "obs_next", "new_obs", "next_states", "next_state"],
    "actions": ["action", "act"],
    "rewards": ["reward", "rew"],
    "terminals": ["terminations", "terminated", "terminateds", "termination", "terminal"],
    "timeouts": ["truncations", "truncated", "truncateds", "truncation", "timeout", "time_outs"],
    "dones": ["done"],
    "episode_index": ["episode", "episodes", "episode_id", "episode_ids", "episode_indices", "episode_idx"],
    "episode_ends": ["episode_end", "episode_terminals", "is_last"],
    "episode_starts": ["episode_start", "is_first"],
}
MARKS = ("dones", "episode_index", "episode_ends", "episode_starts")


def holds_images(path: str | None) -> bool:
    """Judged from the file's header. What is wrong with a file is reported when it is read."""
    if path is None:
        return False
    with suppress(InputError), Files.at(path).one_by_one()[0].open() as file:
        return len(file.column(file.find(["observations"], [], SPELLINGS)["observations"]).shape) == 4
    return False


def load_own_file(options: Housekeeping, images: bool, files: Files, origin: Origin) -> Recording:
    path, literal = files.path, options.literal_data
    with files.open() as file:
        spellings = GYMNASIUM_NAMES if literal else SPELLINGS
        flags = file.find([], ("terminals", "timeouts"), spellings)
        marks = {} if literal else file.find([], MARKS, spellings)
        require_clear_ends(file, flags, marks)
        if not (flags or marks or files.members):
            file.find(["observations"], [], SPELLINGS)  # A file of something else gets the plainer message.
            raise InputError(f"{path} has no terminals, timeouts or episode_index to say where its episodes end.")
        names = file.find(("observations", "actions", "rewards"), ["next_observations"], spellings) | flags
        if origin is None:
            origin = file.origin_of(names["observations"])
        elif np.ndim(origin) and np.size(origin) != np.prod(file.column(names["observations"]).shape[1:]):
            origin = 0.0  # A checkpoint's, for other observations. The comparison of shapes will say so.
        arrays, extras = file.read(names, options.extra_keys, origin, turn_images=images and not literal)
        whole_actions = file.column(names["actions"]).dtype.kind != "f"

        n = len(arrays["actions"])
        ends = {
            mark: np.concatenate([marked_ends(part, mark, name, names["actions"]) for part in file.each()])
            for mark, name in marks.items()
        }
    timeouts = arrays.get("timeouts", np.zeros(n, bool))
    arrays.setdefault("terminals", ends.get("dones", np.zeros(n, bool)) & ~timeouts)
    steps = Steps.of(arrays, np.any([arrays["terminals"], timeouts, *ends.values()], axis=0), extras, origin=origin)
    steps.ends[file.seams] = True
    if steps.next_observations is not None and not literal:
        follow_successors(steps, steps.next_observations)

    if (
        whole_actions
        and not options.env_name
        and steps.actions.shape[1] == 1
        and np.isin(steps.actions, range(32)).all()
    ):
        raise InputError(f"{path}: actions look discrete, which is not supported. If they are amounts, save as floats.")
    require_plausible(steps, options, str(path), bounded=bool(options.env_name))
    return Recording(steps, files.sha256(), source=str(path))


def require_clear_ends(file: ArrayFile, flags: dict[str, str], marks: dict[str, str]) -> None:
    """A true end stops bootstrapping and a time limit does not, so the file must tell them apart."""
    keys = {name.lower() for name in file.entries}
    like_ogbench = "masks" in keys or ("qpos" in keys and not file.find([], ["rewards"], SPELLINGS))
    if like_ogbench and flags.keys() == {"terminals"}:
        raise InputError(
            f"{file.path} is ambiguous: it has OGBench's layout, where terminals only marks the ends of trajectories. "
            "Name its OGBench task in env_name, or save true ends as terminals and cuts as timeouts, without masks."
        )
    if "dones" in marks and not flags:
        raise InputError(
            f"{file.path} is ambiguous: {marks['dones']} may be true ends or time limits. Save terminals and timeouts."
        )
    if "terminals" not in flags and "dones" not in marks:
        for key in sorted(keys & {"masks", "mask", "discount", "discounts", "is_terminal", "not_done", "not_dones"}):
            raise InputError(f"{file.path} is ambiguous: {key} may mark true ends. Save those rows as terminals.")


def marked_ends(file: ArrayFile, mark: str, name: str, actions: str) -> np.ndarray:
    """True on each episode's last row."""
    n = file.column(actions).shape[0]
    values, source = file.whole(name, "biufSU" if mark == "episode_index" else "biuf"), str(file.path)
    if mark == "episode_index":
        check_column(name, values, n, source)
        return np.append((values[1:] != values[:-1]).reshape(n - 1, values.size // n).any(axis=1), True)
    if mark == "dones" or (len(values) == n and values.max() <= 1):
        check_column(name, values, n, source)
        flags = as_flags(name, values, source)
        return np.append(flags[1:], True) if mark == "episode_starts" else flags

    rows = values.ravel().astype(np.int64)  # A list of rows. An end is the last row, or the one after it.
    ordered = len(rows) > 0 and (np.diff(rows) > 0).all() and rows[0] >= 0 and rows[-1] <= n
    if ordered and mark == "episode_starts" and rows[0] == 0:
        return np.isin(np.arange(1, n + 1), rows)
    if ordered and mark == "episode_ends" and rows[-1] >= n - 1:
        return np.isin(np.arange(n), rows - (rows[-1] == n))
    raise InputError(f"{source}: {name} is neither a flag for each of the {n} rows, nor rising rows that cover them.")


def follow_successors(steps: Steps, successors: np.ndarray) -> None:
    """Stored successors show two things that flags may not.

    Where one is not the next row, the episode has ended. Where one at a time limit is the next episode's first row, the
    logger stored the state after the reset, and the step is no transition.
    """
    observations, n = steps.observations, len(steps.ends)
    sample = observations[:: max(n // 1000, 1)].astype(np.float32)
    tolerance = 0 if observations.dtype == np.uint8 else 1e-5 * np.ptp(sample, axis=0) + 1e-6 * np.abs(sample).min(0)
    jumps = np.ones(n, bool)
    for piece in slices(observations, n - 1):
        stored, following = successors[:-1][piece], observations[1:][piece]
        differs = stored != following if observations.dtype == np.uint8 else np.abs(stored - following) > tolerance
        jumps[:-1][piece] = differs.reshape(len(differs), -1).any(axis=1)

    cuts = np.flatnonzero(steps.ends & ~steps.terminals)
    moved = (successors[cuts] != observations[cuts]).any(axis=tuple(range(1, observations.ndim)))
    resets = np.zeros(n, bool)
    resets[cuts] = moved & ~jumps[cuts]
    if resets.sum() > np.count_nonzero(moved & (cuts < n - 1)) / 2:  # A logger does it every time. A few are chance.
        resets[-1] = cuts[-1] == n - 1  # No row follows to show it, but the same logger wrote it.
        steps.unusable = resets
    steps.ends |= jumps
