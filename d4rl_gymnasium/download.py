"""Finds D4RL's original files in its cache folder, and downloads those that are missing."""

import os
import sys
from pathlib import Path, PurePosixPath

from d4rl_gymnasium.tasks import find_task

HOST = "http://rail.eecs.berkeley.edu/datasets/offline_rl"
MIRROR = "https://huggingface.co/datasets/imone/D4RL/resolve/main"  # has no subfolders
REQUIRED_KEYS = ("observations", "actions", "rewards", "terminals")


class DatasetError(OSError):
    """A dataset is damaged or could not be downloaded. The message says what to do."""


def dataset_path(name: str, data_dir: str | os.PathLike[str] | None = None) -> Path:
    """The task's file in `data_dir`, else $D4RL_DATASET_DIR, else ~/.d4rl/datasets, downloaded if it is not there."""
    file = PurePosixPath(find_task(name).file)
    path = Path(data_dir or os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets").expanduser() / file.name
    if not path.exists():
        urls = [f"{HOST}/{file}", f"{MIRROR}/{file.name}"]
        try:
            _download(urls, path)
        except OSError as error:
            raise DatasetError(
                f"Could not download {name}: {error}\nGet the file from {' or '.join(urls)}\nand put it at {path}"
            ) from error
    try:
        _check(path)
    except OSError as error:
        raise DatasetError(f"{path} is damaged or unreadable: {error}\nDelete it to download it again.") from error
    return path


def _check(path: str | Path) -> None:
    """D4RL checks no hashes, but an HDF5 file records its own length, so a truncated one does not open."""
    import h5py

    try:
        with h5py.File(path, "r") as file:
            missing = [key for key in REQUIRED_KEYS if key not in file]
    except (KeyError, RuntimeError) as error:  # how h5py reports a corrupt index
        raise OSError(str(error)) from error
    if missing:
        raise OSError(f"the file has no {', '.join(missing)}")


def _download(urls: list[str], path: Path) -> None:
    import filelock
    import pooch

    def fetch(url: str, temporary: str, _: object) -> None:
        print(f"Downloading {url}", file=sys.stderr)
        pooch.HTTPDownloader(progressbar=True, chunk_size=2**16)(url, temporary, None)
        _check(temporary)  # before pooch gives the file its final name
        os.chmod(temporary, 0o644)  # temporary files are private, and caches are often shared

    pooch.get_logger().setLevel("WARNING")  # its advice on checksums is for developers
    print(f"{path} is not there yet.", file=sys.stderr)
    path.parent.mkdir(parents=True, exist_ok=True)
    failures = []
    with filelock.FileLock(f"{path}.lock"):
        for url in urls:
            try:
                # Returns at once if the job that held the lock has fetched the file.
                pooch.retrieve(url, known_hash=None, fname=path.name, path=path.parent, downloader=fetch)
                return
            except OSError as error:
                failures.append(f"\n  {error}")
    raise OSError("every host failed." + "".join(failures))
