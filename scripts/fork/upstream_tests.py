"""Run an upstream checkout's tests against the installed fork.

The tests run in a temporary copy, so that the checkout's own package is neither built
nor imported. Give output files, such as --junitxml, by their absolute path.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/upstream-tests", description=__doc__)
    parser.add_argument("checkout", type=Path, help="a checkout of upstream")
    parser.add_argument(
        "pytest_args",
        nargs=argparse.REMAINDER,
        help="options, and paths within the checkout (default: tests/link/jax)",
    )
    args = parser.parse_args()
    required_paths = ["tests", "conftest.py", "pyproject.toml"]
    if not all((args.checkout / name).exists() for name in required_paths):
        parser.error(f"{args.checkout} is not a checkout of upstream PyTensor")

    tests, *config_files = required_paths
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(
            args.checkout / tests,
            Path(directory, tests),
            ignore=shutil.ignore_patterns("__pycache__"),
        )
        for name in config_files:
            shutil.copy(args.checkout / name, directory)
        plugin_directory = str(Path(__file__).resolve().parent)
        search_path = os.pathsep.join(
            filter(None, [os.getenv("PYTHONPATH"), plugin_directory])
        )
        options = ["-p", "expected_failures", "-o", "testpaths=tests/link/jax"]
        status = subprocess.call(
            [sys.executable, "-m", "pytest", *options, *args.pytest_args],
            cwd=directory,
            env=os.environ | {"PYTHONPATH": search_path},
        )
    sys.exit(status)


if __name__ == "__main__":
    main()
