"""Columns of encoded frames. They are decoded on all cores, and what a video gave is kept for the next run."""

import hashlib
import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import platformdirs
from tqdm import tqdm

from offline_rl.data.observations import View
from offline_rl.errors import InputError, as_input_error

MOST_CACHED = 20 * 10**9  # bytes. Those that were used longest ago go first.


class Clip(NamedTuple):
    """One episode's part of a video."""

    path: Path
    sha256: str
    episode: int
    times: np.ndarray  # of its rows, in seconds


class Pictures(NamedTuple):
    """A PNG or JPEG file for each row."""

    shape: tuple[int, ...]
    episodes: Callable[[], list[tuple[str, Any]]]  # where each is, and its column of files
    dtype: np.dtype = np.dtype(np.uint8)

    def decode_into(self, target: np.ndarray, view: View) -> None:
        from PIL import Image

        def decode(episode: tuple[str, Any], rows: np.ndarray) -> None:
            where, files = episode
            with as_input_error(f"{where} has an image that is damaged, or not of the shape {self.shape[1:]}."):
                for row, file in zip(rows, files.to_pylist(), strict=True):
                    image = Image.open(io.BytesIO(file["bytes"])).convert("RGB" if self.shape[-1] == 3 else "L")
                    row[:] = view.frames(np.atleast_3d(image), 3, where)

        episodes = self.episodes()
        on_all_cores(decode, episodes, [len(files) for _, files in episodes], target)


class Video(NamedTuple):
    shape: tuple[int, ...]
    clips: Callable[[], list[Clip]]
    fps: float
    dtype: np.dtype = np.dtype(np.uint8)

    def decode_into(self, target: np.ndarray, view: View) -> None:
        clips, cache = self.clips(), FrameCache(target.nbytes)
        decode = partial(self.decode, view=view, threads=max((os.process_cpu_count() or 1) // len(clips), 1))
        on_all_cores(partial(cache.fill, decode), clips, [len(clip.times) for clip in clips], target)
        cache.trim()

    def decode(self, clip: Clip, rows: np.ndarray, view: View, threads: int) -> None:
        import av

        filled, slack = 0, 0.5 / self.fps
        with (
            as_input_error(f"{clip.path}, which holds episode {clip.episode}, is cut short or damaged."),
            av.open(clip.path) as file,
        ):
            stream: Any = file.streams.video[0]
            codec = stream.cctx
            codec.thread_count = threads
            if (codec.height, codec.width) != self.shape[1:3]:
                raise InputError(
                    f"{clip.path} is {codec.height} x {codec.width}, and info.json says {self.shape[1:3]}."
                )
            file.seek(int((clip.times[0] + slack) / stream.time_base), stream=stream)
            reformatter = av.video.reformatter.VideoReformatter()
            for frame in file.decode(stream):
                while filled < len(rows) and abs(frame.time - clip.times[filled]) <= slack:
                    pixels = reformatter.reformat(frame, format="rgb24" if self.shape[-1] == 3 else "gray", threads=1)
                    rows[filled] = view.frames(np.atleast_3d(pixels.to_ndarray()), 3, str(clip.path))
                    filled += 1
                if filled == len(rows) or frame.time > clip.times[filled]:
                    break
        if filled < len(rows):
            raise InputError(
                f"{clip.path} has no frame for step {filled} of the {len(rows)} in episode {clip.episode}."
            )


def on_all_cores(
    fill: Callable[[Any, np.ndarray], None], episodes: Sequence, lengths: list[int], target: np.ndarray
) -> None:
    """Threads suffice, since decoding and resizing leave Python."""
    pool = ThreadPoolExecutor(os.process_cpu_count())
    try:
        jobs = pool.map(fill, episodes, np.split(target, np.cumsum(lengths)[:-1]))
        for _ in tqdm(jobs, "Decoding", len(episodes), unit="episode", delay=2, leave=False):
            pass
    finally:
        pool.shutdown(cancel_futures=True)


class FrameCache:
    """Files are named by all that decides their frames, appear only when whole, and are checked by a CRC when read."""

    def __init__(self, needed: int) -> None:
        self.folder, self.writes = platformdirs.user_cache_path("offline-rl-jax-frames"), False
        self.versions = version("av"), version("pillow")
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            self.writes = needed <= min(MOST_CACHED, shutil.disk_usage(self.folder).free / 2)

    def fill(self, decode: Callable[[Clip, np.ndarray], None], clip: Clip, rows: np.ndarray) -> None:
        key = hashlib.sha256(repr((clip.sha256, rows.shape, self.versions)).encode() + clip.times.tobytes())
        path = self.folder / f"{key.hexdigest()}.npz"
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), path.open("rb") as file:
            rows[:] = np.load(file)["frames"]
            os.utime(path)
            return
        decode(clip, rows)
        if self.writes:
            with suppress(OSError), tempfile.NamedTemporaryFile(dir=self.folder, delete_on_close=False) as unfinished:
                np.savez(unfinished, frames=rows)
                unfinished.close()
                os.replace(unfinished.name, path)

    def trim(self) -> None:
        with suppress(OSError):  # Another job may be trimming too.
            total = 0
            for path in sorted(self.folder.iterdir(), key=os.path.getmtime, reverse=True):
                total += path.stat().st_size
                if total > MOST_CACHED:
                    path.unlink()
