import sys
from email import message_from_bytes
from subprocess import check_output
from zipfile import ZipFile

import pytest

from tests.fork.conftest import ROOT, run_python, write_files


def run_build_hook(fork_root, upstream, hook="build_wheel"):
    code = f"from setuptools import build_meta; build_meta.{hook}('dist')"
    return run_python("-c", code, cwd=fork_root, PYTHONPATH=upstream)


def build_wheel(fork_root, upstream, hook="build_wheel"):
    result = run_build_hook(fork_root, upstream, hook)
    assert result.returncode == 0, result.stdout
    [path] = (fork_root / "dist").glob("*.whl")
    return path


def test_wheel_is_upstream_with_our_changes(fork_root, release_directory):
    write_files(fork_root, {"pytensor/deleted.py": ""})
    run_python(
        "setup.py", "build", cwd=fork_root, PYTHONPATH=release_directory / "9.0"
    ).check_returncode()
    (fork_root / "pytensor/deleted.py").unlink()

    path = build_wheel(fork_root, release_directory / "9.0")

    assert path.name == "pytensor-9.0+dyn.7-cp312-abi3-some_platform.whl"
    with ZipFile(path) as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist()}
    assert "pytensor/deleted.py" not in files
    assert files["pytensor/data.bin"] == b"not Python"
    assert files["pytensor/link/jax/slices.py"] == b'AUTHOR = "the fork"\n'
    assert files["pytensor/tensor/rewriting/new.py"] == b"RULE = 1\n"
    assert files["pytensor/tensor/__init__.py"] == (
        b"RELEASE = 'old'\n\nfrom pytensor.tensor.rewriting.new import RULE\n"
    )
    info = "pytensor-9.0+dyn.7.dist-info"
    assert b"tool = pytensor:main" in files[f"{info}/entry_points.txt"]
    assert b"the contributors" in files[f"{info}/licenses/LICENSE.txt"]
    assert files[f"{info}/licenses/upstream/LICENSE.txt"] == b"upstream's license"
    metadata = message_from_bytes(files[f"{info}/METADATA"])
    assert metadata["Requires-Python"] == ">=3.12"
    assert set(metadata.get_all("Requires-Dist")) == {
        "numpy>=2",
        'colorama; sys_platform == "win32"',
        'jax<0.13,>=0.11.2; extra == "jax"',
        'jaxlib; extra == "jax"',
        'plugin; sys_platform == "linux" and extra == "jax"',
    }


def test_editable_install_sees_edits(fork_root, release_directory):
    write_files(fork_root, {"build/__editable__.pytensor-8.0+dyn.6-tag/stale.py": ""})
    build_wheel(fork_root, release_directory / "9.0", "build_editable")
    [links] = (fork_root / "build").glob("__editable__*")
    (fork_root / "pytensor/tensor/rewriting/new.py").write_text("RULE = 2\n")

    code = "import pytensor.tensor as t, pytensor as p; print(p.__version__, t.RULE)"
    assert (
        run_python("-c", code, cwd=fork_root, PYTHONPATH=links).stdout
        == "9.0+dyn.7 2\n"
    )


@pytest.mark.parametrize(
    "side, name, message",
    [
        ("upstream", "pytensor/tensor/__init__.py", "differs from its hash"),
        ("upstream", "pytensor/link/jax/slices.py", "differs from its hash"),
        ("fork", "pytensor/tensor/basic.py", "hides"),
        ("fork", "pytensor/tensor/basic/__init__.py", "hides"),
        ("fork", "pytensor/tensor/__init__.py", "both edited and replaced"),
    ],
)
def test_build_stops_and_names_the_file(
    fork_root, release_directory, side, name, message
):
    write_files(
        fork_root if side == "fork" else release_directory / "9.0",
        {name: "# changed\n"},
    )
    result = run_build_hook(fork_root, release_directory / "9.0")
    assert result.returncode == 1
    assert f"{name}: {message}" in result.stdout


def test_build_needs_the_pinned_release(fork_root, release_directory):
    result = run_build_hook(fork_root, release_directory / "9.1")
    assert result.returncode == 1
    assert "needs upstream PyTensor 9.0" in result.stdout


def test_import_in_checkout_loads_fork_but_not_jax():
    code = "import sys, pytensor; print(pytensor.__version__, 'jax' in sys.modules)"
    version, has_jax = check_output(
        [sys.executable, "-c", code], cwd=ROOT, text=True
    ).split()
    assert "+dyn." in version
    assert has_jax == "False"
