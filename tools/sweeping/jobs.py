"""One call of a script: its process, and the sweep's record of it."""

import ctypes
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offline_rl.errors import InputError
from offline_rl.system import atomic_write

SAVE_SECONDS = 60  # what a job is given to save, once it is asked to stop


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}).") from None


@dataclass
class Job:
    """One call of a script. Next to the run's own files, it keeps log.txt and sweep.json."""

    script: Path
    script_sha256: str
    arguments: list[str]
    path: Path
    config: dict[str, Any]  # every option, resolved

    @property
    def command(self) -> list[str]:
        return [sys.executable, str(self.script), *self.arguments, f"save_dir={self.path}"]

    @property
    def record(self) -> dict[str, Any]:
        """Of the latest attempt: its script, its place in Slurm, and its exit status once it has ended by itself."""
        return read_json(self.path / "sweep.json")

    @property
    def done(self) -> bool:
        return self.record.get("status") == 0 and (self.path / "run.json").exists()

    def write(self, record: dict[str, Any]) -> None:
        with atomic_write(self.path / "sweep.json") as file:
            file.write(json.dumps(record, indent=2).encode())

    def begin(self, **place: Any) -> None:
        resumed = self.record if (self.path / "run.json").exists() else {}
        first_version = resumed.get("script_sha256", self.script_sha256)
        self.write(dict(script=str(self.script), script_sha256=first_version, **place))

    def end(self, status: int) -> None:
        self.write(self.record | {"status": status})

    def start(self, cores: list[int] | None = None, **options: Any) -> subprocess.Popen:
        prctl = getattr(ctypes.CDLL(None), "prctl", None)  # Linux only, as is affinity

        def prepare() -> None:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs inherit "ignore".
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm may send submitit's warning to every process.
            if prctl:
                prctl(1, signal.SIGTERM)  # PR_SET_PDEATHSIG: save and stop if the parent is killed
                os.sched_setaffinity(0, cores or os.sched_getaffinity(0))

        with (self.path / "log.txt").open("ab", buffering=0) as log:
            log.write(os.fsencode(f"\n[{time.strftime('%F %T')}] {shlex.join(self.command)}\n"))
            options |= dict(stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
            options["env"] = os.environ | {"PYTHONUNBUFFERED": "1"} | options.get("env", {})
            return subprocess.Popen(self.command, preexec_fn=prepare, **options)


def stop(processes: list[subprocess.Popen]) -> None:
    """Asks with SIGINT: Slurm may have sent SIGTERM already, and a script does not save if it gets one signal twice."""
    deadline = time.monotonic() + SAVE_SECONDS
    try:
        for process in processes:
            process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            for process in processes:
                process.wait(deadline - time.monotonic())
    finally:
        for process in processes:
            process.kill()
