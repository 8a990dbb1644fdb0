"""Two releases of a mock upstream, and a small fork of it with our tooling."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


ROOT = Path(__file__).parents[2]

OLD = {
    "pytensor/__init__.py": "from pytensor._version import version as __version__\n",
    "pytensor/_version.py": 'version = "9.0"\n',
    "pytensor/data.bin": "not Python",
    "pytensor/link/__init__.py": "",
    "pytensor/link/jax/__init__.py": "",
    "pytensor/link/jax/slices.py": 'AUTHOR = "upstream"\n',
    "pytensor/tensor/__init__.py": "RELEASE = 'old'\n\n",
    "pytensor/tensor/basic.py": "UNUSED = 1\n",
    "pytensor/tensor/long.py": "FIRST = 'old'\nA = 1\nB = 2\nC = 3\nD = 4\nE = 5\n",
}
NEW = OLD | {
    "pytensor/_version.py": 'version = "9.1"\n',
    "pytensor/tensor/__init__.py": "RELEASE = 'new'\n\n",
    "pytensor/tensor/long.py": "FIRST = 'new'\n#\nA = 1\nB = 2\nC = 3\nD = 4\nE = 5\n",
}
METADATA = """\
Metadata-Version: 2.4
Name: pytensor
Version: {version}
Requires-Python: >=3.12
Requires-Dist: numpy>=2
Requires-Dist: colorama; sys_platform == "win32"
Requires-Dist: jaxlib; extra == "jax"
Requires-Dist: plugin; sys_platform == "linux" and extra == "jax"
"""

CHANGED = ["pytensor/link/jax/slices.py", "pytensor/tensor/__init__.py"]
FORK_FILES = {
    "edits/pytensor/tensor/__init__.py.txt": (
        "@@ after 2\n+from pytensor.tensor.rewriting.new import RULE\n"
    ),
    "README.md": "A fork",
    "doc/examples/slices.py": "",
    "pytensor/bounds/__init__.py": "",
    "pytensor/link/jax/coverage.py": "def find_ops_without_rule(): return [slice]\n",
    "pytensor/link/jax/slices.py": 'AUTHOR = "the fork"\n',
    "pytensor/tensor/rewriting/new.py": "RULE = 1\n",
    "tests/fork/test_build.py": "",
}


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def run_command(*command, cwd, stdin="", **variables):
    """Run a command, without the caller's Python, pip, pytest and git settings."""
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYTHON", "PIP_", "PYTEST_", "GIT_"))
    }
    env |= {"GIT_CONFIG_GLOBAL": os.devnull, "PIP_CONFIG_FILE": os.devnull}
    return subprocess.run(
        command,
        cwd=cwd,
        env=env | {name: str(value) for name, value in variables.items()},
        input=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run_python(*args, **options):
    return run_command(sys.executable, *args, **options)


@pytest.fixture
def release_directory(tmp_path):
    """A directory with each release as a wheel, and unpacked under its version."""
    directory = tmp_path / "releases"
    for version, package in {"9.0": OLD, "9.1": NEW}.items():
        info = f"pytensor-{version}.dist-info"
        files = package | {
            f"{info}/METADATA": METADATA.format(version=version),
            f"{info}/WHEEL": "Wheel-Version: 1.0\nTag: cp312-abi3-some_platform\n",
            f"{info}/entry_points.txt": "[console_scripts]\ntool = pytensor:main\n",
            f"{info}/licenses/LICENSE.txt": "upstream's license",
        }
        files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in files)
        write_files(directory / version, files)
        archive = shutil.make_archive(directory / version, "zip", directory / version)
        Path(archive).rename(directory / f"pytensor-{version}-py3-none-any.whl")
    return directory


def run_script(name, fork_root, release_directory, *args, stdin=""):
    """Run one of the fork's scripts, with `release_directory` as the package index."""
    pip = {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": release_directory}
    return run_python(
        f"scripts/fork/{name}.py", *args, cwd=fork_root, stdin=stdin, **pip
    )


def build_tree(fork_root, upstream):
    command = "setup.py", "--quiet", "build_py", "--build-lib", "built"
    run_python(*command, cwd=fork_root, PYTHONPATH=upstream).check_returncode()
    return fork_root / "built"


def read_fork_files(fork_root):
    """Return the contents of the files that define `fork_root`, by path."""
    patterns = [
        "*.toml",
        "edits/**/*.txt",
        "edits/fixes/*",
        "pytensor/**/*.py",
        "tests/**/*.py",
    ]
    paths = [path for pattern in patterns for path in fork_root.glob(pattern)]
    return {path.relative_to(fork_root).as_posix(): path.read_text() for path in paths}


@pytest.fixture
def fork_root(tmp_path):
    root = tmp_path / "fork"
    table = '# A comment\nlabel = "dyn.7"\n[sha256]\n'
    for name in CHANGED:
        table += f'"{name}" = "{hashlib.sha256(OLD[name].encode()).hexdigest()}"\n'
    project = re.sub(r"===[\d.]+", "===9.0", (ROOT / "pyproject.toml").read_text())
    write_files(root, FORK_FILES | {"upstream.toml": table, "pyproject.toml": project})
    shutil.copytree(ROOT / "scripts/fork", root / "scripts/fork")
    for name in ["setup.py", "LICENSE.txt"]:
        shutil.copy(ROOT / name, root)
    return root


def run_git(upstream_checkout, *args):
    result = run_command("git", *args, cwd=upstream_checkout)
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.fixture
def upstream_checkout(tmp_path):
    """Upstream's history, checked out one release after the pin."""
    root = tmp_path / "checkout"
    run_git(tmp_path, "init", root)
    run_git(root, "config", "user.name", "test")
    run_git(root, "config", "user.email", "test@example.invalid")
    for version, files in {"9.0": OLD, "9.1": NEW}.items():
        write_files(
            root,
            files
            | {"tests/test_slices.py": "# upstream's\n", "tests/__init__.py": "#\n"},
        )
        run_git(root, "add", ".")
        run_git(root, "commit", "--message", version)
        run_git(root, "tag", f"rel-{version}")
    return root
