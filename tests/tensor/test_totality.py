import inspect
import itertools

import numpy as np
import pytest

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import wrap_py
from pytensor.printing import Print
from pytensor.raise_op import Assert
from pytensor.scalar.loop import ScalarLoop
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.totality import is_total
from tests.reference import scan


x, counts = pt.dvector("x"), pt.lvector("counts")
real, integer = ps.float64(), ps.int64()


class UserExp(ps.Exp):
    pass


def make_composite(inputs, output):
    return Elemwise(ps.Composite(inputs, [output]))


@pytest.mark.parametrize(
    "output",
    [
        pt.log(x),
        x**counts,
        counts // counts,
        counts**3,
        counts ** counts.astype("uint8"),
        x.max(),
        make_composite([real], ps.log(real) + 1)(x),
    ],
)
def test_is_total_accepts_infallible_ops(output):
    assert is_total(output.owner)


@pytest.mark.parametrize(
    "output",
    [
        counts**counts,
        counts**-1,
        pt.hyp2f1(x, x, x, x),
        Elemwise(UserExp())(x),
        make_composite([real], UserExp()(real) + 1)(x),
        make_composite([integer], integer**integer + 1)(counts),
        Elemwise(ScalarLoop([real], [real * 2], until=real > 1))(counts, x)[0],
        Print()(x),
        Assert()(x, x[0] > 0),
        wrap_py([pt.dvector], [pt.dvector])(np.sort)(x),
        x[counts],
        scan(pt.exp, x),
    ],
)
def test_is_total_rejects_fallible_ops(output):
    assert not is_total(output.owner)


@pytest.mark.filterwarnings("ignore")
def test_total_scalar_ops_do_not_raise_on_the_host():
    values = [np.nan, np.inf, -np.inf, 0, -1, 2.5]
    ops = inspect.getmembers(ps, lambda op: isinstance(op, ps.ScalarOp) and op.nin > 0)
    evaluated_count = 0
    for _, op in ops:
        try:
            node = Elemwise(op).make_node(*[x] * op.nin)
        except TypeError:
            continue
        if is_total(node):
            operands = np.array([*itertools.product(values, repeat=op.nin)]).T
            op_outputs = [[None] for _ in node.outputs]
            node.op.perform(node, list(operands), op_outputs)
            evaluated_count += op_outputs[0][0].size == len(values) ** op.nin
    assert evaluated_count > 70
