import io
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import h5py
import numpy as np
import pytest

from d4rl_gymnasium import TASKS, DatasetError, dataset_path, datasets, download, episode_ends, load_dataset

NAME, FILE = "hopper-medium-replay-v2", "hopper_medium_replay-v2.hdf5"
ON_HOST, ON_MIRROR = f"/host/gym_mujoco_v2/{FILE}", f"/mirror/{FILE}"


def arrays(name: str, terminals: list[int], **more: object) -> dict[str, np.ndarray]:
    task, rows = TASKS[name], len(terminals)
    return {
        "observations": np.zeros((rows, task.observation_size)),
        "actions": np.zeros((rows, task.action_size)),
        "rewards": np.arange(rows, dtype=float),
        "terminals": np.array(terminals, bool),
    } | {key: np.array(value) for key, value in more.items()}


def hdf5(contents: dict[str, np.ndarray]) -> bytes:
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file.update(contents)
    return buffer.getvalue()


GOOD = hdf5(arrays(NAME, [0, 0, 1]))
HALF = GOOD[: len(GOOD) // 2]
FAULTS = {  # status, declared length, body
    "missing": (404, 0, b""),
    "half sent": (200, len(GOOD), HALF),
    "half stored": (200, len(HALF), HALF),
    "html": (200, 19, b"<html>Log in</html>"),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.server.requests.append(self.path)
        status, length, body = self.server.replies.get(self.path, FAULTS["missing"])
        time.sleep(self.server.delay)
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args: object) -> None:
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch) -> Iterator[ThreadingHTTPServer]:
    """Stands in for both hosts, in every test here."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.replies, server.requests, server.delay = {}, [], 0
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(download, "HOST", f"http://127.0.0.1:{server.server_port}/host")
        monkeypatch.setattr(download, "MIRROR", f"http://127.0.0.1:{server.server_port}/mirror")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def stored(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if path.suffix != ".lock"]


def test_a_file_is_downloaded_once_with_progress(server, tmp_path, capsys):
    server.replies[ON_HOST] = (200, len(GOOD), GOOD)
    for _ in range(2):
        assert dataset_path(NAME, tmp_path / "new" / "folder").read_bytes() == GOOD
    assert server.requests == [ON_HOST]
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("fault", FAULTS)
def test_the_mirror_is_tried_when_the_host_fails(server, tmp_path, fault):
    server.replies = {ON_HOST: FAULTS[fault], ON_MIRROR: (200, len(GOOD), GOOD)}
    assert dataset_path(NAME, tmp_path).read_bytes() == GOOD
    assert stored(tmp_path) == [FILE]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_download_leaves_nothing_and_can_be_retried(server, tmp_path, fault):
    server.replies = {ON_HOST: FAULTS[fault], ON_MIRROR: FAULTS[fault]}
    with pytest.raises(DatasetError) as error:
        dataset_path(NAME, tmp_path)
    assert all(part in str(error.value) for part in (ON_HOST, ON_MIRROR, str(tmp_path / FILE)))
    assert stored(tmp_path) == []
    server.replies[ON_HOST] = (200, len(GOOD), GOOD)
    assert dataset_path(NAME, tmp_path).read_bytes() == GOOD


def test_without_a_connection_the_message_says_where_to_put_the_file(server, tmp_path):
    server.shutdown()
    server.server_close()
    with pytest.raises(DatasetError) as error:
        dataset_path(NAME, tmp_path)
    assert download.HOST in str(error.value) and str(error.value).endswith(f"put it at {tmp_path / FILE}")


def test_two_jobs_share_one_download(server, tmp_path):
    server.replies[ON_HOST], server.delay = (200, len(GOOD), GOOD), 0.3
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: dataset_path(NAME, tmp_path).read_bytes(), range(2))) == [GOOD, GOOD]
    assert server.requests == [ON_HOST]


@pytest.mark.parametrize(
    "content",
    [HALF, b"", GOOD.replace(b"TREE", b"????"), hdf5({"rewards": np.zeros(3)})],
    ids=["truncated", "empty", "corrupt index", "other keys"],
)
def test_a_damaged_file_is_named_and_kept(server, tmp_path, content):
    (tmp_path / FILE).write_bytes(content)
    with pytest.raises(DatasetError, match=f"{FILE} is damaged"):
        dataset_path(NAME, tmp_path)
    assert (tmp_path / FILE).read_bytes() == content
    assert server.requests == []


def test_the_folder_is_the_argument_then_the_variable_then_home(tmp_path, monkeypatch):
    for folder in (".d4rl/datasets", "variable", "argument"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / FILE).write_bytes(GOOD)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("D4RL_DATASET_DIR", raising=False)
    assert dataset_path(NAME) == tmp_path / ".d4rl/datasets" / FILE
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path / "variable"))
    assert dataset_path(NAME) == tmp_path / "variable" / FILE
    assert dataset_path(NAME, "~/argument") == tmp_path / "argument" / FILE


def test_loading_flattens_and_casts_the_named_arrays(tmp_path):
    columns = {"rewards": np.ones((2, 1)), "terminals": np.array([[0.0], [1.0]]), "metadata/policy": np.zeros(5)}
    (tmp_path / FILE).write_bytes(hdf5(arrays(NAME, [0, 1]) | columns))
    assert {key: (value.shape, value.dtype) for key, value in load_dataset(NAME, tmp_path).items()} == {
        "observations": ((2, 11), np.float32),
        "actions": ((2, 3), np.float32),
        "rewards": ((2,), np.float32),
        "terminals": ((2,), bool),
    }


@pytest.mark.parametrize(("name", "ends"), [("pen-human-v1", [1, 2, 3, 5]), ("antmaze-umaze-v2", [3, 5])])
def test_terminal_rows_end_a_trajectory_except_in_antmaze(name, ends):
    data = arrays(name, [0, 1, 1, 0, 0, 0], timeouts=np.arange(6) == 3)
    assert np.flatnonzero(episode_ends(name, data)).tolist() == ends
    assert data["terminals"].sum() == 2


@pytest.mark.parametrize("block", [1, 2, 3, 100])
def test_an_unflagged_jump_ends_a_trajectory(monkeypatch, block):
    monkeypatch.setattr(datasets, "BLOCK", block)
    states = np.outer([0, 1, 10, 11, 12, 20, 21], np.ones(11))
    data = arrays(NAME, [0] * 7, observations=states, next_observations=states + 1)
    assert np.flatnonzero(episode_ends(NAME, data)).tolist() == [1, 4, 6]


def test_data_from_another_simulator_is_refused():
    data = arrays("ant-medium-v2", [0, 0, 0])
    data["observations"][:, :27] = 1
    assert episode_ends("ant-medium-v2", data).tolist() == [False, False, True]
    with pytest.raises(ValueError, match=r"observations of shape \(3, 11\)"):
        episode_ends(NAME, data)
    data["observations"][1, 27] = 0.5
    with pytest.raises(ValueError, match="Row 1 .* contact forces"):
        episode_ends("ant-medium-v2", data)
