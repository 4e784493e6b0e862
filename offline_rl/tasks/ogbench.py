"""OGBench's single-task datasets. Its package supplies the environments, the downloads and the rewards."""

import re
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import filelock
import numpy as np

from offline_rl.data.files import open_file
from offline_rl.data.steps import Origin, Recording, Steps
from offline_rl.errors import as_input_error
from offline_rl.options.housekeeping import Housekeeping
from offline_rl.simulators.making import make_env
from offline_rl.system import hash_file
from offline_rl.tasks.task import Task, with_simulator

INSTALL = "pip install --no-deps ogbench==1.2.2 dm-control==1.0.54"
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
    task = Task(name, images, partial(load, options, images), score=lambda mean: 100 * mean["success"], width=width)
    return with_simulator(task, options, partial(make_env, f"ogbench:{environment_id(name)}"))


def load(options: Housekeeping, images: bool, origin: Origin) -> Recording:
    from ogbench.utils import DEFAULT_DATASET_DIR

    name, folder = options.env_name or "", Path(options.data_dir or DEFAULT_DATASET_DIR).expanduser()
    path = Path(options.dataset or folder / f"{dataset_name(name)}.npz")
    validation_path = path.with_stem(f"{path.stem}-val")
    if not options.dataset and not (path.exists() and validation_path.exists()):
        download(path, validation_path)
    validation = None
    if validation_path.exists():
        validation = read(name, validation_path, options.extra_keys)
        if images:
            validation = validation.first(int(np.flatnonzero(validation.ends)[:VALIDATION_EPISODES][-1]) + 1)
    return Recording(read(name, path, options.extra_keys), hash_file(path), validation)


def read(name: str, path: Path, extra_keys: tuple[str, ...]) -> Steps:
    """ogbench's own loader would hold three copies of the frames at once."""
    from ogbench.relabel_utils import relabel_dataset

    with open_file(path) as file:
        names = file.find(("observations", "actions", "terminals", "qpos"), ("button_states",))
        arrays, extras = file.read(names, extra_keys)
    with as_input_error(f"{path} does not fit {name}."), make_env(environment_id(name)) as env:
        relabel_dataset(environment_id(name), env, arrays)
    ends = arrays["terminals"]  # only a boundary here: a trajectory's last row just holds its last observation
    ends[-1] = True
    return Steps.of(arrays | {"terminals": arrays["masks"] == 0}, ends, extras, unusable=ends)


def download(path: Path, validation_path: Path) -> None:
    import ogbench

    url, folder = f"{ogbench.utils.DATASET_URL}/{path.stem}", path.parent
    with as_input_error(f"The download failed. Put {url}.npz at {path} and {url}-val.npz at {validation_path}."):
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{path}.lock"), tempfile.TemporaryDirectory(dir=folder) as scratch:
            missing = [file for file in (path, validation_path) if not file.exists()]
            if missing:  # unless another job just got them
                ogbench.download_datasets([path.stem], scratch)
            for file in missing:
                zipfile.ZipFile(Path(scratch, file.name)).close()  # ogbench keeps half a file as if it were whole
                Path(scratch, file.name).replace(file)
