"""tools/report.py, on one real run and on made-up logs beside real resolved options."""

import csv
import html
import json
import re
from pathlib import Path

import numpy as np
import pytest
import report
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from reporting import figures, methods, published, runs, scores
from support import ROOT, TINY, launch, read_log, script, snapshot

import iql

HOPPER, WALKER, MAZE, PEN = "hopper-medium-v2", "walker2d-medium-v2", "antmaze-large-play-v2", "pen-human-v1"
CUBE, GIANT = "cube-single-play-singletask-v0", "antmaze-giant-navigate-singletask-task2-v0"
ODD = "<b>&_%"


def fake(env_name, name=None, algorithm="iql", value=lambda step, seed: 50.0, stop=np.inf, info=(), **options):
    """A run directory with the script's own options, and logs that hold value(step, seed) up to `stop`."""
    config = script(algorithm).Config(env_name=env_name, **{"eval_interval": 100_000} | options)
    folder = Path("runs", name or str(len(list(Path().glob("runs/*")))))
    folder.mkdir(parents=True)
    header = dict(script=algorithm, replaced=config._replaced, config=json.loads(config.model_dump_json()))
    header |= dict(dataset={"sha256": "a" * 64}, caveat="", versions={"mujoco": "3.2.7"})
    (folder / "run.json").write_text(json.dumps(header | dict(info)))
    steps = {*range(config.eval_interval, config.total_steps, config.eval_interval), config.total_steps}
    steps = sorted(step for step in steps | {config.max_steps or config.total_steps} if step <= stop)
    rows = [(step, seed, value(step, seed)) for step in steps for seed in config.seeds]
    scored = iql.identify(env_name, config.dataset).benchmark in ("d4rl", "ogbench")
    if rows and config.total_steps:
        (folder / "train.csv").write_text("step,seed,q_mean\n" + "".join(f"{t},{s},{-x}\n" for t, s, x in rows))
    if rows and env_name and config.eval_episodes:
        lines = [f"{t},{s},{10 * x},{x if scored else ''}\n" for t, s, x in rows]
        (folder / "eval.csv").write_text("step,seed,return,score\n" + "".join(lines))
    return folder


def grouping(**options):
    """The tasks of each method."""
    found = runs.read_runs([Path("runs")])[0]
    methods.name_methods(found, **options)
    return {method: {run.task for run in group} for method, group in runs.grouped(found, lambda x: x.method).items()}


@pytest.fixture
def drawn(monkeypatch):
    """The figures that were made. Rendering them would take most of these tests' time."""
    made = {}
    monkeypatch.setattr(figures.Picture, "uri", "")
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: made.setdefault(figure))
    return made


def run_report(*options):
    """The Markdown, and each seed's final value by method and task."""
    assert report.main(["runs", *options]) == 0
    finals = {}
    for row in csv.DictReader(Path("report/scores.csv").read_text().splitlines()):
        if row["value"]:  # A seed that diverged has none.
            finals.setdefault((row["method"], row["task"]), []).append(float(row["value"]))
    return Path("report/report.md").read_text(), finals


# ---- Methods ---------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("name", ["cql", "fql", "ifql", "iql", "rebrac", "sac"])
def test_published_settings_seeds_and_reporting_do_not_split_a_method(name):
    tasks = {HOPPER, MAZE, PEN, CUBE, GIANT, "visual-" + CUBE}
    for task in tasks:
        fake(task, algorithm=name)
        fake(task, algorithm=name, seed=1, n_seeds=2, log_interval=7, run_group="again")
    assert grouping() == {name: tasks}


@pytest.mark.parametrize(
    "jobs, expected",
    [
        # beta is published for antmaze (10) and pen (0.5). Locomotion takes the default, 3.
        ([({}, "HMP"), (dict(beta=1), "HMP")], {"": "HMP", " beta=1": "HMP"}),
        ([(dict(beta=3), "HMP"), (dict(beta=10), "HMP")], {" beta=3": "HMP", " beta=10": "HMP"}),
        ([({}, "HWM"), (dict(beta=1), "H")], {"": "HWM", " beta=1": "H"}),
        ([({}, "HMP"), (dict(beta=1), "M")], {"": "HMP", " beta=1": "M"}),
        ([({}, "HMP"), (dict(beta=10), "HMP")], {"": "HMP", " beta=10": "HMP"}),
        ([({}, "HMP"), (dict(beta=1), "HMP"), (dict(beta=10, seed=1), "M")], {"": "HMP", " beta=1": "HMP"}),
        ([(dict(beta=1), "HW"), (dict(beta=2), "H"), (dict(beta=4), "W")],
         {" beta=1": "HW", " beta=2": "H", " beta=4": "W"}),
        ([(dict(beta=1), "H"), (dict(beta=2), "M")], {"": "HM"}),  # tuned per task
        ([({}, "HM"), (dict(tau=0.1), "HM")], {"": "HM", " tau=0.1": "HM"}),
        ([({}, "HM"), (dict(beta=1, expectile=0.6), "HM")], {"": "HM", " beta=1 expectile=0.6": "HM"}),
        ([({}, "HM"), (dict(recipe="fql"), "HM")], {" recipe=original": "HM", " recipe=fql": "HM"}),
        ([({}, "HMC"), (dict(online_steps=1000), "HMC")], {"": "HMC", " online_steps=1000": "HMC"}),
        ([({}, "HMC"), (dict(discount=0.9), "HMC")], {"": "HMC", " discount=0.9": "HMC"}),
    ],
)  # fmt: skip
def test_options_compared_within_a_task_name_the_methods(jobs, expected):
    tasks = dict(H=HOPPER, W=WALKER, M=MAZE, P=PEN, C=CUBE)
    for options, letters in jobs:
        for letter in letters:
            fake(tasks[letter], **options)
    assert grouping() == {"iql" + label: {tasks[x] for x in letters} for label, letters in expected.items()}


def test_options_that_follow_from_a_choice_stay_out_of_its_label():
    for task in (HOPPER, MAZE, PEN):
        for options in ({}, dict(hidden_dims=(32,)), dict(online_steps=5)):
            fake(task, algorithm="cql", **options)
    assert grouping() == dict.fromkeys(["cql", "cql hidden_dims=[32]", "cql online_steps=5"], {HOPPER, MAZE, PEN})


def test_different_options_on_one_task_are_never_averaged():
    fake(HOPPER, algorithm="sac", max_steps=10)
    fake(HOPPER, algorithm="sac", max_steps=10, online_steps=20)
    fake(MAZE, info=dict(replaced={}), beta=5)  # as if another release had published 5
    fake(MAZE)
    assert set(grouping()) == {"sac", "sac online_steps=20", "iql beta=5", "iql beta=10"}


def test_a_run_of_release_0_1_is_pooled_with_one_that_has_later_options_at_their_defaults():
    config = json.loads((fake(HOPPER, seed=1) / "run.json").read_text())["config"]
    later = (
        "horizon_length",
        "action_chunking",
        "num_qs",
        "q_pessimism",
        "sparse_reward",
        "action_low",
        "warmup_steps",
    )
    fake(HOPPER, info=dict(config={name: x for name, x in config.items() if name not in later} | dict(seed=0)))
    assert set(grouping()) == {"iql"}


def test_restored_runs_inherit_settings_whatever_their_paths():
    for task in (HOPPER, MAZE, PEN):
        for seed in range(2):
            source = fake(task, seed=seed)
            config = json.loads((source / "run.json").read_text())["config"] | dict(restore_path=str(source))
            for changes in ({}, dict(beta=1)):
                replaced = dict(restore_path=None) | {name: config[name] for name in changes}
                fake(task, info=dict(replaced=replaced, config=config | changes))
    assert grouping() == dict.fromkeys(
        ["iql", "iql restore_path=run", "iql restore_path=run beta=1"], {HOPPER, MAZE, PEN}
    )


def test_by_and_ignore_overrule_the_grouping():
    fake(HOPPER, run_group="a", tau=0.1)
    fake(HOPPER, run_group="b", seed=1)
    assert set(grouping(ignore=["tau"])) == {"iql"}
    assert set(grouping(by=["run_group"], ignore=["tau"])) == {"iql run_group=a", "iql run_group=b"}


def test_own_files_are_tasks():
    for dataset, digest in [("a/x.npz", "1"), ("b/x.npz", "2"), ("a/y.npz", "3"), ("moved/y.npz", "3")]:
        fake("Hopper-v5", dataset=dataset, info=dict(dataset={"sha256": digest}))
    fake(HOPPER, dataset="local.hdf5")
    assert grouping() == {"iql": {HOPPER, "Hopper-v5 (a/x.npz)", "Hopper-v5 (b/x.npz)", "Hopper-v5 (y.npz)"}}


def test_recordings_in_an_ogbench_environment_are_own_files():
    env = "ogbench:cube-single-singletask-v0"
    for name in "ab":
        fake(env, dataset=f"{name}.npz", info=dict(dataset={"sha256": name}))
    assert grouping() == {"iql": {f"{env} (a.npz)", f"{env} (b.npz)"}}


# ---- Scores ----------------------------------------------------------------------------------------------------------


def peaked(step, seed):
    """Best at step 200,000, and different at every step."""
    return 90 - ((step - 200_000) / 100_000) ** 2 + seed**2


@pytest.mark.parametrize(
    "task, options, steps, note",
    [
        (HOPPER, {}, [10**6], None),
        (MAZE, dict(algorithm="fql"), [500_000], None),
        (CUBE, dict(eval_interval=50_000), [800_000, 900_000, 10**6], None),
        ("visual-" + CUBE, {}, [300_000, 400_000, 500_000], None),
        (CUBE, dict(max_steps=500_000), [500_000], "at step 500,000, where the protocol runs to 1,000,000"),
        (HOPPER, dict(max_steps=500_000), [500_000], "at step 500,000, where the protocol runs to 1,000,000"),
        (CUBE, dict(eval_interval=200_000), [10**6], "other steps were not evaluated"),
        (MAZE, dict(eval_episodes=10), [10**6], "10 episodes per evaluation, where the protocol has 100"),
        (CUBE, dict(algorithm="sac"), [10**6], "after 1,000,000 online steps"),
    ],
)
def test_final_scores_follow_the_protocol(task, options, steps, note, drawn):
    fake(task, value=peaked, n_seeds=3, **options)
    text, finals = run_report("metrics=")
    expected = np.array([[peaked(step, seed) for step in steps] for seed in range(3)]).mean(axis=1)
    np.testing.assert_allclose(list(finals.values()), [expected])
    assert f"| {task} | {expected.mean():.1f} ± {expected.std(ddof=1):.1f} (3) |" in text
    assert note in text if note else "protocol" not in text


def test_fine_tuning_is_quoted_at_the_end_of_each_phase(drawn):
    fake(CUBE, value=peaked, online_steps=200_000)
    assert run_report()[1] == {
        ("iql (before fine-tuning)", CUBE): [peaked(10**6, 0)],
        ("iql", CUBE): [peaked(1_200_000, 0)],
    }


def middle_mean(scores):
    ordered = np.sort(scores, axis=-1)
    cut = ordered.shape[-1] // 4
    return ordered[..., cut : ordered.shape[-1] - cut].mean(axis=-1)


def test_the_aggregate_matches_a_stratified_bootstrap_in_numpy(drawn):
    rng = np.random.default_rng(1)
    table = rng.normal([[20], [50], [80]], 8, (3, 5))
    for task, row in zip((HOPPER, WALKER, MAZE), table, strict=True):
        fake(task, n_seeds=5, value=lambda _, seed, row=row: row[seed])
    fake("Hopper-v5", dataset="own.npz", n_seeds=5, value=lambda *_: 300)
    text, finals = run_report("metrics=")
    assert finals["iql", "Hopper-v5 (own.npz)"] == [3000] * 5 and "## Returns" in text
    iqm, low, high = map(float, re.search(r"\| iql \| (\S+) \| (\S+) to (\S+) \| 5 \|", text).groups())
    draws = table[np.arange(3)[:, None], rng.integers(5, size=(50_000, 3, 5))].reshape(-1, 15)
    assert iqm == round(middle_mean(table.ravel()), 1)
    np.testing.assert_allclose([low, high], np.percentile(middle_mean(draws), [2.5, 97.5]), atol=0.3)
    assert run_report("metrics=")[0] == text


def test_a_task_with_more_seeds_weighs_no_more():
    few, many = np.array([10.0, 40]), np.array([20.0, 30, 60, 70, 80, 90])
    assert scores.iqm(few, many) == pytest.approx(middle_mean(np.concatenate([few.repeat(3), many])))


def test_methods_are_compared_only_on_the_same_tasks(drawn):
    for name, tasks in dict(iql=(HOPPER, WALKER, MAZE), cql=(HOPPER, WALKER, MAZE), rebrac=(HOPPER, WALKER)).items():
        for task in tasks:
            fake(task, algorithm=name, value=lambda *_, task=task: 80 if task == MAZE else 20)
    fake(MAZE, algorithm="rebrac", stop=900_000)
    sections = [part for part in run_report("metrics=")[0].split("## ") if part.startswith("Interquartile")]
    found = [dict(re.findall(r"\| (\w+) \| ([\d.]+) \| needs 2 seeds", part)) for part in sections]
    assert found == [dict(iql="40.0", cql="40.0"), dict(iql="20.0", cql="20.0", rebrac="20.0")]
    assert "each of these tasks: rebrac." in sections[0]


def test_curves_are_the_mean_and_spread_of_the_finished_seeds(drawn):
    fake(HOPPER, value=peaked, n_seeds=2)
    fake(HOPPER, value=peaked, seed=2, eval_interval=50_000)
    fake(HOPPER, value=peaked, seed=3, stop=300_000)
    run_report("metrics=q_mean")
    steps = np.arange(1, 11) * 100_000
    for figure, sign in zip(drawn, (1, -1), strict=True):
        values = sign * peaked(steps[:, None], np.arange(3))
        (mean, unfinished), (band,) = figure.axes[0].lines, figure.axes[0].collections
        np.testing.assert_allclose(mean.get_xydata(), np.c_[steps, values.mean(axis=1)])
        np.testing.assert_allclose(unfinished.get_ydata(), sign * peaked(steps[:3], 3))
        edges = band.get_paths()[0].vertices
        np.testing.assert_allclose([np.ptp(edges[edges[:, 0] == x, 1]) for x in steps], 2 * values.std(axis=1, ddof=1))


# ---- Flags, and runs in every state ----------------------------------------------------------------------------------


def test_unfinished_runs_are_flagged_and_not_scored(drawn):
    fake(HOPPER, "done")
    fake(HOPPER, "half", seed=1, stop=500_000)
    fake(HOPPER, "new", seed=2, stop=0)
    (fake(HOPPER, "evaluating", seed=3) / "eval.csv").unlink()
    cut = fake(HOPPER, "cut", seed=4, n_seeds=2) / "eval.csv"
    cut.write_bytes(cut.read_bytes()[:-4])  # Its last score reads 5, not 50.
    fake(HOPPER, "nan", seed=6, value=lambda step, _: np.nan if step == 10**6 else 1)
    fake(None, "no simulator", dataset="robot.npz")
    (fake(HOPPER, "foreign") / "run.json").write_text("[]")
    text, finals = run_report()
    assert finals == {("iql", HOPPER): [50]}
    assert set(re.findall(r"\| (Unfinished|Unreadable|Not finite) \| ([^|]+) \|", text)) == {
        *(("Unfinished", name) for name in ("half", "new", "evaluating", "cut")),
        ("Not finite", "nan"),
        ("Unreadable", "foreign"),
    }
    assert "At step 500,000 of 1,000,000" in text and "Unfinished, and left out: 5 of 7 seeds." in text


def test_a_linked_run_counts(drawn):
    fake(HOPPER, value=lambda *_: 90)
    Path("runs/linked").symlink_to(fake(HOPPER, seed=1, value=lambda *_: 10).rename("elsewhere").absolute())
    Path("runs/loop").symlink_to(Path("runs").absolute())
    assert "| 50.0 ± 56.6 (2) |" in run_report("metrics=")[0]


def test_diverged_seeds_are_marked_wherever_their_methods_score_goes(drawn):
    for task in (HOPPER, WALKER):
        fake(task, n_seeds=2)
        fake(task, seed=2, n_seeds=2, stop=300_000, info=dict(diverged="The weights of seed 2 stopped being finite."))
    text, _ = run_report("metrics=")
    assert "Unfinished" not in text and "| Diverged |" in text
    for name in ("scores-d4rl.tex", "aggregate-1.tex", "scores.csv", "report.html"):
        assert "diverged" in Path("report", name).read_text().lower(), name
    assert any("diverged" in label.get_text() for label in next(iter(drawn)).axes[0].get_yticklabels())


def test_cut_episodes_are_marked_as_off_the_protocol(drawn):
    fake(HOPPER, max_traj_length=50)
    assert "cut at 50 steps, which is off the protocol" in run_report("metrics=")[0]
    assert "cut at 50 steps" in Path("report/scores.csv").read_text()


def test_a_name_that_looks_like_a_formula_stays_text(drawn):
    fake(HOPPER, "=1+1", info=dict(script="@sum"))
    run_report("metrics=")
    cells = [cell for row in csv.reader(Path("report/scores.csv").read_text().splitlines()) for cell in row]
    assert {"'=1+1", "'@sum"} <= set(cells) and not any(cell.startswith(("=", "@")) for cell in cells)


def test_a_repeated_seed_counts_once(drawn):
    fake(HOPPER, "pair", n_seeds=2, value=lambda _, seed: seed)
    fake(HOPPER, "retry", seed=1, stop=200_000)
    text, finals = run_report("runs/pair", "metrics=")  # Naming a run twice is no repeat.
    assert finals == {("iql", HOPPER): [0, 1]}
    assert re.findall(r"Repeated seed \| (\w+) \| Left out for seed (\d)", text) == [("retry", "1")]


def test_other_data_and_simulators_are_flagged_within_a_task(drawn):
    for task in (HOPPER, WALKER, MAZE, PEN):
        fake(task, info=dict(dataset={"sha256": task}))
    fake(HOPPER, algorithm="cql")
    fake(WALKER, seed=1, info=dict(dataset={"sha256": WALKER}, versions={"mujoco": "3.3.0"}))
    fake(MAZE, legacy_simulator=True, info=dict(dataset={"sha256": MAZE}))
    fake(PEN, seed=1, info=dict(dataset={"sha256": PEN}, versions={"mujoco": "3.2.7", "jax": "9", "ogbench": "9"}))
    text, finals = run_report("metrics=")
    flagged = set(re.findall(r"\| (\w+) differ \| (\S+)", text))
    assert flagged == {("Data", HOPPER), ("Simulators", WALKER), ("Simulators", MAZE)}
    assert ("iql legacy_simulator=true", MAZE) in finals


def test_a_caveat_goes_wherever_its_score_does(drawn):
    fake("kitchen-mixed-v0", info=dict(caveat="Approximate."))
    fake(HOPPER)
    run_report("metrics=")
    for name in ("scores-d4rl.tex", "aggregate-1.tex", "scores.csv", "report.md", "report.html"):
        assert "Approximate." in Path("report", name).read_text(), name
    assert [figure.get_suptitle() for figure in drawn] == ["kitchen-mixed-v0: Approximate."] * 2


def test_logs_saved_by_a_spreadsheet_read_the_same(drawn):
    folder = fake(CUBE, value=peaked, n_seeds=2)
    before = run_report()
    for file in folder.glob("*.csv"):
        header, *rows = file.read_text().replace("1000000,", "1.00E+06,").splitlines()
        file.write_bytes("\r\n".join([header, ",,", *rows[::-1]]).encode("utf-8-sig"))
    assert run_report() == before


# ---- The command -----------------------------------------------------------------------------------------------------


def test_real_runs_from_another_folder_without_jax():
    task = dict(env_name="Pendulum-v1", dataset="data.npz", max_traj_length=5, **TINY)
    rows = np.random.default_rng(0).normal(size=(20, 5))
    np.savez("data.npz", observations=rows[:, :3], actions=rows[:, 3:4], rewards=rows[:, 4], terminals=rows[:, 4] > 1)
    iql.train(iql.Config(**task, max_steps=4, eval_interval=2, n_seeds=2, save_dir="runs/beta=3"))
    iql.train(iql.Config(restore_path="runs/beta=3", max_steps=0, eval_episodes=3, save_dir="runs/again"))
    process = launch("-X", "importtime", ROOT / "tools/report.py", "runs", "formats=[png,pdf]")
    imports = process.communicate()[1]
    assert process.returncode == 0 and "pandas" in imports and "jaxlib" not in imports

    page = Path("report/report.html").read_text()
    for run in ("beta=3", "again"):
        returns = [row["return"] for row in read_log(f"runs/{run}", "eval")[-2:]]
        assert f">{np.mean(returns):.1f} ± {np.std(returns, ddof=1):.1f} (2)" in page
    assert "Unfinished" not in page and "iql max_steps=0 restore_path=run" in page
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert page.count("data:image/png") == 2 and "url(" not in page and "<script" not in page
    assert Path("report/curve-score.pdf").read_bytes().startswith(b"%PDF")
    assert Path("report/curve-q_mean.png").read_bytes().startswith(b"\x89PNG")


def test_names_are_shown_as_text(monkeypatch):
    name, made, save = f"_$\\no$ *a* | {ODD}", [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda figure, *a, **k: (made.append(figure), save(figure, *a, **k)))
    fake(HOPPER, ODD, info=dict(script=name))
    text, _ = run_report("metrics=", f"title={ODD}")
    for page in (Path("report/report.html").read_text(), MarkdownIt().enable("table").render(text)):
        assert "<b>" not in page
        assert {ODD, name} <= {html.unescape(cell) for cell in re.findall(r"<td>(.*?)</td>", page)}
    assert r"\textless{}b\textgreater{}\&\_\% & \_\$\textbackslash{}no\$" in Path("report/runs.tex").read_text()
    assert [label.get_text() for label in made[0].legends[0].get_texts()] == [name]  # As mathtext, \no would raise.


def test_only_its_own_files_are_replaced(drawn, capsys):
    fake(HOPPER)
    Path("report").mkdir()
    Path("report/notes.tex").write_text("mine")
    run_report()
    run_report("metrics=")
    assert Path("report/notes.tex").read_text() == "mine" and not Path("report/curve-q_mean.png").exists()
    for name in ("curve-q_mean.png", "scores-d4rl.tex"):  # someone else's, and then edited
        Path("report", name).write_text("mine")
        before = snapshot("report")
        assert report.main(["runs"]) == 2
        assert name in capsys.readouterr().err and snapshot("report") == before


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("", "Give run directories"),
        ("nowhere", "nowhere is not a folder"),
        ("empty", "no run.json in or under empty"),
        ("runs/bad", "eval.csv is not a comma-separated table"),
        ("runs metric=q_mean", "Did you mean metrics?"),
        ("runs metrics=qmean", "Did you mean q_mean?"),
        ("runs by=betta", "Did you mean beta?"),
        ("runs formats=gif", "'png' or 'pdf'"),
        ("runs out=runs/0/run.json", "run.json"),
    ],
)
def test_bad_input_is_refused(arguments, message, drawn, capsys):
    fake(HOPPER)
    (fake(HOPPER, "bad") / "eval.csv").write_text("step;seed\n1;0\n")
    Path("empty").mkdir()
    before = snapshot(".")
    assert report.main(arguments.split()) == 2
    assert message in capsys.readouterr().err and snapshot(".") == before


def test_help_names_every_option(capsys):
    assert report.main(["--help"]) == 0
    text = capsys.readouterr().out
    assert all(f"  {name}=" in text for name in report.Options.model_fields)


# ---- For a paper -----------------------------------------------------------------------------------------------------


def test_a_papers_table_has_names_order_domain_means_bold_phases_and_quoted_scores(drawn):
    for task, level in (HOPPER, 40), (WALKER, 60), (MAZE, 10):
        fake(task, n_seeds=2, value=lambda step, seed, level=level: level + 2 * seed)
        fake(task, algorithm="fql", online_steps=10**6, n_seeds=2, value=lambda step, _: 20 if step <= 10**6 else 42)
    Path("names.yaml").write_text(f"iql: IQL & co\nfql:\n{WALKER}: Walker\n")
    text, _ = run_report("metrics=", "names=names.yaml", "published=corl:IQL,qam")
    lines = [line for line in text.partition("## D4RL")[2].splitlines() if line.startswith("|")]
    assert [re.sub(r" \\\[.*?\]", "", line) for line in (lines[0], *lines[2:7])] == [
        r"| Task | IQL \& co | fql | IQL (CORL) |",
        "| Walker | **61.0 ± 1.4 (2)** | 20.0 ± 0.0 → 42.0 ± 0.0 (2) | 80.9 ± 3.2 |",
        f"| {HOPPER} | **41.0 ± 1.4 (2)** | **20.0 ± 0.0 → 42.0 ± 0.0 (2)** | 67.5 ± 3.8 |",
        "| locomotion mean | **51.0 ± 1.4** | 20.0 ± 0.0 → 42.0 ± 0.0 | 74.2 |",
        f"| {MAZE} | 11.0 ± 1.4 (2) | **20.0 ± 0.0 → 42.0 ± 0.0 (2)** | 42.0 ± 4.5 |",
        "| mean of 3 tasks | 37.7 ± 1.4 | **20.0 ± 0.0 → 42.0 ± 0.0** | 63.5 |",
    ]
    assert "(CORL) are their authors' results" in text and "QAM" not in text
    latex = Path("report/scores-d4rl.tex").read_text()
    assert [line.count("textbf") for line in latex.splitlines() if "pm$" in line and "&" in line] == [1, 2, 1, 1, 1]
    assert r"\label{tab:scores-d4rl}" in latex and r"within 5\% of the best" in latex and latex.count("midrule") == 3

    for content in ("iqll: IQL", "iql: fql"):
        Path("names.yaml").write_text(content)
        assert report.main(["runs", "names=names.yaml"]) == 2


def test_a_quoted_mean_stands_only_beside_the_same_tasks():
    (fql,), (qam,) = published.columns(["fql:FQL"]), published.columns(["qam:FQL"])
    five = [f"cube-double-play-singletask-task{k}-v0" for k in range(1, 6)]
    assert (fql.of_mean([CUBE]), fql.of_mean(five), fql.of_mean(five[:2])) == ("97 ± 2", "29 ± 2", "48.5")
    assert (qam.of_mean(five), qam.of_mean(five[:4])) == ("46 → 100", "")


def test_improvement_profiles_curves_and_the_datas_line(drawn):
    values = {HOPPER: ([1, 5, 9], [5, 6, 0]), WALKER: ([50, 60, 70], [10, 20, 30])}
    for task, pair in values.items():
        for name, seeds in zip(("iql", "cql"), pair, strict=True):
            info = dict(dataset=dict(sha256="a", mean_return=330))
            fake(task, algorithm=name, n_seeds=3, value=lambda step, seed, x=seeds: x[seed] * step / 10**6, info=info)
    text, _ = run_report("metrics=", "width=column")
    assert f"| iql over cql | {(5.5 / 9 + 1) / 2:.2f} |" in text
    assert {figure.get_figwidth() for figure in drawn} == {3.25}
    _, profile, curves = drawn
    x, y = profile.axes[0].lines[0].get_data()
    assert dict(zip(x, y, strict=True))[9] == 0.5 and (y[0], y[-1]) == (1, 0)
    assert curves.axes[0].lines[-1].get_ydata() == pytest.approx(
        [33, 33]
    )  # The fake scores are a tenth of the returns.
    assert f"iql,{WALKER},score,500000,30.0,5.0,3" in Path("report/curves.csv").read_text().splitlines()
