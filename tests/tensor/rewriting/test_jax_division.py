import pytest

import pytensor.tensor as pt
from pytensor.scalar.exact_division import ExactDiv
from pytensor.tensor.elemwise import Elemwise
from tests.reference import scan
from tests.tensor.helpers import find_nodes, rewrite_and_compare, rewrite_for_jax


n = pt.lvector("n")


def find_exact_divisions(fgraph):
    nodes = find_nodes(fgraph, Elemwise)
    return [node for node in nodes if isinstance(node.op.scalar_op, ExactDiv)]


@pytest.mark.parametrize(
    "out",
    [
        pt.floor(n / 49),
        (n / 49 + 1).astype("int32"),
        n / 49 >= 2,
        scan(lambda k: pt.floor(k / 49), [n]),
    ],
    ids=["floor", "cast", "comparison", "scan"],
)
def test_rounded_quotient_is_exact(out):
    assert find_exact_divisions(rewrite_and_compare([n], [out], [[49, 97, 98]]))


def test_unrounded_quotient_stays_canonical():
    assert not find_exact_divisions(rewrite_for_jax([n], [pt.exp(n / 49)]))
