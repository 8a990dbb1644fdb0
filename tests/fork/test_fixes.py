"""Fixes of upstream's bugs: built, recorded, exported and dropped separately."""

import hashlib
import runpy
import sys
from functools import partial

import pytest

from tests.fork.conftest import (
    NEW,
    OLD,
    ROOT,
    build_tree,
    read_fork_files,
    run_git,
    run_script,
    write_files,
)


edits = runpy.run_path(str(ROOT / "scripts/fork/edits.py"))
LONG = "pytensor/tensor/long.py"


def make_fix(name, hunk, condition):
    test = f"from pytensor.tensor import long\ndef test(): assert long.{condition}\n"
    return {
        f"edits/fixes/{name}.patch": f"Fix {name}\n\n@@ file {LONG}\n{hunk}",
        f"tests/fixes/test_{name}.py": test,
    }


@pytest.fixture
def fork_root(fork_root):
    """Two fixes and a plain edit of one file. Release 9.1 has its own fix of `FIRST`."""
    files = {
        **make_fix("first", "@@ after 1\n+FIRST = 'fixed'\n", "FIRST != 'old'"),
        **make_fix("second", "@@ replace 4\n+C = 30\n", "C == 30"),
        f"edits/{LONG}.txt": "@@ after 6\n+OURS = 1\n",
        "scripts/fork/commits.toml": '[[commit]]\nmessage = "Rest"\npaths = ["*"]\n',
        "scripts/set-up": "#!/bin/sh\n",
        # Only the tests need site-packages, whose `pytensor` would hide the mock upstream.
        ".venv/bin/python": (
            f'#!/bin/sh\n[ "$1" = -c ] || PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 '
            f"exec '{sys.executable}' \"$@\"\n"
        ),
    }
    write_files(fork_root, files)
    for name in ("scripts/set-up", ".venv/bin/python"):
        (fork_root / name).chmod(0o755)
    with (fork_root / "upstream.toml").open("a") as table:
        table.write(f'"{LONG}" = "{hashlib.sha256(OLD[LONG].encode()).hexdigest()}"\n')
    return fork_root


def test_script_is_relative_to_text_without_other_script():
    old, other = "a\nb\nc\nd\ne\n", "@@ after 1\n+x\n+y\n@@ delete 3\n"
    new = "a\nx\ny\nB\nd\ne\nf\n"
    assert (
        edits["compute_script"](old, new, other) == "@@ replace 2\n+B\n@@ after 5\n+f\n"
    )
    for conflicting in ("a\nX\ny\nb\nd\ne\n", "a\nx\ny\nz\nb\nd\ne\n"):
        with pytest.raises(ValueError, match="another patch"):
            edits["compute_script"](old, conflicting, other)


def test_overlapping_fixes_are_named(fork_root, release_directory):
    write_files(fork_root, make_fix("third", "@@ delete 4\n", "C"))
    result = run_script(
        "record_edits", fork_root, release_directory, release_directory / "9.0"
    )
    assert result.returncode == 1
    assert f"{LONG}: the hunk at line 4 overlaps" in result.stdout


def test_recording_keeps_each_patch_separate(fork_root, release_directory):
    tree, before = (
        build_tree(fork_root, release_directory / "9.0"),
        read_fork_files(fork_root),
    )
    text = (tree / LONG).read_text()
    assert (
        text
        == OLD[LONG].replace("A =", "FIRST = 'fixed'\nA =").replace("3", "30")
        + "OURS = 1\n"
    )
    run_script("record_edits", fork_root, release_directory, tree).check_returncode()
    assert read_fork_files(fork_root) == before

    write_files(fork_root, {"edits/fixes/third.patch": "Fix B\n"})
    write_files(tree, {LONG: text.replace("B = 2", "B = 20")})
    run_script(
        "record_edits", fork_root, release_directory, tree, "--fix", "third"
    ).check_returncode()
    patch = f"Fix B\n\n@@ file {LONG}\n@@ replace 3\n+B = 20\n"
    assert read_fork_files(fork_root) == before | {"edits/fixes/third.patch": patch}


def test_each_fix_is_exported_with_its_test(
    fork_root, release_directory, upstream_checkout
):
    arguments = upstream_checkout, "--base", "rel-9.0", "--branch", "ours"
    run_script(
        "export_branch", fork_root, release_directory, *arguments
    ).check_returncode()
    log = run_git(
        upstream_checkout,
        "log",
        "--reverse",
        "--name-only",
        "--format=%s",
        "rel-9.0..ours~",
    )
    assert [line for line in log.splitlines() if line] == [
        *("Fix first", LONG, "tests/fixes/test_first.py"),
        *("Fix second", LONG, "tests/fixes/test_second.py"),
    ]
    first = run_git(upstream_checkout, "show", f"ours~2:{LONG}")
    assert first == OLD[LONG].replace("A =", "FIRST = 'fixed'\nA =")
    assert run_git(upstream_checkout, "show", f"ours:{LONG}").endswith(
        "30\nD = 4\nE = 5\nOURS = 1\n"
    )


def test_moving_the_pin_drops_fix_that_upstream_has(fork_root, release_directory):
    result = run_script("move_pin", fork_root, release_directory, "9.1", "--yes")

    assert result.returncode == 0, result.stdout
    assert "Dropping edits/fixes/first.patch" in result.stdout
    remaining = [name for name in read_fork_files(fork_root) if "fixes/" in name]
    assert remaining == ["edits/fixes/second.patch", "tests/fixes/test_second.py"]
    text = (build_tree(fork_root, release_directory / "9.1") / LONG).read_text()
    assert text == NEW[LONG].replace("3", "30") + "OURS = 1\n"


@pytest.mark.slow
def test_conflicting_fix_stays_separate_once_resolved(fork_root, release_directory):
    write_files(
        fork_root, make_fix("first", "@@ replace 1\n+FIRST = 0\n", "FIRST == 0")
    )
    move_pin = partial(run_script, "move_pin", fork_root, release_directory)
    merged = f"build/merge/fixes/first/{LONG}"

    assert f"CONFLICT in {merged}" in move_pin("9.1", "--yes").stdout
    assert "has a conflict" in move_pin("--continue").stdout
    write_files(fork_root, {merged: NEW[LONG].replace("'new'", "0")})
    move_pin("--continue").check_returncode()

    patch = f"Fix first\n\n@@ file {LONG}\n@@ replace 1\n+FIRST = 0\n"
    assert read_fork_files(fork_root)["edits/fixes/first.patch"] == patch


def test_every_fix_has_a_test_module():
    patches = {path.stem for path in ROOT.glob("edits/fixes/*.patch")}
    tests = {
        path.stem.removeprefix("test_") for path in ROOT.glob("tests/fixes/test_*")
    }
    assert patches == tests
