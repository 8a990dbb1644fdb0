"""`pt.grad` of a Scan: its value, its sequential steps, and when it is expanded."""

import pickle
from functools import partial

import jax
import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import get_mode
from pytensor.gradient import (
    DisconnectedInputError,
    NullTypeGradError,
    disconnected_grad,
    grad_clip,
    hessian_vector_product,
    undefined_grad,
    zero_grad,
)
from pytensor.graph import FunctionGraph, graph_replace, vectorize_graph
from pytensor.graph.basic import equal_computations
from pytensor.scalar import basic as ps
from pytensor.scan import until
from pytensor.scan.gradient.eligibility import MATCHING_OPS
from pytensor.scan.gradient.linearization import ApplyPullback, Linearize
from pytensor.scan.gradient.vjp import ScanVJP
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import Elemwise
from tests.fuzz.imperative.counts import count_execution
from tests.link.jax.helpers import compile_standalone, count_allocated_bytes
from tests.reference import (
    REFERENCE,
    assert_same,
    compare_with_reference,
    compile_function,
    scan,
)


pytestmark = pytest.mark.usefixtures("quick_compilation")

A, x, w = pt.dmatrix("A"), pt.dvector("x"), pt.dscalar("w")
VECTOR = np.array([0.5, -1.0, 0.25, 2.0, 0.0, 1.0])


@pytest.fixture(autouse=True)
def python_inner_graphs():
    with pytensor.config.change_flags(cxx="", on_opt_error="raise"):
        yield


def draw_matrix(*shape):
    return np.random.default_rng(0).normal(size=shape)


def find_nodes(fn, op_type):
    return [n for n in fn.maker.fgraph.apply_nodes if isinstance(n.op, op_type)]


def count_call(fn, *args):
    fn._validate_inputs(args, {})
    program, call, _ = fn.vm.dry_run()
    return count_execution(program.executable.compute, call.arguments)


def fill_triangle(A):
    def fill_row(i, C):
        return scan(lambda j, C: C[i, j].set(A[i] @ A[j]), pt.arange(i + 1), C)[-1]

    n = A.shape[0]
    return scan(fill_row, pt.arange(n), pt.zeros((n, n)))[-1]


def fill_wavefront(A):
    def fill_row(i, D):
        fill_cell = lambda j, D: D[i, j].set(pt.tanh(D[i - 1, j] + D[i, j - 1]))
        return scan(fill_cell, pt.arange(1, A.shape[1]), D)[-1]

    return scan(fill_row, pt.arange(1, A.shape[0]), A)[-1]


def run_filter(transform=lambda h: h, **options):
    step = lambda u, h, w: pt.tanh(transform(h) * w + u)
    return scan(step, x, pt.ones(()), w, **options)


def compute_directional_derivative(fn, point, direction, step=1e-6):
    ahead, behind = (fn(point + s * direction)[0] for s in (step, -step))
    return (ahead - behind) / (2 * step)


@pytest.mark.parametrize(
    "build, step_count", [(fill_triangle, 0), (fill_wavefront, 39 + 39 * 39)]
)
def test_gradient_of_nest_has_twice_the_steps_of_its_value(build, step_count):
    cost, point = pt.sin(build(A)).sum(), draw_matrix(40, 40) / 4
    fn = compile_function([A], [cost, pt.grad(cost, A)])
    expected = compute_directional_derivative(fn, point, direction := np.cos(point))
    np.testing.assert_allclose((fn(point)[1] * direction).sum(), expected, 1e-6)
    assert count_call(fn, point).steps <= 2 * step_count


def test_forward_loop_runs_once_for_value_trace_and_gradients():
    trace = run_filter()
    cost = trace[-1] ** 2 + trace[1:3].sum()
    gradients = [pt.grad(cost, x), pt.grad(3 * cost, w)]
    outputs = [cost, trace, trace.shape, trace[trace.argmax()], *gradients]
    fn = compare_with_reference([x, w], outputs, (VECTOR, 0.7))
    assert (len(find_nodes(fn, Linearize)), len(find_nodes(fn, Scan))) == (1, 0)
    assert count_call(fn, VECTOR, 0.7).steps == 3 * len(VECTOR)


def test_only_requested_gradients_are_computed():
    fn = compile_function([x, w], pt.grad(run_filter()[-1] ** 2, w))
    [node] = find_nodes(fn, ApplyPullback)
    assert [output.type for output in node.outputs] == [w.type]


def test_gradient_of_last_state_stores_no_trace():
    update_row = lambda i, T: T[i].set(pt.tanh(T[i - 1] + T[i]))
    cost = (scan(update_row, pt.arange(1, A.shape[0]), A)[-1] ** 2).sum()
    fn, table = compile_function([A], pt.grad(cost, A)), draw_matrix(200, 16)
    assert count_allocated_bytes(fn, table) < 8 * table.nbytes
    assert count_call(fn, table).steps == 2 * 199


def test_wide_intermediate_is_recomputed():
    step = lambda u, a, A: u + pt.logsumexp(a[:, None] + A, axis=0)
    cost = pt.logsumexp(scan(step, x, A[0], A)[-1])
    arguments = draw_matrix(100), draw_matrix(32, 32)
    fn = compare_with_reference([x, A], pt.grad(cost, A), arguments)
    assert find_nodes(fn, Linearize)
    assert count_allocated_bytes(fn, *arguments) < 20 * arguments[1].nbytes


def build_taps():
    step = lambda u, a, b, w: pt.sin(a * w) + b * u
    return scan(step, x, {"initial": x[:3] * w, "taps": [-3, -1]}, w)[::-2].sum() ** 2


def build_integer_state():
    def step(u, k, h, x):
        return (k + (h > 0)) % 3, pt.sin(h + x[k] * u)

    counts, trace = scan(step, x, [np.int64(0), w], x)
    return (trace * counts).sum()


def build_chained_scans():
    first = run_filter()
    return scan(lambda u, h: pt.sin(u * h), first, first[-1])[-1] * first[2]


def build_ties():
    step = lambda u, h: pt.maximum(h, u) + abs(u) + pt.clip(u, 0, 1) - pt.minimum(u, h)
    return (scan(step, x * w, 0.5 * w) ** 2).sum()


@pytest.mark.parametrize(
    "build", [build_taps, build_integer_state, build_chained_scans, build_ties]
)
def test_linearized_gradient_matches_gradient_scan(build):
    cost = build()
    fn = compare_with_reference([x, w], [cost, *pt.grad(cost, [x, w])], (VECTOR, 1.0))
    assert find_nodes(fn, Linearize) and not find_nodes(fn, Scan)


def double_gradient(h):
    pullback = lambda inputs, outputs, cotangents: [2 * cotangents[0]]
    return OpFromGraph([value := h.type()], [pt.sin(value)], pullback=pullback)(h)


def overwrite_element(h):
    return pt.zeros(2)[[0, 0]].set(pt.stack([h, h * h])).sum()


EXPANDED_TRACES = {
    "zero_grad": lambda: run_filter(zero_grad),
    "disconnected_grad": lambda: run_filter(disconnected_grad),
    "grad_clip": lambda: run_filter(lambda h: grad_clip(h, -0.01, 0.01)),
    "pullback": lambda: run_filter(double_gradient),
    "tied max": lambda: run_filter(lambda h: pt.stack([h, h]).max()),
    "truncated": lambda: run_filter(truncate_gradient=2),
    "until": lambda: scan(lambda h: (h * w, until(h < 0.1)), None, x[5], n_steps=999),
}


@pytest.mark.parametrize("name", EXPANDED_TRACES)
def test_other_derivative_than_jax_keeps_gradient_scan(name):
    gradient = pt.grad(EXPANDED_TRACES[name]()[-1] ** 2, w)
    fn = compare_with_reference([x, w], gradient, (VECTOR, 0.7))
    assert not find_nodes(fn, Linearize)


ROW_FUNCTIONS = {
    "zero_grad": lambda h: h + zero_grad(h),
    "infinite derivative": lambda h: h + disconnected_grad(pt.sqrt(h - h)),
    "grad_clip": lambda h: grad_clip(h, -0.01, 0.01),
    "pullback": double_gradient,
    "tied max": lambda h: pt.stack([h, h]).max(0),
    "repeated index": lambda h: h + overwrite_element(h[0]),
    "sort": pt.sort,
    "cholesky": lambda h: pt.linalg.cholesky(pt.outer(h, h) + pt.eye(h.shape[0]))[-1],
    "run-time length": lambda h: h + pt.concatenate([h[h > 0], h[:1]]).max(),
}


def build_row_recurrence(transform, exits_early=False):
    def update_row(i, T):
        updated = T[i].set(pt.tanh(transform(T[i - 1]) * w + A[i]))
        return (updated, until(i >= A.shape[0] - 3)) if exits_early else updated

    return (scan(update_row, pt.arange(1, A.shape[0]), A)[-1] ** 2).sum()


@pytest.mark.parametrize("name", [*ROW_FUNCTIONS, "until"])
def test_row_update_uses_pullback_of_op_and_stores_no_trace(name):
    cost = build_row_recurrence(ROW_FUNCTIONS.get(name, pt.sin), name == "until")
    table = draw_matrix(140, 8)
    fn = compare_with_reference([A, w], pt.grad(cost, [A, w]), (table, 0.7))
    assert count_allocated_bytes(fn, table, 0.7) < 50 * table.nbytes


def test_indexed_operand_gets_no_whole_cotangent_in_each_iteration():
    step = lambda i, h, A: pt.stack([pt.tanh(h), A[i]]).max(0)
    cost = (scan(step, pt.arange(50) * 7 % 50, A[0], A) ** 2).sum()
    table = draw_matrix(1000, 4)
    fn = compare_with_reference([A], pt.grad(cost, A), (table,))
    assert count_call(fn, table).work < 10 * table.size


def test_gradient_through_pullback_of_op_has_forward_mode():
    gradient = pt.grad(build_row_recurrence(ROW_FUNCTIONS["sort"]), w)
    function, table = compile_standalone([A, w], [gradient]), draw_matrix(140, 8)
    _, actual = jax.jvp(lambda w: function(table, w)[0], [0.7], [1.0])
    expected = compute_directional_derivative(partial(function, table), 0.7, 1.0)
    np.testing.assert_allclose(actual, expected, 1e-6)


def test_undefined_and_disconnected_gradients_raise_when_built():
    with pytest.raises(NullTypeGradError):
        pt.grad(scan(lambda u: undefined_grad(u) * w, x).sum(), x)
    with pytest.raises(DisconnectedInputError):
        pt.grad(scan(lambda u: disconnected_grad(u) * w, x).sum(), x)


def test_infinite_derivative_of_other_cost_does_not_leak():
    roots, squares = scan(lambda u: (pt.sqrt(u), u * u), x)
    gradients = [pt.grad(y.sum(), x) for y in (roots, squares)]
    assert_same(compile_function([x], gradients)([0.0, 4.0])[1], np.array([0.0, 8.0]))


def test_error_in_loop_is_raised_with_its_source_line():
    indices = pt.lvector("indices")
    cost = scan(lambda k, h: pt.sin(h * x[k]), indices, pt.ones(()))[-1] ** 2
    fn = compare_with_reference([x, indices], pt.grad(cost, x), (VECTOR, [0, 3, 3]))
    with pytest.raises(IndexError) as error:
        fn(VECTOR, [0, 6, 3])
    assert "pt.sin(h * x[k])" in "".join([str(error.value), *error.value.__notes__])


def test_runtime_trip_count_runs_no_inactive_iteration():
    n = pt.lscalar("n")
    cost = scan(lambda h: pt.tanh(h * w + x), None, x, n_steps=n)[-1].sum() ** 2
    calls = [(VECTOR, 0.7, count) for count in (33, 40, 1)]
    fn = compare_with_reference([x, w, n], [cost, *pt.grad(cost, [x, w])], *calls)
    assert count_call(fn, *calls[0]).steps == 2 * 33


@pytest.mark.slow
def test_independent_plain_scans_share_their_loops():
    cost = run_filter()[-1] * run_filter(pt.sin)[-1]
    fn = compare_with_reference([x, w], [cost, pt.grad(cost, w)], (VECTOR, 0.7))
    assert count_call(fn, VECTOR, 0.7).steps == 2 * len(VECTOR)


def test_jacobian_runs_forward_loop_once():
    jacobian = pt.jacobian(fill_wavefront(A)[-1], A)
    fn = compare_with_reference([A], jacobian, (point := draw_matrix(4, 5),))
    assert len(find_nodes(fn, Linearize)) == 1
    assert count_call(fn, point).steps <= (1 + 5) * (3 + 3 * 4) + 5


@pytest.mark.slow
def test_second_derivatives_match_reference():
    cost = run_filter()[-1] ** 2
    product = hessian_vector_product(cost, x, pt.cos(x))
    outputs = [pt.grad(cost, w), pt.grad(pt.grad(cost, w) ** 2, w), product]
    compare_with_reference([x, w], outputs, (VECTOR, 0.7))


@pytest.mark.slow
def test_standalone_lowering_differentiates_gradient():
    gradient = pt.grad(run_filter()[-1] ** 2, w)
    function = compile_standalone([x, w], [gradient])
    expected = compile_function([x, w], pt.grad(gradient, w), REFERENCE)(VECTOR, 0.7)
    assert_same(jax.grad(lambda w: function(VECTOR, w)[0])(0.7), expected)


def test_graph_tools_accept_gradient():
    trace = run_filter()
    gradient = pt.grad(trace[-1] ** 2, x)
    expected = compile_function([x, w], gradient, REFERENCE)(VECTOR, 0.7)
    inputs, copy = pickle.loads(pickle.dumps(([x, w], gradient)))
    fn = pickle.loads(pickle.dumps(compile_function(inputs, copy)))
    assert find_nodes(fn, Linearize)
    assert_same(fn(VECTOR, 0.7), expected)

    replaced = graph_replace(gradient, {w: pt.constant(0.7, dtype="float64")})
    assert_same(compile_function([x], replaced)(VECTOR), expected)
    batch = compile_function([A, w], vectorize_graph(gradient, {x: A}), REFERENCE)
    assert_same(batch(np.stack([-VECTOR, VECTOR]), 0.7)[1], expected)
    shape = compile_function([x, w], gradient.shape, get_mode("FAST_COMPILE"))
    assert_same(shape(VECTOR, 0.7), np.array([6]))


def test_replaced_trace_is_read_by_gradient():
    trace = run_filter()
    buffer = trace.owner.inputs[0]
    gradient = graph_replace(pt.grad(trace[-1] ** 2, w), {buffer: buffer * 0.5})
    compare_with_reference([x, w], gradient, (VECTOR, 0.7))


def test_other_back_ends_get_same_graph_as_without_vjp(monkeypatch):
    def rewrite_gradients():
        outputs = [pt.grad(fill_wavefront(A).sum(), A), pt.jacobian(run_filter(), w)]
        fgraph = FunctionGraph([A, x, w], outputs, copy_inputs=False)
        has_vjp = any(isinstance(node.op, ScanVJP) for node in fgraph.apply_nodes)
        get_mode("NUMBA").excluding("inplace").optimizer.rewrite(fgraph)
        return has_vjp, fgraph.outputs

    has_vjp, actual = rewrite_gradients()
    monkeypatch.setattr(Scan, "pullback", Scan.expand_pullback)
    had_vjp, expected = rewrite_gradients()
    assert has_vjp and not had_vjp
    assert equal_computations(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "op_type",
    sorted((t for t in MATCHING_OPS if issubclass(t, ps.ScalarOp)), key=str),
)
def test_scalar_derivative_matches_pullback_at_special_points(op_type):
    modules = ps, pytensor.scalar.math
    op = next(v for m in modules for v in vars(m).values() if type(v) is op_type)
    inputs = [pt.dvector() for _ in range(op.nin if op.nin > 0 else 2)]
    output = Elemwise(op)(*inputs)
    cost = output.astype("float64").sum()
    gradients = pt.grad(cost, inputs, disconnected_inputs="ignore")
    points = [grid.ravel() for grid in np.meshgrid(*[VECTOR] * len(inputs))]
    with np.errstate(all="ignore"):
        value, *expected = compile_function(inputs, [output, *gradients], REFERENCE)(
            *points
        )
    function = compile_standalone(inputs, [cost])
    actual = jax.grad(lambda points: function(*points)[0])(points)
    for a, b in zip(actual, expected, strict=True):
        is_defined = np.isfinite(value) & ~np.isnan(b)
        assert_same(a[is_defined], b[is_defined])


def solve_lower(A):
    update = lambda i, y: y[i].set((x[i] - A[i, :i] @ y[:i]) / A[i, i])
    return scan(update, pt.arange(A.shape[0]), pt.zeros_like(x))[-1]


def multiply_lower(A):
    def fill_row(i, C):
        update = lambda j, C: C[i, j].set(A[i, : i + 1] @ pt.cos(x[: i + 1] * j))
        return scan(update, pt.arange(A.shape[0]), C)[-1]

    return scan(fill_row, pt.arange(A.shape[0]), pt.zeros(A.shape))[-1]


@pytest.mark.slow
@pytest.mark.parametrize("build, size", [(solve_lower, 300), (multiply_lower, 48)])
def test_unread_nan_does_not_reach_gradient(build, size):
    fn = compile_function([A, x], pt.grad(pt.sin(build(A)).sum(), [A, x]))
    matrix, vector = draw_matrix(size, size) / size + np.eye(size), draw_matrix(size)
    expected = fn(matrix, vector)
    assert_same(fn(np.where(np.tri(size), matrix, np.nan), vector), expected)


@pytest.mark.slow
@pytest.mark.parametrize("build", [fill_triangle, fill_wavefront])
def test_gradient_matches_reference_for_many_shapes(build):
    calls = [(draw_matrix(n, n + 1),) for n in (2, 3, 5, 6, 7, 9, 4, 10)]
    compare_with_reference([A], pt.grad(pt.sin(build(A)).sum(), A), *calls)


@pytest.mark.slow
def test_gradient_inside_branch_and_loop():
    cost = run_filter()[-1] ** 2
    branch = pytensor.ifelse(cost > 0.5, pt.grad(cost, x), x)
    descend = lambda v: v - pt.grad(pt.sin(fill_triangle(v[:, None])).sum(), v)
    outputs = [branch, scan(descend, None, x, n_steps=3)[-1]]
    compare_with_reference([x, w], outputs, (VECTOR, 0.7), (VECTOR[:2], 0.1))


@pytest.mark.slow
def test_known_gradients_of_empty_and_float32_traces():
    v = pt.fvector("v")
    rows, trace = scan(lambda u, h: (u * h * w, pt.sin(h + u)), v, [None, v.sum()])
    known = {rows: pt.cos(rows), trace: pt.ones_like(trace)}
    gradients = pt.grad(None, [v, w], known_grads=known)
    fn, reference = (compile_function([v, w], gradients, m) for m in ("JAX", REFERENCE))
    for values in np.float32(VECTOR), np.float32([]):
        assert_same(fn(values, 0.7), reference(values, 0.7), 1e-4, 1e-5)


@pytest.mark.slow
def test_long_loop_is_checkpointed():
    last = scan(lambda h: pt.tanh(1.01 * h), None, x, n_steps=10_000)[-1]
    fn = compile_function([x], pt.grad(pt.sin(last).sum(), x))
    assert count_allocated_bytes(fn, np.ones(100_000)) < 1 << 30


@pytest.mark.slow
def test_gradient_is_exported_with_symbolic_shape():
    cost = scan(lambda h: pt.tanh(h * w), None, x, n_steps=3)[-1].sum() ** 2
    function = jax.jit(compile_standalone([x, w], [gradient := pt.grad(cost, w)]))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float64")
    exported = jax.export.export(function)(spec, np.float64(0))
    expected = compile_function([x, w], [gradient], REFERENCE)(VECTOR, 0.7)
    assert_same(exported.call(VECTOR, np.float64(0.7)), expected)


def test_gradient_function_pickles_after_its_scan_ran_on_the_python_linker():
    update_row = lambda i, B: B[i].set(pt.tanh(B[i - 1] @ B))
    cost = (scan(update_row, pt.arange(A.shape[0]), A)[-1] ** 2).sum()
    point = draw_matrix(4, 4)
    fn = compare_with_reference([A], [cost, pt.grad(cost, A)], (point,))
    assert_same(pickle.loads(pickle.dumps(fn))(point), fn(point))
