"""Traces of which only the last row is used."""

from collections.abc import Sequence
from typing import Any

from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.tensor.basic import (
    get_underlying_scalar_constant_value,
    infer_static_shape,
)
from pytensor.tensor.math import add
from pytensor.tensor.subtensor import (
    IncSubtensor,
    inc_subtensor,
    unflatten_index_variables,
)
from pytensor.tensor.variable import TensorVariable


class Opaque(Op):
    """Return the first input. There is no `infer_shape`, so the shape stays unknown."""

    __props__ = ()
    view_map = {0: [0]}

    def make_node(self, x: Variable, *others: Variable) -> Apply:  # type: ignore[override]
        return Apply(self, [x, *others], [x.type()])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: Any) -> None:
        outputs[0][0] = inputs[0]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[k == 0] for k in range(len(node.inputs))]

    def pullback(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        return [*cotangents, *(disconnected_type() for _ in inputs[1:])]


class LastRowOf(Opaque):
    """Return the first input, which is declared equal to the last row of the second."""


def _is_last_row(x: TensorVariable, index: Variable) -> bool:
    if not isinstance(index, Constant):
        return False
    if index.data < 0:
        return int(index.data) == -1
    _, [length] = infer_static_shape([x.shape[0]])
    return int(index.data) + 1 == length


def extract_last_row(
    x: TensorVariable, zero_row: TensorVariable
) -> TensorVariable | None:
    """Return ``x[-1]`` as an update of `zero_row` that does not depend on `x` itself.

    Return None unless the graph of `x` shows that all other rows are zero.
    """
    value = get_underlying_scalar_constant_value(
        x, elemwise=False, raise_not_constant=False
    )
    if not isinstance(value, Variable) and value == 0:
        return zero_row
    if x.owner_op == add and all(v.type == x.type for v in x.owner.inputs):
        rows = [extract_last_row(term, zero_row) for term in x.owner.inputs]
        return None if None in rows else add(*rows)
    if not isinstance(x.owner_op, IncSubtensor) or x.owner.op.set_instead_of_inc:
        return None

    base, increment, *indices = x.owner.inputs
    leading, *trailing = unflatten_index_variables(indices, x.owner.op.idx_list)
    if isinstance(leading, slice):
        reaches_end = leading.stop is None and leading.step is None
        is_broadcast = increment.type.broadcastable != x.type.broadcastable
        if trailing or not reaches_end or is_broadcast:
            return None
        increment = extract_last_row(increment, zero_row)
    elif not _is_last_row(x, leading):
        return None
    if increment is None or (row := extract_last_row(base, zero_row)) is None:
        return None
    if trailing:
        return inc_subtensor(row[tuple(trailing)], increment)
    return (row + increment).astype(x.dtype)
