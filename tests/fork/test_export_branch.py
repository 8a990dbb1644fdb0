import hashlib
from functools import partial

import pytest

from tests.fork.conftest import OLD, run_git, run_script, write_files


TABLE = """
[[commit]]
message = "Fix a bug"
paths = ["pytensor/tensor/long.py", "tests/test_new.py"]
[[commit]]
message = "Lowerings: "
each_in = "pytensor/lowerings"
[[commit]]
message = "Add a rule"
paths = ["*/new.py"]
[[commit]]
message = "Add the rest"
paths = ["*"]
"""
FILES = {
    "scripts/fork/commits.toml": TABLE,
    "edits/pytensor/tensor/long.py.txt": (
        "@@ replace 3\n+B = 20\n@@ after 4\n+from pytensor.tensor.rewriting.new import RULE\n"
        "@@ replace 6\n+E = RULE\n"
    ),
    "pytensor/lowerings/__init__.py": "from pytensor.lowerings import independent, dependent\n",
    "pytensor/lowerings/independent.py": '"""A lowering."""\nfrom pytensor.helper import ONE\n',
    "pytensor/lowerings/dependent.py": "from pytensor.tensor.rewriting import new\n",
    "pytensor/helper.py": "ONE = 1\n",
    "tests/__init__.py": "",
    "tests/stored/sample.gz": "",
    "tests/lowerings/test_independent.py": "import pytensor.lowerings\ndef test(): assert pytensor.lowerings.independent\n",
    "tests/test_new.py": "from pytensor.tensor.rewriting import new\ndef test(): assert new.RULE\n",
}


@pytest.fixture
def run_export(fork_root, release_directory, upstream_checkout):
    write_files(fork_root, FILES)
    digest = hashlib.sha256(OLD["pytensor/tensor/long.py"].encode()).hexdigest()
    with (fork_root / "upstream.toml").open("a") as table:
        table.write(f'"pytensor/tensor/long.py" = "{digest}"\n')
    return partial(
        run_script, "export_branch", fork_root, release_directory, upstream_checkout
    )


def test_each_commit_has_exactly_its_dependencies(run_export, upstream_checkout):
    (upstream_checkout / "pytensor/tensor/basic.py").write_text("# work in progress\n")
    status = run_git(upstream_checkout, "status", "--short", "--branch")

    result = run_export("--base", "rel-9.0", "--branch", "ours")

    assert result.returncode == 0, result.stdout
    assert run_git(upstream_checkout, "status", "--short", "--branch") == status
    log = run_git(
        upstream_checkout,
        "log",
        "--reverse",
        "--name-only",
        "--format=%s",
        "rel-9.0..ours",
    )
    assert [line for line in log.splitlines() if line] == [
        "Fix a bug",
        "pytensor/tensor/long.py",
        "Lowerings: A lowering",
        "pytensor/helper.py",
        "pytensor/lowerings/__init__.py",
        "pytensor/lowerings/independent.py",
        "tests/lowerings/test_independent.py",
        "Add a rule",
        "pytensor/tensor/__init__.py",
        "pytensor/tensor/long.py",
        "pytensor/tensor/rewriting/new.py",
        "tests/test_new.py",
        "Add the rest",
        "doc/examples/slices.py",
        "pytensor/bounds/__init__.py",
        "pytensor/link/jax/coverage.py",
        "pytensor/link/jax/slices.py",
        "pytensor/lowerings/__init__.py",
        "pytensor/lowerings/dependent.py",
        "tests/stored/sample.gz",
    ]
    first = run_git(upstream_checkout, "show", "ours~3:pytensor/tensor/long.py")
    assert first == OLD["pytensor/tensor/long.py"].replace("B = 2", "B = 20")


def test_export_merges_into_later_base(run_export, upstream_checkout):
    run_export("--branch", "ours").check_returncode()
    text = run_git(upstream_checkout, "show", "ours:pytensor/tensor/__init__.py")
    assert text.split("\n\n") == [
        "RELEASE = 'new'",
        "from pytensor.tensor.rewriting.new import RULE\n",
    ]


def test_check_lists_failing_commits(run_export, fork_root):
    write_files(fork_root, {"pytensor/tensor/rewriting/new.py": "RULE = 0\n"})
    result = run_export("--base", "rel-9.0", "--check")
    assert result.returncode == 1
    [failed] = result.stdout.partition("These commits fail:\n")[2].splitlines()
    assert failed.endswith("Add a rule")


def test_export_does_not_overwrite_upstream_test(run_export, fork_root):
    write_files(fork_root, {"tests/test_slices.py": "# ours\n"})
    result = run_export("--base", "rel-9.0")
    assert result.returncode == 1
    assert "upstream has a tests/test_slices.py too" in result.stdout


def test_existing_branch_is_kept(run_export, upstream_checkout):
    run_git(upstream_checkout, "branch", "taken")
    assert run_export("--base", "rel-9.0", "--branch", "taken").returncode == 1
    assert run_git(upstream_checkout, "diff", "taken", "rel-9.1") == ""
