"""The manual's examples run as they are written."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, launch, read_log, rollouts, save

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def run_commands(block):
    for line in block.splitlines():
        _, program, *arguments = shlex.split(line)
        process = launch(ROOT / program, *arguments, XLA_FLAGS="")  # They run long enough for optimising to pay.
        errors = process.communicate()[1]
        assert process.returncode == 0, errors


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_td3bc_fork_learns(monkeypatch):
    marker, source = "\n# ==== SHARED", (ROOT / "rebrac.py").read_text(encoding="utf-8")
    Path("td3bc.py").write_text(source.replace(marker, blocks("forking.md", "python")[0] + marker), encoding="utf-8")
    data = save(**rollouts("Target-v0", 500))
    options = f"dataset={data} env_name=Target-v0 hidden_dims=[32] lr=3e-3 max_steps=1500 save_dir=run"
    monkeypatch.setattr(sys, "argv", ["td3bc.py", *options.split()])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path("td3bc.py", run_name="__main__")
    assert "bc_loss" not in (row := read_log("run")[-1]) and np.isfinite(row["action_mse"])
    assert read_log("run", "eval")[-1]["return"] > -0.4  # cloning the uniform data would get -1


def test_a_folder_of_logs_becomes_a_ranked_and_exported_policy():
    make, *deployments = blocks("deploying.md", "python")
    exec(make, {})
    run_commands(blocks("deploying.md", "sh")[0])
    ranked = [line.split(",")[0] for line in Path("ranking/ranking.csv").read_text().splitlines()[1:]]
    assert ranked == ["runs/iql", "runs/iql", "runs/bc"]
    for deploy in deployments:
        exec(deploy, names := {})
        left, right = names["actions"].ravel()
        assert 15 < left <= 50 and -50 <= right < -15
    assert (names["values"] < 0).all()
