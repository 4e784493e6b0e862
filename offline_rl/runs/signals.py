"""Signals that ask a run to stop: from Ctrl-C, a closed terminal or a cluster's scheduler."""

import signal
import sys
import threading
from typing import Any

NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def heeded() -> list[signal.Signals]:
    """Those that this system has, unless they are set to be ignored, as nohup does. Only the main thread gets any."""
    if threading.current_thread() is not threading.main_thread():
        return []
    known = [getattr(signal, name) for name in NAMES if hasattr(signal, name)]
    return [number for number in known if signal.getsignal(number) not in (signal.SIG_IGN, None)]


def exit_on_signals() -> None:
    """Makes a signal unwind the program, which closes its files and simulators, instead of killing it."""
    for number in heeded():
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))


def ignore_signals() -> None:
    for number in heeded():
        signal.signal(number, signal.SIG_IGN)


class HeldSignals:
    """Holds signals back until a checkpoint has been written. One that comes twice is not held back again."""

    def __init__(self) -> None:
        self.handlers: dict[int, Any] = {}
        self.received: list[int] = []

    def hold(self) -> None:
        if not self.handlers:
            self.handlers = {number: signal.signal(number, self.note) for number in heeded()}

    def note(self, number: int, frame: object) -> None:
        self.received.append(number)
        signal.signal(number, self.handlers[number])

    def restore_handlers(self) -> None:
        while self.handlers:
            signal.signal(*self.handlers.popitem())

    def raise_received(self) -> None:
        while self.received:
            signal.raise_signal(self.received.pop(0))
