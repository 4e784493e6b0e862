"""The two ways in which a run fails with a message and no traceback."""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np


class InputError(ValueError):
    """The options, the data or a checkpoint are at fault. The message says how."""


class DivergedError(RuntimeError):
    """Weights, losses, actions or a simulator's outputs are no longer finite."""


def did_you_mean(name: str, names: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence to append to a message, or nothing if no name is near."""
    matches = difflib.get_close_matches(name, list(names), 1, cutoff)
    return f" Did you mean {matches[0]}?" if matches else ""


def refuse(problems: Mapping[str, Any]) -> None:
    """Raises an InputError with each message whose value is true."""
    found = [message for message, applies in problems.items() if applies]
    if found:
        raise InputError("\n".join(found))


@contextmanager
def as_input_error(context: str) -> Iterator[None]:
    """Reports whatever a library raises about the user's file or environment as bad input."""
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"There is not enough memory. {error}") from error
    except Exception as error:
        raise InputError(f"{context} ({type(error).__name__}: {error})") from error


def require_finite(values: Iterable[Any], seeds: Sequence[int], what: str, when: str) -> None:
    """Raises a DivergedError that names the first seed with a NaN or an infinity. Each array has a row per seed."""
    finite = np.all([np.isfinite(np.asarray(x)).reshape(len(seeds), -1).all(axis=1) for x in values], axis=0)
    if not finite.all():
        raise DivergedError(f"The {what} of seed {seeds[int(finite.argmin())]} stopped being finite {when}.")
