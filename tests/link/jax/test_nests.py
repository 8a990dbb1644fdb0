"""Nests are reordered as far as their dependences allow, and no further."""

import logging
import re
from dataclasses import replace
from functools import reduce

import jax
import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.link.jax import explain
from pytensor.link.jax.cost_model import costs
from pytensor.link.jax.loops.polyhedral import driver, printing
from pytensor.link.jax.loops.polyhedral import statements as ir
from pytensor.scalar import basic as ps
from tests.link.jax.helpers import (
    REFERENCE,
    assert_same,
    compare_with_reference,
    compile_function,
    compile_standalone,
    get_program,
    scan,
)
from tests.link.jax.lowerings import LOWERINGS, ControlFlow


pytestmark = pytest.mark.usefixtures("quick_compilation")


N = 7


def run_loop(counter, run_iteration, *state):
    traces = scan(run_iteration, counter, list(state))
    return [trace[-1] for trace in traces] if len(state) > 1 else traces[-1]


def run_nest(row_indices, columns, run_iteration, X):
    """``for i in row_indices: for j in columns(i): X = run_iteration(i, j, X)``"""
    return run_loop(
        row_indices,
        lambda i, X: run_loop(columns(i), lambda j, X: run_iteration(i, j, X), X),
        X,
    )


def build_cholesky(A, B):
    def update_row(i, L):
        compute_element = lambda j, L: L[i, j].set(
            (L[i, j] - L[i, :j] @ L[j, :j]) / L[j, j]
        )
        L = run_loop(pt.arange(i), compute_element, L)
        return L[i, i].set(pt.sqrt(L[i, i] - L[i, :i] @ L[i, :i]))

    return run_loop(pt.arange(1, A.shape[0]), update_row, A)


def build_lu(A, B):
    n = A.shape[0]

    def update_row(i, M):
        update_lower = lambda j, M: M[i, j].set(
            (M[i, j] - M[i, :j] @ M[:j, j]) / M[j, j]
        )
        update_upper = lambda j, M: M[i, j].inc(-(M[i, :i] @ M[:i, j]))
        return run_loop(
            pt.arange(i, n), update_upper, run_loop(pt.arange(i), update_lower, M)
        )

    return run_loop(pt.arange(1, n), update_row, A)


def build_gram_schmidt(A, B):
    n = A.shape[1]

    def update_column(k, V, Q):
        q = V[:, k] / pt.sqrt(V[:, k] @ V[:, k])
        project_column = lambda j, V: V[:, j].inc(-(q @ V[:, j]) * q)
        return run_loop(pt.arange(k + 1, n), project_column, V), Q[:, k].set(q)

    return run_loop(pt.arange(n - 1), update_column, A, B)[1]


def build_triangular_product(A, B):
    """Each row reads only those that are written later."""
    run_iteration = lambda i, j, B: B[i, j].inc(A[i + 1 :, i] @ B[i + 1 :, j])
    return run_nest(
        pt.arange(B.shape[0]), lambda i: pt.arange(B.shape[1]), run_iteration, B
    )


def build_running_product(A, B):
    """Unlike in `build_triangular_product`, each row reads those written earlier."""
    run_iteration = lambda i, j, B: B[i, j].inc(A[:i, i] @ B[:i, j])
    return run_nest(
        pt.arange(B.shape[0]), lambda i: pt.arange(B.shape[1]), run_iteration, B
    )


def build_rank_update(A, B):
    def run_iteration(i, k, C):
        both = B[i, k] * A[: i + 1, k] + A[i, k] * B[: i + 1, k]
        return C[i, : i + 1].inc(1.5 * both)

    return run_nest(
        pt.arange(A.shape[0]), lambda i: pt.arange(A.shape[1]), run_iteration, A
    )


def build_symmetric_product(A, B):
    """Only the lower triangle of `A` is read, once for each side of the diagonal."""

    def run_iteration(i, j, C):
        return C[:i, j].inc(A[i, :i] * B[i, j])[i, j].inc(A[i, : i + 1] @ B[: i + 1, j])

    return run_nest(
        pt.arange(B.shape[0]), lambda i: pt.arange(B.shape[1]), run_iteration, B
    )


def build_mirrored_products(A, B):
    def update_row(i, C):
        products = A[:, i] @ A[:, i:]
        return C[i, i:].set(products)[i:, i].set(products)

    return run_loop(pt.arange(A.shape[1]), update_row, B)


def build_matrix_product(A, B):
    n = A.shape[0]
    compute_element = lambda i, j: run_loop(
        pt.arange(n), lambda k, s: s + A[i, k] * B[k, j], pt.zeros(())
    )
    return scan(
        lambda i: scan(lambda j: compute_element(i, j), pt.arange(n)), pt.arange(n)
    )


def build_wavefront(A, B):
    run_iteration = lambda i, j, D: D[i, j].set(
        pt.tanh(D[i - 1, j] + D[i, j - 1]) * A[i, j]
    )
    return run_nest(
        pt.arange(1, A.shape[0]), lambda i: pt.arange(1, A.shape[0]), run_iteration, B
    )


def build_best_split(A, B):
    n = A.shape[0]
    run_iteration = lambda i, j, D: D[i, j].inc(
        (D[i, i:j] + D[i + 1 : j + 1, j]).max() / 3
    )
    return run_nest(
        pt.arange(n - 2, -1, -1), lambda i: pt.arange(i + 1, n), run_iteration, B
    )


def build_window_sums(A, B):
    n = A.shape[0]
    run_iteration = lambda i, j, Y: Y[i, j].set(
        pt.sin(A[i : i + 3, j : j + 3] * B[:3, :3]).sum()
    )
    return run_nest(pt.arange(n - 2), lambda i: pt.arange(n - 2), run_iteration, B)


def build_row_filters(A, B):
    update_state = lambda y, s: 0.9 * s + pt.tanh(y - s)
    return scan(lambda y, start: scan(update_state, y, start), [A, B[0]])


def build_serial_recurrence(A, B):
    """Each element depends on its predecessor, also across the end of a row."""
    n = A.shape[0]
    run_iteration = lambda i, j, D: D[i, j].set(
        pt.tanh(D[i, j - 1] + D[i - 1, n - 1]) + A[i, j]
    )
    return run_nest(pt.arange(1, n), lambda i: pt.arange(1, n), run_iteration, B)


# The required transformations, and the exponent of `n` in the sequential iteration count.
EXPECTED_SCHEDULES = {
    build_cholesky: ({"interchange", "vectorization"}, 1),
    build_lu: ({"interchange", "vectorization", "renaming"}, 1),
    build_gram_schmidt: ({"distribution", "vectorization"}, 1),
    build_triangular_product: ({"contraction", "vectorization"}, 0),
    build_running_product: ({"vectorization"}, 1),
    build_rank_update: ({"contraction", "vectorization"}, 0),
    build_symmetric_product: ({"contraction", "vectorization"}, 0),
    build_mirrored_products: ({"contraction", "vectorization"}, 0),
    build_matrix_product: ({"contraction"}, 0),
    build_wavefront: ({"skewing"}, 1),
    build_best_split: ({"interchange"}, 1),
    build_window_sums: ({"vectorization"}, 0),
    build_row_filters: ({"interchange", "vectorization"}, 1),
}


def make_matrices(n):
    a, b = np.random.default_rng(n).normal(size=(2, n, n))
    return a / n + 2 * np.eye(n), b


def get_schedules(fn, *args):
    return [schedule for _, schedule in get_program(fn, *args).trace_info.plans]


@pytest.fixture
def force_reordering(monkeypatch):
    monkeypatch.setattr(costs, "get_device_costs", lambda: LOWERINGS["reordered"])


@pytest.mark.parametrize("build", EXPECTED_SCHEDULES)
def test_reordered_nest_matches_values_and_gradients(build, force_reordering):
    inputs = A, B = pt.dmatrices("A", "B")
    out, finite = build(A, B), make_matrices(N)
    nonfinite = [x.copy() for x in finite]
    nonfinite[0][1, N - 1], nonfinite[1][2, 3] = np.nan, np.inf
    with np.errstate(all="ignore"):
        fn = compare_with_reference(inputs, [out], finite, nonfinite, finite, finite)
    assert get_schedules(fn, *finite)[0].transformations >= EXPECTED_SCHEDULES[build][0]

    cost = pt.sin(out).sum()
    with pytensor.config.change_flags(cxx=""):
        gradients = pt.grad(cost, inputs, disconnected_inputs="ignore")
        expected = compile_function(inputs, gradients, REFERENCE)(*finite)
    value = compile_standalone(inputs, [cost])
    assert_same(jax.jit(jax.grad(lambda *x: value(*x)[0], (0, 1)))(*finite), expected)


@pytest.mark.parametrize("build", EXPECTED_SCHEDULES)
def test_reordering_bounds_iterations_on_accelerator(build, monkeypatch):
    monkeypatch.setattr(costs, "get_device_costs", lambda: costs.ACCELERATOR)
    inputs, n = pt.dmatrices("A", "B"), 100
    jaxpr = get_program(
        compile_function(inputs, build(*inputs)), *make_matrices(n)
    ).jaxpr
    flow = ControlFlow.from_jaxpr(jaxpr)
    assert flow.iterations <= 2 * n * EXPECTED_SCHEDULES[build][1]
    assert flow.conditionals == flow.while_loops == 0


@pytest.mark.parametrize("row_count", [500, 5000])
def test_sparse_rows_need_no_loop_on_accelerator(row_count, monkeypatch):
    monkeypatch.setattr(costs, "get_device_costs", lambda: costs.ACCELERATOR)
    ends, columns, x = pt.lvector(), pt.lvector(), pt.dvector()
    out = scan(lambda a, b: x[columns[a:b]].sum(), [ends[:-1], ends[1:]])
    arguments = np.arange(row_count + 1) * 3, np.arange(3 * row_count) % 7, np.ones(7)
    program = get_program(compile_function([ends, columns, x], out), *arguments)
    assert ControlFlow.from_jaxpr(program.jaxpr) == (0, 0, 0)


def test_serial_nest_keeps_original_order(force_reordering):
    inputs = pt.dmatrices("A", "B")
    fn = compare_with_reference(
        inputs, [build_serial_recurrence(*inputs)], make_matrices(N)
    )
    assert not get_schedules(fn, *make_matrices(N))


def test_large_statement_is_tiled(monkeypatch):
    monkeypatch.setattr(costs, "get_device_costs", lambda: LOWERINGS["tiled"])
    inputs = pt.dmatrices("A", "B")
    fn = compare_with_reference(inputs, [build_window_sums(*inputs)], make_matrices(13))
    assert "tiling" in get_schedules(fn, *make_matrices(13))[0].transformations


def test_expensive_nest_is_specialized_on_size_argument(monkeypatch):
    slow_device = replace(LOWERINGS["reordered"], work_per_second=1)
    monkeypatch.setattr(costs, "get_device_costs", lambda: slow_device)
    (A, B), n = pt.dmatrices("A", "B"), pt.lscalar("n")
    out = build_triangular_product(A[:n, :n], B[:n, :n])
    compare_with_reference(
        [A, B, n], [out], *((*make_matrices(N), k) for k in (5, 1, 3, 4, 6, -1))
    )
    assert get_schedules(compile_function([A, B, n], out), *make_matrices(N), 5)


def test_inner_nest_takes_outer_counter_as_parameter(force_reordering):
    A, B = pt.dmatrices("A", "B")

    def run_sweep(t, X):
        run_iteration = lambda i, j, X: X[i, j].inc(A[i, :t] @ B[:t, j])
        return pt.sort(
            run_nest(pt.arange(t), lambda i: pt.arange(i, N), run_iteration, X)
        )

    fn = compare_with_reference(
        [A, B], [run_loop(pt.arange(1, N), run_sweep, A)], make_matrices(N)
    )
    [(path, schedule), *_] = get_program(fn, *make_matrices(N)).trace_info.plans
    assert len(path) == 2 and "contraction" in schedule.transformations


def test_nest_raises_on_out_of_range_index(force_reordering):
    A, B = pt.dmatrices("A", "B")
    fn = compile_function([A, B], build_rank_update(A, B))
    with pytest.raises(IndexError):
        fn(np.ones((N, N)), np.ones((N, N - 1)))


def test_explain_prints_schedule(force_reordering, capsys):
    A, B = pt.dmatrices("A", "B")
    explain(compile_function([A, B], build_gram_schmidt(A, B)), *make_matrices(N))
    text = " ".join(capsys.readouterr().out.split())
    assert (
        "distribution, vectorization: a loop of 6 iterations over (1 statement); then 1 statement"
        in text
    )


@pytest.mark.parametrize(
    "apply_layer, depth",
    [(lambda h, W: pt.sin(h), 110), (lambda h, W: h + pt.tanh(W @ h), 20)],
)
def test_deep_body_is_analyzed_in_bounded_time(apply_layer, depth, force_reordering):
    def run_iteration(h, W):
        for _ in range(depth):
            h = apply_layer(h, W)
        return h

    A, B = pt.dmatrices("A", "B")
    compare_with_reference(
        [A, B], [scan(run_iteration, A, None, B / 9)], make_matrices(N)
    )


def test_scan_is_reordered_regardless_of_name(force_reordering):
    A = pt.dmatrix("A")
    scan_rows = lambda name: pytensor.scan(
        lambda row: row[0] * row, A, name=name, return_updates=False
    )
    for name in "planned", "planned loop":
        fn = compile_function([A], scan_rows(name))
        assert get_schedules(fn, np.eye(N))


def build_indirect_update(A, B):
    indices = B[0].astype("int64") % 2
    return run_loop(indices, lambda k, X: X[k].set(pt.tanh(X[k - 1])), A)


def build_sorted_rows(A, B):
    return run_loop(pt.arange(N), lambda i, X: X[i].set(pt.sort(X[i])), A)


def build_wrapped_read(A, B):
    return run_loop(pt.arange(N), lambda i, X: X[i].set(X[i - 1] / 2), A)


def build_deep_body(A, B):
    return run_loop(A, lambda a, x: reduce(lambda y, _: pt.sin(y) + a, range(70), x), B)


REJECTIONS = {
    build_serial_recurrence: r"flow dependence from B\[i0 \+ 1, i1 \+ 1\] to B\[i0, 6\]",
    build_indirect_update: r"Subtensor.*: an index, .* depends on \w+\[i0\]",
    build_sorted_rows: r"Sort.*: this Op cannot be expressed as affine statements",
    build_wrapped_read: r"Subtensor.*: index i0 - 1 may be out of bounds for size 7",
    build_deep_body: r"exceeds the limit of 120 nodes",
    build_rank_update: r"estimated work is \d+, and \d+ if reordered",
}


@pytest.mark.parametrize("build", REJECTIONS)
def test_rejection_names_its_values(build, monkeypatch):
    results, try_reordering = [], driver._try_reordering

    def record_result(*arguments):
        results.append(try_reordering(*arguments))
        return results[-1]

    monkeypatch.setattr(driver, "_try_reordering", record_result)
    monkeypatch.setattr(costs, "get_device_costs", lambda: LOWERINGS["plain"])
    inputs = pt.dmatrices("A", "B")
    compile_function(inputs, build(*inputs))(*make_matrices(N))
    assert results[0].transformation == "reordering"
    assert re.search(REJECTIONS[build], results[0].reason), results[0].reason


def get_pass_logs(build, caplog):
    """Return the logged IR of the nest that `build` returns, by the name of the pass."""
    inputs = pt.dmatrices("A", "B")
    with caplog.at_level(logging.DEBUG, "pytensor.link.jax"):
        compile_function(inputs, build(*inputs))(*make_matrices(N))
    return dict(r.args for r in caplog.records if r.msg.startswith("After"))


def test_debug_log_has_ir_after_each_pass(force_reordering, caplog):
    logs = get_pass_logs(build_lu, caplog)
    assert list(logs) == [
        *("lifting", "dependence analysis", "scheduling"),
        *("renaming", "rescheduling", "emission"),
    ]


def test_debug_log_shows_skewed_statement(force_reordering, caplog):
    logs = get_pass_logs(build_wavefront, caplog)
    assert logs["lifting"].splitlines() == [
        (
            "B[i0 + 1, i1 + 1] = "
            "mul(tanh(add(B[i0, i1 + 1], B[i0 + 1, i1])), A[i0 + 1, i1 + 1])"
        ),
        "  for {[i0, i1]: i0 >= 0, -i0 + 5 >= 0, i1 >= 0, -i1 + 5 >= 0}",
    ]
    assert set(logs["dependence analysis"].splitlines()) == {
        "flow dependence from B[i0 + 1, i1 + 1] to B[i0 + 1, i1]",
        "flow dependence from B[i0 + 1, i1 + 1] to B[i0, i1 + 1]",
    }
    loop, statement, _ = logs["scheduling"].splitlines()
    assert loop == "loop {[t0]: t0 >= 0, -t0 + 10 >= 0}"
    assert statement.startswith("    B[i0 + 1, -i0 + t0 + 1] = ")


def test_ir_is_not_formatted_above_debug_level(force_reordering, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "pytensor.link.jax")
    monkeypatch.setattr(printing, "format_statement", None)
    inputs = pt.dmatrices("A", "B")
    fn = compile_function(inputs, build_wavefront(*inputs))
    assert get_schedules(fn, *make_matrices(N))


def test_printer_numbers_shared_subterms():
    counter, buffer = ir.make_dimension("i"), ir.Buffer((9,), "float64", name="x")
    i, domain = counter.as_expr(), ir.make_range_domain(counter, 8)
    term = ir.Load("float64", buffer, (i,), (), level=0)
    for _ in range(3):
        term = ir.Map("float64", ps.mul, (term, term))
    statement = ir.Statement(buffer, (i + 1,), term, ps.add, (counter,), (), domain, ())
    assert printing.format_statement(statement).splitlines() == [
        "x[i + 1] add= mul(%1, %1)",
        "  for {[i]: i >= 0, -i + 7 >= 0}",
        "  with %0 = mul(x[i]@0, x[i]@0)",
        "  with %1 = mul(%0, %0)",
    ]


def test_triangle_of_gram_matrix_ignores_nan_in_unread_column():
    X = pt.dmatrix("X")

    def fill_row(i, C):
        products = X[:, i] @ X[:, i + 1 : 79]
        return C[i, i + 1 : 79].set(products)[i + 1 : 79, i].set(products)

    gram = scan(fill_row, pt.arange(78), pt.eye(80))[-1]
    data = np.random.default_rng(0).normal(size=(30, 80))
    data[:, 79] = np.nan
    compare_with_reference([X], [gram], [data])
