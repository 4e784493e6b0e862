"""Saves one log in each format's layout. A log is a list of episodes, each a dictionary of arrays."""

import json
from pathlib import Path

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

FPS = 10


def make_log(lengths=(5, 3, 4, 6, 2, 4, 3, 5, 4, 3, 4), cameras=True):
    """Every second episode ends in a success, and the others are cut."""
    rng, log = np.random.default_rng(0), []
    for number, n in enumerate(lengths):
        success = (np.arange(n) == n - 1) & (number % 2 == 0)
        frames = {"top": (n, 16, 24, 3), "wrist": (n, 16, 16, 3)} if cameras else {}
        observations = {name: rng.integers(0, 256, shape, np.uint8) for name, shape in frames.items()}
        observations["state"] = rng.normal(size=(n, 3)).astype(np.float32)
        actions = rng.uniform(-50, 50, (n, 2)).astype(np.float32)
        log.append(dict(observations=observations, actions=actions, rewards=np.float32(success), terminals=success))
    return log


def flat(log):
    arrays = {key: np.concatenate([x[key] for x in log]) for key in ("actions", "rewards", "terminals")}
    for name in log[0]["observations"]:
        arrays[f"observations/{name}"] = np.concatenate([x["observations"][name] for x in log])
    return arrays | {"episode_index": np.repeat(range(len(log)), [len(x["actions"]) for x in log])}


def npz(log, path="log.npz"):
    np.savez(path, **flat(log))
    return path


def hdf5(log, path="log.data"):
    with h5py.File(path, "w") as file:
        file.update(flat(log))
    return path


def folder(log, path="episodes"):
    Path(path).mkdir()
    for number, episode in enumerate(log):
        npz([episode], f"{path}/{number}.npz")
    return path


def robomimic(log, path="demos.hdf5", mode=2, masks={}):  # noqa: B006
    with h5py.File(path, "w") as file:
        for number, episode in enumerate(log):
            last = np.arange(len(episode["actions"])) == len(episode["actions"]) - 1
            demo = file.create_group(f"data/demo_{number}")
            demo.update(actions=episode["actions"], rewards=episode["rewards"], states=np.zeros((0, 7)))
            demo["dones"] = np.int64([episode["terminals"], last, episode["terminals"] | last][mode])
            demo.create_group("obs").update(episode["observations"])
        for name, numbers in masks.items():
            file[f"mask/{name}"] = np.array([f"demo_{number}" for number in numbers], "S")
    return path


def d3rlpy(log, path="dump.h5"):
    with h5py.File(path, "w") as file:
        file.update(
            columns=[b"observations", b"actions", b"rewards", b"terminated"], num_episodes=len(log), version="2.1"
        )
        for k, episode in enumerate(log):
            parts = [x.transpose(0, 3, 1, 2) if x.ndim == 4 else x for _, x in sorted(episode["observations"].items())]
            file.update({f"observations_{k}" + (f"_{j}" if len(parts) > 1 else ""): x for j, x in enumerate(parts)})
            file.update({f"actions_{k}": episode["actions"], f"rewards_{k}": episode["rewards"][:, None]})
            file[f"terminated_{k}"] = episode["terminals"][-1]
    return path


def table(log):
    arrays = flat(log)
    columns = {f"obs_{i}": x for i, x in enumerate(arrays["observations/state"].T)}
    columns |= {f"action_{i}": x for i, x in enumerate(arrays["actions"].T)}
    return columns | dict(reward=arrays["rewards"], terminated=arrays["terminals"], episode=arrays["episode_index"])


def csv(log, path="log.csv"):
    columns = table(log)
    lines = [",".join(columns), *(",".join(map(str, row)) for row in zip(*columns.values(), strict=True))]
    Path(path).write_text("\n".join(lines) + "\n")
    return path


def parquet(log, path="log.parquet"):
    pq.write_table(pa.table(table(log)), path)
    return path


def parquet_of_lists(log, path="lists.parquet"):
    names = {"observations/state": "observation.state", "episode_index": "Episode"}
    pq.write_table(pa.table({names.get(key, key): x.tolist() for key, x in flat(log).items()}), path)
    return path


def write_video(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options={"movflags": "faststart"}) as file:
        stream = file.add_stream("libx264rgb", FPS, options={"crf": "0", "g": "4"})  # lossless
        stream.cctx.height, stream.cctx.width, stream.cctx.pix_fmt = *frames.shape[1:3], "rgb24"
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        file.mux(stream.encode())


def png(frame):
    Image.fromarray(frame).save("frame.png")
    return {"bytes": Path("frame.png").read_bytes(), "path": "frame.png"}


def lerobot(log, path="arm", version="v3.0", kind="video", rewards=True):
    """v3.0 gets four episodes to a file."""
    root, old, features, listed = Path(path), version == "v2.1", {}, []
    name = (
        "chunk-{episode_chunk:03d}/%sepisode_{episode_index:06d}"
        if old
        else "%schunk-{chunk_index:03d}/file-{file_index:03d}"
    )
    templates = dict(data_path=f"data/{name % ''}.parquet", video_path=f"videos/{name % '{video_key}/'}.mp4")
    for start in range(0, len(log), per_file := 1 if old else 4):
        episodes, offset = log[start : start + per_file], 0
        arrays, place = flat(episodes), dict(chunk_index=0, file_index=start // per_file)
        fields = place | dict(episode_chunk=start // 5, episode_index=start)
        steps = np.concatenate([np.arange(len(x["actions"])) for x in episodes])
        columns = dict(
            action=arrays["actions"], timestamp=np.float32(steps / FPS), episode_index=start + arrays["episode_index"]
        )
        columns |= {"next.reward": arrays["rewards"], "next.done": arrays["terminals"]} if rewards else {}
        for part in log[0]["observations"]:
            x = arrays[f"observations/{part}"]
            columns[f"observation.{'images.' * (x.ndim == 4)}{part}"] = x
        features = {
            key: dict(dtype=kind if x.ndim == 4 else str(x.dtype), shape=x.shape[1:] or [1])
            for key, x in columns.items()
        }
        videos = [key for key in features if features[key]["dtype"] == "video"]
        for key in videos:
            write_video(root / templates["video_path"].format(video_key=key, **fields), columns.pop(key))
        file = root / templates["data_path"].format(**fields)
        file.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(
            pa.table({key: list(map(png, x)) if x.ndim == 4 else x.tolist() for key, x in columns.items()}), file
        )
        for number, episode in enumerate(episodes, start):
            where = {
                f"{prefix}/{key}": x
                for prefix in ("data", *(f"videos/{key}" for key in videos))
                for key, x in place.items()
            }
            where |= {f"videos/{key}/from_timestamp": offset / FPS for key in videos}
            listed.append(dict(episode_index=number, length=len(episode["actions"])) | ({} if old else where))
            offset += len(episode["actions"])
    (root / "meta/episodes/chunk-000").mkdir(parents=True)
    if old:
        (root / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, listed)))
    else:
        pq.write_table(pa.Table.from_pylist(listed), root / "meta/episodes/chunk-000/file-000.parquet")
    info = dict(
        codebase_version=version, fps=FPS, chunks_size=5, total_episodes=len(log), splits={"train": f"0:{len(log)}"}
    )
    info |= dict(total_frames=sum(x["length"] for x in listed), features=features, **templates)
    (root / "meta/info.json").write_text(json.dumps(info))
    return path
