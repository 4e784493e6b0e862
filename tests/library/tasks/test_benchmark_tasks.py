"""D4RL, OGBench and Minari names, on small datasets made here in each one's own format."""

import http.server
import io
import json
import os
import shutil
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import h5py
import jax
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer
from support import TINY, load, read_log, rollouts, transitions

import d4rl_gymnasium
import iql
from offline_rl.simulators.simulator import Simulator

DOUBLE = "cube-double-play-singletask-v0"
CUBE, MAZE = "cube-single-play-singletask-v0", "pointmaze-medium-navigate-singletask-task2-v0"


def train(**options):
    return iql.train(iql.Config(**TINY | dict(max_steps=2) | options))


def save_hdf5(arrays):
    with h5py.File("data.hdf5", "w") as file:
        file.update(arrays)
    return "data.hdf5"


@pytest.fixture
def server():
    """Serves `server.files` on loopback. Each is the content and the length to claim."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests.append(self.path.lstrip("/"))
            time.sleep(self.server.delay)
            content, length = self.server.files.get(self.path.lstrip("/"), (b"", None))
            self.send_response(404 if length is None else 200)
            self.send_header("Content-Length", length or 0)
            self.end_headers()
            self.wfile.write(content)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        server.requests, server.delay = [], 0
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


# ---- D4RL


@pytest.mark.parametrize("name", ["hopper-medium-v2", "door-human-v1", "maze2d-umaze-v1", "kitchen-mixed-v0"])
def test_a_d4rl_task_trains_from_a_local_file_and_is_scored(name, capsys):
    arrays = rollouts(name, 2)
    if name != "hopper-medium-v2":
        del arrays["next_observations"]
    run = train(env_name=name, dataset=save_hdf5(arrays), max_traj_length=5)
    (row,) = read_log(run, "eval")
    assert row["score"] == pytest.approx(d4rl_gymnasium.normalized_score(name, row["return"]))
    caveat = d4rl_gymnasium.TASKS[name].caveat or ""
    assert json.loads((run / "run.json").read_text())["caveat"] == caveat
    assert f"score {row['score']:.1f} {caveat}".strip() in capsys.readouterr().out


def test_antmazes_runs_of_terminal_rows_do_not_end_its_trajectories():
    goal = np.array([0, 0, 1, 1, 1, 0, 0, 0, 1, 1], bool)
    arrays = dict(observations=np.arange(10.0)[:, None].repeat(29, 1), actions=np.zeros((10, 8)), rewards=goal * 1.0)
    options = dict(
        env_name="antmaze-umaze-v2", dataset=save_hdf5(arrays | dict(terminals=goal, timeouts=np.arange(10) == 6))
    )
    config, data, facts = load(**options)
    batch = transitions(config, data.scale, data.train)
    assert facts["episodes"] == 2 and batch.observations[:, 0].tolist() == [0, 1, 2, 3, 4, 5, 7, 8, 9]
    assert batch.masks.tolist() == [1, 1, 0, 0, 0, 1, 1, 0, 0] and (batch.rewards == -batch.masks).all()
    assert read_log(train(**options, max_traj_length=3), "eval")[0]["score"] == 0


def test_the_scripts_know_exactly_the_packages_d4rl_names():
    for name, task in d4rl_gymnasium.TASKS.items():
        assert iql.identify(name, None)[:2] == ("d4rl", task.family)
    assert iql.identify("Pendulum-v1", "open_door.npz").benchmark == "file"
    assert {iql.identify(name, None).benchmark for name in ("pen-human-v2", "D4RL/door/human-v2")} == {"minari"}


def test_kitchen_trains_online_on_the_datas_reward_and_is_scored_on_d4rls():
    from d4rl_gymnasium.robotics import kitchen_env

    task = iql.open_task(iql.Config(env_name="kitchen-mixed-v0"), False)
    with Simulator(task.blueprint) as simulator:
        simulator.reset(0)
        env = simulator.env.unwrapped
        qpos = env.data.qpos.copy()
        qpos[kitchen_env.OBS_ELEMENT_INDICES["microwave"]] = kitchen_env.OBS_ELEMENT_GOALS["microwave"]
        env.set_state(qpos, env.data.qvel * 0)
        steps = [simulator.step(np.zeros(9)) for _ in range(3)]
    assert [step.reward for step in steps] == [1, 0, 0]
    assert [task.training_reward(step.reward, step.observation) for step in steps] == [1, 1, 1]


# ---- OGBench


def ogbench_file(env_name, episodes, length=6):
    """Random trajectories, some of whose rows are moved onto the goal."""
    env, rows, rng = gym.make(env_name), [], np.random.default_rng(episodes)
    for episode in range(episodes):
        observation = env.reset(seed=episode)[0]
        for t in range(length):
            action, qpos = rng.uniform(-1, 1, env.action_space.shape), env.unwrapped.data.qpos.copy()
            if t in (2, 3, length - 1):
                if "maze" in env_name:
                    qpos[:2] = env.unwrapped.cur_goal_xy
                else:
                    qpos[14:17] = env.unwrapped.data.mocap_pos[0]
            rows.append((observation, action, t == length - 1, qpos))
            observation = env.step(action)[0]
    columns = zip(("observations", "actions", "terminals", "qpos"), zip(*rows, strict=True), strict=True)
    np.savez_compressed(file := io.BytesIO(), **{k: np.array(x, bool if k == "terminals" else "f") for k, x in columns})
    return file.getvalue()


def ogbench_files(name):
    stem, env_name = name.split("-singletask")[0], name.replace("-play", "").replace("-navigate", "")
    return {f"{stem}-v0.npz": ogbench_file(env_name, 2), f"{stem}-v0-val.npz": ogbench_file(env_name, 1)}


@pytest.mark.parametrize("name", [CUBE, MAZE])
def test_ogbench_data_equals_the_packages_own_and_evaluation_repeats(name):
    ogbench = pytest.importorskip("ogbench")
    for file, content in ogbench_files(name).items():
        Path(file).write_bytes(content)
    config, data, _ = load(env_name=name, data_dir=".")
    for table, theirs in zip(data[1:], ogbench.make_env_and_datasets(name, ".")[1:], strict=True):
        batch = transitions(config, data.scale, table)
        assert 0 < theirs["masks"].mean() < 1 and batch.has_next_action.all()
        for key in ("observations", "actions", "rewards", "next_observations", "masks"):
            np.testing.assert_allclose(getattr(batch, key), theirs[key], atol=2e-5)

    # Evaluating more often changes nothing, although mazes draw from NumPy's global generator.
    options = dict(env_name=name, dataset=next(Path().glob("*-v0.npz")), max_traj_length=3, online_steps=7)
    rare, often = train(**options), train(**options, eval_interval=3)
    assert read_log(rare) == read_log(often) and read_log(rare)[0]["validation_q_mean"]
    assert read_log(rare, "eval")[-1] == read_log(often, "eval")[-1] and read_log(rare, "eval")[-1]["score"] == 0


def test_opening_a_robot_arm_task_warns_of_nothing(recwarn):
    pytest.importorskip("ogbench")
    iql.open_task(iql.Config(env_name=CUBE), False)
    assert not [str(x.message) for x in recwarn if issubclass(x.category, UserWarning)]


def test_a_failed_ogbench_download_leaves_nothing_and_a_retry_works(server, monkeypatch):
    ogbench = pytest.importorskip("ogbench")
    monkeypatch.setattr(ogbench.utils, "DATASET_URL", server.url)
    files = ogbench_files(MAZE)
    half = {name: (content[: len(content) // 2], len(content)) for name, content in files.items()}
    for server.files in ({}, half, dict.fromkeys(files, (b"<html>", 6))):
        with pytest.raises(iql.InputError, match=f"Put {server.url}/pointmaze-medium-navigate-v0.npz at cache/"):
            load(env_name=MAZE, data_dir="cache")
        assert {file.suffix for file in Path("cache").iterdir()} <= {".lock"}
    server.files = {name: (content, len(content)) for name, content in files.items()}
    assert load(env_name=MAZE, data_dir="cache")[2]["transitions"] == 10

    Path("cache/pointmaze-medium-navigate-v0.npz").write_bytes(b"<html>")
    with pytest.raises(iql.InputError, match="cache/pointmaze-medium-navigate-v0.npz is empty, cut short or damaged"):
        load(env_name=MAZE, data_dir="cache")


def test_a_100m_set_is_fetched_and_each_file_is_relabelled_as_it_would_be_alone(server, monkeypatch):
    ogbench = pytest.importorskip("ogbench")
    monkeypatch.setattr(ogbench.utils, "DATASET_URL", server.url)
    stem, files = "cube-double-play-100m-v0/cube-double-play-v0", ogbench_files(DOUBLE)
    for i in range(100):
        for suffix, content in zip(("", "-val"), files.values(), strict=True):
            server.files[f"{stem}-{i:03}{suffix}.npz"] = content, len(content)
    config, sharded, facts = load(env_name=DOUBLE, data_dir="cache", shard_interval=10)
    _, alone, one = load(env_name=DOUBLE, dataset=f"cache/{stem}-099.npz")
    assert facts["transitions"] == 100 * one["transitions"] and len(sharded.validation.rows)
    np.testing.assert_array_equal(sharded.train.rewards, alone.train.rewards)
    assert load(env_name=DOUBLE, dataset="cache/cube-double-play-100m-v0")[2]["sha256"] == facts["sha256"]
    with pytest.raises(iql.InputError, match="no 100M set of pointmaze"):
        load(env_name=MAZE, shard_interval=10)


def test_simultaneous_jobs_share_one_ogbench_download(server, monkeypatch):
    ogbench = pytest.importorskip("ogbench")
    monkeypatch.setattr(ogbench.utils, "DATASET_URL", server.url)
    server.files = {name: (content, len(content)) for name, content in ogbench_files(MAZE).items()}
    server.delay = 0.3
    task = iql.open_task(iql.Config(env_name=MAZE, data_dir="cache"), False)
    with ThreadPoolExecutor(3) as jobs:
        assert len(set(jobs.map(lambda _: task.load(0.0).sha256, range(3)))) == 1
    assert sorted(server.requests) == sorted(server.files)


@pytest.mark.parametrize(
    "name", ["cube-singel-play-singletask-v0", "cube-single-play-v0", "cube-single-plya-singletask-v0"]
)
def test_a_misspelt_ogbench_task_gets_the_nearest_name(name):
    pytest.importorskip("ogbench")
    with pytest.raises(iql.InputError, match=f"Did you mean {CUBE}"):
        load(env_name=name)


# ---- Minari


def create_minari(name, short=False, **options):
    buffers = []
    for episode in range(2):
        n = 3 if short and episode == 1 else 4
        goal = {"z": np.full((n, 1), 2.0), "a": np.ones((n, 1))}
        observations = {"observation": np.stack([np.full(n, 3.0), np.arange(n)], axis=1), "goal": goal}
        observations = jax.tree.map(np.float32, observations)
        flags = dict(terminations=[False, False, episode == 0], truncations=[False, False, episode == 1])
        buffers.append(
            EpisodeBuffer(observations=observations, actions=np.zeros((3, 1), "f"), rewards=[1.0] * 3, **flags)
        )
    with warnings.catch_warnings(action="ignore"):  # about authors and descriptions
        return minari.create_dataset_from_buffers(name, buffers, **{"env": "Maze-v0"} | options)


@pytest.mark.parametrize(
    ("name", "scores", "score"), [("toys/maze-v0", dict(ref_min_score=1, ref_max_score=9), 25), ("maze-v1", {}, None)]
)
def test_minari_data_and_its_live_environment_are_flattened_alike(name, scores, score):
    create_minari(name, **scores)
    config, data, facts = load(env_name=name, normalize_state=False)
    batch = transitions(config, data.scale, data.train)
    assert batch.observations.tolist() == [[1, 2, 3, t] for t in (0, 1, 2)] * 2 and facts["episodes"] == 2
    assert batch.next_observations[:, -1].tolist() == [1, 2, 3] * 2 and batch.masks.tolist() == [1, 1, 0, 1, 1, 1]
    assert Simulator(iql.open_task(config, False).blueprint).reset(0).tolist() == [1, 2, 3, 0]

    run = train(env_name=name)
    assert json.loads((run / "run.json").read_text())["dataset"]["sha256"] == facts["sha256"]
    with pytest.raises(iql.InputError, match=r"trained with observation_keys=\[goal/a,goal/z,observation\]"):
        train(restore_path=run, observation_keys=("observation", "goal"))
    assert [(row["return"], row["score"]) for row in read_log(run, "eval")] == [(3, score)]
    policy = iql.load_policy(run)
    assert policy(gym.make("Maze-v0").reset()[0]).tolist() == policy([1, 2, 3, 0]).tolist()


def test_a_minari_episode_one_observation_short_is_named():
    create_minari("short-v0", short=True)
    with pytest.raises(iql.InputError, match="episode 1 has 3 actions but not 4 observations"):
        load(env_name="short-v0")


def test_an_evaluation_maze_with_other_walls_is_never_scored():
    walls, goals, mirrored = (gym.make("Maze-v0", maze_map=[row]) for row in ([1, 0, 0], [1, "r", "g"], [0, 0, 1]))
    create_minari("same-v0", env=walls, eval_env=goals)
    create_minari("mirrored-v0", env=walls, eval_env=mirrored)
    assert iql.open_task(iql.Config(env_name="same-v0"), False).blueprint.make().unwrapped.maze_map == [[1, "r", "g"]]
    with pytest.raises(iql.InputError, match="other walls"):
        load(env_name="mirrored-v0")
    assert load(env_name="mirrored-v0", eval_episodes=0)[2]["transitions"] == 6


def test_a_failed_minari_download_gives_the_address_and_the_folder(monkeypatch):
    def offline(name):
        raise ConnectionError("no network")

    monkeypatch.setattr(minari, "download_dataset", offline)
    with pytest.raises(
        iql.InputError, match="https://huggingface.co/farama-minari to cache/mujoco/hopper/medium-v0/data"
    ):
        load(env_name="mujoco/hopper/medium-v0", data_dir="cache")


@pytest.mark.parametrize(("name", "data_format"), [("toys/maze-v0", "hdf5"), ("hf://someone/toys/maze-v0", "arrow")])
def test_a_broken_minari_download_is_retried_and_simultaneous_jobs_share_one(name, data_format, monkeypatch):
    create_minari("toys/maze-v0", data_format=data_format)
    host, calls = Path(os.environ["MINARI_DATASETS_PATH"]), []

    def download(asked):
        calls.append(asked)
        target = shutil.copytree(host, os.environ["MINARI_DATASETS_PATH"], dirs_exist_ok=True)
        for file in Path(target).rglob("*.*") if len(calls) == 1 else []:
            if file.suffix in (".hdf5", ".arrow"):
                file.write_bytes(file.read_bytes()[:100])

    monkeypatch.setattr(minari, "download_dataset", download)
    with pytest.raises(iql.InputError, match="Cannot download"):
        load(env_name=name, data_dir="cache")
    with ThreadPoolExecutor(3) as jobs:
        assert list(jobs.map(lambda _: load(env_name=name, data_dir="cache")[2]["transitions"], range(3))) == [6] * 3
    assert calls == [name] * 2
