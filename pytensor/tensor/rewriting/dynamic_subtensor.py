"""Canonicalize slices with run-time bounds for JAX, and lower them for other back ends."""

from collections.abc import Sequence
from typing import Any, cast

from pytensor.compile import optdb
from pytensor.compile.builders import FinalizedOpFromGraph, OpFromGraph, SymbolicOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import copy_stack_trace, graph_rewriter
from pytensor.scalar.basic import ScalarConstant
from pytensor.scan.op import Scan
from pytensor.tensor.basic import (
    AllocEmpty,
    ScalarFromTensor,
    as_tensor_variable,
    constant,
)
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.dynamic_subtensor import (
    DynamicIncSubtensor,
    DynamicSubtensor,
    SliceLength,
)
from pytensor.tensor.rewriting.runtime_lengths import (
    RuntimeLengths,
    get_node_indices,
    get_slice_bounds,
    is_mask,
)
from pytensor.tensor.slice_arithmetic import normalize_slice, saturate_to_int64
from pytensor.tensor.specify import SpecifyRange, check_range
from pytensor.tensor.subtensor import (
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    advanced_subtensor,
    basic_subtensor,
    flatten_index_variables,
)


def _as_tensor_index(index: Variable) -> Variable:
    if isinstance(index, ScalarConstant):
        return constant(index.data, dtype=index.type.dtype)
    if index.owner is not None and isinstance(index.owner.op, ScalarFromTensor):
        return index.owner.inputs[0]
    return as_tensor_variable(index)


def dynamic_subtensor(x: Variable, indices: Sequence[Any]) -> Variable:
    """Return ``x[indices]`` as a `DynamicSubtensor`."""
    idx_list, inputs = flatten_index_variables(indices)
    return cast(Variable, DynamicSubtensor(idx_list)(x, *map(_as_tensor_index, inputs)))


def dynamic_set_subtensor(x: Variable, y: Variable, indices: Sequence[Any]) -> Variable:
    """Return ``x[indices].set(y)`` as a `DynamicIncSubtensor`."""
    idx_list, inputs = flatten_index_variables(indices)
    op = DynamicIncSubtensor(idx_list, set_instead_of_inc=True)
    return cast(Variable, op(x, y, *map(_as_tensor_index, inputs)))


def as_plain_subtensor(node: Apply) -> Variable:
    """Return the output of the dynamic `node` as a `Subtensor` or an `IncSubtensor`."""
    op = node.op
    array_count = len(node.inputs) - op.n_index_vars
    indices = [
        saturate_to_int64(index) if index.type.dtype.startswith("uint") else index
        for index in map(as_tensor_variable, node.inputs[array_count:])
    ]
    static_op = (
        Subtensor(op.idx_list)
        if isinstance(op, DynamicSubtensor)
        else IncSubtensor(op.idx_list, set_instead_of_inc=op.set_instead_of_inc)
    )
    return copy_stack_trace(
        node.outputs[0], static_op(*node.inputs[:array_count], *indices)
    )


def _is_scan_trace(x: Variable) -> bool:
    while x.owner is not None and isinstance(x.owner.op, Subtensor):
        x = x.owner.inputs[0]
    return x.owner is not None and isinstance(x.owner.op, Scan)


def _canonicalize_read(node: Apply, is_leading_dynamic: bool) -> Variable:
    x, indices = node.inputs[0], get_node_indices(node)
    if _is_scan_trace(x) and not is_leading_dynamic:
        # Scan's memory rewrites infer the iterations that are used from a `Subtensor`.
        leading, *rest = indices
        x = copy_stack_trace(node.outputs[0], basic_subtensor(x, leading))
        indices = (slice(None), *rest) if isinstance(leading, slice) else tuple(rest)
    return dynamic_subtensor(x, indices)


def _canonicalize_advanced_read(node: Apply) -> Variable:
    """``x[idx, a:b] -> x[:, a:b][idx, :]``"""
    slices, arrays = [], []
    for index in get_node_indices(node):
        if isinstance(index, slice):
            slices.append(index)
            arrays.append(slice(None))
        else:
            slices.extend([slice(None)] * (index.type.ndim if is_mask(index) else 1))
            arrays.append(index)
    sliced = dynamic_subtensor(node.inputs[0], slices)
    return advanced_subtensor(copy_stack_trace(node.outputs[0], sliced), *arrays)


def _canonicalize_update(node: Apply) -> Variable | None:
    x, y, *indices = node.inputs
    if x.owner is not None and isinstance(x.owner.op, AllocEmpty):
        # Scan's memory rewrites recognize its buffers by this `IncSubtensor`.
        if node.op.idx_list == (slice(None, 0),):
            return None
    op = DynamicIncSubtensor(node.op.idx_list, node.op.set_instead_of_inc)
    return cast(Variable, op(x, y, *map(_as_tensor_index, indices)))


def _canonicalize_inner_graph(op: Op) -> Op:
    """Return `op` with the slices of its inner graph in canonical form."""
    if isinstance(op, Blockwise):
        core_op = _canonicalize_inner_graph(op.core_op)
        return op if core_op is op.core_op else Blockwise(core_op, op.signature)
    if not isinstance(op, Scan | OpFromGraph):
        return op
    if isinstance(op, SymbolicOp | FinalizedOpFromGraph):
        return op
    if not RuntimeLengths(op.fgraph, op.fgraph.inputs).has_runtime_length:
        return op
    body = op.fgraph.unfreeze()
    return op.clone_with_inner_graph(body) if canonicalize_slices(body) else op


def canonicalize_slices(fgraph: FunctionGraph) -> bool:
    """Replace slices with run-time bounds by the dynamic Ops. Return whether any changed.

    An advanced update keeps its slices: a separate slice update would copy the entire sliced
    block, and not only the elements that are written.
    """
    runtime = RuntimeLengths(fgraph, fgraph.inputs)
    is_changed = False
    for node in fgraph.toposort():
        new_outputs = []
        if isinstance(node.op, Subtensor | IncSubtensor | AdvancedSubtensor):
            is_dynamic = [
                runtime.has_runtime_value(get_slice_bounds([i]))
                for i in get_node_indices(node)
            ]
            if not any(is_dynamic):
                continue
            if isinstance(node.op, Subtensor):
                new_outputs = [_canonicalize_read(node, is_dynamic[0])]
            elif isinstance(node.op, AdvancedSubtensor):
                new_outputs = [_canonicalize_advanced_read(node)]
            elif (update := _canonicalize_update(node)) is not None:
                new_outputs = [update]
        elif (op := _canonicalize_inner_graph(node.op)) is not node.op:
            new_outputs = Apply(
                op, node.inputs, [o.type() for o in node.outputs]
            ).outputs

        for old, new in zip(node.outputs, new_outputs):
            new.name = old.name
            if old in runtime.values:
                runtime.values.add(new)
            fgraph.replace(
                old, copy_stack_trace(old, new), reason="canonicalize_slices"
            )
            is_changed = True
    return is_changed


# After OpFromGraphs are inlined; before Scan's push-out and the shape feature.
optdb.register(
    "jax_canonicalize_slices",
    graph_rewriter(canonicalize_slices),
    "jax",
    position=-0.005,
)


def lower_dynamic_ops(fgraph: FunctionGraph) -> None:
    """Replace the dynamic Ops with upstream's Ops, which every back end compiles."""
    dynamic_ops = (DynamicSubtensor, DynamicIncSubtensor, SliceLength, SpecifyRange)
    for node in [node for node in fgraph.apply_nodes if type(node.op) in dynamic_ops]:
        [old] = node.outputs
        if old not in fgraph.clients:
            continue
        if isinstance(node.op, SliceLength):
            new = copy_stack_trace(old, normalize_slice(*node.inputs)[-1])
        elif isinstance(node.op, SpecifyRange):
            new = copy_stack_trace(
                old, check_range(*map(as_tensor_variable, node.inputs))
            )
        else:
            new = as_plain_subtensor(node)
        fgraph.replace(old, new, reason="lower_dynamic_ops")


# The early pass lets the ordinary rewrites see the result. The late one handles the
# nodes that they hoist out of inner graphs.
for name, position in (("early", -0.005), ("late", 48.5)):
    optdb.register(
        f"lower_dynamic_ops_{name}",
        graph_rewriter(lower_dynamic_ops),
        "minimum_compile",
        "lower_dynamic_ops",
        position=position,
    )
