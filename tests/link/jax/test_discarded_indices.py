"""An out-of-bounds index is an error only if an output uses the element that it reads."""

import jax
import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from tests.link.jax.helpers import (
    REFERENCE,
    assert_same,
    compile_function,
    compile_standalone,
    get_program,
    scan,
)


pytestmark = pytest.mark.usefixtures("quick_compilation")


TABLE = np.arange(1.0, 7).reshape(3, 2)
CODES = np.array([0, 3, 2, -4])
WEIGHTS = np.array([[0.5, -1], [2, 1]])


def index_in_inner_graph(E, k):
    inner = [E.type(), k.type()]
    return OpFromGraph(inner, [inner[0][inner[1]].sum()])(E, k)


# Each takes a table, codes and where those are valid, and uses only the valid ones.
GRAPHS = {
    "elements": lambda E, c, is_valid: pt.switch(is_valid, E[c, 0], 0.5) ** 2,
    "false branch": lambda E, c, is_valid: pt.switch(~is_valid, 0, pt.log(E[:, 1][c])),
    "rows": lambda E, c, is_valid: pt.switch(is_valid[:, None], pt.exp(E[c]), 0),
    "columns": lambda E, c, is_valid: pt.switch(is_valid, E.T[:, c], 0),
    "sum of a row": lambda E, c, is_valid: pt.switch(is_valid, (E[c] ** 2).sum(1), 0),
    "product": lambda E, c, is_valid: pt.switch(
        is_valid[:, None], pt.tanh(E[c] @ (WEIGHTS * E[0])), 0
    ),
    "softmax": lambda E, c, is_valid: pt.switch(
        is_valid, pt.special.log_softmax(E[c], axis=1)[:, 0], 0
    ),
    "nested index": lambda E, c, is_valid: pt.switch(
        is_valid, E[pt.as_tensor([2, 0, 1])[c], 1], 0
    ),
    "nested switch": lambda E, c, is_valid: pt.switch(
        is_valid, pt.switch(E[c, 0] > 2, E[c, 1], 1), 0
    ),
    "condition": lambda E, c, is_valid: pt.switch(is_valid & (E[c, 0] > 2), E[c, 1], 0),
    "mask as a factor": lambda E, c, is_valid: (
        E[c, 0] ** 2 * pt.switch(is_valid, E[0, 0], 0)
    ),
    "joined": lambda E, c, is_valid: pt.switch(
        pt.tile(is_valid, 2), pt.concatenate([E[c, 0], E[c, 1] ** 2]), 0
    ),
    "reshaped": lambda E, c, is_valid: pt.switch(
        pt.repeat(is_valid, 2), E[c].ravel() ** 2, 0
    ),
    "run-time length": lambda E, c, is_valid: pt.switch(
        is_valid[: c[0] + 3], E[c[: c[0] + 3], 0], 0
    ).sum(),
    "scalar": lambda E, c, is_valid: pt.switch(is_valid[1], E[c[1]], E[c[0]]),
    "write": lambda E, c, is_valid: pt.switch(is_valid[1], E[c[1]].set(0.0), E),
    "in a loop": lambda E, c, is_valid: scan(
        lambda k, is_valid, s: s * 2 + pt.switch(is_valid, E[k, 0], 0),
        [c, is_valid],
        pt.zeros(()),
    ),
    "around a loop": lambda E, c, is_valid: pt.switch(
        is_valid.all(), scan(lambda k: E[k, 0], c).sum(), E[0, 0]
    ),
    "inner graph": lambda E, c, is_valid: pt.switch(
        is_valid[1], index_in_inner_graph(E, c[1]), E[0, 0]
    ),
}
# `pt.grad` gives the write's and the loop's own gradients, which no switch discards.
NO_PULLBACK = {"write", "around a loop", "inner graph"}


@pytest.mark.parametrize("name", GRAPHS)
def test_out_of_bounds_index_raises_only_if_element_is_used(name):
    inputs = E, c, is_valid = (
        pt.dmatrix("E"),
        pt.lvector("c"),
        pt.vector("is_valid", dtype="bool"),
    )
    cost = pt.sin(GRAPHS[name](E, c, is_valid)).sum()
    outputs = [cost, pt.grad(cost, E)]
    valid = (-3 <= CODES) & (CODES < 3)
    with pytensor.config.change_flags(cxx=""):
        expected = compile_function(inputs, outputs, REFERENCE)(
            TABLE, CODES * valid, valid
        )

    fn = compile_function(inputs, outputs[: 1 if name in NO_PULLBACK else 2])
    actual = fn(TABLE, CODES, valid)
    assert_same(actual, expected[: len(actual)])
    with pytest.raises(IndexError):
        fn(TABLE, CODES, np.ones(4, bool))

    logp = compile_standalone(list(inputs), [cost])
    with_gradient = jax.jit(jax.value_and_grad(lambda *args: logp(*args)[0]))
    assert_same(with_gradient(TABLE, CODES, valid), expected)
    with pytest.raises(Exception, match="IndexError"):
        jax.block_until_ready(with_gradient(TABLE, CODES, np.ones(4, bool)))


def test_discarded_element_with_another_use_raises():
    a, codes = pt.dvector("a"), pt.lvector("codes")
    gathered = a[codes]
    selected = pt.switch(codes < 3, gathered, 0)
    for other in (gathered, gathered.sum(), pt.switch(gathered > 0, 1, 2)):
        with pytest.raises(IndexError, match="test_discarded_indices"):
            compile_function([a, codes], [selected, other])(np.ones(3), [0, 3])
    both, args = (
        compile_standalone([a, codes], [selected, gathered]),
        (np.ones(3), np.array([0, 3])),
    )
    assert jax.jit(lambda *args: both(*args)[0])(*args).tolist() == [1, 0]
    with pytest.raises(IndexError, match="test_discarded_indices"):
        both(*args)


def test_in_bounds_indices_emit_no_check():
    a, codes = pt.dvector("a"), pt.lvector("codes")
    fn = compile_function([a, codes], pt.switch(codes < 3, a[codes], 0))
    assert not get_program(fn, np.ones(3), [0, 2]).can_fail
