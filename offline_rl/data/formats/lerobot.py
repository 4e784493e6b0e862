"""LeRobot's folders, v2.1 and v3.0: rows in Parquet files, and each camera's frames in videos or beside the rows."""

import json
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from offline_rl.compute.memory import require_memory
from offline_rl.data.arrays import combined_hash
from offline_rl.data.files import SAY_WHICH, ArrayFile, unreadable
from offline_rl.data.formats.tables import as_array
from offline_rl.data.formats.video import Clip, Pictures, Video
from offline_rl.data.named import short
from offline_rl.errors import InputError, as_input_error
from offline_rl.system import hash_file


def read(folder: Path) -> ArrayFile:
    info = json.loads((folder / "meta/info.json").read_bytes())
    if not str(info.get("codebase_version")).startswith(("v2.", "v3.")):
        raise InputError(f"{folder} has LeRobot's version {info.get('codebase_version')}. v2.1 and v3.0 can be read.")
    splits = {name: range(*map(int, span.split(":"))) for name, span in info.get("splits", {}).items()}
    everything, hashes = range(info["total_episodes"]), dict[Path, str]()
    held_out = next((splits[name] for name in ("val", "valid", "validation") if name in splits), range(0))
    others = {k for name, span in splits.items() if name != "train" for k in span}
    file = Recording(folder, info, [k for k in everything if k not in others], hashes).as_file()
    if held_out:
        file.validation = Recording(folder, info, list(held_out), hashes).as_file()
    return file


class Recording:
    """Some episodes of a folder. Nothing is read until a run asks for a column."""

    def __init__(self, folder: Path, info: dict[str, Any], numbers: list[int], hashes: dict[Path, str]) -> None:
        self.folder, self.info, self.numbers, self.hashes = folder, info, numbers, hashes
        self.features: dict[str, Any] = info["features"]

    def as_file(self) -> ArrayFile:
        entries: dict[str, Any] = {}
        for key, feature in self.features.items():
            column: Any = partial(self.camera if feature["dtype"] in ("video", "image") else self.column, key)
            if (feature.get("info") or {}).get("video.is_depth_map"):
                column = unreadable(f"{self.folder}: {key} is a depth map. Leave it out of observation_keys.")
            if not key.startswith("observation."):
                entries[key] = column
            elif feature["dtype"] != "string":
                entries[f"observations/{short(key)}"] = column
        if "next.done" in entries:
            entries["terminals"] = self.terminals
        file = ArrayFile(self.folder, entries, lambda: combined_hash([x for _, x in sorted(self.hashes.items())]))
        file.marks_all_ends = True  # Some sets are done for their last several rows.
        return file

    @cached_property
    def episodes(self) -> list[dict[str, Any]]:
        meta = self.folder / "meta"
        with as_input_error(f"Cannot read the list of episodes in {meta}."):
            if self.info["codebase_version"].startswith("v2."):
                lines = (meta / "episodes.jsonl").read_bytes().splitlines()
                listed = [json.loads(line) for line in lines if line.strip()]
            else:
                listed = []
                for path in meta.glob("episodes/**/*.parquet"):
                    names = [name for name in pq.read_schema(path).names if not name.startswith("stats/")]
                    listed += pq.read_table(path, columns=names).to_pylist()
        by_number = {episode["episode_index"]: episode for episode in listed}
        for number in self.numbers:
            if number not in by_number:
                raise InputError(
                    f"{meta} does not list episode {number}, of the {self.info['total_episodes']} in info.json."
                )
        return [by_number[number] for number in self.numbers]

    def file_of(self, episode: dict[str, Any], video: str | None = None) -> Path:
        number, prefix = episode["episode_index"], f"videos/{video}" if video else "data"
        fields = dict(episode_index=number, episode_chunk=number // self.info["chunks_size"], video_key=video)
        fields |= {name: episode.get(f"{prefix}/{name}") for name in ("chunk_index", "file_index")}
        path = self.folder / self.info["video_path" if video else "data_path"].format(**fields)
        if not path.is_file():
            way_out = " To do without that camera, leave it out of observation_keys." if video else ""
            raise InputError(f"{path} is missing, and with it episode {number}.{way_out}")
        if path not in self.hashes:
            self.hashes[path] = hash_file(path)
        return path

    def rows(self, keys: list[str]) -> list[Any]:
        """These columns, as a table for each episode."""
        tables, opened = [], None
        for episode in self.episodes:
            path, number = self.file_of(episode), episode["episode_index"]
            with as_input_error(f"{path}, which holds episode {number}, is cut short or damaged."):
                if path != opened:
                    opened, table = path, pq.ParquetFile(path).read(list({*keys, "episode_index"}))
                    index = table["episode_index"].to_numpy()
                    order = np.argsort(index, kind="stable")
                    index = index[order]
                found = order[slice(*np.searchsorted(index, [number, number + 1]))]
                if len(found) != episode["length"]:
                    raise InputError(
                        f"{path} has {len(found)} rows of episode {number}, and should have {episode['length']}."
                    )
                tables.append(table.select(keys).take(found))
        return tables

    @cached_property
    def numeric(self) -> dict[str, Any]:
        """For each column of numbers, an array or what is wrong with it."""
        keys = [key for key, feature in self.features.items() if feature["dtype"] not in ("video", "image", "string")]
        width = sum(np.prod(self.features[key]["shape"]) for key in keys)
        require_memory(str(self.folder), on_host=16 * int(width) * self.info["total_frames"])
        whole, columns = pa.concat_tables(self.rows(keys), promote_options="permissive"), dict[str, Any]()
        for key in keys:
            try:
                columns[key] = as_array(whole[key], f"{self.folder}: {key}")
            except InputError as error:
                columns[key] = error
        return columns

    def column(self, key: str) -> np.ndarray:
        column, size = self.numeric.get(key), np.prod(self.features[key]["shape"])
        if isinstance(column, np.ndarray) and column.size == size * len(column):
            return column
        if column is not None:  # Find the episode that is at fault.
            for where, values in self.by_episode(key):
                if (found := as_array(values, where)[0].size) != size:
                    raise InputError(f"{where} has {found} numbers in a row, and info.json says {size}.")
        raise InputError(f"{self.folder}: {key} does not hold numbers.")

    def terminals(self) -> np.ndarray:
        """next.done is set at time limits too. What else the set records may tell them apart."""
        done = self.column("next.done").ravel() != 0
        if "next.truncated" in self.features:
            return done & (self.column("next.truncated").ravel() == 0)
        lengths = np.array([episode["length"] for episode in self.episodes])
        longest = lengths == lengths.max()
        if longest.sum() < 2 or not done[lengths.cumsum()[longest] - 1].all():  # It shows no time limit.
            return done
        if "next.success" in self.features:
            return done & ((self.column("next.success").ravel() != 0) | ~longest.repeat(lengths))
        raise InputError(
            f"{self.folder} is ambiguous: the {longest.sum()} longest episodes all end with next.done after "
            f"{lengths.max()} steps, as they would at a time limit. {SAY_WHICH}"
        )

    def camera(self, key: str) -> Video | Pictures:
        feature = self.features[key]
        shape, rows = tuple(feature["shape"]), sum(episode["length"] for episode in self.episodes)
        if str((feature.get("names") or [""])[0]).startswith("channel"):
            shape = (*shape[1:], shape[0])
        if feature["dtype"] == "image":
            return Pictures((rows, *shape), partial(self.by_episode, key))
        return Video((rows, *shape), partial(self.clips, key), self.info["fps"])

    def by_episode(self, key: str) -> list[tuple[str, Any]]:
        """Each episode's part of a column, after the words that say where it is."""
        where = (f"{self.file_of(episode)}, episode {episode['episode_index']}: {key}" for episode in self.episodes)
        return [(place, table[key]) for place, table in zip(where, self.rows([key]), strict=True)]

    def clips(self, key: str) -> list[Clip]:
        seams = np.cumsum([episode["length"] for episode in self.episodes])
        clips = []
        for episode, times in zip(self.episodes, np.split(self.column("timestamp").ravel(), seams[:-1]), strict=True):
            path, start = self.file_of(episode, key), episode.get(f"videos/{key}/from_timestamp", 0.0)
            clips.append(Clip(path, self.hashes[path], episode["episode_index"], start + times.astype(float)))
        return clips
