"""OGBench's single-task datasets. Its package supplies the environments, the downloads and the rewards."""

import re
import tempfile
import zipfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import filelock
import numpy as np

from offline_rl.data.folders import Files
from offline_rl.data.observations import View
from offline_rl.data.steps import Origin, Recording, Steps
from offline_rl.errors import InputError, as_input_error
from offline_rl.options.housekeeping import Housekeeping
from offline_rl.simulators.making import make_env
from offline_rl.tasks.task import Task, with_simulator

INSTALL = "pip install --no-deps ogbench==1.2.2 dm-control==1.0.54"
LARGE_SETS = r"(cube-(double|triple|quadruple|octuple)|scene|puzzle-\dx\d)-play-v0"  # 100 files of 1M rows each
VALIDATION_EPISODES = 10  # of images. All of them would add a tenth to the memory, for one batch per log row.


def require_package() -> None:
    with as_input_error(f"OGBench is not installed. Run: {INSTALL}\n"):
        import ogbench  # noqa: F401


def environment_id(name: str) -> str:
    """An environment's id lacks the part of a task's name that says how the data was collected."""
    return re.sub(r"-\w+-singletask", "-singletask", name)


def task_name(env_id: str) -> str:
    return env_id.replace("-singletask", "-navigate-singletask" if is_navigation(env_id) else "-play-singletask")


def dataset_name(name: str) -> str:
    return re.sub(r"-singletask(-task\d)?", "", name)


def is_navigation(name: str) -> bool:
    return "maze" in name or "soccer" in name


def open_benchmark(options: Housekeeping, images: bool) -> Task:
    name = options.env_name or ""
    width = 100 if is_navigation(name) else 10  # Each robot arm takes a second to make, and 160 MB.
    task = Task(name, View.of(options, images), score=lambda mean: 100 * mean["success"], width=width)
    task = task.with_files(partial(find, options), Reader(options, images).load)
    return with_simulator(task, options, partial(make_env, f"ogbench:{environment_id(name)}"))


def find(options: Housekeeping) -> Files:
    """The training files. With shard_interval and no `dataset`, they are the task's 100M set."""
    from ogbench.utils import DEFAULT_DATASET_DIR

    if options.dataset:
        files = Files.at(options.dataset)
        members = tuple(file for file in files.members if not file.stem.endswith("-val"))
        if files.members and not members:
            raise InputError(f"{files.path} holds only validation files.")
        return Files(files.path, members)
    name, folder = dataset_name(options.env_name or ""), Path(options.data_dir or DEFAULT_DATASET_DIR).expanduser()
    if not options.shard_interval:
        return Files(downloaded(folder, name))
    if not re.fullmatch(LARGE_SETS, name):
        raise InputError(f"shard_interval needs a folder in dataset=, since no 100M set of {name} is known.")
    large = name.replace("-v0", "-100m-v0")
    return Files(folder / large, tuple(downloaded(folder, f"{large}/{name}-{i:03}") for i in range(100)))


def validation_file(path: Path) -> Path:
    return path.with_stem(f"{path.stem}-val")


class Reader:
    """Gives files the task's rewards. ogbench's own loader would hold three copies of the frames at once."""

    def __init__(self, options: Housekeeping, images: bool) -> None:
        self.options, self.images, self.name = options, images, options.env_name or ""
        self.goal: SimpleNamespace | None = None

    def load(self, files: Files, origin: Origin) -> Recording:
        validation, held_out = None, Files(validation_file((*files.members, files.path)[0]))
        if held_out.path.exists():
            validation, _ = self.read(held_out)
            if self.images:
                validation = validation.first(int(np.flatnonzero(validation.ends)[:VALIDATION_EPISODES][-1]) + 1)
        steps, sha256 = self.read(files)
        if not self.options.shard_interval:
            self.goal = None
        return Recording(steps, sha256, validation, str(files.path))

    def read(self, files: Files) -> tuple[Steps, str]:
        from ogbench.relabel_utils import relabel_dataset

        with files.open() as file:
            names = file.find(("observations", "actions", "terminals", "qpos"), ("button_states",))
            arrays, extras = file.read(
                names, self.options.extra_keys, 0.0, View(None, self.images, self.options.image_size, True)
            )
        with as_input_error(f"{files.path} does not fit {self.name}."):
            self.goal = self.goal or reset_once(environment_id(self.name))
            relabel_dataset(environment_id(self.name), self.goal, arrays)
        ends = arrays["terminals"]  # only a boundary here: a trajectory's last row just holds its last observation
        ends[file.seams] = True
        return Steps.of(arrays | {"terminals": arrays["masks"] == 0}, ends, extras, unusable=ends), file.sha256()


def reset_once(env_id: str) -> SimpleNamespace:
    """An environment with its goal set. Later files load during training, when a reset would draw others' numbers."""
    with make_env(env_id) as env:
        env.reset()
    return SimpleNamespace(unwrapped=env.unwrapped, reset=lambda: None)


def downloaded(folder: Path, name: str) -> Path:
    """The file of this name, with its validation file beside it."""
    import ogbench

    path, url = folder / f"{name}.npz", f"{ogbench.utils.DATASET_URL}/{name}"
    both = path, validation_file(path)
    if all(file.exists() for file in both):
        return path
    with as_input_error(f"The download failed. Put {url}.npz at {path} and {url}-val.npz at {both[1]}."):
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{path}.lock"), tempfile.TemporaryDirectory(dir=folder) as scratch:
            missing, fetched = [file for file in both if not file.exists()], Path(scratch, name).parent
            if missing:  # unless another job just got them
                fetched.mkdir(exist_ok=True)
                ogbench.download_datasets([name], scratch)
            for file in missing:
                zipfile.ZipFile(fetched / file.name).close()  # ogbench keeps half a file as if it were whole
                (fetched / file.name).replace(file)
    return path
