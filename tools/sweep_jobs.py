"""Runs the jobs of tools/sweep.py, on this machine or under Slurm."""

import ctypes
import difflib
import fcntl
import importlib.util
import json
import os
import re
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

SAVE_SECONDS = 60  # what a job is given to save, once it is asked to stop
MAX_REQUEUES = 50
MAX_ARRAY = 1000  # Slurm's default MaxArraySize is 1001.


class SweepError(Exception):
    """Bad input. The message names it."""


def nearest(name: str, names: Iterable[str], cutoff: float = 0.6) -> str:
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, list(names), 1, cutoff))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise SweepError(f"{path} is damaged ({error}).") from None


@dataclass
class Job:
    """One call of a script. Next to the run's own files, it keeps log.txt and sweep.json."""

    script: Path
    script_sha256: str
    arguments: list[str]
    path: Path
    config: dict[str, Any]  # every option, resolved
    reporting: set[str]  # the options that have no effect on the weights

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
        self.path.mkdir(exist_ok=True)
        (partial := self.path / ".sweep.json.partial").write_text(json.dumps(record, indent=2))
        partial.replace(self.path / "sweep.json")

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


@contextmanager
def locked(folder: Path) -> Iterator[int]:
    """One call at a time starts jobs in a folder. Local jobs inherit the lock, so it outlasts a killed sweep."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".sweep.lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another sweep in {folder}, or its jobs, to end.")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file.fileno()


# ---- One machine -----------------------------------------------------------------------------------------------------


class Slot(NamedTuple):
    cores: list[int]
    gpu: str | None


def visible_gpus() -> list[str]:
    """The GPUs that JAX would use, found without opening any."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return []
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return listed.partition("-1,")[0].removesuffix("-1").replace(",", " ").split()  # -1 ends CUDA's list
    if not (shutil.which("nvidia-smi") and importlib.util.find_spec("jax_plugins")):
        return []
    result = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return [] if result.returncode else result.stdout.split()


def slots(limit: int) -> list[Slot]:
    """As many as there are GPUs or, without any, cores. They share out the cores that this process may use."""
    cores = sorted(os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1))
    gpus = visible_gpus()
    n = min(limit, len(cores), len(gpus) or limit)
    return [Slot(cores[i * len(cores) // n : (i + 1) * len(cores) // n], gpus[i] if gpus else None) for i in range(n)]


def run_here(jobs: list[Job], limit: int | None, lock: int) -> None:
    waiting, free = jobs[::-1], slots(min(limit or len(jobs), len(jobs)))[::-1]
    running: dict[subprocess.Popen, tuple[Job, Slot]] = {}
    try:
        while waiting or running:
            while waiting and free:
                job, slot = waiting.pop(), free.pop()
                job.begin()
                env = {"CUDA_VISIBLE_DEVICES": slot.gpu} if slot.gpu else {}
                running[job.start(slot.cores, env=env, pass_fds=[lock])] = job, slot
                print(f"started  {job.path.name} on", f"GPU {slot.gpu}" if slot.gpu else f"cores {slot.cores}")
            time.sleep(0.1)
            for process in [process for process in running if process.poll() is not None]:
                job, slot = running.pop(process)
                job.end(process.returncode)
                free.append(slot)
                left = len(waiting) + len(running)
                print(f"{'FAILED' if process.returncode else 'done':8} {job.path.name} ({left} left)")
    finally:
        if running:
            try:
                print("Stopping: the running jobs save first. A second Ctrl-C kills them.")
            finally:  # Ctrl-C also ends a `| tee`, and then printing fails.
                stop(list(running))


# ---- Slurm -----------------------------------------------------------------------------------------------------------


class SlurmTask:
    """What submitit runs on the node."""

    def __init__(self, job: Job) -> None:
        self.job, self.signalled = job, False
        self.processes: list[subprocess.Popen] = []

    def __call__(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "signalled", True))
        self.processes.append(process := self.job.start())
        while process.poll() is None and not self.signalled:  # wait() would hold a lock that checkpoint() needs
            time.sleep(0.2)
        if self.signalled:
            stop(self.processes)
            if process.returncode:
                time.sleep(10)  # Where pre-emption only cancels, the signal to requeue follows SIGTERM.
                sys.exit(128 + signal.SIGTERM)
        self.job.end(process.returncode)
        if process.returncode:
            sys.exit(1)  # so that Slurm also counts it as failed

    def checkpoint(self) -> Any:
        """submitit calls this on Slurm's warning, and then requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        stop(self.processes)
        return DelayedSubmission(SlurmTask(self.job))


def sbatch_options(given: dict[str, str], folder: Path) -> dict[str, Any]:
    options = {name.replace("-", "_"): True if value == "true" else value for name, value in given.items()}
    if "time" not in options:
        raise SweepError("Slurm needs a time limit, such as slurm.time=4:00:00. A job that reaches it is requeued.")
    if taken := options.keys() & {"array", "job_name", "output", "error", "wrap", "nodes", "ntasks", "ntasks_per_node"}:
        raise SweepError(f"slurm.{min(taken)} is set by the sweep.")
    if "clusters" in options:
        raise SweepError("Set SLURM_CLUSTERS instead of slurm.clusters, so that squeue looks there too.")
    for name, value in given.items():  # A line break would end the #SBATCH comment, and start a command.
        if not value or not value.isprintable():
            raise SweepError(f"slurm.{name} needs one line of text, or true for a switch.")
    if re.search(r"[%\\]", str(folder)) or not str(folder).isprintable():
        raise SweepError(f"Slurm cannot write its logs under {str(folder)!r}: avoid %, \\ and line breaks in save_dir.")
    return {"requeue": True} | options


def submit(jobs: list[Job], folder: Path, options: dict[str, Any], limit: int | None) -> None:
    try:
        import cloudpickle
        import submitit
    except ImportError:
        raise SweepError("Slurm needs submitit: pip install -e '.[tools]'") from None
    if not shutil.which("srun"):
        raise SweepError("Slurm's commands are not on the PATH. Without slurm.* options, the jobs run on this machine.")
    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # A node cannot import from tools/.
    # In some versions of Slurm, srun does not inherit this from sbatch.
    cpus = [f"--cpus-per-task={options['cpus_per_task']}"] if "cpus_per_task" in options else []
    # A sweep started inside an allocation must not hand on its variables, but clean_env also drops the user's own.
    kept = {k: v for k, v in os.environ.items() if k.startswith(("SBATCH_", "SLURM_CONF", "SLURM_CLUSTERS"))}
    for first in range(0, len(jobs), MAX_ARRAY):
        array, name = jobs[first : first + MAX_ARRAY], f"sweep-{secrets.token_hex(6)}"
        for index, job in enumerate(array):  # before sbatch, so that no kill can leave a job queued but unrecorded
            job.begin(slurm_name=name, slurm_index=index)
        # submitit's own `time` stays at 5 minutes, which makes it count every warning against MAX_REQUEUES.
        executor = submitit.SlurmExecutor(folder / "slurm" / name, max_num_timeout=MAX_REQUEUES)
        executor.update_parameters(
            job_name=name, array_parallelism=limit or MAX_ARRAY, signal_delay_s=SAVE_SECONDS + 30, ntasks_per_node=1,
            stderr_to_stdout=True, wckey=None, additional_parameters=options, srun_args=cpus,
        )  # fmt: skip
        try:
            with submitit.helpers.clean_env(), patch.dict(os.environ, kept):
                submitted = executor.submit_array([SlurmTask(job) for job in array])
        except submitit.core.utils.FailedJobError as error:
            shutil.rmtree(executor.folder)
            hint = ""
            if unknown := re.search(r"unrecognized option '--([\w-]+)", str(error)):
                hint = nearest(unknown[1], re.findall(r"--([\w-]+)", subprocess.getoutput("sbatch --help")))
            raise SweepError(f"sbatch refused the jobs, for the reason above.{hint}") from None
        print(f"Submitted {len(array)} as Slurm job {submitted[0].job_id.partition('_')[0]}.")


def in_queue(folder: Path) -> dict[Path, str]:
    """The folder's runs that Slurm holds, with their job ids. submitit would ask sacct, which needs accounting."""
    records = {file.parent: read_json(file) for file in folder.glob("*/sweep.json")}
    places = {(x["slurm_name"], x["slurm_index"]): path for path, x in records.items() if "slurm_name" in x}
    if not places or not shutil.which("squeue"):
        return {}
    names = ",".join({name for name, _ in places})
    command = ["squeue", "--all", "--array", "--noheader", "--format=%j %K %F", f"--name={names}"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}  # they hide jobs
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    if result.returncode:
        raise ConnectionError(f"squeue cannot tell which jobs are still queued: {result.stderr.strip()}")
    rows = (line.split() for line in result.stdout.splitlines())
    held = {(name, int(index) if index.isdigit() else 0): number for name, index, number in rows}  # alone: no array
    return {path: held[place] for place, path in places.items() if place in held}


def follow(jobs: list[Job], folder: Path) -> None:
    """Returns when Slurm holds none of the jobs."""
    paths, before, pause = {job.path for job in jobs}, 0, 1.0
    while True:
        try:
            if not (left := len(paths & in_queue(folder).keys())):
                return
            if left != before:
                print(f"{left} queued or running in Slurm." + ("" if before else " Ctrl-C leaves them there."))
            before = left
        except ConnectionError as error:
            print(error, file=sys.stderr)
        time.sleep(pause := min(1.2 * pause, 30))
