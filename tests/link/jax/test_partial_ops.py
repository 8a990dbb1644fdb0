"""An Op that can raise or has a side effect sees exactly the elements of the NumPy program."""

import jax
import numpy as np
import pytest

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.conditional.op import ifelse
from pytensor.link.jax.cost_model import costs
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.scan.utils import until
from pytensor.tensor.elemwise import Elemwise
from tests.link.jax.helpers import assert_same, compile_function, scan
from tests.link.jax.lowerings import LOWERINGS


pytestmark = pytest.mark.filterwarnings("ignore:JAX will call back")

MATRIX = np.random.default_rng(0).random((6, 6))
recorded_elements = []


def increment_and_record(values):
    recorded_elements.extend(np.ravel(values).tolist())
    return np.asarray(values) + 1


class HostIncrement(ps.UnaryScalarOp):
    output_types_preference = staticmethod(ps.upgrade_to_float)

    def impl(self, x):
        return increment_and_record(x)


class CallbackIncrement(HostIncrement):
    pass


@jax_funcify.register(CallbackIncrement)
def jax_funcify_CallbackIncrement(op, **kwargs):
    return lambda x: jax.pure_callback(
        increment_and_record, x, x, vmap_method="expand_dims"
    )


float_input = ps.float64()
OPS = {
    "host": Elemwise(HostIncrement()),
    "callback": Elemwise(CallbackIncrement()),
    "composite": Elemwise(
        ps.Composite([float_input], [ps.abs(HostIncrement()(float_input))])
    ),
}


def update_triangle(f, matrix, count):
    def update_row(i, state):
        step = lambda j, state: state[i, j].set(f(matrix[i, j]))
        return scan(step, pt.arange(i + 1), state)[-1]

    return scan(update_row, pt.arange(matrix.shape[0]), matrix)[-1]


def update_triangle_in_numpy(f, matrix, count):
    result, lower = matrix.copy(), np.tril_indices(len(matrix))
    result[lower] = f(matrix[lower])
    return result


def filter_state(f, state):
    state = f(state)
    return state[state < 2.5]


def stop_early_in_numpy(f, matrix, count):
    return f(matrix[0, : np.argmax(matrix[0] > 0.8) + 1]).cumsum()


#: The forced lowering, the graph, and the NumPy program unless the graph's function is one too.
PROGRAMS = {
    "window": ("plain", lambda f, matrix, count: f(matrix[1:count, count - 3 : count])),
    "mask": ("plain", lambda f, matrix, count: f(matrix[matrix > 0.5]).sum()),
    "nest": ("reordered", update_triangle, update_triangle_in_numpy),
    "filtered_state": (
        "resized",
        lambda f, matrix, count: scan(
            lambda state: filter_state(f, state), None, matrix.ravel(), n_steps=3
        )[-1],
        lambda f, matrix, count: filter_state(
            f, filter_state(f, filter_state(f, matrix.ravel()))
        ),
    ),
    "size_classes": (
        "size_classes",
        lambda f, matrix, count: scan(lambda i: f(matrix[i, :i]).sum(), pt.arange(6)),
        lambda f, matrix, count: np.array([f(matrix[i, :i]).sum() for i in range(6)]),
    ),
    "run_time_step_count": (
        "vectorized",
        lambda f, matrix, count: scan(lambda row: f(row.sum()), matrix, n_steps=count),
        lambda f, matrix, count: f(matrix[:count].sum(1)),
    ),
    "early_stop": (
        "plain",
        lambda f, matrix, count: scan(
            lambda x, total: (total + f(x), until(x > 0.8)), matrix[0], np.float64(0)
        ),
        stop_early_in_numpy,
    ),
    "branch_in_loop": (
        "vectorized",
        lambda f, matrix, count: scan(lambda x: ifelse(x > 0.5, f(x), x), matrix[0]),
        lambda f, matrix, count: np.array([f(x) if x > 0.5 else x for x in matrix[0]]),
    ),
}


@pytest.mark.parametrize(
    "op_name", ["host", "callback", pytest.param("composite", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "program_name",
    [
        pytest.param(name, marks=pytest.mark.slow if name == "size_classes" else ())
        for name in PROGRAMS
    ],
)
def test_op_sees_only_requested_elements(program_name, op_name, monkeypatch):
    lowering, *programs = PROGRAMS[program_name]
    monkeypatch.setattr(costs, "CPU", LOWERINGS[lowering])
    recorded_elements.clear()
    expected = programs[-1](increment_and_record, MATRIX, 5)
    expected_elements = sorted(recorded_elements)

    matrix, count = pt.dmatrix("matrix"), pt.lscalar("count")
    compiled = compile_function(
        [matrix, count], programs[0](OPS[op_name], matrix, count)
    )
    # A callback is pure by contract, so a run with too small a capacity may repeat it.
    np.asarray(compiled(MATRIX, 5))
    recorded_elements.clear()
    assert_same(compiled(MATRIX, 5), expected)
    assert sorted(recorded_elements) == pytest.approx(expected_elements)


def test_composite_checks_integer_power_outside_padding():
    base, exponent = ps.int64(), ps.int64()
    op = Elemwise(ps.Composite([base, exponent], [base**exponent + 1, -base]))
    exponents, count = pt.lvector("exponents"), pt.lscalar("count")
    compiled = compile_function(
        [exponents, count], op(np.int64(2), exponents.cumsum()[:count])
    )
    assert_same(compiled([1, 1, 1, -9], 3), [np.array([3, 5, 9]), np.full(3, -2)])
    with pytest.raises(ValueError, match="negative integer powers"):
        compiled([1, 1, 1, -9], 4)
