"""Find the values and shapes in a graph that depend on run-time values.

Constants, the shapes of the graph's inputs, and whatever is computed from those alone
are known when JAX traces the graph. Everything else is a run-time value. The results
only select between equivalent graphs, so they may be imprecise in either direction.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import AbstractFunctionGraph
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc, AllocEmpty, ARange, Eye, Nonzero, Split
from pytensor.tensor.dynamic_subtensor import DynamicIncSubtensor, DynamicSubtensor
from pytensor.tensor.extra_ops import Bartlett, Repeat, Unique
from pytensor.tensor.reshape import SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    BaseSubtensor,
    IncSubtensor,
    Subtensor,
    unflatten_index_variables,
)


READ_OPS = (Subtensor, AdvancedSubtensor, DynamicSubtensor)
UPDATE_OPS = (IncSubtensor, AdvancedIncSubtensor, DynamicIncSubtensor)

#: A variable or a slice of variables, as upstream's `unflatten_index_variables` returns.
type Index = Any


def get_node_indices(node: Apply) -> tuple[Index, ...]:
    """Return the indices of a node that reads or updates a subtensor."""
    array_count = 2 if isinstance(node.op, UPDATE_OPS) else 1
    return unflatten_index_variables(node.inputs[array_count:], node.op.idx_list)


def get_literal_index(index: Index) -> Index:
    """Return `index` with its constants replaced by Python integers."""
    if isinstance(index, slice):
        return slice(*map(get_literal_index, (index.start, index.stop, index.step)))
    return int(index.data) if isinstance(index, Constant) else index


def get_slice_bounds(indices: Iterable[Index]) -> list[Variable]:
    """Return the starts, stops and steps of the slices in `indices`, except None."""
    return [
        pairs
        for index in indices
        if isinstance(index, slice)
        for pairs in (index.start, index.stop, index.step)
        if pairs is not None
    ]


def is_mask(index: Index) -> bool:
    return not isinstance(index, slice) and index.type.dtype == "bool"


def get_length_inputs(node: Apply) -> Sequence[Variable]:
    """Return the inputs whose values set a length of the output or slice of `node`."""
    # The random variables are loaded after the rewrites.
    from pytensor.tensor.random.op import RandomVariable

    match node.op:
        case BaseSubtensor():
            indices = get_node_indices(node)
            return [*get_slice_bounds(indices), *filter(is_mask, indices)]
        case ARange() | AllocEmpty() | Bartlett() | Nonzero() | Unique():
            return node.inputs
        case Alloc() | Repeat() | Reshape() | Split() | SplitDims():
            return node.inputs[1:]
        case Eye():
            return node.inputs[:2]
        case RandomVariable():
            return [node.op.size_param(node)]
        case Scan():
            return node.inputs if node.op.info.as_while else node.inputs[:1]
    # Importing `typed_list` would add its rewrite to every mode, so test for `ttype`.
    if node.inputs and hasattr(node.inputs[0].type, "ttype"):
        return node.inputs[1:]
    return ()


class RuntimeLengths:
    """The variables of a graph whose values or shapes depend on run-time inputs.

    Parameters
    ----------
    fgraph
        The graph to analyze.
    values
        The inputs whose values are known only at run time.

    Attributes
    ----------
    values
        The variables whose values depend on those inputs.
    shapes
        The variables whose shapes depend on those inputs.
    has_runtime_length
        Whether any length does, including that of an updated slice or in an inner graph.
    """

    def __init__(self, fgraph: AbstractFunctionGraph, values: Iterable[Variable]):
        self.values = set(values)
        self.shapes: set[Variable] = set()
        self.has_runtime_length = False
        for node in fgraph.toposort():
            self._visit_node(node)

    def has_runtime_value(self, variables: Iterable[Variable]) -> bool:
        return not self.values.isdisjoint(variables)

    def _visit_node(self, node: Apply) -> None:
        if isinstance(node.op, Shape | Shape_i):
            if node.inputs[0] in self.shapes:
                self.values.update(node.outputs)
            return
        if not self.has_runtime_value(node.inputs):
            return
        self.values.update(node.outputs)

        sets_length = self.has_runtime_value(get_length_inputs(node))
        if isinstance(node.op, Scan | OpFromGraph):
            inner = RuntimeLengths(node.op.fgraph, self._get_inner_runtime_inputs(node))
            self.has_runtime_length |= inner.has_runtime_length
            sets_length |= not inner.shapes.isdisjoint(node.op.inner_outputs)
        self.has_runtime_length |= sets_length

        if isinstance(node.op, UPDATE_OPS):
            has_runtime_shape = node.inputs[0] in self.shapes
        else:
            has_runtime_shape = sets_length or not self.shapes.isdisjoint(node.inputs)
        if has_runtime_shape:
            self.shapes.update(
                out for out in node.outputs if None in getattr(out.type, "shape", ())
            )

    def _get_inner_runtime_inputs(self, node: Apply) -> list[Variable]:
        """Return the inner inputs of a Scan or OpFromGraph that hold run-time values."""
        inner, outer = node.op.inner_inputs, node.inputs
        iteration_inputs = []
        if isinstance(node.op, Scan):
            iteration_inputs = get_iteration_inputs(node.op)
            inner, outer = node.op.inner_non_seqs(inner), node.op.outer_non_seqs(outer)
        pairs = zip(inner, outer, strict=True)
        return [*iteration_inputs, *(i for i, o in pairs if o in self.values)]


def get_iteration_inputs(op: Scan) -> list[Variable]:
    """Return a Scan's inner sequences and states."""
    return op.inner_inputs[: len(op.inner_inputs) - op.info.n_non_seqs]
