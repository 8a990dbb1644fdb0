import itertools

import jax
import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.link.jax.cost_model import costs
from pytensor.link.jax.dispatch import jax_funcify
from tests.link.jax.helpers import (
    compare_with_reference,
    compile_function,
    compile_standalone,
    record_compilations,
)


pytestmark = pytest.mark.usefixtures("quick_compilation")


INT64 = np.iinfo("int64")
BOUNDS = range(-7, 8)


def build_slice_operations(x, index):
    """Return ``x[index]`` padded with zeros, its length, a set and an increment."""
    part = x[index]
    values = 10.0 * pt.arange(1, part.shape[0] + 1)
    read = pt.zeros(5)[: part.shape[0]].set(part)
    return [read, part.shape[0], part.set(values), part.inc(values)]


def compute_expected_outputs(x, index):
    values = 10.0 * np.arange(1, len(x[index]) + 1)
    written, added = x.copy(), x.copy()
    written[index] = values
    added[index] += values
    return [np.pad(x[index], (0, 5 - len(values))), len(values), written, added]


@pytest.mark.parametrize("entry_point", ["function", "standalone"])
@pytest.mark.parametrize("steps", [None, 1, -1, 2, -3, (1, -1, 2, -2, 7)], ids=str)
def test_slice_matches_numpy_for_every_start_and_stop(entry_point, steps):
    x, (a, b, c) = pt.tensor("x", shape=(5,)), pt.lscalars("a", "b", "c")
    is_symbolic = isinstance(steps, tuple)
    outputs = build_slice_operations(x, slice(a, b, c if is_symbolic else steps))
    inputs = [x, a, b, c]
    fn = (
        compile_function(inputs, outputs)
        if entry_point == "function"
        else jax.jit(compile_standalone(inputs, outputs))
    )
    data = np.arange(1.0, 6.0)
    for start, stop, step in itertools.product(
        BOUNDS, BOUNDS, steps if is_symbolic else [steps]
    ):
        actual_outputs = fn(data, start, stop, step or 1)
        expected_outputs = compute_expected_outputs(data, slice(start, stop, step))
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
            assert np.array_equal(actual, expected), (start, stop, step)


@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int16", "uint32", "int64", "uint64"]
)
def test_slice_bounds_at_dtype_limits(dtype):
    x, i = pt.dvector("x"), pt.scalar("i", dtype=dtype)
    limits, data = np.iinfo(dtype), np.arange(300.0)
    outputs = [x[i:], x[:i], x[i : i + np.array(3, dtype)], x[i:].set(0.0)]
    values = [limits.min, limits.max, limits.max - 1, 5]
    with np.errstate(over="ignore"):
        compare_with_reference(
            [x, i], outputs, *((data, np.array(v, dtype)) for v in values)
        )


def test_slice_step_at_int64_limits():
    x, k = pt.dvector("x"), pt.lscalar("k")
    compare_with_reference(
        [x, k],
        [x[::k], x[1::k].inc(1.0)],
        *((np.arange(4.0), v) for v in (INT64.max, INT64.min)),
    )


def test_zero_slice_step_raises():
    x, k = pt.dvector("x"), pt.lscalar("k")
    for step in (k, x[0].astype("int64")):
        with pytest.raises(ValueError, match="slice step cannot be zero"):
            compile_function([x, k], x[::step])(np.zeros(3), 0)


@pytest.mark.parametrize("scatters_in_order", [True, False])
def test_slices_mixed_with_other_indices(scatters_in_order, monkeypatch):
    device = costs.CPU if scatters_in_order else costs.ACCELERATOR
    monkeypatch.setattr(costs, "get_device_costs", lambda: device)
    x, (a, b), rows = pt.dtensor4("x"), pt.lscalars("a", "b"), pt.lvector("rows")
    indices = [
        (slice(a, b), None, a, slice(None, None, b)),
        (rows, slice(a, None), rows[::-1]),
        (slice(None, b), rows[:b], slice(a, b), a),
        (a, slice(b, None, -1), rows[:, None], rows[a:]),
        (slice(a, None), x[0, :, :, 0] > 0),
    ]
    outputs = []
    for index in indices:
        part = x[index]
        values = pt.arange(part.size).reshape(part.shape)
        outputs += [part, part.set(values), part.inc(values)]
    data = np.random.default_rng(0).normal(size=(3, 4, 4, 3))
    calls = [(data, a, b, np.array([2, -1, 2, 0])) for a, b in [(1, 3), (-2, 2)]]
    compare_with_reference([x, a, b, rows], outputs, *calls)


def test_last_minibatch_has_its_true_length():
    data, i = np.arange(10.0), pt.lscalar("i")
    batch = pytensor.shared(data)[i * 4 : (i + 1) * 4]
    values, mean = compile_function([i], [batch, batch.mean()])(2)
    assert isinstance(values, jax.Array)
    assert (values.tolist(), mean) == ([8, 9], 8.5)


def test_many_slice_lengths_compile_few_programs():
    data, (a, b) = np.arange(100_000.0), pt.lscalars("a", "b")
    fn = compile_function([a, b], pytensor.shared(data)[a:b] * 2)
    rng = np.random.default_rng(0)
    with record_compilations() as programs:
        for length in np.geomspace(1, 90_000, 300).astype(int):
            start = rng.integers(0, 20_000)
            assert np.array_equal(
                fn(start, start + length), data[start : start + length] * 2
            )
    assert 0 < len(programs) <= 20


@pytest.mark.parametrize("borrow", [False, True])
def test_minibatch_epoch_compiles_few_programs(borrow):
    data, i = np.random.default_rng(0).normal(size=(1030, 8)), pt.lscalar("i")
    w = pytensor.shared(np.ones(8))
    cost = (
        (pytensor.shared(data, borrow=borrow)[i * 100 : (i + 1) * 100] @ w) ** 2
    ).mean()
    fn = compile_function([i], cost, updates={w: w - 0.1 * pt.grad(cost, w)})
    with record_compilations() as programs:
        losses = [fn(k % 11) for k in range(22)]
    assert losses[-1] < losses[0] / 100
    assert 0 < len(programs) <= 3


def test_jax_funcify_lowers_single_inc_subtensor_node():
    x, i = pt.dvector("x"), pt.lscalar("i")
    node = x[i:].inc(1.0).owner
    fn = jax.jit(jax_funcify(node.op, node=node))
    assert fn(np.zeros(3), 1.0, 1).tolist() == [0, 1, 1]


def test_slice_accepts_array_like_arguments():
    x, n = pt.dvector("x"), pt.lscalar("n")
    fn, data = compile_function([x, n], x[:n]), np.arange(12.0)[::2]
    for array in (data, data.tolist(), data.astype("int32"), jax.numpy.asarray(data)):
        for size in (2, np.int8(2), np.array(2, "int32"), jax.numpy.array(2)):
            assert fn(array, size).tolist() == [0, 2]


@pytest.mark.parametrize("length", [65, 100, 128])
def test_dot_of_large_slice_and_static_vector(length):
    X, y, a, b = pt.dmatrix("X"), pt.dvector("y"), *pt.lscalars("a", "b")
    table = np.random.default_rng(0).normal(size=(300, 100))
    calls = [
        (table, table[:length, 0], start, start + length) for start in (3, 300 - length)
    ]
    compare_with_reference([X, y, a, b], [y @ X[a:b], X[a:b].T @ y], *calls)


def test_long_slice_with_negative_step():
    x, a, b = pt.dmatrix("x"), *pt.lscalars("a", "b")
    table = np.random.default_rng(0).normal(size=(200, 3))
    calls = [(table, *ends) for ends in [(150, 20), (199, -201), (500, 120), (5, 9)]]
    compare_with_reference([x, a, b], [x[a:b:-1], x[b:a][::-1, 1].cumsum()], *calls)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64"])
def test_large_gather_with_several_index_arrays(dtype):
    x, n, rng = pt.dtensor4("x"), pt.lscalar("n"), np.random.default_rng(0)
    i, j = pt.vector(dtype=dtype), pt.vector(dtype=dtype)
    selections = [x[:, i[:n, None], j], x[1, i[:n], j[:n]], x[:, i[:n], j[:n]]]
    value, low = rng.normal(size=(4, 90, 70, 24)), 0 if dtype[0] == "u" else -70
    rows, columns = rng.integers(low, 70, (2, 200)).astype(dtype)
    calls = [(value, rows, columns, count) for count in (200, 190)]
    fn = compare_with_reference(
        [x, i, j, n], [*selections, pt.grad((selections[0] ** 2).sum(), x)], *calls
    )
    # As a flat index over both axes, this would be in bounds, in the next row.
    columns[3] = 70
    with pytest.raises(IndexError):
        fn(*calls[1])
