"""Finds and imports a training script or a fork, for the tools that need its Config or its policy."""

import importlib.metadata
import importlib.util
import os
import sys
from functools import cache, partial
from pathlib import Path
from typing import Any

from offline_rl.errors import InputError, did_you_mean
from offline_rl.system import hash_file


def absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def find_script(name: str) -> Path:
    path, root = Path(os.path.expanduser(name.removesuffix(".py") + ".py")), Path(__file__).resolve().parent.parent
    for candidate in (path, root / path):
        if candidate.is_file():
            return absolute(str(candidate))
    known = [*map(str, path.parent.glob("*.py")), *(file.name for file in root.glob("*.py"))]
    raise InputError(f"{name} is neither a script nor name=value.{did_you_mean(str(path), known)}")


def load(path: Path) -> Any:
    """Imports a script under a name of its own, so that two forks called alike stay apart."""
    spec: Any = importlib.util.spec_from_file_location(f"script_{path.stem}", path)
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as when it is run
    try:
        spec.loader.exec_module(script)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot import {path} ({type(error).__name__}: {error}).") from None
    for name in ("Config", "InputError"):
        if not hasattr(script, name):
            raise InputError(f"{path} has no {name}. A fork must keep the scripts' shared half.")
    return script


def script_of(checkpoint: Path, header: dict[str, Any], named: str | None) -> Any:
    """The script that is named or else the run's own. An edited copy may have kept its name, so the hash must agree."""
    try:
        path = find_script(named or header["script"])
    except InputError as error:
        raise InputError(f"{error} Give a fork's path with script=.") from None
    same_release = header["versions"].get("offline-rl-jax") == importlib.metadata.version("offline-rl-jax")
    if not named and header.get("script_sha256") != hash_file(path):
        if same_release:
            raise InputError(
                f"{checkpoint} was trained with other code than {path} holds. Name its script with script=."
            )
        warn_once(f"A run of another release is loaded with {path}. If it is a fork's, give script=.")
    return loaded_once(path)


def load_policy(checkpoint: Path, seed: int | None, script: str | None) -> tuple[Any, Any]:
    """The script of a run or kept checkpoint, and its policy."""
    from offline_rl.runs.checkpoints import Checkpoint

    module = script_of(checkpoint, Checkpoint.read(checkpoint, arrays=False).header, script)
    try:
        return module, module.load_policy(checkpoint, seed)
    except module.InputError as error:  # A fork from release 0.1 has a class of its own.
        raise InputError(str(error)) from None


warn_once = cache(partial(print, "Warning:", file=sys.stderr))
loaded_once = cache(load)
