"""Lets threads share the stepping of MuJoCo environments."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

PHYSICS = ("mj_step", "mj_forwardSkip")  # The ants' integrator is made of the second.


@contextmanager
def passed_in_physics(turn: threading.Lock) -> Iterator[None]:
    """Threads that hold `turn` give it up only while MuJoCo simulates. Left to the GIL, they swap at every small call.

    Environments call MuJoCo themselves, so the only way in is to replace its functions for a while.
    """
    import mujoco

    def without_turn(function: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any, **kwargs: Any) -> None:
            turn.release()
            try:
                function(*args, **kwargs)
            finally:
                turn.acquire()

        return call

    originals = {name: getattr(mujoco, name) for name in PHYSICS}
    vars(mujoco).update({name: without_turn(function) for name, function in originals.items()})
    try:
        yield
    finally:
        vars(mujoco).update(originals)
