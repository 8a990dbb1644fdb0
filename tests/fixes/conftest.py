from functools import partial

import pytest

import pytensor
from pytensor.compile.mode import Mode
from tests.fixes.helpers import evaluate_graph


@pytest.fixture(
    params=[
        pytest.param(Mode("py", "fast_run").excluding("fusion"), id="py"),
        # Without the fork these can fail for other reasons, so scripts/move-pin omits them.
        pytest.param("JAX", marks=pytest.mark.slow),
        pytest.param("NUMBA", marks=pytest.mark.slow),
    ]
)
def run_graph(request):
    """Return `evaluate_graph` for one back end."""
    # Constant folding would compile C code.
    with pytensor.config.change_flags(cxx=""):
        yield partial(evaluate_graph, mode=request.param)
