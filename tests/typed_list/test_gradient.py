"""Lists have gradients and arithmetic, on every back end."""

import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.typed_list import TypedListType, make_list, shared_list
from tests.cases.common import make_rng
from tests.reference import REFERENCE, assert_same, scan


VALUES = [
    make_rng(k).normal(size=shape) for k, shape in enumerate([(2, 3), (0, 2), (4, 1)])
]
ORDER = [2, 0, -1, 1]


@pytest.fixture(autouse=True)
def disable_c_compiler():
    # A Scan compiles its body to C even under the Python linker, which takes seconds.
    with pytensor.config.change_flags(cxx=""):
        yield


def matrices():
    return [pt.dmatrix(name) for name in "abc"]


def compute_cost(x):
    return pt.sin(x).sum()


def direct(tensors, order):
    items = make_list(tensors)
    return sum(compute_cost(items[order[k]]) for k in range(len(ORDER)))


def build_with_closure(tensors, order):
    items = make_list(tensors)
    return scan(lambda k: compute_cost(items[k]), [order]).sum()


def as_non_sequence(tensors, order):
    return scan(
        lambda k, total, items: total + compute_cost(items[k]) * items.length() / 3,
        [order],
        pt.constant(0.0, dtype="float64"),
        [make_list(tensors)],
    )[-1]


def build_nested_scans(tensors, order):
    def sum_row(ks, items):
        return scan(lambda k, items: compute_cost(items[k]), [ks], None, [items]).sum()

    return scan(sum_row, [order.reshape((2, 2))], None, [make_list(tensors)]).sum()


def assert_gradients(results, derivative):
    for result, value, use_count in zip(results, VALUES, [1, 1, 2], strict=True):
        np.testing.assert_allclose(result, use_count * derivative(value), strict=True)


@pytest.mark.parametrize(
    "build, mode",
    [
        *(
            (build, REFERENCE)
            for build in (
                direct,
                build_with_closure,
                as_non_sequence,
                build_nested_scans,
            )
        ),
        *((build, "JAX") for build in (direct, build_with_closure)),
    ],
)
def test_gradient_accumulates_over_item_reads(build, mode):
    tensors, order = matrices(), pt.lvector()
    gradients = pt.grad(build(tensors, order), tensors)
    f = pytensor.function([*tensors, order], gradients, mode=mode)
    assert_gradients(f(*VALUES, ORDER), np.cos)


@pytest.mark.parametrize("build", [direct, as_non_sequence])
def test_second_derivative_accumulates_over_item_reads(build):
    tensors, order = matrices(), pt.lvector()
    first = pt.grad(build(tensors, order), tensors)
    second = pt.grad(sum(g.sum() for g in first), tensors)
    f = pytensor.function([*tensors, order], second, mode=REFERENCE)
    assert_gradients(f(*VALUES, ORDER), lambda x: -np.sin(x))


@pytest.mark.parametrize("mode", [REFERENCE, "JAX"])
def test_list_argument_is_constant_to_other_gradients(mode):
    items, weight = TypedListType(pt.dmatrix)(), pt.dscalar()
    total = scan(
        lambda k, items, weight: compute_cost(weight * items[k]),
        [pt.arange(items.length())],
        None,
        [items, weight],
    ).sum()
    f = pytensor.function([items, weight], pt.grad(total, weight), mode=mode)
    expected = sum((x * np.cos(2 * x)).sum() for x in VALUES)
    np.testing.assert_allclose(f(VALUES, 2.0), expected)


MODES = [REFERENCE, "JAX", pytest.param("NUMBA", marks=pytest.mark.slow)]


@pytest.mark.parametrize("mode", MODES)
def test_gradient_for_list_input_is_list(mode):
    items, unused = (TypedListType(pt.dmatrix)() for _ in range(2))
    total = scan(lambda k: compute_cost(items[k]), [pt.as_tensor(ORDER[1:])]).sum()
    gradients = pt.grad(
        total + compute_cost(items[2]), [items, unused], disconnected_inputs="ignore"
    )
    result, zeros = pytensor.function([items, unused], gradients, mode=mode)(
        VALUES, VALUES[:1]
    )
    assert_gradients(result, np.cos)
    assert_same(zeros, [np.zeros((2, 3))])


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.slow
def test_gradient_through_list_ops(mode):
    items, x, k = TypedListType(pt.dmatrix)(), pt.dmatrix(), pt.lscalar()
    edited = items.append(x).reverse().insert(k, 2 * x).extend(items[2:])
    f = pytensor.function(
        [items, x, k], pt.grad((edited**2).sum() / 2, [items, x]), mode=mode
    )
    for index in 1, -2, 9:
        result, x_gradient = f(VALUES, VALUES[0], index)
        assert_gradients(result, lambda value: value)
        assert_same(x_gradient, 5 * VALUES[0])
    with pytest.raises(NullTypeGradError):
        pt.grad(items.remove(x).sum(), items)


@pytest.mark.parametrize("mode", MODES)
def test_arithmetic_matches_numpy_per_item(mode):
    (a, b), c = (TypedListType(pt.dmatrix)() for _ in range(2)), pt.dscalar()

    def evaluate_formula(a, b, c):
        return np.float64(2) * abs(a) ** c / (1 + b * b) - (c - -b)

    out = evaluate_formula(a, b.reverse(), c)
    f = pytensor.function([a, b, c], [out, pt.grad(out.sum(), c)], mode=mode)
    others = [np.cos(x) for x in VALUES]
    result, derivative = f(VALUES, others[::-1], 0.5)
    assert_same(result, [evaluate_formula(x, y, 0.5) for x, y in zip(VALUES, others)])
    perturbed = [
        evaluate_formula(x, y, 0.5 + 1e-9j).sum() for x, y in zip(VALUES, others)
    ]
    assert_same(derivative, sum(perturbed).imag * 1e9)
    for mismatched in others, others[::-1][:2]:
        with pytest.raises(ValueError, match="The lists differ"):
            f(VALUES, mismatched, 0.5)
    with pytest.raises(TypeError, match="a list or a scalar"):
        a + pt.dvector()


@pytest.mark.parametrize("mode", MODES[:2])
def test_shared_lists_are_updated_from_a_gradient(mode):
    items = shared_list(VALUES)
    velocity = shared_list([np.zeros_like(x) for x in VALUES])
    step = 0.5 * velocity - 0.1 * pt.grad((items**2).sum(), items)
    f = pytensor.function([], updates={items: items + step, velocity: step}, mode=mode)
    f(), f(), f()
    # The factor goes from 1 to 0.8, 0.54 and 0.302.
    assert_same(items.get_value(), [0.302 * x for x in VALUES])
