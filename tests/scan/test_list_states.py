"""A typed list as the state of a Scan."""

import pickle
import re

import jax
import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.conditional.op import ifelse
from pytensor.gradient import NullTypeGradError
from pytensor.scan.utils import until
from pytensor.typed_list import TypedListType, empty_list, make_list, shared_list
from tests.cases import list_states as cases
from tests.link.jax import helpers
from tests.reference import REFERENCE, assert_same, compile_function, scan
from tests.test_examples import run_example


pytestmark = pytest.mark.usefixtures("quick_compilation")


MATRICES, VECTORS = TypedListType(pt.dmatrix), TypedListType(pt.dvector)


@pytest.fixture(autouse=True)
def disable_c_compiler():
    with pytensor.config.change_flags(cxx=""):
        yield


def list_programs(route, *fast_programs):
    """Return the parameters of all programs on `route`. All but `fast_programs` are slow."""
    return [
        pytest.param(
            route,
            program,
            id=f"{route}-{program.__name__}",
            marks=() if program in fast_programs else pytest.mark.slow,
        )
        for program in cases.PROGRAMS
        # On the Python linker, a tensor state cannot change shape.
        if (route, program) != ("python", cases.sweep_layers)
    ]


def get_mode(route):
    return REFERENCE if route == "python" else route


def build_program(program):
    inputs = [pt.dvector("x"), MATRICES("matrices")]
    return inputs, program(cases.PYTENSOR, *inputs)


@pytest.mark.parametrize(
    "route, program",
    [
        *list_programs("python", *cases.PROGRAMS),
        *list_programs("JAX", cases.sweep_layers, cases.push_and_merge),
        *list_programs("NUMBA"),
    ],
)
def test_list_state_matches_python_list(route, program):
    fn = compile_function(*build_program(program), mode=get_mode(route))
    for seed in 0, 3:
        values = cases.make_inputs(seed)
        assert_same(fn(*values), cases.run_with_numpy(program, *values))


@pytest.mark.parametrize(
    "route, program",
    [
        *list_programs("python", cases.replace_by_products, cases.split_at_positive),
        *list_programs("JAX"),
        *list_programs("jax.grad", cases.collect_activations),
        # Numba takes most of a minute to compile one gradient.
        pytest.param("NUMBA", cases.collect_scalars, marks=pytest.mark.slow),
    ],
)
def test_list_state_gradient_matches_finite_differences(route, program):
    (inputs, items), values = build_program(program), cases.make_inputs()
    cost = cases.compute_cost(cases.PYTENSOR, items)
    if route == "jax.grad":
        compute_cost = helpers.compile_standalone(inputs, [cost])
        fn = jax.jit(jax.grad(lambda *args: compute_cost(*args)[0], (0, 1)))
    else:
        gradients = pt.grad(cost, inputs, disconnected_inputs="ignore")
        fn = compile_function(inputs, gradients, mode=get_mode(route))
    x_gradient, matrix_gradients = fn(*values)
    expected = cases.estimate_gradients(program, *values)
    assert_same([x_gradient, *matrix_gradients], expected, rtol=1e-5, atol=1e-6)


def test_list_state_has_second_derivative():
    x, value = pt.dvector("x"), np.arange(1.0, 4)
    items = scan(
        lambda n, items: items.append(x[:n] ** 3), pt.arange(4), empty_list(pt.dvector)
    )
    curvature = pt.grad(pt.grad(items.sum(), x).sum(), x)
    assert_same(
        compile_function([x], curvature, mode=REFERENCE)(value), 6 * value * [3, 2, 1]
    )


@pytest.mark.parametrize("mode", [REFERENCE, "JAX"])
def test_set_item_and_inc_item_take_any_shape_and_index(mode):
    items, k, x = VECTORS("items"), pt.iscalar("k"), pt.fvector("x", shape=(3,))
    fn = compile_function([items, k, x], [items[k].set(x), items[k].inc(1)], mode=mode)
    values, ones = [np.zeros(1), np.zeros(2)], np.ones(3, "float32")
    expected = [np.zeros(1), np.ones(3)], [np.zeros(1), np.ones(2)]
    assert_same(fn(values, -1, ones), expected)
    assert_same(values, [np.zeros(1), np.zeros(2)])
    with pytest.raises(IndexError):
        fn(values, 2, ones)


def test_append_rejects_item_of_other_type():
    with pytest.raises(TypeError, match="cannot hold an item of type Matrix"):
        VECTORS().append(pt.dmatrix())
    with pytest.raises(TypeError, match="cannot hold an item of type Vector"):
        empty_list(pt.lvector).append(pt.dvector())
    with pytest.raises(TypeError, match=r"Return `items.append\(x\)`"):
        scan(lambda items: items[0], outputs_info=VECTORS(), n_steps=2)


@pytest.mark.parametrize("mode", [REFERENCE, "JAX"])
def test_list_state_loses_static_lengths_of_first_item(mode):
    x, count = pt.lvector("x", shape=(4,)), pt.lscalar("count")

    def step(items):
        last = items[-1]
        return ifelse(last.shape[0] > 2, items.append(last[1:]), items)

    items = scan(step, outputs_info=make_list([x]), n_steps=count)
    fn = pickle.loads(pickle.dumps(compile_function([x, count], items, mode=mode)))
    value = np.arange(4)
    assert_same(fn(value, 5), [value, value[1:], value[2:]])
    assert_same(fn(value, 0), [value])


def test_list_of_lists_as_state_is_rejected_in_jax_mode():
    x = pt.dvector("x")
    step = lambda n, lists: lists.append(make_list([x[:n]]))
    lists = scan(step, pt.arange(2), empty_list(VECTORS))
    fn = compile_function([x], lists, mode=REFERENCE)
    assert_same(fn(np.ones(2)), [[np.ones(0)], [np.ones(1)]])
    with pytest.raises(NotImplementedError, match="lists of dense tensors"):
        compile_function([x], lists)(np.ones(2))
    with pytest.raises(NullTypeGradError, match="not implemented"):
        pt.grad(lists[1][0].sum(), x)


@pytest.mark.parametrize("is_state", [False, True])
def test_ragged_stack_error_shows_list_spelling(is_state):
    x = pt.dvector("x")
    rows = scan(lambda n, *_: x[:n], pt.arange(1, 4), x if is_state else None)
    with pytest.raises(ValueError, match=r"items.append.*empty_list"):
        compile_function([x], rows)(np.ones(5))


def test_shared_list_is_updated_by_a_sweep():
    values = cases.make_inputs()[1]
    weights = shared_list(values)
    step = lambda k, items: items[k].inc(items[k])
    updates = {weights: scan(step, pt.arange(weights.length()), weights)}
    fn = compile_function([], [], updates=updates)
    fn()
    with helpers.record_compilations() as durations:
        fn(), fn()
    assert not durations
    assert_same(weights.get_value(), [8 * value for value in values])


@pytest.mark.parametrize("exits_early", [False, True])
def test_list_state_outgrows_speculated_length(exits_early):
    x = pt.dvector("x")

    def step(k, items):
        appended = items.append(x[: k % 3])
        if exits_early:
            return appended, until(x[k] >= 2999)
        return ifelse(x[k] < 3000, appended, items)

    items = scan(step, pt.arange(x.shape[0]), empty_list(pt.dvector))
    actual = compile_function([x], items)(np.arange(4000.0))
    assert [item.tolist() for item in actual] == [[], [0], [0, 1]] * 1000


@pytest.mark.slow
def test_list_state_outgrows_speculated_item_length():
    values = np.linspace(0.5, 1.5, 100), cases.make_inputs()[1]
    fn = compile_function(*build_program(cases.grow_rows))
    assert_same(fn(*values), cases.run_with_numpy(cases.grow_rows, *values))


@pytest.mark.usefixtures("xla_loops")
def test_list_state_is_updated_in_place_by_a_program_of_fixed_size():
    def step(k, items):
        swapped = items[k].set(items[k + 1])[k + 1].set(items[k])
        return ifelse(items[k].sum() > 0, swapped.append(items[k]), swapped)

    items = VECTORS("items")
    fn = compile_function([items], scan(step, pt.arange(items.length() - 1), items))
    short, long = ([np.ones(k % 9) for k in range(count)] for count in (40, 400))
    jaxprs = [helpers.get_program(fn, values).jaxpr for values in (short, long)]
    assert len(set(map(helpers.count_equations, jaxprs))) == 1
    [compiled] = helpers.compile_parts(fn, long)
    loop_bodies = compiled.as_text().partition("ENTRY")[0]
    assert re.search(r"f64\[\d{3,},16\]\S* dynamic-update-slice\(", loop_bodies)
    assert not re.search(r"f64\[\d{3,},16\]\S* copy\(", loop_bodies)


@pytest.mark.filterwarnings("error:JAX will call back to the host")
def test_compression_recipe_matches_numpy_with_one_program():
    example = run_example("compress_state")
    compress, rng = example["compress"], np.random.default_rng(1)
    with helpers.record_compilations() as durations:
        for _ in range(20):
            state = example["make_state"](rng)
            expected = example["compress_with_numpy"](state)
            assert [x.shape for x in compress(state)] == [x.shape for x in expected]
    assert not durations
    assert not helpers.get_program(compress, state).executable.is_external
