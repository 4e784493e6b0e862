"""Runs jobs under Slurm, through submitit."""

import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from offline_rl.errors import InputError, did_you_mean
from offline_rl.system import environment
from sweeping.jobs import SAVE_SECONDS, Job, read_json, stop

MAX_REQUEUES = 50
MAX_ARRAY = 1000  # Slurm's default MaxArraySize is 1001.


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
        raise InputError("Slurm needs a time limit, such as slurm.time=4:00:00. A job that reaches it is requeued.")
    if taken := options.keys() & {"array", "job_name", "output", "error", "wrap", "nodes", "ntasks", "ntasks_per_node"}:
        raise InputError(f"slurm.{min(taken)} is set by the sweep.")
    if "clusters" in options:
        raise InputError("Set SLURM_CLUSTERS instead of slurm.clusters, so that squeue looks there too.")
    for name, value in given.items():  # A line break would end the #SBATCH comment, and start a command.
        if not value or not value.isprintable():
            raise InputError(f"slurm.{name} needs one line of text, or true for a switch.")
    if re.search(r"[%\\]", str(folder)) or not str(folder).isprintable():
        raise InputError(f"Slurm cannot write its logs under {str(folder)!r}: avoid %, \\ and line breaks in save_dir.")
    return {"requeue": True} | options


def submit(jobs: list[Job], folder: Path, options: dict[str, Any], limit: int | None) -> None:
    try:
        import cloudpickle
        import submitit
    except ImportError:
        raise InputError("Slurm needs submitit: pip install -e '.[tools]'") from None
    if not shutil.which("srun"):
        raise InputError("Slurm's commands are not on the PATH. Without slurm.* options, the jobs run on this machine.")
    for module in (__name__, Job.__module__):  # A node cannot import from tools/.
        cloudpickle.register_pickle_by_value(sys.modules[module])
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
            with submitit.helpers.clean_env(), environment(**kept):
                submitted = executor.submit_array([SlurmTask(job) for job in array])
        except submitit.core.utils.FailedJobError as error:
            shutil.rmtree(executor.folder)
            hint = ""
            if unknown := re.search(r"unrecognized option '--([\w-]+)", str(error)):
                hint = did_you_mean(unknown[1], re.findall(r"--([\w-]+)", subprocess.getoutput("sbatch --help")))
            raise InputError(f"sbatch refused the jobs, for the reason above.{hint}") from None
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
