"""Find the axes along which a state of a `Scan` changes length between iterations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.structure import ScanState, ScanStructure
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import Shape, Shape_i


if TYPE_CHECKING:
    from pytensor.scan.op import Scan

#: The trial value of the state's length.
LARGE_LENGTH = 4096
#: The trial values of all other lengths.
OTHER_LENGTHS = 1, 256

_changing_axes_cache: WeakKeyDictionary[Scan, dict[object, dict[int, list[int]]]]
_changing_axes_cache = WeakKeyDictionary()


def find_free_axes(state_input: Variable, state_output: Variable) -> list[int]:
    """Return the axes along which `state_output` may differ in length from `state_input`.

    Those are the axes with no static length, unless a chain of elementwise Ops and
    subtensor updates connects the two variables.
    """
    # The rewrites import Scan.
    from pytensor.tensor.rewriting.runtime_lengths import UPDATE_OPS

    def get_operands(x: Variable) -> list[Variable]:
        if isinstance(x.owner_op, Elemwise):
            return x.owner.inputs
        keeps_shape = isinstance(x.owner_op, (*UPDATE_OPS, CumOp))
        return x.owner.inputs[:1] if keeps_shape else []

    visited, stack = set(), [state_output]
    while stack:
        if (x := stack.pop()) is state_input:
            return []
        if x not in visited:
            visited.add(x)
            stack += get_operands(x)
    return [axis for axis, n in enumerate(state_input.type.shape) if n is None]


class _DataDependenceError(Exception):
    """A length depends on the value of `variable`, not only on shapes and invariant scalars."""

    def __init__(self, variable: Variable):
        self.variable = variable


class _LengthRecurrence(NamedTuple):
    """The `next_length` of `state` along `axis`, as a graph of the body's inputs."""

    next_length: Variable
    state: Variable
    axis: int
    non_sequences: Sequence[Variable]
    infer_shape: Callable[[Variable], Sequence[Variable]]

    def evaluate_length(
        self, state_length: int, other_length: int, scalar: int, branch: int
    ) -> int:
        """Return `next_length`, given that each `IfElse` takes the branch with index `branch`.

        Each input length other than the state's is `other_length`, and each scalar
        non-sequence is `scalar`.
        """

        def get_length(tensor: Variable, axis: int) -> int:
            if tensor.owner is None:
                is_state = tensor is self.state and axis == self.axis
                return state_length if is_state else other_length
            # An inner Scan's inferred shape refers to the shapes of its operands.
            length = self.infer_shape(tensor)[axis]
            if isinstance(length.owner_op, Shape_i) and tensor in length.owner.inputs:
                raise _DataDependenceError(tensor)
            return get_value(length)

        @cache
        def get_value(x: Variable) -> Any:
            node = x.owner
            if isinstance(x, Constant):
                return x.data
            if x in self.non_sequences and getattr(x.type, "ndim", None) == 0:
                return x.type.filter(scalar)
            if node is None:
                raise _DataDependenceError(x)
            if isinstance(node.op, Shape | Shape_i):
                [tensor] = node.inputs
                axes = np.arange(tensor.type.ndim)[getattr(node.op, "i", slice(None))]
                lengths = [get_length(tensor, axis) for axis in axes.ravel()]
                return np.array(lengths, "int64").reshape(axes.shape)
            if isinstance(node.op, CheckAndRaise):
                return get_value(node.inputs[0])
            if isinstance(node.op, IfElse):
                return get_value(node.inputs[1 + branch * node.op.n_outs + x.index])
            storage: list[list[object]] = [[None] for _ in node.outputs]
            node.op.perform(node, [*map(get_value, node.inputs)], storage)
            return storage[node.outputs.index(x)][0]

        return int(get_value(self.next_length))

    def is_changing(self, initial_length: int | None, branch: int) -> bool:
        """Return whether the length changes for all trial values of the other lengths.

        `initial_length` is the static length of the initial state, if it has one.
        """

        def find_change_signs(length: int, scalar: int | None) -> set[int]:
            signs = set()
            for other_length in OTHER_LENGTHS:
                arguments = other_length, scalar or other_length, branch
                first = self.evaluate_length(length, *arguments)
                second = self.evaluate_length(first, *arguments)
                signs |= {*np.sign([first - length, second - first]).tolist()}
            return signs

        if initial_length is not None:
            next_lengths = {
                self.evaluate_length(initial_length, n, n, branch)
                for n in OTHER_LENGTHS
            }
            if len(next_lengths) == 1:
                return next_lengths != {initial_length}
        if find_change_signs(LARGE_LENGTH, None) in ({1}, {-1}):
            return True
        # It may grow only up to a limit, as ``concatenate([x, y])[-n:]`` does.
        return find_change_signs(0, OTHER_LENGTHS[-1]) == {1}


def find_changing_axes(op: Scan, inputs: Sequence[Variable]) -> dict[int, list[int]]:
    """Map the output index of each sit-sot that changes shape to its changing axes.

    This is a heuristic: a length changes if it depends on the value of a sequence or a
    state, or if it changes for all trial values of the other lengths. `inputs` are the
    outer inputs of `op`.
    """
    # Cached, since each level of a nest infers the shapes of the next several times.
    shapes = tuple(getattr(x.type, "shape", None) for x in inputs)
    if shapes not in (results := _changing_axes_cache.setdefault(op, {})):
        results[shapes] = _compute_changing_axes(op, inputs)
    return dict(results[shapes])


def _compute_changing_axes(
    op: Scan, inputs: Sequence[Variable]
) -> dict[int, list[int]]:
    # The rewrites import Scan.
    from pytensor.tensor.rewriting.runtime_lengths import RuntimeLengths
    from pytensor.tensor.rewriting.shape import ShapeFeature

    indices = ScanStructure.from_info(op.info)
    free_axes = {
        state: find_free_axes(
            op.fgraph.inputs[state.inner_input], op.fgraph.outputs[state.inner_output]
        )
        for state in indices.sit_sots
    }
    if not any(free_axes.values()):
        return {}
    body, infer_shape = op.fgraph.unfreeze(), ShapeFeature().shape_tuple
    invariants = [body.inputs[x.inner_input] for x in indices.non_sequences]
    ragged = RuntimeLengths(body, set(body.inputs) - set(invariants)).shapes

    def is_changing(state: ScanState[int], axis: int) -> bool:
        current, updated = (
            body.inputs[state.inner_input],
            body.outputs[state.inner_output],
        )
        length = infer_shape(updated)[axis]
        recurrence = _LengthRecurrence(length, current, axis, invariants, infer_shape)
        initial_length = inputs[state.outer_input].type.shape[axis + 1]
        try:
            return any(recurrence.is_changing(initial_length, k) for k in (0, 1))
        except _DataDependenceError as error:
            # An inner Scan's output has an inferred shape unless its state changes shape.
            return updated in ragged or isinstance(error.variable.owner_op, type(op))
        except Exception:
            # The trial values are invalid for this graph.
            return False

    return {
        state.outer_output: changing_axes
        for state, axes in free_axes.items()
        if (changing_axes := [axis for axis in axes if is_changing(state, axis)])
    }
