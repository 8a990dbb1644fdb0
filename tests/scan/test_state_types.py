"""A state that changes shape starts from a value whose shape is static."""

import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.conditional.op import ifelse
from tests.reference import REFERENCE, assert_same, compile_function, scan


pytestmark = pytest.mark.usefixtures("quick_compilation")


ROWS = np.random.default_rng(0).normal(size=(6, 2))
INITIAL_STATES = {
    "empty": lambda xp, x: xp.zeros((0, 2)),
    "one row": lambda xp, x: x[0][None],
    "constant": lambda xp, x: xp.ones((3, 2)),
}
STEPS = {
    "append": lambda xp, row, state: xp.concatenate([state, row[None]]),
    "last four": lambda xp, row, state: xp.concatenate([state, row[None]])[-4:],
    "append and filter": lambda xp, row, state: (
        grown := xp.concatenate([state, row[None]])
    )[grown[:, 0] > -0.5],
    "replace": lambda xp, row, state: (row + state.sum())[None],
}


def run_numpy(step, initial, rows):
    state, sizes = initial(np, rows), []
    for row in rows:
        state = step(np, row, state)
        sizes.append(np.cos(state).sum() + state.shape[0])
    return [state, state.mean(), np.array(sizes)]


def build_graph(step, initial, rows):
    def record_step(row, state):
        state = step(pt, row, state)
        return state, pt.cos(state).sum() + state.shape[0]

    states, sizes = scan(record_step, rows, [initial(pt, rows), None])
    return [states[-1], states[-1].mean(), sizes]


@pytest.mark.parametrize("mode", ["JAX", pytest.param("NUMBA", marks=pytest.mark.slow)])
@pytest.mark.parametrize("initial", INITIAL_STATES.values(), ids=list(INITIAL_STATES))
@pytest.mark.parametrize("step", STEPS.values(), ids=list(STEPS))
def test_state_changes_shape_from_static_initial_shape(step, initial, mode):
    rows = pt.dmatrix()
    actual = compile_function([rows], build_graph(step, initial, rows), mode)(ROWS)
    assert_same(actual, run_numpy(step, initial, ROWS))


@pytest.mark.parametrize("mode", [REFERENCE, "FAST_COMPILE"])
@pytest.mark.parametrize("initial", INITIAL_STATES.values(), ids=list(INITIAL_STATES))
def test_back_end_with_fixed_buffers_raises(initial, mode):
    rows = pt.dmatrix()
    with pytensor.config.change_flags(cxx=""):
        f = compile_function([rows], build_graph(STEPS["append"], initial, rows), mode)
        with pytest.raises(ValueError, match="has changed shape"):
            f(ROWS)


@pytest.mark.parametrize("name", ["append", "last four"])
def test_gradient_with_empty_initial_state(name):
    rows, arguments = pt.dmatrix(), (STEPS[name], INITIAL_STATES["empty"])
    gradient = pt.grad(build_graph(*arguments, rows)[2].sum(), rows)
    direction = np.random.default_rng(1).normal(size=ROWS.shape)
    expected = run_numpy(*arguments, ROWS + 1e-20j * direction)[2].sum().imag * 1e20
    assert_same((compile_function([rows], gradient)(ROWS) * direction).sum(), expected)


@pytest.mark.slow
def test_state_grows_in_a_branch_of_an_inner_loop():
    rows = pt.dmatrix()
    append = lambda x, selected: ifelse(
        x > 0, pt.concatenate([selected, x[None]]), selected
    )
    selected = scan(
        lambda row, selected: scan(append, row, selected)[-1], rows, pt.zeros(0)
    )[-1]
    f = compile_function([rows], [selected, pt.grad((selected**2).sum(), rows)])
    assert_same(f(ROWS), [ROWS[ROWS > 0], 2 * ROWS * (ROWS > 0)])


def test_shape_change_propagates_to_another_state():
    x = pt.dvector()
    step = lambda value, a, b: (pt.concatenate([a, value[None]]), 2 * a)
    _, doubled = scan(step, x, [pt.zeros(2), pt.zeros(2)])
    assert_same(compile_function([x], doubled[-1])([1, 2, 3]), np.array([0.0, 0, 2, 4]))


@pytest.mark.parametrize(
    "step",
    [
        lambda h, W: pt.tanh(h + W[0]),
        lambda h, W: pt.tanh(h @ W),
        lambda h, W: pt.concatenate([h[1:], W[0, 0][None]]),
    ],
)
def test_step_that_keeps_the_shape_is_called_once(step):
    shapes = []

    def record_step(h, W):
        shapes.append(h.type.shape)
        return step(h, W)

    scan(record_step, None, pt.zeros(4), pt.dmatrix(), n_steps=3)
    assert shapes == [(4,)]


@pytest.mark.parametrize("mode", ["JAX", "NUMBA"])
def test_step_that_needs_the_static_length_is_checked(mode):
    x = pt.dvector()
    step = lambda h, x: x[: x.shape[0] - 1] + sum(h[k] for k in range(h.type.shape[0]))
    f = compile_function([x], scan(step, None, pt.ones(2), x, n_steps=2)[-1], mode)
    assert_same(f(np.zeros(3)), np.array([4.0, 4]))
    with pytest.raises(ValueError, match=r"has changed shape, from \(2,\)"):
        f(np.zeros(4))


def test_state_changes_shape_when_another_trace_has_runtime_index():
    x, index = pt.dvector(), pt.lscalar()
    step = lambda k, selected: (pt.concatenate([selected, x[k][None]]), 2 * x[k])
    selected, doubled = scan(step, pt.arange(3), [pt.zeros(0), None])
    f = compile_function([x, index], [selected[-1], doubled[index]])
    assert_same(f([1, 2, 3], 1), [np.array([1.0, 2, 3]), 4.0])


def test_gradient_of_growth_after_an_inner_loop_that_keeps_the_length():
    def compute_cost(xp, loop, rows):
        rotate = lambda x: xp.concatenate([x[1:], xp.sin(x[:1])])
        grow = lambda x: xp.concatenate([rows[:1], loop(rotate, x) / 2])
        return loop(grow, rows).sum()

    rows, values = pt.dmatrix(), np.random.default_rng(0).normal(size=(3, 2))
    loop = lambda step, initial: scan(step, None, initial, n_steps=2)[-1]
    actual = compile_function([rows], pt.grad(compute_cost(pt, loop, rows), rows))(
        values
    )
    unrolled = compute_cost(pt, lambda step, initial: step(step(initial)), rows)
    assert_same(actual, compile_function([rows], pt.grad(unrolled, rows))(values))
