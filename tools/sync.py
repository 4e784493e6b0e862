"""Copies the shared half of one script into the others.

python tools/sync.py iql.py    # after editing iql.py below its marker
python tools/sync.py           # only checks: prints a diff and exits with 1 if the halves differ
"""

import argparse
import difflib
import re
import sys
from pathlib import Path

SCRIPTS = (
    "bc.py",
    "cql.py",
    "fql.py",
    "ifql.py",
    "iql.py",
    "rebrac.py",
    "sac.py",
)  # by name, so that forks are left alone
MARKER = "# ==== SHARED"
ROOT = Path(__file__).resolve().parent.parent


def halves(path: Path) -> tuple[str, str]:
    """The script's own half, and the shared half from its marker line on."""
    parts = re.split(f"^(?={MARKER})", path.read_text(encoding="utf-8"), flags=re.MULTILINE)
    if len(parts) != 2:
        raise ValueError(f"{path} needs exactly one line that starts with '{MARKER}'.")
    return parts[0], parts[1]


def copy(source: Path, root: Path = ROOT) -> list[str]:
    """Returns the names of the scripts that changed."""
    shared = halves(source)[1]
    scripts = {name: halves(root / name) for name in SCRIPTS}  # read them all before changing any
    changed = [name for name, (_, theirs) in scripts.items() if theirs != shared]
    for name in changed:
        (root / name).write_text(scripts[name][0] + shared, encoding="utf-8", newline="\n")
    return changed


def differences(root: Path = ROOT) -> str:
    """A diff of each shared half against the commonest one. Empty when all agree."""
    shared = {name: halves(root / name)[1] for name in SCRIPTS}
    usual = max(shared, key=lambda name: [*shared.values()].count(shared[name]))
    lines = shared[usual].splitlines(keepends=True)
    diffs = (difflib.unified_diff(lines, text.splitlines(keepends=True), usual, name) for name, text in shared.items())
    return "".join(line for diff in diffs for line in diff)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", nargs="?", type=Path, help="the script whose shared half is the right one")
    source = parser.parse_args().source
    try:
        if source:
            print("Updated:", ", ".join(copy(source)) or "nothing")
            return 0
        print((diff := differences()) or "The shared halves are identical.")
        return int(bool(diff))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
