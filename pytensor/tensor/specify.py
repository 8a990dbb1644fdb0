"""Assertions about a tensor's values, checked at run time."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op, OutputStorageType
from pytensor.graph.replace import _vectorize_node
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorLike
from pytensor.tensor.basic import as_tensor_variable, constant, second
from pytensor.tensor.dynamic_subtensor import SymbolicShape, as_integer_scalar
from pytensor.tensor.shape import shape_padright
from pytensor.tensor.type import int_dtypes, integer_dtypes
from pytensor.tensor.variable import TensorVariable


def _as_integer_tensor(value: TensorLike) -> TensorVariable:
    x = as_tensor_variable(value)
    if x.type.dtype not in integer_dtypes:
        raise TypeError(f"specify_range needs an integer tensor, got {x.type}")
    return x


def _is_in_range(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    return bool(np.all((int(low) <= x) & (x <= int(high))))


class SpecifyRange(Op):
    """Return ``x``, or raise `ValueError` unless ``low <= x <= high`` everywhere."""

    __props__ = ()
    view_map = {0: [0]}
    message = "SpecifyRange: a value lies outside the specified range"

    def make_node(self, x: TensorLike, low: TensorLike, high: TensorLike) -> Apply:  # type: ignore[override]
        x = _as_integer_tensor(x)
        bounds = map(as_integer_scalar, (low, high))
        return Apply(self, [x, *bounds], [x.type()])

    def perform(
        self, node: Apply, inputs: Sequence[Any], output_storage: OutputStorageType
    ) -> None:
        x, low, high = inputs
        if not _is_in_range(x, low, high):
            raise ValueError(f"{self.message} [{low}, {high}]: {x}")
        output_storage[0][0] = x

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        # A violated range must raise in the call. The rewriter would only log the error.
        values = [v.data for v in node.inputs if isinstance(v, Constant)]
        return len(values) == len(node.inputs) and _is_in_range(*values)

    def infer_shape(
        self, node: Apply, input_shapes: Sequence[SymbolicShape]
    ) -> list[SymbolicShape]:
        return [input_shapes[0]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [False], [False]]

    def pullback(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        return [cotangents[0], disconnected_type(), disconnected_type()]

    def pushforward(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Variable],
        tangents: Sequence[Variable],
    ) -> list[Variable]:
        return [tangents[0]]


def _compare_less_equal(a: TensorVariable, b: TensorVariable) -> TensorVariable:
    """Return ``a <= b``, exactly even where no integer dtype holds both."""
    if a.type.dtype in int_dtypes and b.type.dtype.startswith("uint"):
        return (a < 0) | (a.astype("uint64") <= b)
    if a.type.dtype.startswith("uint") and b.type.dtype in int_dtypes:
        return (b >= 0) & (a <= b.astype("uint64"))
    return a <= b


def check_range(
    x: TensorVariable, low: TensorVariable, high: TensorVariable
) -> TensorVariable:
    """Express `SpecifyRange` as a `CheckAndRaise`, with bounds that broadcast to `x`."""
    is_in_range = (_compare_less_equal(low, x) & _compare_less_equal(x, high)).all()
    return cast(
        TensorVariable, CheckAndRaise(ValueError, SpecifyRange.message)(x, is_in_range)
    )


@_vectorize_node.register(SpecifyRange)
def vectorize_specify_range(
    op: SpecifyRange,
    node: Apply,
    x: TensorVariable,
    low: TensorVariable,
    high: TensorVariable,
) -> Apply | list[Variable]:
    if low.type.ndim == high.type.ndim == 0:
        return op.make_node(x, low, high)
    core_ndim = node.inputs[0].type.ndim
    low, high = shape_padright(low, core_ndim), shape_padright(high, core_ndim)
    return [check_range(second(low, second(high, x)), low, high)]


def specify_range(
    n: TensorLike, low: TensorLike | None = None, high: TensorLike | None = None
) -> TensorVariable:
    """Assert that every element of the integer tensor `n` lies in ``[low, high]``.

    The JAX back end uses the range to size the arrays whose length depends on
    `n`. A compiled function raises `ValueError` if it is violated, on every back end.

    Parameters
    ----------
    n
        An integer tensor of any rank.
    low, high
        Inclusive integer scalars, which may be symbolic. ``None`` stands for the
        limit of the dtype of `n`.

    Examples
    --------
    >>> import pytensor.tensor as pt
    >>> n = pt.lscalar("n")
    >>> pt.arange(pt.specify_range(n, 0, 100)).eval({n: 3})
    array([0, 1, 2])
    """
    n = _as_integer_tensor(n)
    limits = np.iinfo(n.type.dtype)
    if low is None:
        low = constant(limits.min, dtype=n.type.dtype)
    if high is None:
        high = constant(limits.max, dtype=n.type.dtype)
    return cast(TensorVariable, SpecifyRange()(n, low, high))
