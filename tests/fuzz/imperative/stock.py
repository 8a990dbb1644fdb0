"""Measure programs under stock PyTensor, in a process of its own."""

import os
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

import jax

import pytensor
from tests.fuzz.imperative.counts import count_execution, measure_memory
from tests.fuzz.imperative.routes import ROUTES


#: `scripts/set-up` installs the pinned release here.
STOCK_DIRECTORY = Path(os.environ.get("STOCK_PYTENSOR", Path(sys.prefix, "stock")))
MEASURES = {
    "counts": count_execution,
    "memory": measure_memory,
    "results": lambda f, arguments: jax.device_get(jax.tree.leaves(f(*arguments))),
}


@cache
def _start_server():
    search_path = [STOCK_DIRECTORY, Path(__file__).parents[3]]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, search_path))},
    )


def measure_on_stock(program, route, measure):
    """Return one of `MEASURES`, or None if stock's JAX mode cannot trace `program`."""
    server = _start_server()
    try:
        pickle.dump((program, route, measure), server.stdin)
        server.stdin.flush()
        return pickle.load(server.stdout)
    except BaseException:
        # Its answer would be taken for that of the next request.
        server.kill()
        _start_server.cache_clear()
        raise


def serve_requests():
    assert "dyn" not in pytensor.__version__
    while sys.stdin.buffer.peek(1):
        program, route, measure = pickle.load(sys.stdin.buffer)
        try:
            jitted, arguments = ROUTES[route](program).get_jitted()
            jitted.trace(*arguments)
        except Exception:
            result = None
        else:
            result = MEASURES[measure](jitted, arguments)
        pickle.dump(result, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve_requests()
