"""Finds and imports a training script or a fork, for the tools that need its Config or its policy."""

import importlib.util
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

from offline_rl.errors import InputError, did_you_mean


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


def load_policy(checkpoint: Path, seed: int | None, script: str | None) -> tuple[Any, Any]:
    """The script that wrote a run or kept checkpoint, unless another is named, and its policy."""
    from offline_rl.runs.checkpoints import Checkpoint

    name = script or Checkpoint.read(checkpoint, arrays=False).header["script"]
    try:
        module = loaded_once(find_script(name))
    except InputError as error:
        raise InputError(f"{error} Give a fork's path with script=.") from None
    try:
        return module, module.load_policy(checkpoint, seed)
    except module.InputError as error:  # A fork from release 0.1 has a class of its own.
        raise InputError(str(error)) from None


loaded_once = cache(load)
