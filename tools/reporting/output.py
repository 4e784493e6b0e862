"""For the tools that read many runs: their arguments, and a folder in which they replace only their own files."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel

from offline_rl.errors import InputError


def is_option(argument: str, options: type[BaseModel]) -> bool:
    """A run's directory may have = in its name too."""
    name, equals, _ = argument.removeprefix("--").partition("=")
    return bool(equals) and (name in options.model_fields or (name.isidentifier() and not os.path.exists(argument)))


def entry(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()}  {name}"


def listed(manifest: Path) -> list[str]:
    return manifest.read_text("utf-8", errors="replace").splitlines() if manifest.exists() else []


def replaceable(folder: Path, names: Iterable[str], kind: str) -> list[Path]:
    """The files that are still as the last output of this kind left them. Any other among `names` is refused."""
    old = listed(folder / f".{kind}.sha256")
    known = {line.partition("  ")[2] for line in old}
    own = [x for x in folder.glob("*") if x.name in known and x.is_file() and entry(x.name, x.read_bytes()) in old]
    for name in names:
        if os.path.lexists(folder / name) and folder / name not in own:
            raise InputError(f"{folder / name} was edited, or is not from a {kind}. Move it, or choose another out=.")
    return own


def write(folder: Path, files: dict[str, bytes], kind: str) -> None:
    """Replaces the last output of this kind in `folder`."""
    manifest, own = folder / f".{kind}.sha256", replaceable(folder, files, kind)
    new = [entry(name, content) for name, content in files.items()]
    folder.mkdir(parents=True, exist_ok=True)
    manifest.write_text("\n".join(listed(manifest) + new) + "\n", "utf-8")  # first, in case it is interrupted
    for file in own:
        file.unlink()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    manifest.write_text("\n".join(new) + "\n", "utf-8")
