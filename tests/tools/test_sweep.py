"""tools/sweep.py, run as a user runs it. Most tests sweep a toy script, which starts in milliseconds."""

import importlib.util
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import writers
from sweeping import local, planning

import d4rl_gymnasium

SWEEP = Path(__file__).resolve().parents[2] / "tools" / "sweep.py"

TOY = """
import fcntl, json, os, signal, sys, time, types

DEFAULTS = dict(env_name="Pendulum-v1", dataset=None, seed=0, n_seeds=1, save_dir=None, eval_episodes=1)
DEFAULTS |= dict(beta=3.0, tau=0.5, note="", fail=0)
class InputError(ValueError): pass

if __name__ != "__main__":
    import pydantic
    assert os.environ["JAX_PLATFORMS"] == "cpu" and os.environ["CUDA_VISIBLE_DEVICES"] == ""
    fields = {name: (str | None if x is None else type(x), x) for name, x in DEFAULTS.items()}
    Config = pydantic.create_model("Config", **fields)

def event(kind):
    facts = dict(kind=kind, cores=sorted(os.sched_getaffinity(0)), gpu=os.environ.get("CUDA_VISIBLE_DEVICES"))
    facts["renders_on"] = os.environ.get("MUJOCO_EGL_DEVICE_ID")
    with open("events", "a") as file:
        file.write(json.dumps(vars(config) | facts | dict(platforms=os.environ.get("JAX_PLATFORMS"))) + "\\n")

def save(number, frame):
    time.sleep(0.5)
    event("saved")
    sys.exit(128 + number)

if __name__ == "__main__":
    pairs = (argument.split("=", 1) for argument in sys.argv[1:])
    given = {name: text if DEFAULTS[name] is None else type(DEFAULTS[name])(text) for name, text in pairs}
    config = types.SimpleNamespace(**DEFAULTS | given)
    fcntl.flock(lock := open(config.save_dir + "/.run.lock", "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
    signal.signal(signal.SIGINT, save), signal.signal(signal.SIGTERM, save)
    with open(config.save_dir + "/run.json", "w") as file:
        json.dump({"config": vars(config)}, file)
    event("start")
    while os.path.exists(f"hold{config.seed}"):
        time.sleep(0.02)
    sys.exit("Error: it diverged.") if config.fail else event("end")
"""

# Stand-ins for Slurm's commands. A job stays in the file `queue` until a test takes it out.
SLURM = {
    "sbatch": """cat "$1" >> submitted
name=$(sed -n 's/^#SBATCH --job-name=//p' "$1"); last=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "$1")
for index in $([ "$last" ] && seq 0 "$last" || echo N/A); do echo "$name $index 7" >> queue; done
echo Submitted batch job 7""",
    "squeue": "cat queue",
    "scontrol": 'echo "$@" >> controlled',
    "srun": "",
}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="affinity and parent-death signals are Linux's")


@pytest.fixture(autouse=True)
def toy(isolated, monkeypatch):
    Path("toy.py").write_text(TOY)
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def slurm(monkeypatch, tmp_path):
    Path("bin").mkdir()
    for name, text in SLURM.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{text}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")


def sweep(*arguments, status=0, **options):
    result = subprocess.run([sys.executable, SWEEP, *arguments], capture_output=True, text=True, timeout=200, **options)
    assert result.returncode == status and "Traceback" not in result.stderr, result.stdout + result.stderr
    return result.stdout + result.stderr


def events(kind=None):
    lines = Path("events").read_text().splitlines() if Path("events").exists() else []
    return [event for event in map(json.loads, lines) if kind in (None, event["kind"])]


def await_starts(count):
    deadline = time.monotonic() + 60
    while len(events("start")) < count:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_values_stay_whole_and_a_second_call_does_nothing():
    notes = ["a,b c", "a b,c", "$(touch x); '\"\n/../y", "z" * 300]
    arguments = ["toy.py", *(f"note={note}" for note in notes), "seed=0", "seed=1", "save_dir=my runs, 1"]
    assert "8 to run" in sweep(*arguments, "--dry-run") and not Path("my runs, 1").exists()
    sweep(*arguments)
    assert sorted((e["note"], e["seed"]) for e in events("end")) == sorted((n, s) for n in notes for s in (0, 1))
    assert len(list(Path("my runs, 1").glob("*/run.json"))) == 8
    assert "8 done" in sweep(*arguments) and len(events("start")) == 8


def test_a_wider_grid_reuses_earlier_runs():
    sweep("toy.py", "beta=1")
    sweep("toy.py", "tau=0.5", "tau=0.9", "beta=2", "beta=1.00", "beta=1e0")  # 0.5 is the default
    assert sorted((e["beta"], e["tau"]) for e in events("start")) == [(1, 0.5), (1, 0.9), (2, 0.5), (2, 0.9)]
    name = Path(events()[0]["save_dir"]).name
    assert name == "toy_Pendulum-v1_beta=1.0_00ee19ce_seed0"  # A new name would orphan old runs.


def test_an_option_for_one_script_replaces_the_common_one():
    Path("other.py").write_text(TOY)
    sweep("toy.py", "other", "other:beta=5", "other:beta=6", "beta=1")
    assert {(Path(e["save_dir"]).name[:3], e["beta"]) for e in events()} == {("toy", 1), ("oth", 5), ("oth", 6)}


def test_datasets_are_told_apart_by_content():
    for folder in "ab":
        Path(folder).mkdir()
        Path(folder, "x@1, 2.npz").write_text(folder)
    sweep("toy.py", "env_name=Pendulum-v1@a/x@1, 2.npz", "env_name=Pendulum-v1@b/x@1, 2.npz")
    Path("a").rename("moved")
    assert len(events("end")) == 2 and "1 done" in sweep("toy.py", "dataset=moved/x@1, 2.npz")
    Path("moved/x@1, 2.npz").write_text("new data")
    assert "1 to run" in sweep("toy.py", "dataset=moved/x@1, 2.npz")


def test_a_finished_run_that_differs_is_never_passed_over_in_silence():
    sweep("toy.py", "n_seeds=2")
    assert "ran with eval_episodes=1, not 5" in sweep("toy.py", "n_seeds=2", "eval_episodes=5")
    assert "would share seed 0" in sweep("toy.py", "n_seeds=4", status=2)
    Path("fork").mkdir()
    Path("fork/toy.py").write_text(TOY + "# another algorithm")
    assert "holds runs of" in sweep("fork/toy.py", "seed=5", status=2)
    Path("toy.py").write_text(TOY.replace("fail=0", "fail=0, new_option=1"))
    assert "earlier version of toy.py" in sweep("toy.py", "n_seeds=2")
    Path("toy.py").write_text(TOY.replace("beta=3.0", "beta=40.0"))
    assert "beta=3.0, not 40.0" in sweep("toy.py", "n_seeds=2", status=2)
    assert len(events("start")) == 1


def test_a_failure_stops_no_other_job_and_is_tried_again():
    arguments = ["toy.py", "fail=1", "fail=0", "--jobs", "1"]
    summary = sweep(*arguments, status=1).partition("1 of 2 done. Failed:")[2]
    assert "fail=1" in summary and "Error: it diverged." in summary
    assert "it diverged" in Path(summary.split()[-1]).read_text()
    sweep(*arguments, status=1)
    assert [e["fail"] for e in events("start")] == [1, 0, 1]


def test_jobs_keep_to_the_users_cores_and_gpus(monkeypatch):
    cores = sorted(os.sched_getaffinity(0))[-2:]
    sweep("toy.py", "seed=0", "seed=1", preexec_fn=lambda: os.sched_setaffinity(0, cores[-1:]))
    assert [(e["kind"], e["cores"]) for e in events()] == [("start", cores[-1:]), ("end", cores[-1:])] * 2
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3,-1,4")
    sweep("toy.py", "seed=2", "seed=3", preexec_fn=lambda: os.sched_setaffinity(0, cores))
    places = {(*e["cores"], e["gpu"], e["platforms"]) for e in events()[4:]}
    assert places == {(core, gpu, None) for core, gpu in zip(cores, "53", strict=False)}
    assert all(e["renders_on"] == e["gpu"] for e in events()[4:])


def test_a_tpu_gets_one_job_at_a_time(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "libtpu" or None)  # It is never imported.
    assert [slot.cores for slot in local.slots(8)] == [sorted(os.sched_getaffinity(0))]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_stopped_sweep_saves_and_a_second_call_finishes_it(number, status):
    arguments = ["toy.py", "seed=0", "seed=1", "seed=2", "--jobs=1"]
    Path("hold1").touch()
    with subprocess.Popen(
        [sys.executable, SWEEP, *arguments], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as first:
        await_starts(2)
        first.send_signal(number)
    assert first.returncode == status and (events("saved") or number == signal.SIGKILL)
    Path("hold1").unlink()
    sweep(*arguments)
    history = " ".join(f"{e['kind']}{e['seed']}" for e in events())
    assert history == "start0 end0 start1 saved1 start1 end1 start2 end2"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tou.py", "Did you mean toy.py?"),
        ("beta=1", "at least one script"),
        ("toy.py --dryrun", "Did you mean --dry-run?"),
        ("toy.py --jobs 0", "at least 1"),
        ("toy.py toi:beta=1", "Did you mean toy?"),
        ("toy.py dataset=toy.npz", "There is no file"),
        ("toy.py env_name=Pendulum-v1@toy.py dataset=toy.py", "names its dataset"),
        ("toy.py save_dir=a save_dir=b", "one value"),
        ("toy.py save_dir=toy.py", "File exists"),
        ("toy.py eval_episodes=1 eval_episodes=2", "no effect on training"),
        ("toy.py slurm.partition=gpu", "slurm.time"),
        ("toy.py slurm.time=5 slurm.job-name=x", "set by the sweep"),
        ("toy.py slurm.time=5 'slurm.comment=a\nb'", "one line"),
        ("toy.py slurm.time=5 save_dir=a%j", "avoid %"),
    ],
)
def test_bad_input_starts_nothing(slurm, arguments, message):
    assert message in sweep(*shlex.split(arguments), status=2)
    assert not events() and not Path("runs").exists() and not Path("submitted").exists()


def test_slurm_never_gets_a_job_that_it_holds(slurm):
    arguments = ["toy.py", "seed=0", "seed=1", "seed=2", "slurm.time=1:00:00", "slurm.comment=a; $(b)", "--no-wait"]
    sweep(*arguments)
    lines = Path("submitted").read_text().splitlines()
    assert {"#SBATCH --time=1:00:00", "#SBATCH --comment='a; $(b)'", "#SBATCH --requeue"} <= set(lines)
    assert "3 in Slurm" in sweep(*arguments) and "1 in Slurm" in sweep("toy.py", "--no-wait") and not events()
    queue = Path("queue").read_text().splitlines(keepends=True)
    Path("queue").write_text(queue[0] + queue[2])
    assert "seed1  # to run" in sweep(*arguments, "--dry-run").replace("'", "")
    assert "Submitted 1 " in sweep(*arguments) and "3 in Slurm" in sweep(*arguments)
    Path("queue").unlink()
    assert "squeue cannot tell" in sweep(*arguments, status=2)


def test_slurms_warning_saves_and_requeues(slurm):
    sweep("toy.py", "slurm.time=10", "--no-wait")
    [folder] = Path("runs/sweep/slurm").iterdir()
    node = [sys.executable, "-m", "submitit.core._submit", folder]
    env = os.environ | {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": "7"}
    Path("hold0").touch()
    with subprocess.Popen(node, env=env) as first:
        await_starts(1)
        first.send_signal(signal.SIGUSR2)
    assert Path("controlled").read_text() == "requeue 7\n"
    Path("hold0").unlink()
    subprocess.run(node, env=env, check=True)
    assert [e["kind"] for e in events()] == ["start", "saved", "start", "end"]
    Path("queue").write_text("")
    assert "1 of 1 done" in sweep("toy.py", "slurm.time=10")


def test_the_real_scripts_check_every_job_first():
    tasks = ["env_name=hopper-medium-v2", "env_name=hoper-medium-v2", "env_name=d4rl-locomtion", "env_name=CartPole-v1"]
    output = sweep("sac.py", *tasks, "tau=0.1", "tau=0.1,0.2", status=2)
    for message in ("Did you mean hopper-medium-v2?", "Did you mean d4rl-locomotion?", "continuous", "repeat it"):
        assert message in output
    assert not Path("runs").exists()


def test_task_sets_hold_real_tasks():
    pytest.importorskip("ogbench")
    sets = [f"env_name={name}" for name in ("d4rl", "d4rl-adroit", "ogbench", "ogbench-default", "ogbench-visual")]
    lines = sweep("iql.py", *sets, "--dry-run").splitlines()[:-1]
    tasks = [shlex.split(line)[2].removeprefix("env_name=") for line in lines]
    assert len(tasks) == 33 + 50 + 5 and set(tasks[:33]) <= set(d4rl_gymnasium.TASKS)


def test_folders_and_globs_are_known_by_their_contents():
    log = writers.make_log(cameras=False)
    folder, arm = Path(writers.folder(log)), Path(writers.lerobot(log))
    before = [planning.data_hash(path) for path in (folder, folder / "*.npz", arm)]
    writers.npz(log[:1], "episodes/11.npz")
    assert before[0] == before[1] != before[2] and planning.data_hash(folder) != before[0]


def test_a_real_run_is_recognised_however_it_is_spelled(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    common = ["iql.py", "max_steps=10", "eval_episodes=0", "n_seeds=2"]
    sweep(*common, "hidden_dims=[8,8]")
    [run] = Path("runs/sweep").glob("*/run.json")
    assert run.parent.name.endswith("_seed0-1") and json.loads(run.read_text())["config"]["hidden_dims"] == [8, 8]
    output = sweep(*common, "hidden_dims=(8, 8)", "env_name=Pendulum-v1", "beta=1e1", "beta=3", "--dry-run")
    assert "1 done, 1 to run" in output and "Warning" not in output
