import ast
import shutil

import pytest
import sync
from support import ROOT


@pytest.fixture
def checkout(tmp_path):
    for name in sync.SCRIPTS:
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def test_the_shared_halves_are_identical():
    difference = sync.differences()
    assert not difference, f"Run tools/sync.py with the script that you edited.\n{difference}"


def test_an_edit_is_shown_then_copied_and_forks_are_left_alone(checkout):
    fork = shutil.copy(checkout / "iql.py", checkout / "mine.py")
    own_half, forked = sync.halves(checkout / "sac.py")[0], fork.read_bytes()
    with (checkout / "fql.py").open("a") as file:
        file.write("# an edit\n")
    assert "+++ fql.py" in sync.differences(checkout) and "+# an edit" in sync.differences(checkout)

    assert len(sync.copy(checkout / "fql.py", checkout)) == 6
    assert sync.differences(checkout) == ""
    assert sync.halves(checkout / "sac.py") == (own_half, sync.halves(checkout / "fql.py")[1])
    assert fork.read_bytes() == forked


def test_a_script_without_its_marker_stops_the_copy_before_any_change(checkout):
    (checkout / "sac.py").write_text("nothing")
    with (checkout / "iql.py").open("a") as file:
        file.write("# an edit\n")
    with pytest.raises(ValueError, match="sac.py"):
        sync.copy(checkout / "iql.py", checkout)
    assert "an edit" not in (checkout / "cql.py").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", sync.SCRIPTS)
def test_a_script_imports_no_other_and_benchmarks_only_inside_functions(name):
    def imported(nodes):
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        return {x.split(".")[0] for x in names + [node.module for node in nodes if isinstance(node, ast.ImportFrom)]}

    tree = ast.parse((ROOT / name).read_text(encoding="utf-8"))
    assert not imported(list(ast.walk(tree))) & {"tools", *(other.removesuffix(".py") for other in sync.SCRIPTS)}
    assert not imported(tree.body) & {"d4rl_gymnasium", "ogbench", "minari", "wandb"}
