"""The speed benchmark's counts, medians and tables, and its stopwatch on a made-up peer. No test depends on a speed."""

import os
import time
from importlib import import_module
from pathlib import Path

import commands
import flops
import numpy as np
import psutil
import pytest
import rows
import speed
import summary
import timing
from support import configured

ROWS = {row.name: row for row in rows.ROWS}
MACHINE = dict(hardware="a test", on_cpu=True, flops=dict(float32=100e9, bfloat16=200e9), versions={})


@pytest.mark.parametrize(
    ("name", "by_hand"), [("iql", 0.54e9), ("cql", 7.2e9), ("fql", 12e9), ("iql_large", 6.1e9), ("ifql", 6.1e9)]
)
def test_flops_match_rough_counts_by_hand(name, by_hand):
    assert ROWS[name].flops == pytest.approx(by_hand, rel=0.04)


def test_flops_of_tiny_networks_are_exact():
    # Multiplications in the two layers: critic 5*4 and 4, value 3*4 and 4, actor 3*4 and 4*2.
    critic, value, actor = 2 * 20 + 3 * 4, 2 * 12 + 3 * 4, 2 * 12 + 3 * 8
    targets, q_gradient = 2 * 24, 2 * (24 + 2 * 4 + 4)
    assert flops.update_flops("iql", (4,), 10, (3,), 2) == 20 * (2 * critic + targets + value + 16 + actor)
    assert flops.update_flops("rebrac", (4,), 10, (3,), 2) == 20 * (2 * critic + targets + 20) + 10 * (
        actor + q_gradient
    )
    assert flops.impala_small(64, 9)[::9] == [2 * 64 * 64 * 3 * 3 * 9 * 16, 2 * 8 * 8 * 32 * 512]


@pytest.mark.parametrize("row", rows.ROWS, ids=ROWS)
def test_our_scripts_accept_each_row_with_the_networks_that_it_names(row, tmp_path):
    script = import_module(row.algorithm)
    who = commands.Contestant("ours", precision="bfloat16")
    _, program, *arguments = commands.command(row, who, commands.Plan(), tmp_path / "data.npz", tmp_path / "run")
    config = configured(script, *arguments)
    assert config.recipe != "tuned" and not config.standardize_reward
    assert Path(program).samefile(script.__file__)
    assert (config.hidden_dims, config.actor_dims, config.batch_size) == (row.hidden, row.hidden, row.batch)
    assert (config.precision, config.utd, config.random_steps) == ("bfloat16", 1, 0)
    assert bool(config.online_steps) == (row.kind == "online") != bool(config.max_steps)


def test_a_late_compilation_does_not_shorten_a_rates_window():
    lines = [timing.Line(0, 0, {"steps_per_second": str(rate)}) for rate in [0.01] + [10] * 20]
    assert timing.steady_rates(lines, 10, 5) == [0.01, 10, 10, 10, 10]
    assert timing.steady_rates(lines, 10, 0.1) == [0.01, 10, 10]


def test_a_short_experiment_keeps_the_usual_episodes_per_update():
    short, full = (timing.experiment_plan(ROWS["experiment_iql"], steps) for steps in (2000, 100_000))
    assert (short.steps, short.eval_interval, short.episodes) == (2000, 1000, 2)
    assert (full.steps, full.eval_interval, full.episodes) == (100_000, 5000, 10)


def measured(contestant, *values, section="updates", precision="float32", began=0):
    facts = dict(row="iql", title="IQL", section=section, contestant=contestant, precision=precision, began=began)
    facts |= dict(version="1", update_flops=1e9, machine=MACHINE, cost=6)
    return [facts | {"error" if isinstance(value, str) else "value": value} for value in values]


def test_ratios_are_medians_over_paired_turns_against_the_fastest_peer(tmp_path):
    records = measured("ours", 60, 1, 61) + measured("ours", 90, precision="bfloat16")
    records += (
        measured("jax_corl", 10, 20, 99)
        + measured("unifloral", 30, 0.25, 40)
        + measured("d3rlpy", "exit status 1\n.\nOops")
    )
    for contestant, seconds in dict(ours=2, jax_corl=8, unifloral=10).items():
        records += measured(contestant, seconds, section="launch")
    table = summary.markdown(records)
    assert "| IQL | ours, float32 | 60.0 | 1.00 to 61.0 (3) | 60% | **2.00x** (1.52 to 4.00) Unifloral |" in table
    assert "| ours, bfloat16 | 90.0 | 90.0 to 90.0 (1) | 45% | **3.00x** Unifloral |" in table
    assert "| IQL | ours, float32 | 2.00 | 2.00 to 2.00 (1) | **4.00x** JAX-CORL |" in table
    assert "| d3rlpy, float32 | failed |" in table and "- iql, d3rlpy, float32: exit status 1: Oops" in table
    assert "took 1.4 minutes" in table
    summary.draw(records, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_measuring_again_replaces_a_cell_and_says_that_the_peer_was_not_beside_it():
    table = summary.markdown(measured("ours", 10, 10) + measured("fql", 20) + measured("ours", 50, began=1))
    assert "| 50.0 to 50.0 (1) | 50% | **2.50x** FQL repository, measured apart |" in table


def test_rows_are_chosen_by_name_kind_and_device():
    def names(on_cpu, **options):
        return [row.name for row in speed.select(speed.Options(**options), on_cpu)]

    assert names(False) == list(ROWS) and "seeds_iql" not in names(True)
    assert names(True, rows=["experiment", "cql"]) == ["cql", "experiment_iql"]
    assert names(True, rows=["seeds"]) == ["seeds_iql", "seeds_fql"]


@pytest.mark.parametrize("argument", ["rows=iqll", "fql=nowhere", "precisions=float16", "repeat=3", "repeats=0"])
def test_bad_options_end_with_a_message(argument, capsys):
    assert speed.main([argument]) == 2
    assert capsys.readouterr().err.startswith("Error: ") and not os.listdir()


FAKE_PEER = """
import os, sys, d4rl, gym, tqdm, wandb
options = dict(argument.split("=") for argument in sys.argv[1:])
assert os.environ["JAX_ENABLE_COMPILATION_CACHE"] == "false"
open(__file__ + ".pid", "w").write(str(os.getpid()))
env = gym.make("any")
assert d4rl.qlearning_dataset(env)["observations"].shape[1:] == (17,)
for block in tqdm.tqdm(range(1, int(options["max_steps"]) // 8 + 1)):
    if block * 8 % int(options["eval_interval"]) == 0:
        env.reset()
        wandb.log({})
"""


def fake_timer(tmp_path, source):
    (tmp_path / "algos").mkdir()
    (tmp_path / "algos" / "iql.py").write_text(source)
    who = commands.Contestant("jax_corl", tmp_path)
    return timing.Timer(ROWS["iql"], who, rows.VECTORS.dataset(tmp_path), 1e-6, 120, 1e9)


def test_a_peer_is_timed_through_its_main_program_and_then_ended(tmp_path):
    timer = fake_timer(tmp_path, FAKE_PEER)
    launch, again = speed.long_turn(timer._replace(row=ROWS["launch_iql"]), speed.Options())
    assert (launch["section"], again["section"]) == ("launch", "relaunch") and again["value"] == launch["value"]
    turns = speed.rates([[timer]], 2)
    for rate in next(turns), next(turns):
        assert rate["section"] == "updates" and rate["value"] == np.median(rate["rates"])
        peer = psutil.Process(int((tmp_path / "algos" / "iql.py.pid").read_text()))
        assert any(time.sleep(0.01) or peer.status() == psutil.STATUS_STOPPED for _ in range(500))  # between its turns
    assert not list(turns)
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "algos" / "iql.py.pid").read_text()), 0)
    with timer.start(commands.Plan(eval_interval=16, seed=3)) as run:
        lines = run.follow("eval.csv", 3)
        assert [next(lines).step, next(lines).step] == [16, 32]


def test_a_failing_peer_is_recorded_with_its_last_words(tmp_path):
    records = list(speed.rates([[fake_timer(tmp_path, "raise KeyError('lost')")]], 2))
    assert len(records) == 2
    assert all(record["error"].endswith("KeyError: 'lost'") and "value" not in record for record in records)


def test_contestants_alternate_and_an_interrupted_run_keeps_its_results(tmp_path, monkeypatch, capsys):
    order = []

    def rate(process):
        timer = process.timer
        if len(order) == 5:
            raise KeyboardInterrupt
        order.append(timer.who.name)
        return dict(value=30 if timer.who.name == "ours" else 20)

    monkeypatch.setattr(timing.Paused, "rate", rate)
    monkeypatch.setattr(timing.Paused, "warm_up", lambda _: None)
    monkeypatch.setattr(speed, "version", lambda _: "1")
    monkeypatch.setattr(speed, "probe_machine", lambda: MACHINE)
    assert speed.main([f"fql={tmp_path}", "rows=sac", "precisions=float32", "out=out"]) == 130
    assert order == ["ours", "fql", "fql", "ours", "ours"]
    table = capsys.readouterr().out
    assert speed.main(["repeats=0", "out=out"]) == 0
    assert "**1.50x** (1.50 to 1.50) FQL repository |" in table and capsys.readouterr().out == table

    monkeypatch.setitem(MACHINE, "hardware", "another")
    assert speed.main(["out=out"]) == 2
