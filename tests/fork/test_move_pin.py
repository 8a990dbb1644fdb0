import sys
from functools import partial

import pytest

from tests.fork.conftest import (
    NEW,
    build_tree,
    read_fork_files,
    run_script,
    write_files,
)


INIT = "pytensor/tensor/__init__.py"


@pytest.fixture
def move_pin(fork_root, release_directory):
    """Return a runner of move_pin.py whose mock virtual environment imports from `fork_root`."""
    tools = {"scripts/set-up": "", ".venv/bin/python": f"'{sys.executable}' -S \"$@\""}
    for name, command in tools.items():
        write_files(fork_root, {name: f"#!/bin/sh\n{command}\n"})
        (fork_root / name).chmod(0o755)
    return partial(run_script, "move_pin", fork_root, release_directory)


def test_move_pin_round_trips(fork_root, release_directory, move_pin):
    before = read_fork_files(fork_root)

    result = move_pin("latest", stdin="y\n")

    assert result.returncode == 0, result.stdout
    assert "-RELEASE = 'old'\n+RELEASE = 'new'\n" in result.stdout
    assert "pytensor/link/jax/slices.py: unchanged" in result.stdout
    assert result.stdout.endswith("JAX Ops that have no rule: 1\n  builtins.slice\n")
    text = (build_tree(fork_root, release_directory / "9.1") / INIT).read_text()
    assert text == NEW[INIT] + "from pytensor.tensor.rewriting.new import RULE\n"
    move_pin("9.0", "--yes").check_returncode()
    assert read_fork_files(fork_root) == before


def test_declined_move_changes_nothing(fork_root, move_pin):
    before = read_fork_files(fork_root)
    result = move_pin("9.1", stdin="n\n")
    assert result.returncode == 1
    assert "Move the pin from 9.0 to 9.1?" in result.stdout
    assert read_fork_files(fork_root) == before


def test_conflict_stops_move_until_resolved(fork_root, release_directory, move_pin):
    write_files(fork_root, {f"edits/{INIT}.txt": "@@ replace 1\n+RELEASE = 'ours'\n"})
    before, merged = read_fork_files(fork_root), fork_root / "build/merge" / INIT

    result = move_pin("9.1", "--yes")

    assert result.returncode == 1
    assert f"CONFLICT in build/merge/{INIT}" in result.stdout
    assert merged.read_text().startswith("<<<<<<< fork\nRELEASE = 'ours'\n")
    assert "Conflicts remain" in move_pin("--continue").stdout
    assert read_fork_files(fork_root) == before

    merged.write_text("RELEASE = 'both'\n")
    move_pin("--continue").check_returncode()
    assert (
        build_tree(fork_root, release_directory / "9.1") / INIT
    ).read_text() == "RELEASE = 'both'\n"
