"""Write our modules, edits and tests into an upstream git checkout, as a new branch.

Each patch in edits/fixes is a commit, and scripts/fork/commits.toml describes the others.
The checkout's working tree and its current branch are left as they are.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

import overlay
import series
from fixes import read_fixes


def run_git(checkout: Path, *args: str) -> str:
    """Return the output of a git command in `checkout`, or exit if it fails."""
    result = subprocess.run(
        ["git", "-C", checkout, *args], capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(f"git {args[0]} failed:\n{result.stderr}{result.stdout}")
    return result.stdout


def merge_files(tree: Path, pinned: Path, files: overlay.Files) -> overlay.Files:
    """Return `files`, which change `pinned`, merged with what `tree` has changed."""
    files = overlay.merge_into_upstream(tree, pinned, files)
    if conflicting := overlay.list_conflicts(files):
        sys.exit(
            f"No branch was written: our changes conflict in {', '.join(conflicting)}. "
            f"Use --base rel-{overlay.get_pinned_version()}, and rebase."
        )
    return files


def collect_tests(tree: Path) -> overlay.Files:
    """Return our tests and the examples that they run. Exit if `tree` has one of the names."""
    root = overlay.ROOT
    names = overlay.list_paths(root, "tests/**/*.py")
    names += overlay.list_paths(root, "doc/examples/*.py")
    files: overlay.Files = {}
    # tests/fork is about this repository's own build and scripts.
    for name in (name for name in names if not name.startswith("tests/fork/")):
        text = overlay.read_text(root / name)
        if not (tree / name).exists():
            files[name] = text
        elif text:
            sys.exit(f"No branch was written: upstream has a {name} too. Rename ours.")
    return files


def make_fix_commits(
    tree: Path, pinned: Path, tests: overlay.Files
) -> list[series.Commit]:
    """Return a commit for each fix, with its test and the helpers that the test needs."""
    fixes, test_series = read_fixes(overlay.ROOT), series.Series(tests, tree)
    commits = []
    for count, fix in enumerate(fixes, 1):
        if fix.test_path not in tests:
            sys.exit(f"No branch was written: {fix.path} has no {fix.test_path}.")
        files = merge_files(tree, pinned, overlay.apply_fixes(pinned, fixes[:count]))
        files |= {
            name: tests[name]
            for name in test_series.resolve_dependencies([fix.test_path])
        }
        commits.append(series.Commit(fix.message, files))
    return commits


def write_commit(tree: Path, commit: series.Commit) -> None:
    overlay.write_files(tree, commit.files)
    run_git(tree, "add", "--all", "--force")
    if run_git(tree, "status", "--porcelain"):
        run_git(tree, "commit", "--message", commit.message)


def write_commits(tree: Path) -> None:
    """Commit each fix, and then the series in commits.toml, in the worktree `tree`."""
    tests = collect_tests(tree)
    with tempfile.TemporaryDirectory() as directory:
        pinned = tree
        if overlay.find_incompatibilities(tree):
            overlay.download_release(
                overlay.get_pinned_version(), pinned := Path(directory)
            )
        files = merge_files(tree, pinned, overlay.collect_changes(pinned)) | tests
        fix_commits = make_fix_commits(tree, pinned, tests)
    for commit in fix_commits:
        write_commit(tree, commit)
    *commits, last = series.generate_commits(files, tree)
    for commit in (*commits, last):
        if commit is last:
            for name in overlay.list_paths(overlay.ROOT, "tests/stored/*.gz"):
                (tree / name).parent.mkdir(exist_ok=True)
                shutil.copy(overlay.ROOT / name, tree / name)
        write_commit(tree, commit)


def check_commit(tree: Path, commit: str) -> bool:
    """Return whether the modules that `commit` changes import, and the tests that it adds pass."""
    run_git(tree, "checkout", commit)
    print(run_git(tree, "show", "--no-patch", "--oneline"), end="", flush=True)
    names = run_git(tree, "show", "--format=", "--name-only", "--diff-filter=d").split()
    modules = [
        name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        for name in names
        if name.startswith("pytensor/")
    ]
    commands = [["-c", f"import {', '.join(['pytensor', *modules])}"]]
    if tests := [name for name in names if fnmatch(Path(name).name, "test_*.py")]:
        commands.append(["-m", "pytest", "--quiet", "-m", "not slow", *tests])
    return not any(subprocess.call([sys.executable, *c], cwd=tree) for c in commands)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/export-branch", description=__doc__)
    parser.add_argument("checkout", type=Path, help="a git checkout of upstream")
    parser.add_argument(
        "--branch", default="dynamic-slices", help="the name of the new branch"
    )
    parser.add_argument("--base", default="HEAD", help="the commit to start from")
    parser.add_argument(
        "--check",
        action="store_true",
        help="then import each commit, and run the tests that it adds",
    )
    args = parser.parse_args()

    base = run_git(args.checkout, "rev-parse", "--verify", args.base).strip()
    with tempfile.TemporaryDirectory() as directory:
        tree = Path(directory, "tree")
        run_git(args.checkout, "worktree", "add", "--detach", str(tree), base)
        try:
            write_commits(tree)
            run_git(tree, "branch", args.branch)
            log = run_git(
                tree, "log", "--reverse", "--oneline", f"{base}.."
            ).splitlines()
            print(f"Wrote the branch {args.branch}:", *log, sep="\n")
            if args.check and (
                failed := [
                    line for line in log if not check_commit(tree, line.split()[0])
                ]
            ):
                sys.exit("\n  ".join(["These commits fail:", *failed]))
        finally:
            run_git(args.checkout, "worktree", "remove", "--force", str(tree))


if __name__ == "__main__":
    main()
