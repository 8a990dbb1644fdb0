"""Edits inside an upstream file: applied by the build, and recorded from a tree."""

import os
import random
import runpy

import pytest

from tests.fork.conftest import (
    OLD,
    ROOT,
    build_tree,
    read_fork_files,
    run_script,
    write_files,
)


edits = runpy.run_path(str(ROOT / "scripts/fork/edits.py"))
LONG = "pytensor/tensor/long.py"


def test_script_round_trips_without_upstream_text():
    rng = random.Random(0)
    for _ in range(200):
        old = [f"theirs {k}\n" for k in range(rng.randrange(12))]
        new = [line for line in old if rng.random() < 0.7]
        for line in rng.sample(["ours\n", "\n", "+1\n", "@@ after 1\n"], 3):
            new.insert(rng.randint(0, len(new)), line)
        script = edits["compute_script"]("".join(old), "".join(new))
        assert edits["apply_script"](script, "".join(old)) == "".join(new)
        assert "theirs" not in script


@pytest.mark.parametrize(
    "script", ["@@ after 1\nx\n", "@@ delete 3\n", "@@ delete 2\n@@ delete 1\n"]
)
def test_malformed_script_is_rejected(script):
    with pytest.raises(ValueError):
        edits["apply_script"](script, "a\nb\n")


def test_changes_to_the_built_tree_are_recorded(fork_root, release_directory):
    tree, before = (
        build_tree(fork_root, release_directory / "9.0"),
        read_fork_files(fork_root),
    )
    changes = {
        LONG: OLD[LONG].replace("A = 1\nB = 2\n", "") + "OURS = 1\n",
        "pytensor/tensor/__init__.py": OLD["pytensor/tensor/__init__.py"],
        "pytensor/tensor/rewriting/new.py": "RULE = 2\n",
        "pytensor/tensor/newer.py": "",
    }
    write_files(tree, changes)
    (tree / "pytensor/tensor/basic.py").unlink()

    run_script("record_edits", fork_root, release_directory, tree).check_returncode()

    after = read_fork_files(fork_root)
    assert after[f"edits/{LONG}.txt"] == "@@ delete 2-3\n@@ after 6\n+OURS = 1\n"
    assert before.keys() - after.keys() == {"edits/pytensor/tensor/__init__.py.txt"}
    tree = build_tree(fork_root, release_directory / "9.0")
    assert {name: (tree / name).read_text() for name in changes} == changes
    assert not (tree / "pytensor/tensor/basic.py").exists()


def test_stale_tree_does_not_revert_newer_files(fork_root, release_directory):
    tree, name = (
        build_tree(fork_root, release_directory / "9.0"),
        "pytensor/tensor/rewriting/new.py",
    )
    os.utime(tree / name, (0, 0))
    write_files(fork_root, {name: "RULE = 2\n"})
    before = read_fork_files(fork_root)

    result = run_script("record_edits", fork_root, release_directory, tree)

    assert result.returncode == 1
    assert name in result.stdout
    assert read_fork_files(fork_root) == before
