"""Ops that upstream does not lower, and that run on the device."""

import jax
import numpy as np
import pytest
import scipy.stats

import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.scalar.loop import ScalarLoop
from pytensor.tensor import fft
from pytensor.tensor.elemwise import Elemwise
from tests.link.jax.helpers import compile_standalone, lower_for_cuda
from tests.reference import (
    REFERENCE,
    assert_same,
    compare_with_reference,
    compile_function,
)


x, m, n = pt.dvector("x"), pt.dmatrix("m"), pt.lscalar("n")
X = np.linspace(0.1, 0.9, 7)
M = np.random.default_rng(0).normal(size=(5, 7))


def double_until_limit(v):
    """Build a loop that only its trip count terminates for an element of 0, as in padding."""
    value, count = ps.float64(), ps.int64()
    loop = ScalarLoop([value, count], [value * 2, count + 1], until=value > 100)
    return Elemwise(loop)(10**12, v, np.int64(0))


GRAPHS = {
    "scalar loop": lambda: double_until_limit(x[:n]),
    "fft": lambda: [fft.rfft(m[:n]), fft.irfft(fft.rfft(m), is_odd=True)],
    "convolve2d": lambda: [
        pt.signal.convolve2d(m, m[:2, :3], mode=mode) for mode in ("full", "valid")
    ],
    "choose": lambda: [
        pt.choose(pt.arange(7)[:n] * k - 2 * (k > 1), m[:, :n], mode=mode)
        for k, mode in [(1, "raise"), (2, "wrap"), (3, "clip")]
    ],
    "choose from list": lambda: [pt.choose(pt.arange(7) % 2, [x, m[0]])],
    "lu": lambda: pt.linalg.lu(m[:n, :n], p_indices=True),
    "complex": lambda: [pt.complex(x[:n], m[0, 0])],
}


@pytest.mark.filterwarnings("ignore:`axes` should not be")
@pytest.mark.parametrize("name", GRAPHS)
def test_op_matches_reference_without_callback(name):
    fn = compare_with_reference([x, m, n], GRAPHS[name](), (X, M, 3), (X, M, 5))
    assert "callback" not in lower_for_cuda(fn, X, M, 3)


def test_choose_raises_out_of_range():
    with pytest.raises(ValueError, match="invalid entry"):
        compile_function([m, n], pt.choose(pt.arange(7) + n, m))(M, 0)


@pytest.mark.parametrize(
    "special",
    [
        pytest.param(lambda s: pt.gammainc(s, 1.5), id="gammainc"),
        pytest.param(
            lambda s: pt.betainc(s, 2 * s, 0.3), id="betainc", marks=pytest.mark.slow
        ),
        pytest.param(
            lambda s: pt.hyp2f1(s, 2, s + 1, 0.3), id="hyp2f1", marks=pytest.mark.slow
        ),
    ],
)
def test_shape_parameter_gradient_matches_in_both_modes(special):
    cost = special(x[:n]).sum()
    gradient = pt.grad(cost, x)
    with pytensor.config.change_flags(cxx=""):
        expected = compile_function([x, n], gradient, mode=REFERENCE)(X, 5)
    assert_same(compile_function([x, n], gradient)(X, 5), expected)
    fn = compile_standalone([x, n], [cost])
    assert_same(
        jax.jit(jax.grad(lambda *args: fn(*args)[0]))(X, 5), expected, rtol=1e-6
    )


@pytest.mark.parametrize(
    "name, params, invalid_params, distribution",
    [
        ("weibull", [1.5], [-1.0], scipy.stats.weibull_min(1.5)),
        ("triangular", [0, 1, 4], [0, 5, 4], scipy.stats.triang(0.25, 0, 4)),
        ("halfcauchy", [1, 2], [1, -2], scipy.stats.halfcauchy(1, 2)),
        ("truncexpon", [2, 1, 3], [0, 1, 3], scipy.stats.truncexpon(2, 1, 3)),
    ],
)
def test_sampler_matches_scipy_without_callback(
    name, params, invalid_params, distribution
):
    inputs = pt.dscalars(len(params) + 1)[1:]
    rng = pytensor.shared(np.random.default_rng(0))
    _, draws = getattr(pt.random, name)(
        *inputs, size=4000, rng=rng, return_next_rng=True
    )
    fn = compile_function(inputs, draws)
    assert scipy.stats.kstest(np.asarray(fn(*params)), distribution.cdf).pvalue > 1e-3
    assert "callback" not in lower_for_cuda(fn, *params)
    with pytest.raises(ValueError):
        fn(*invalid_params)
