"""The padding in a back end's layout of a list changes no value and raises no error."""

import numpy as np
import pytest

import pytensor.tensor as pt
from pytensor.typed_list import TypedListType
from pytensor.typed_list.basic import TypedListConstant
from tests.link.jax.helpers import compile_standalone
from tests.reference import REFERENCE, assert_same, compile_function


MODES = pytest.mark.parametrize(
    "mode",
    ["JAX", REFERENCE, pytest.param("NUMBA", marks=pytest.mark.slow)],
    ids=["JAX", "python", "NUMBA"],
)
COUNTS = [np.array([1, 2, 3]), np.array([4])]
TARGETS = [np.arange(3.0), np.arange(5.0)]
WEIGHTS = [np.ones(3), np.full(5, 2.0)]


@MODES
def test_integer_power_skips_padding_and_removed_items(mode):
    counts = TypedListType(pt.lvector)("counts")
    compiled = compile_function(
        [counts], [2 ** (counts - 1), counts[1:] ** (counts[1:] - 4)], mode
    )
    assert_same(compiled(COUNTS), [[2 ** (x - 1) for x in COUNTS], [np.array([1])]])


def test_integer_power_raises_for_negative_element():
    counts = TypedListType(pt.lvector)("counts")
    with pytest.raises(ValueError, match="negative integer powers"):
        compile_function([counts], 2 ** (counts - 2))(COUNTS)


@pytest.mark.slow
def test_integer_power_in_standalone_lowering():
    counts = TypedListType(pt.lvector)("counts")
    assert_same(
        compile_standalone([counts], [(2 ** (counts - 1)).sum()])(COUNTS),
        [np.int64(15)],
    )


@MODES
def test_constant_list_has_layout_of_back_end(mode):
    list_type = TypedListType(pt.dvector)
    weights, scale = list_type("weights"), pt.dscalar("scale")
    targets = TypedListConstant(list_type, TARGETS)
    cost = ((2 * targets - weights) ** 2).sum() + (scale * targets)[1].sum()
    outputs = [targets - weights, -targets, *pt.grad(cost, [weights, scale])]
    pairs = list(zip(TARGETS, WEIGHTS, strict=True))
    expected = [
        [t - w for t, w in pairs],
        [-t for t in TARGETS],
        [2 * (w - 2 * t) for t, w in pairs],
        TARGETS[1].sum(),
    ]
    assert_same(compile_function([weights, scale], outputs, mode)(WEIGHTS, 3), expected)
