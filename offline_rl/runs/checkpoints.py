"""Checkpoints: a msgpack map of a format version, a JSON header, named arrays and a checksum. It holds no pickle."""

import json
import os
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import msgpack
import numpy as np
from flax import serialization

from offline_rl.data.arrays import Arrays
from offline_rl.data.named import Layout
from offline_rl.errors import InputError, as_input_error
from offline_rl.options.housekeeping import Housekeeping
from offline_rl.runs.record import FORMAT, Record, migrate
from offline_rl.system import atomic_write

FILE_NAME = "checkpoint.msgpack"


class Checkpoint(NamedTuple):
    """A run at one step. Its arrays are named by their paths in the script's Learner, and have an axis of seeds."""

    path: Path
    header: Record  # run.json, and how far the run has come
    scale: dict[str, Any]  # the fields of the script's Scale
    arrays: Arrays

    @staticmethod
    def read(path: str | os.PathLike, arrays: bool = True) -> Checkpoint:
        """`path` is a run directory or a kept checkpoint. Without `arrays`, only the header is read."""
        path = Path(path).expanduser()
        path = path / FILE_NAME if path.is_dir() else path
        if not path.is_file():
            raise InputError(f"There is no checkpoint at {path}.")
        with as_input_error(f"{path} is damaged, or is not a checkpoint of these scripts."):
            content = serialization.msgpack_restore(path.read_bytes()) if arrays else read_start(path)
            if content["format"] > FORMAT:
                raise InputError(f"{path} has format {content['format']}, and needs a newer release of offline-rl-jax.")
            if arrays and checksum(content["header"], content["arrays"]) != content["checksum"]:
                raise ValueError("wrong checksum")
            header, saved = migrate(json.loads(content["header"])), content.get("arrays", {})
        extras = take_prefixed(saved, "scale/extras/")
        scale = {"origin": np.zeros(()), "extras": extras} | take_prefixed(saved, "scale/")  # Format 1 has no origin.
        scale["layout"] = Layout.read(header.get("layout", {}))
        return Checkpoint(path, header, scale, saved)

    def config[Config: Housekeeping](self, model: type[Config]) -> Config:
        """The run's options. One that its release lacked takes its plain default, which is how that release behaved."""
        try:
            return model.exactly(**self.header["config"])
        except InputError:
            script = self.header["script"]
            raise InputError(f"{self.path} was written by {script}.py, whose options are not this script's.") from None

    @property
    def seeds(self) -> list[int]:
        return Housekeeping.among(self.header["config"]).seeds

    def state_of_seed(self, shapes: Any, seed: int | None) -> tuple[Any, int]:
        """One seed's weights, by default the first's, and that seed. `shapes` are those of the script's learners."""
        seed = self.seeds[0] if seed is None else seed
        if seed not in self.seeds:
            raise InputError(f"{self.path} has no seed {seed}, only {self.seeds}.")
        states = weights_on_host(overwrite(shapes, self.weights_for(shapes, self.seeds)).state)
        return jax.tree.map(lambda x: x[self.seeds.index(seed)], states), seed

    def weights_for(self, shapes: Any, seeds: list[int]) -> Arrays:
        """The weights that each of `seeds` starts from: its own, or those of a checkpoint's only seed."""
        have = self.seeds
        if len(have) > 1 and not set(seeds) <= set(have):
            raise InputError(f"{self.path} has the seeds {have}. Choose among them with seed and n_seeds.")
        index = [have.index(seed) if seed in have else 0 for seed in seeds]
        weights = {name: x[index] for name, x in self.arrays.items() if is_weight(name)}
        return self.matching(weights, {name: x for name, x in named(shapes).items() if is_weight(name)})

    def everything_for(self, shapes: Any) -> Arrays:
        """All the arrays of `shapes`, to resume. Only a ring's used part is saved, and an extended run's is longer."""
        saved, wanted = self.arrays, named(shapes)
        if shapes.ring:
            lengths = {saved["ring/table/ages"].shape[1], shapes.ring.table.ages.shape[1]}
            if len(lengths) > 1 and saved["ring/head"].max() >= min(lengths):
                raise InputError(f"The buffer in {self.path} has wrapped around, so online_steps cannot change.")
            for name in filter(wanted.__contains__, ring_columns(saved)):
                column, room = saved[name], wanted[name].shape[1]
                saved[name] = np.zeros((len(column), room, *column.shape[2:]), column.dtype)
                saved[name][:, : min(column.shape[1], room)] = column[:, :room]
        return self.matching(saved, wanted)

    def matching(self, saved: Arrays, wanted: dict[str, Any]) -> Arrays:
        for name in sorted(saved.keys() | wanted.keys()):
            theirs, ours = (x[name].shape[1:] if name in x else "missing" for x in (saved, wanted))
            if theirs != ours:
                raise InputError(f"{self.path} holds other networks: {name} is {theirs} there and {ours} here.")
        return saved


def snapshot(learners: Any, scale: Any, weights_only: bool = False) -> Arrays:
    """A checkpoint's arrays, on the host."""
    chosen = {name: x for name, x in named(learners).items() if is_weight(name) or not weights_only}
    arrays = {name: np.asarray(x) for name, x in jax.device_get(chosen | named({"scale": scale})).items()}
    return arrays | {name: arrays[name][:, : arrays["ring/head"].max() + 1] for name in ring_columns(arrays)}


def write_checkpoint(path: Path, header: Record, arrays: Arrays) -> None:
    text = json.dumps(header)
    content = dict(format=FORMAT, header=text, arrays=arrays, checksum=checksum(text, arrays))
    with atomic_write(path) as file:
        file.write(serialization.msgpack_serialize(content, in_place=True))


def read_start(path: Path) -> dict[str, Any]:
    """The format and the header, which come first."""
    with path.open("rb") as file:
        reader = msgpack.Unpacker(file)
        reader.read_map_header()
        return {reader.unpack(): reader.unpack() for _ in range(2)}


def checksum(header: str, arrays: Arrays) -> int:
    total = zlib.crc32(header.encode())
    for name in sorted(arrays):
        total = zlib.crc32(np.ascontiguousarray(arrays[name]).data, total)
    return total


def take_prefixed(arrays: Arrays, prefix: str) -> Arrays:
    return {name.removeprefix(prefix): arrays.pop(name) for name in list(arrays) if name.startswith(prefix)}


def ring_columns(arrays: Arrays) -> list[str]:
    return [name for name, x in arrays.items() if name.startswith("ring/") and x.ndim > 1]


def is_weight(name: str) -> bool:
    return name.startswith("state/") and "/opt_state/" not in name


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def named(tree: Any) -> dict[str, Any]:
    """A tree's leaves by path, such as state/actor/params/head/Dense_0/kernel."""
    return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def overwrite(tree: Any, arrays: Arrays) -> Any:
    return jax.tree.map_with_path(lambda path, leaf: arrays.get(name_of(path), leaf), tree)


def weights_on_host(states: Any) -> Any:
    """A copy, without what the optimisers keep."""
    return jax.tree.map_with_path(lambda path, x: np.array(x) if is_weight(f"state/{name_of(path)}") else None, states)
