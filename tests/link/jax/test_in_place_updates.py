"""A loop that updates part of a large array does not copy or select the whole array."""

import re

import jax
import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.conditional.op import ifelse
from tests.fuzz.imperative.counts import count_execution
from tests.link.jax.helpers import compile_parts, compile_standalone, trace_parts
from tests.reference import compare_with_reference, compile_function, scan


pytestmark = pytest.mark.usefixtures("quick_compilation")

A, targets = pt.dmatrix("A"), pt.lvector("targets")
TABLE = np.random.default_rng(0).normal(size=(101, 50))
TARGETS = np.random.default_rng(0).integers(1, 40, size=36)


def swap_rows(i, j, T):
    return T[i].set(T[j])[j].set(T[i])


def update_in_inner_loop(i, j, T):
    updated = scan(lambda k, U: U[j + k].inc(U[i] / 9), pt.arange(j % 3 + 1), T)[-1]
    return updated[i].set(T[i + 1])


def fill_knapsack_row(i, j, T):
    taken = pt.maximum(T[i, j:], T[i, : T.shape[1] - j] + 1)
    return T[i + 1].set(T[i])[i + 1, j:].set(taken)


LATE_READS = {
    "swap": swap_rows,
    "scalar swap": lambda i, j, T: T[i, 0].set(T[j, 1])[j, 1].set(T[i, 0]),
    "row and column": lambda i, j, T: T[j].set(T[i])[:, j].set(T[:, i]),
    "scatter": lambda i, j, T: T[targets[:4]].inc(T[j] / 9)[i].set(T[i + 1]),
    "knapsack": fill_knapsack_row,
    "inner loop": update_in_inner_loop,
    "branch": lambda i, j, T: ifelse(T[i, 0] > 0, swap_rows(i, j, T), T),
}


def run_steps(step):
    return scan(step, [pt.arange(targets.shape[0]), targets], A)[-1]


def count_copies_in_loops(compiled):
    """Return the copies of an array of `TABLE`'s shape, outside the entry computation."""
    text = compiled.as_text().partition("\nENTRY")[0]
    return len(re.findall(r"= f64\[101,50\]\S* copy\(", text))


@pytest.mark.usefixtures("xla_loops")
@pytest.mark.parametrize("name", LATE_READS)
def test_read_that_is_used_after_update_copies_nothing(name):
    result = run_steps(LATE_READS[name])
    fn = compare_with_reference([A, targets], result, (TABLE, TARGETS))
    if name == "knapsack" and jax.__version_info__ < (0, 12):
        pytest.xfail("With JAX 0.11, XLA still copies this table")
    assert not any(map(count_copies_in_loops, compile_parts(fn, TABLE, TARGETS)))


def test_swap_copies_nothing_in_standalone_lowering():
    # No kernel has `sort`, so this loop stays with XLA.
    step = lambda i, j, T: T[i].set(pt.sort(T[j]))[j].set(T[i])
    function = compile_standalone([A, targets], [run_steps(step)])
    assert not count_copies_in_loops(jax.jit(function).lower(TABLE, TARGETS).compile())


def test_swap_is_exported_with_symbolic_batch_size():
    function = compile_standalone([A, targets], [run_steps(swap_rows)])
    batched = jax.jit(jax.vmap(function, (0, None)))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 101, 50"), "float64")
    exported = jax.export.export(batched)(spec, TARGETS)
    [actual] = exported.call(TABLE[None], TARGETS)
    np.testing.assert_array_equal(actual[0], function(TABLE, TARGETS)[0])


def test_swap_updates_shared_variable():
    table, i, j = pytensor.shared(np.tile(TABLE, (40, 1))), pt.lscalar(), pt.lscalar()
    expected = table.get_value()
    fn = compile_function([i, j], table[i], updates={table: swap_rows(i, j, table)})
    for a, b in (0, 5), (5, 7), (2, 2):
        np.testing.assert_array_equal(fn(a, b), expected[a])
        expected[[a, b]] = expected[[b, a]]
    np.testing.assert_array_equal(table.get_value(), expected)


def test_read_for_output_is_fused():
    table, i = pytensor.shared(TABLE), pt.lscalar()
    row = table[i] / 2
    fn = compile_function([i], row.sum(), updates={table: table[i].set(row)})
    assert not any("barrier" in str(part.jaxpr) for part in trace_parts(fn, 3))


CONDITIONAL_UPDATES = {
    "set": lambda i, j, T: pt.switch(T[i, j] > 0, T[j, i].set(-T[i, j]), T),
    "otherwise": lambda i, j, T: pt.switch(j % 2, T, T[j].inc(T[i])),
    "swap": lambda i, j, T: pt.switch(T[i, 0] > T[j, 0], swap_rows(i, j, T), T),
    "both": lambda i, j, T: pt.switch(j > 20, T[j].set(T[i]), T[i, :j].inc(T[j, 0])),
    "repeated index": lambda i, j, T: pt.switch(j > 9, T[targets % 3, i].inc(1), T),
    "earlier version": lambda i, j, T: pt.switch(
        j > 9, (U := T[j].inc(1))[i].set(U[j]), T
    ),
    "nested": lambda i, j, T: pt.switch(
        j > 30, T[j].set(1), pt.switch(j > 9, T[i].set(T[j, :1]), T)
    ),
}


@pytest.mark.parametrize("name", CONDITIONAL_UPDATES)
def test_scalar_switch_costs_size_of_update(name):
    result = run_steps(CONDITIONAL_UPDATES[name])
    fn = compare_with_reference([A, targets], result, (TABLE, TARGETS))
    fn._validate_inputs((TABLE, TARGETS), {})
    program, call, _ = fn.vm.dry_run()
    work = count_execution(program.executable.compute, call.arguments).work
    assert work < len(TARGETS) * TABLE.size / 4


def test_discarded_update_may_be_out_of_range():
    i, limit = pt.lscalar("i"), pt.lscalar("limit")
    fn = compile_function([A, i, limit], pt.switch(i < limit, A[i].set(A[i] + 1), A))
    np.testing.assert_array_equal(fn(TABLE, 500, 101), TABLE)
    np.testing.assert_array_equal(fn(TABLE, -1, 101)[-1], TABLE[-1] + 1)
    with pytest.raises(IndexError):
        fn(TABLE, 500, 501)
