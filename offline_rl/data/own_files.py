"""A user's own file: the usual spellings of its keys, and the ways in which it may mark episodes."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from offline_rl.data.arrays import slices
from offline_rl.data.checks import as_flags, check_column
from offline_rl.data.files import GYMNASIUM_NAMES, SAY_WHICH, ArrayFile, Source, columns_of
from offline_rl.data.folders import Files
from offline_rl.data.frames import looks_like_an_image
from offline_rl.data.named import Keys, leaves
from offline_rl.data.observations import View
from offline_rl.data.plausibility import NEEDS_NO_REWARD, require_plausible
from offline_rl.data.steps import Origin, Recording, Steps
from offline_rl.errors import InputError
from offline_rl.options.housekeeping import Housekeeping

SPELLINGS = {
    "observations": ["observation", "obs", "states", "state"],
    "next_observations": [
        "next_observation", "next_obs", "obs_next", "new_obs", "next_states", "next_state", "state_next",
    ],
    "actions": ["action", "act"],
    "rewards": ["reward", "rew", "next.reward"],
    "terminals": ["terminations", "terminated", "terminateds", "termination", "terminal"],
    "timeouts": ["truncations", "truncated", "truncateds", "truncation", "timeout", "time_outs", "next.truncated"],
    "dones": ["done", "next.done"],
    "episode_index": ["episode", "episodes", "episode_id", "episode_ids", "episode_indices", "episode_idx"],
    "episode_ends": ["episode_end", "episode_terminals", "is_last"],
    "episode_starts": ["episode_start", "is_first"],
}  # fmt: skip
MARKS = ("dones", "episode_index", "episode_ends", "episode_starts")


def load_own_file(options: Housekeeping, images: bool, files: Files, origin: Origin) -> Recording:
    with files.open(options.robomimic_mask) as file:
        steps = read_steps(file, options, View.of(options, images), origin, ends_itself=bool(files.members))
        validation = None
        if file.validation:
            validation = read_steps(file.validation, options, View.of(options, images), steps.origin, True)
        sha256 = file.sha256()
    bounded = bool(options.env_name or (options.action_low and options.action_high))
    require_plausible(steps, options, str(file.path), bounded)
    return Recording(steps, sha256, validation, str(file.path))


def read_steps(file: ArrayFile, options: Housekeeping, view: View, origin: Origin, ends_itself: bool) -> Steps:
    spellings = GYMNASIUM_NAMES if view.literal else SPELLINGS
    flags = file.find([], ("terminals", "timeouts"), spellings)
    marks = {} if view.literal else file.find([], MARKS, spellings)
    if options.dones_are:
        marks |= file.find(["dones"], [], spellings)
        flags = {"timeouts" if options.dones_are == "timeouts" else "terminals": marks["dones"]}
    if options.learns_values:
        require_clear_ends(file, flags, marks)
    elif file.marks_all_ends and "terminals" in flags and not is_readable(file, flags["terminals"]):
        flags, marks = {}, {mark: name for mark, name in marks.items() if mark != "dones"}
    names = observation_sources(file, None if view.literal else view.keys, spellings)
    if not (flags or marks or ends_itself or file.marks_all_ends):
        raise InputError(f"{file.path} has no terminals, timeouts or episode_index to say where its episodes end.")
    names |= flags | {"actions": action_source(file, options.action_key, spellings)} | reward_source(file, options)

    usual = file.origin_of(names["observations"], view) if origin is None or np.ndim(origin) else origin
    origin = usual if origin is None or np.size(origin) != np.size(usual) else origin  # or it is another task's
    arrays, extras = file.read(names, options.extra_keys, origin, view)
    n = len(arrays["actions"])
    require_amounts(file, names["actions"], arrays["actions"], options)
    ends = {
        mark: np.concatenate([*file.each(partial(marked_ends, mark=mark, name=name, actions=names["actions"]))])
        for mark, name in marks.items()
    }
    timeouts = arrays.get("timeouts", np.zeros(n, bool))
    arrays.setdefault("terminals", ends.get("dones", np.zeros(n, bool)) & ~timeouts)
    arrays.setdefault("rewards", np.zeros(n, np.float32))
    if file.marks_all_ends:
        last = ends.get("episode_index", np.zeros(n, bool))
    else:
        last = np.any([arrays["terminals"], timeouts, *ends.values()], axis=0)
    last[file.seams] = True
    steps = Steps.of(arrays, last, extras, origin=origin, layout=file.layout(names["observations"], view))
    if options.dones_are == "both":
        steps.terminals[steps.ends & (steps.ages == steps.ages.max())] = False
    if steps.next_observations is not None and not view.literal:
        follow_successors(steps, steps.next_observations)
    return steps


def is_readable(file: ArrayFile, name: str) -> bool:
    with suppress(InputError):
        return file.column(name) is not None
    return False


def observation_sources(file: ArrayFile, keys: Keys, spellings: Any = SPELLINGS) -> dict[str, Source]:
    """`keys` name parts of the file's observations, or else columns of its own, or else parts of a simulator's."""
    own = file.find([], ("observations", "next_observations"), spellings)
    columns = file.find([], keys or (), {})
    grouped = "observations" in own and own["observations"] not in file.entries
    if keys and len(columns) == len(keys) and not (grouped and f"{own['observations']}/{keys[0]}" in file.entries):
        successors = file.find([], [f"next_{key}" for key in keys], {})
        sources: dict[str, Source] = {"observations": columns}
        if len(successors) == len(keys):
            sources["next_observations"] = dict(zip(keys, successors.values(), strict=True))
        return sources
    if "observations" not in own:
        key = next((key for key in keys or () if key not in columns), "observations")
        raise InputError(f"{file.missing(key)} observation_keys names the columns that are observed.")
    sources = {key: file.source(name, keys) for key, name in own.items()}
    if len({tuple(source) if isinstance(source, dict) else () for source in sources.values()}) > 1:
        raise InputError(f"{file.path}: {' and '.join(own.values())} have different parts.")
    return sources


def has_a_camera(file: ArrayFile, keys: Keys) -> bool:
    source = observation_sources(file, keys)["observations"]
    if isinstance(source, str):
        return len(file.column(source).shape) == 4
    return any(looks_like_an_image(column.shape[1:], column.dtype) for column in map(file.column, source.values()))


def action_source(file: ArrayFile, key: str | None, spellings: Any) -> Source:
    """Several columns are joined in the order in which `key`, with commas, or else the file, has them."""
    keys = [word.strip() for word in key.strip("[]").split(",")] if key else ["actions"]
    try:
        names = list(file.find(keys, [], {} if key else spellings).values())
    except InputError as error:
        raise InputError(f"{error} action_key names the column of actions.") from None
    return file.source(names[0], sort=False) if len(names) == 1 else {name: name for name in names}


def reward_source(file: ArrayFile, options: Housekeeping) -> dict[str, Source]:
    if options.reward_key:
        return {"rewards": file.find([options.reward_key], [], {})[options.reward_key]}
    found = file.find([], ["rewards"], SPELLINGS)
    if not found and options.learns_values:
        raise InputError(f"{file.missing('rewards')} reward_key names their column. {NEEDS_NO_REWARD}")
    return found


def require_amounts(file: ArrayFile, source: Source, actions: np.ndarray, options: Housekeeping) -> None:
    whole = all(file.column(name).dtype.kind != "f" for name in columns_of(source))
    bounded = options.env_name or options.action_high
    if whole and not bounded and actions.shape[1] == 1 and np.isin(actions, range(32)).all():
        raise InputError(
            f"{file.path}: actions look discrete, which is not supported. If they are amounts, give action_high."
        )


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
            f"{file.path} is ambiguous: {marks['dones']} may be true ends or time limits. Save terminals and "
            "timeouts. " + SAY_WHICH
        )
    hints = keys & {"masks", "mask", "discount", "discounts", "is_terminal", "not_done", "not_dones"}
    if hints and "terminals" not in flags and "dones" not in marks:
        raise InputError(f"{file.path} is ambiguous: {min(hints)} may mark true ends. Save those rows as terminals.")


def marked_ends(file: ArrayFile, mark: str, name: str, actions: Source) -> np.ndarray:
    """True on each episode's last row."""
    n = file.length(actions)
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


def follow_successors(steps: Steps, successors: Any) -> None:
    """Stored successors show two things that flags may not.

    Where one is not the next row, the episode has ended. Where one at a time limit is the next episode's first row, the
    logger stored the state after the reset, and the step is no transition.
    """
    n, cuts = len(steps.ends), np.flatnonzero(steps.ends & ~steps.terminals)
    jumps, moved = np.arange(n) == n - 1, np.zeros(len(cuts), bool)
    for observations, stored in zip(leaves(steps.observations), leaves(successors), strict=True):
        sample = observations[:: max(n // 1000, 1)]
        exact = observations.dtype == np.uint8
        tolerance = 0 if exact else 1e-5 * np.ptp(sample, axis=0) + 1e-6 * np.abs(sample).min(axis=0)
        for piece in slices(observations, n - 1):
            a, b = stored[:-1][piece], observations[1:][piece]
            jumps[:-1][piece] |= (a != b if exact else np.abs(a - b) > tolerance).reshape(len(a), -1).any(axis=1)
        moved |= (stored[cuts] != observations[cuts]).any(axis=tuple(range(1, observations.ndim)))

    resets = np.zeros(n, bool)
    resets[cuts] = moved & ~jumps[cuts]
    if resets.sum() > np.count_nonzero(moved & (cuts < n - 1)) / 2:  # A logger does it every time. A few are chance.
        resets[-1] = cuts[-1] == n - 1  # No row follows to show it, but the same logger wrote it.
        steps.unusable = resets
    steps.ends |= jumps
