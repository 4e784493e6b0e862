"""From a run's options to its task."""

import dataclasses
import importlib
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import gymnasium as gym

from offline_rl.data.folders import TABLES, Files
from offline_rl.data.observations import View
from offline_rl.data.own_files import has_a_camera, load_own_file
from offline_rl.errors import InputError, as_input_error, did_you_mean, refuse
from offline_rl.options.housekeeping import Housekeeping, Settings
from offline_rl.simulators.making import RENDERING_HELP, find_spec, make_env, prepare_rendering
from offline_rl.tasks import d4rl, minari, ogbench, pendulum
from offline_rl.tasks.names import identify, is_environment
from offline_rl.tasks.task import Task, with_simulator


def open_task(options: Housekeeping, images: bool) -> Task:
    """Checks the name and tries the simulator. No data is read until `Task.read`."""
    refuse(dict.fromkeys(options._unmet, True))
    return dataclasses.replace(task_of(options, images), given_bounds=(options.action_low, options.action_high))


def task_of(options: Housekeeping, images: bool) -> Task:
    name, benchmark = options.env_name or "", identify(options.env_name, options.dataset).benchmark
    if options.video_episodes or images:
        prepare_rendering()
    if benchmark == "minari":
        if not minari.is_hosted(name) and name not in (local := minari.local_names(options)):
            raise unknown_task(name, local)
        return minari.open_dataset(options, images)

    task = Task(name, View.of(options, images))
    if benchmark == "builtin":
        task = Task(name, task.view, partial(pendulum.collect, options.extra_keys))
    elif benchmark == "file" and (folder := minari.data_folder(options.dataset or "")):
        task = minari.open_folder(folder, options, images)
    elif benchmark == "file":
        task = task.with_files(partial(Files.at, options.dataset or ""), partial(load_own_file, options, images))
    if benchmark == "file" and not name:
        return task
    check_name(options)
    with as_input_error(f"Cannot make {name}." + (f" {RENDERING_HELP}" if images else "")):
        if benchmark == "d4rl":
            return d4rl.open_benchmark(options, images)
        if benchmark == "ogbench":
            return ogbench.open_benchmark(options, images)
        return with_simulator(task, options, partial(make_env, find_spec(name)))  # which a worker may not know


def holds_images(given: Settings) -> bool:
    """Whether these options' own data has a camera, by its headers. What is wrong is reported when it is read."""
    options = Housekeeping.among(given)
    place = options.dataset or minari.cache_folder(options) / minari.local_id(options.env_name or "")
    with suppress(InputError):
        if folder := minari.data_folder(place):
            return minari.holds_images(folder, options.observation_keys)
        if (first := Files.at(place).one_by_one()[0].path).suffix.lower() not in TABLES and options.dataset:
            with Files(first).open() as file:
                return next(file.each(partial(has_a_camera, keys=options.observation_keys)))
    return False


def check_name(options: Housekeeping) -> None:
    """Refuses an env_name that nothing registers. Nothing is made, rendered or downloaded."""
    name, benchmark = options.env_name or "", identify(options.env_name, options.dataset).benchmark
    if benchmark == "ogbench" or name.startswith("ogbench:"):
        ogbench.require_package()
    if benchmark == "ogbench" and ogbench.environment_id(name) not in gym.registry:
        raise unknown_task(name)
    if benchmark == "file" and name and not is_environment(name):
        raise unknown_task(name)


def unknown_task(name: str, others: Iterable[str] = ()) -> InputError:
    with suppress(ImportError):
        importlib.import_module("ogbench")  # which registers its environments
    names = list(others)
    for env_id, spec in gym.registry.items():
        if not str(spec.entry_point).startswith("ogbench"):
            names.append(env_id)
        elif "singletask" in env_id:
            names.append(ogbench.task_name(env_id))
    hint = did_you_mean(name, set(names) - {name}) or f" If a package registers it, write env_name=package:{name}."
    return InputError(f"env_name={name} is not a known task.{hint}")
