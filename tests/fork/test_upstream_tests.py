from tests.fork.conftest import run_python, write_files


TESTS = """
import pytest
import pytensor

def test_installed_package(): assert pytensor.__version__ == "9.0"
def test_regression(): assert False
def test_broken_upstream(): assert False
@pytest.mark.parametrize("n", [1, 2])
def test_lifted(n): assert False
@pytest.mark.xfail(strict=True)
def test_lifted_xfail(): pass
def test_still_unsupported(): pass
"""
EXPECTED = """
limitation_removed = [
    "tests/link/jax/test_a.py::test_lifted",
    "tests/link/jax/test_a.py::test_lifted_xfail",
    "tests/link/jax/test_a.py::test_still_unsupported",
]
fails_upstream = ["tests/link/jax/test_a.py::test_broken_upstream"]
"""


def test_only_unexpected_results_fail(fork_root, release_directory, tmp_path):
    upstream_checkout = tmp_path / "checkout"
    files = {
        "conftest.py": "",
        "pyproject.toml": "[tool.pytest.ini_options]\n",
        "pytensor/__init__.py": "raise ImportError('the checkout was imported')",
        "tests/link/jax/test_a.py": TESTS,
        "tests/test_other.py": "def test_other(): pass",
    }
    write_files(upstream_checkout, files)
    write_files(fork_root, {"scripts/fork/expected_failures.toml": EXPECTED})

    def run_upstream_tests(*args):
        return run_python(
            fork_root / "scripts/fork/upstream_tests.py",
            ".",
            *args,
            cwd=upstream_checkout,
            PYTHONPATH=release_directory / "9.0",
            PYTEST_DISABLE_PLUGIN_AUTOLOAD=1,
        )

    result = run_upstream_tests("-q")
    assert result.returncode == 1
    assert "2 failed, 1 passed, 4 xfailed" in result.stdout
    assert "FAILED tests/link/jax/test_a.py::test_regression" in result.stdout
    assert "FAILED tests/link/jax/test_a.py::test_still_unsupported" in result.stdout

    result = run_upstream_tests("tests", "-k", "other or lifted")
    assert result.returncode == 0
    assert "1 passed, 4 deselected, 3 xfailed" in result.stdout
