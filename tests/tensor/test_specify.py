import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph.replace import vectorize_graph
from pytensor.tensor.specify import SpecifyRange
from tests.tensor.helpers import (
    PERFORM,
    REFERENCE,
    compile_fgraph,
    find_nodes,
    rewrite_for_jax,
)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "mode", [PERFORM, Mode("cvm", None), "NUMBA"], ids=["perform", "cvm", "numba"]
)
def test_specify_range_returns_input_or_raises(mode):
    n, high = pt.lvector("n"), pt.lscalar("high")
    fn = pytensor.function([n, high], pt.specify_range(n, -1, high), mode=mode)
    assert fn([-1, 4], 4).tolist() == [-1, 4]
    assert fn([], -5).tolist() == []
    for outside in ([-2, 0], [0, 5]):
        with pytest.raises(ValueError, match="outside the specified range"):
            fn(outside, 4)


@pytest.mark.parametrize("mode", [PERFORM, REFERENCE], ids=["perform", "lowered"])
def test_mixed_dtypes_compare_exactly(mode):
    n, maximum = pt.scalar("n", dtype="uint64"), 2**63 - 1
    fn = pytensor.function([n], pt.specify_range(n, -3, maximum), mode=mode)
    assert fn(np.uint64(maximum)) == maximum
    with pytest.raises(ValueError):
        fn(np.uint64(maximum + 1))


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_omitted_bound_is_dtype_limit(dtype):
    _, low, high = pt.specify_range(pt.scalar(dtype=dtype), None, None).owner.inputs
    assert (int(low.data), int(high.data)) == (np.iinfo(dtype).min, np.iinfo(dtype).max)


def test_specify_range_rejects_floats():
    with pytest.raises(TypeError, match="integer tensor"):
        pt.specify_range(pt.dscalar(), 0, 1)
    with pytest.raises(TypeError, match="integer scalar"):
        pt.specify_range(pt.lscalar(), 0, 1.5)


def test_rewrites_drop_only_proven_checks():
    n = pt.lscalar("n")
    length = pt.zeros(pt.specify_range(n, 0, 9)).shape[0]
    assert find_nodes(rewrite_for_jax([n], [length]), SpecifyRange)
    assert not find_nodes(
        rewrite_for_jax([], [pt.specify_range(9, 0, 9)]), SpecifyRange
    )
    with pytest.raises(ValueError, match="outside the specified range"):
        compile_fgraph(rewrite_for_jax([], [pt.specify_range(10, 0, 9)]))()


def test_gradient_passes_through_specify_range():
    x, n = pt.dvector("x"), pt.lscalar("n")
    grad = pt.grad(x[: pt.specify_range(n, 0, 3)].sum(), x)
    assert grad.eval({x: np.ones(3), n: 2}, mode=PERFORM).tolist() == [1, 1, 0]


def test_vectorize_checks_batched_bounds():
    n, high, highs = pt.lvector("n"), pt.lscalar("high"), pt.lvector("highs")
    out = pt.specify_range(n, 0, high)
    assert vectorize_graph(out, {n: pt.lmatrix()}).owner.op == SpecifyRange()
    batched = vectorize_graph(out, {high: highs})
    fn = pytensor.function([n, highs], batched, mode=PERFORM)
    assert fn([1, 2], [2, 3, 4]).tolist() == [[1, 2]] * 3
    with pytest.raises(ValueError):
        fn([1, 2], [2, 1, 4])
