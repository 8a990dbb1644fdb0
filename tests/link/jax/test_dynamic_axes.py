"""Inputs change shape without a program for each shape."""

import re

import jax
import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.link.jax import explain
from pytensor.link.jax.cost_model.runtime import MAX_PADDED_REPEATS
from tests.link.jax.helpers import (
    compile_standalone,
    get_program,
    record_compilations,
    trace_parts,
)
from tests.reference import assert_same, compile_function, scan
from tests.test_cases import CASES


def test_many_argument_lengths_compile_few_programs():
    rng = np.random.default_rng(0)
    x, weights = pt.dmatrix(), rng.normal(size=(4, 4)) / 10
    W = pytensor.shared(weights)
    last = scan(lambda u, h: h @ W + u, x, pt.zeros(4))[-1]
    f = compile_function([x], [last, pt.grad(last.sum(), x), x.mean(0)])
    powers = np.array([np.linalg.matrix_power(weights, k) for k in range(305)])
    with record_compilations() as compilations:
        for n in rng.permutation(np.arange(5, 305))[:60]:
            value, step_powers = rng.normal(size=(n, 4)), powers[:n][::-1]
            expected = (
                np.einsum("ti,tij", value, step_powers),
                step_powers.sum(2),
                value.mean(0),
            )
            assert_same(f(value), expected)
    assert len(compilations) <= 6


def test_many_shared_lengths_compile_few_programs():
    data = pytensor.shared(np.zeros(3))
    f = compile_function([], pt.sort(data).cumsum())
    with record_compilations() as compilations:
        for n in range(3, 203):
            data.set_value(np.arange(n, 0, -1.0))
            assert_same(f(), np.arange(1.0, n + 1).cumsum())
    assert len(compilations) <= 8


def test_independent_lengths_compile_few_programs():
    x, ns = pt.dvector(), pt.lscalars(4)
    f = compile_function([x, *ns], sum(x[:n].max() for n in ns))
    log_lengths = np.random.default_rng(0).uniform(0, np.log(1000), (120, 4))
    with record_compilations() as compilations:
        for lengths in np.exp(log_lengths).astype(int):
            assert f(np.arange(1000.0), *map(int, lengths)) == (lengths - 1).sum()
    assert len(compilations) <= 12


@pytest.mark.parametrize(
    "size, mask_count", [(3000, 3), pytest.param(1000, 12, marks=pytest.mark.slow)]
)
def test_mask_chain_compiles_few_programs(size, mask_count):
    selected = x = pt.dvector()
    expected = value = np.random.default_rng(0).standard_t(3, size)
    for _ in range(mask_count):
        selected, expected = (
            v[abs(v - v.mean()) < 2.5 * v.std()] for v in (selected, expected)
        )
    with record_compilations() as compilations:
        assert_same(compile_function([x], selected.sum())(value), expected.sum())
    assert len(compilations) <= 2


def test_first_two_shapes_and_repeated_shape_get_exact_programs():
    x = pt.dvector()
    f = compile_function([x], x.sum())

    def is_exact(n):
        return get_program(f, np.ones(n)).jaxpr.in_avals[0].shape == (n,)

    assert [*map(is_exact, (5, 6, 5, 7, 20, 6))] == [1, 1, 1, 0, 0, 1]
    assert {float(f(np.ones(20))) for _ in range(MAX_PADDED_REPEATS + 2)} == {20}
    assert is_exact(20) and f.vm.fast_path


def test_repeated_length_is_specialized_in_every_use():
    values, n = np.arange(100.0), pt.lscalar()
    x = pytensor.shared(values, shape=(100,))[:n]
    f = compile_function([n], x[pt.arange(x.shape[0]) * 7 % x.shape[0]])
    for k in *[90] * (MAX_PADDED_REPEATS + 2), 89, 0, 100, 90:
        assert_same(f(k), values[np.arange(k) * 7 % max(k, 1)])
    assert not get_program(f, 90).can_fail


def test_axis_group_needs_no_guard_and_rejects_unequal_lengths():
    x, y = pt.dvectors(2)
    f = compile_function([x, y], x * y)
    for n in 2, 3, 4, 5:
        result = f(np.ones(n), np.arange(n * 1.0))
        assert isinstance(result, jax.Array) and not result.committed
        assert_same(result, np.arange(n * 1.0))
    assert not get_program(f, np.ones(6), np.ones(6)).guards
    with pytest.raises((ValueError, TypeError)):
        f(np.ones(6), np.ones(7))
    assert_same(f(np.ones(7), np.ones(7)), np.ones(7))


def test_explain_lists_dynamic_axes_with_reasons(capsys):
    x, y, z = pt.dmatrix("x"), pt.dvector("y"), pt.dmatrix("z")
    f = compile_function([x, y, z], [y @ x, pt.linalg.lu(z)[1]])
    for n in 3, 4:
        f(np.ones((n, 2)), np.ones(n), np.ones((n + 1, 2)))
    explain(f, np.ones((9, 2)), np.ones(9), np.ones((2, 2)))
    text = " ".join(capsys.readouterr().out.split())
    assert "x.shape[0] is dynamic, with capacity 16 because it has been 3, 4, 9" in text
    assert "because it has always equaled x.shape[0]" in text
    assert re.search(r"z.shape\[0\] is exact, though it varies because LU", text)
    assert "x.shape[1]" not in text


def test_long_masked_reduction_ignores_padding():
    x, n = pt.dvector(), pt.lscalar()
    value = np.random.default_rng(0).normal(size=1 << 17)
    value[100_000:] = np.nan
    f = compile_function([x, n], [x[:n].var(), x[:n].max()])
    assert_same(f(value, 100_000), [value[:100_000].var(), value[:100_000].max()])


def strip_locations(text):
    return re.sub(r"loc\(.*", "", text)


def test_graph_lowers_deterministically():
    """JAX's persistent cache is keyed on this text."""

    def lower_to_text():
        x, (a, b, c) = pt.dvector("x"), pt.lscalars("a", "b", "c")
        out = x[a + c : b + c].sum() + x[pt.maximum(a, c) : pt.minimum(b, a + 5)].max()
        jitted = jax.jit(compile_standalone([x, a, b, c], [out]))
        return strip_locations(jitted.lower(np.ones(20), 1, 9, 2).as_text())

    assert len({lower_to_text() for _ in range(6)}) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_case_lowers_deterministically(case):
    def lower_to_text():
        inputs, outputs, calls = case()
        parts = trace_parts(compile_function(inputs, outputs), *calls[0])
        return strip_locations("".join(part.lower().as_text() for part in parts))

    first = lower_to_text()
    # A callback is named by its address.
    assert "callback" in first or lower_to_text().splitlines() == first.splitlines()


def test_length_from_counter_and_dynamic_axis_is_not_speculated():
    x = pt.dvector()
    f = compile_function([x], scan(lambda t: x[: t + 1].max(), pt.arange(x.shape[0])))
    for n in 1, 2, 200:
        assert_same(f(np.arange(n * 1.0)), np.arange(n * 1.0))
    assert not get_program(f, np.ones(201)).speculated_lengths
