"""Typed lists in JAX mode."""

from functools import partial

import jax
import numpy as np
import pytest

import pytensor.tensor as pt
from pytensor.compile.mode import JAX
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.tensor.type_other import make_slice
from pytensor.typed_list import TypedListType, make_list, shared_list
from tests import reference as common
from tests.cases.common import make_rng, scan
from tests.link.jax.helpers import get_program, record_compilations
from tests.reference import REFERENCE, compile_function
from tests.typed_list import test_gradient as gradients


MATRICES = TypedListType(pt.dmatrix)
ITEMS = [
    make_rng(k).normal(size=shape)
    for k, shape in enumerate([(2, 3), (20, 1), (0, 2), (3, 2)])
]


# Items are only copied, so they must be exactly equal.
assert_same = partial(common.assert_same, rtol=0, atol=0)


def make_argument(values):
    items = MATRICES()
    return items, [items], [values]


def make_shared(values):
    return shared_list(values), [], []


def make_from_tensors(values):
    tensors = [pt.dmatrix() for _ in values]
    return make_list(tensors), tensors, values


def make_constant(values):
    return MATRICES.make_constant(list(values)), [], []


@pytest.mark.parametrize(
    "make_items", [make_argument, make_shared, make_from_tensors, make_constant]
)
def test_getitem_matches_python_list(make_items):
    (items, inputs, values), k = make_items(ITEMS), pt.lscalar()
    f = compile_function([k, *inputs], [items[k], items.length()])
    for index in 0, 1, -2:
        assert_same(f(index, *values), [ITEMS[index], np.int64(4)])
    for index in 4, -5:
        with pytest.raises(IndexError, match="list index out of range"):
            f(index, *values)


def build_edits(items, x, k):
    return [
        items.append(x),
        items.extend(items[1:3]),
        items.insert(k, x).reverse(),
        items[make_slice(k, None, 2)],
        items.remove(x),
        items.count(x),
    ]


@pytest.mark.parametrize("make_items", [make_argument, make_from_tensors])
def test_list_edits_match_reference(make_items):
    repeated = np.array([[1.0, np.nan]])
    (items, inputs, values) = make_items([ITEMS[0], repeated, ITEMS[1], repeated])
    x, k = pt.dmatrix(), pt.lscalar()
    outputs = [*build_edits(items, x, k), items.append(x).ind(x), items.append(x)[k]]
    f = compile_function([x, k, *inputs], outputs)
    reference = compile_function([x, k, *inputs], outputs, mode=REFERENCE)
    for arguments in (repeated, 1), (np.array([[1.0, 2.0]]), -1):
        assert_same(f(*arguments, *values), reference(*arguments, *values))


def test_empty_list_matches_reference():
    items, x, k = MATRICES(), pt.dmatrix(), pt.lscalar()
    outputs = [items.length(), *build_edits(items, x, k)]
    reference = compile_function([items, x, k], outputs, mode=REFERENCE)
    assert_same(
        compile_function([items, x, k], outputs)([], ITEMS[0], 3),
        reference([], ITEMS[0], 3),
    )
    with pytest.raises(IndexError):
        compile_function([items, k], items[k])([], 0)
    with pytest.raises(IndexError):
        compile_function([x, k], make_list([x])[1:][k])(ITEMS[0], 0)
    with pytest.raises(ValueError, match="not in the list"):
        compile_function([items, x], items.ind(x))([], ITEMS[0])


def test_count_and_append_accept_padded_item():
    items, x, n = MATRICES(), pt.dmatrix(), pt.lscalar()
    f = compile_function([items, x, n], [items.count(x[:n]), items.append(x[:n])])
    longer = np.vstack([ITEMS[0], np.ones((3, 3))])
    assert_same(f(ITEMS, longer, 2), [np.int64(1), [*ITEMS, ITEMS[0]]])
    assert_same(f(ITEMS, longer, 1), [np.int64(0), [*ITEMS, ITEMS[0][:1]]])


def test_shared_list_is_updated():
    (items, *_), x = make_shared(ITEMS[:1]), pt.dmatrix()
    f = compile_function([x], items.length(), updates={items: items.append(x)})
    assert [f(value) for value in ITEMS[1:3]] == [1, 2]
    assert_same(items.get_value(), ITEMS[:3])


def test_list_of_lists_is_rejected():
    x = pt.dmatrix()
    with pytest.raises(NotImplementedError, match="MakeList"):
        compile_function([x], make_list([make_list([x])]))(ITEMS[0])


def test_program_size_is_independent_of_item_count():
    def count_equations(count):
        items = MATRICES()
        total = scan(
            lambda k, items: items[k].sum(), [pt.arange(items.length())], None, [items]
        ).sum()
        # One large item, so that size classes are profitable at either count.
        values = [np.ones((300, 300)), *(ITEMS[k % 4] for k in range(count - 1))]
        f = compile_function([items], total)
        np.testing.assert_allclose(f(values), sum(x.sum() for x in values))
        return str(get_program(f, values).jaxpr).count(" = ")

    assert count_equations(10_000) <= count_equations(100)


@pytest.mark.parametrize("build_cost", [gradients.direct, gradients.as_non_sequence])
def test_standalone_list_gradients_match(build_cost):
    tensors, order = gradients.matrices(), pt.lvector()
    cost = build_cost(tensors, order)
    fgraph = FunctionGraph([*tensors, order], [cost, *pt.grad(cost, tensors)])
    JAX.optimizer.rewrite(fgraph)
    f = jax_funcify(fgraph)

    def compute_cost_and_gradients(values, order):
        cost, *symbolic = f(*values, order)
        return cost, symbolic

    results = jax.jit(jax.grad(compute_cost_and_gradients, has_aux=True))(
        gradients.VALUES, np.array(gradients.ORDER)
    )
    for result in results:
        gradients.assert_gradients(result, np.cos)


def test_growing_list_compiles_few_programs():
    items, x = shared_list(ITEMS * 17), pt.dmatrix()
    f = compile_function([x], items.length(), updates={items: items.append(x)})
    values = [np.full((1 + k % 7, 3), k, float) for k in range(50)]
    with record_compilations() as seen:
        assert [f(value) for value in values] == list(range(68, 118))
    assert len(seen) <= 6
    assert_same(items.get_value(), [*ITEMS * 17, *values])
