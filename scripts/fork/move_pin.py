"""Move the pin to another upstream release.

Shows how each file that we change differs there, drops each fix whose test passes there, and
merges our other changes into it. At a conflict it stops, with the merged tree under
build/merge. Otherwise it records the result, rebuilds, and lists the JAX Ops that have no rule.
"""

import argparse
import difflib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import overlay
from fixes import Fix, read_fixes
from record_edits import collect_recorded_files, write_recorded_files

import edits


MERGE_DIRECTORY = overlay.ROOT / "build" / "merge"
#: Contains a directory for each remaining fix, with the files that it edits.
MERGED_FIXES = MERGE_DIRECTORY / "fixes"
PYTHON = overlay.ROOT / ".venv" / "bin" / "python"

LIST_OPS = """
from pytensor.link.jax.coverage import find_ops_without_rule

names = sorted(f"{op.__module__}.{op.__qualname__}" for op in find_ops_without_rule())
print(f"JAX Ops that have no rule: {len(names)}", *names, sep="\\n  ")
"""


def show_diff(name: str, old: Path, new: Path) -> None:
    before, after = (
        (overlay.read_text_if_present(root / name) or "").splitlines()
        for root in (old, new)
    )
    diff = difflib.unified_diff(before, after, f"a/{name}", f"b/{name}", lineterm="")
    print("\n".join(diff) or f"{name}: unchanged")


def ask_confirmation(question: str) -> bool:
    print(f"{question} [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def is_fixed_upstream(fix: Fix, release: Path) -> bool:
    """Return whether the test of `fix` passes on the unmodified `release`."""
    command = [PYTHON, "-P", "-m", "pytest", "--exitfirst", fix.test_path]
    result = subprocess.run(
        [str(argument) for argument in command],
        cwd=overlay.ROOT,
        env=os.environ | {"PYTHONPATH": str(release), "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
    )
    return result.returncode == 0


def merge_fixes(old: Path, new: Path) -> overlay.Files:
    """Return the files for `MERGED_FIXES`, by their path relative to `MERGE_DIRECTORY`."""
    files: overlay.Files = {}
    for fix in read_fixes(overlay.ROOT):
        if is_fixed_upstream(fix, new):
            print(f"Dropping {fix.path}: its test passes on the new release.")
            continue
        merged = overlay.merge_into_upstream(new, old, overlay.apply_fixes(old, [fix]))
        files |= {f"fixes/{fix.name}/{name}": text for name, text in merged.items()}
    return files


def read_merged_fix(fix: Fix, new: Path) -> Fix:
    """Return `fix` relative to the release `new`. A dropped fix has no scripts."""
    directory, scripts = MERGED_FIXES / fix.name, {}
    for name in overlay.list_paths(directory, "pytensor/**/*.py"):
        text = overlay.read_text(directory / name)
        original = overlay.read_text_if_present(new / name)
        if edits.has_conflict(text) or original is None:
            sys.exit(
                f"Nothing was recorded. {directory / name} has a conflict, "
                "or is not a file of the new release."
            )
        if text != original:
            scripts[name] = edits.compute_script(original, text)
    return fix._replace(scripts=scripts)


def collect_merged_files(new: Path) -> overlay.Files:
    """Return the files of this repository that result from the trees under `MERGE_DIRECTORY`."""
    files: overlay.Files = {}
    remaining_fixes = []
    for fix in read_fixes(overlay.ROOT):
        if (fix := read_merged_fix(fix, new)).scripts:
            remaining_fixes.append(fix)
            files[fix.path] = fix.format_patch()
        else:
            files |= {fix.path: None, fix.test_path: None}
    return files | collect_recorded_files(
        MERGE_DIRECTORY, new, remaining_fixes, contains_fixes=False
    )


def merge_release(version: str, old: Path, new: Path, is_interactive: bool) -> None:
    """Merge the fork into release `version` under `MERGE_DIRECTORY`, and exit at a conflict.

    The pinned release is downloaded to `old`, and release `version` to `new`.
    """
    version = overlay.download_release(version, new)
    pinned = overlay.download_release(overlay.get_pinned_version(), old)
    for name in overlay.read_hashes():
        show_diff(name, old, new)
    if is_interactive and not ask_confirmation(
        f"Move the pin from {pinned} to {version}?"
    ):
        sys.exit("Nothing was changed.")
    files = overlay.merge_into_upstream(
        new, old, overlay.collect_changes(old, fixes=[])
    )
    files |= merge_fixes(old, new)
    shutil.copytree(new, MERGE_DIRECTORY)
    overlay.write_files(MERGE_DIRECTORY, files)
    if conflicting := overlay.list_conflicts(files):
        print(*(f"CONFLICT in build/merge/{name}" for name in conflicting), sep="\n")
        sys.exit(
            f"The pin is still at {pinned}. Resolve the conflicts and run "
            "`scripts/move-pin --continue`, or delete build/merge to abort."
        )


def print_ops_without_rule() -> None:
    for command in ([overlay.ROOT / "scripts" / "set-up"], [PYTHON, "-c", LIST_OPS]):
        if subprocess.call([str(argument) for argument in command]):
            sys.exit("The pin has moved, but the fork does not build or import on it.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/move-pin", description=__doc__)
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("version", nargs="?", help="a release, or 'latest'")
    target.add_argument(
        "--continue",
        dest="is_resuming",
        action="store_true",
        help="finish a move whose conflicts are resolved",
    )
    parser.add_argument("--yes", action="store_true", help="accept without asking")
    args = parser.parse_args()
    if args.is_resuming and not MERGE_DIRECTORY.exists():
        parser.error("no move is in progress")
    if MERGE_DIRECTORY.exists() and not args.is_resuming:
        parser.error("a move is in progress: pass --continue, or delete build/merge")

    with tempfile.TemporaryDirectory() as directory:
        old, new = Path(directory, "old"), Path(directory, "new")
        if args.is_resuming:
            overlay.download_release(overlay.get_release_version(MERGE_DIRECTORY), new)
        else:
            merge_release(args.version, old, new, is_interactive=not args.yes)
        version = overlay.get_release_version(new)
        project = overlay.PIN.sub(version, overlay.read_text(overlay.PYPROJECT))
        write_recorded_files(
            MERGE_DIRECTORY, collect_merged_files(new) | {"pyproject.toml": project}
        )
    shutil.rmtree(MERGE_DIRECTORY)
    print(f"The pin is at {version}.", flush=True)
    print_ops_without_rule()


if __name__ == "__main__":
    main()
