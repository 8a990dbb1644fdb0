"""Simplify the dynamic slice Ops, so that cost depends on the slice and not on the array."""

from collections.abc import Callable, Sequence
from typing import Any

from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import NodeRewriter, copy_stack_trace, node_rewriter
from pytensor.graph.traversal import ancestors
from pytensor.tensor.accumulator import MAX_SEQUENTIAL_PRODUCT
from pytensor.tensor.basic import (
    Alloc,
    alloc,
    get_underlying_scalar_constant_value,
)
from pytensor.tensor.dynamic_subtensor import (
    DynamicIncSubtensor,
    DynamicSubtensor,
    infer_sliced_shape,
)
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum, add, dot, mul, variadic_add, variadic_mul
from pytensor.tensor.rewriting.dynamic_subtensor import (
    as_plain_subtensor,
    dynamic_subtensor,
)
from pytensor.tensor.rewriting.runtime_lengths import get_node_indices, get_slice_bounds
from pytensor.tensor.rewriting.subtensor import local_useless_subtensor
from pytensor.tensor.rewriting.subtensor_lift import (
    local_subtensor_of_batch_dims,
    local_subtensor_of_dot,
    local_subtensor_of_expand_dims,
    local_subtensor_of_reduce,
    local_subtensor_of_softmax,
    local_subtensor_of_squeeze,
    local_subtensor_of_transpose,
)
from pytensor.tensor.subtensor import Subtensor


def register_jax_simplification(*tags: str) -> Callable[[Any], NodeRewriter]:
    """Return a decorator that adds a rewrite to "canonicalize" and "specialize" for JAX."""

    def register_rewrite(rewrite: Any) -> NodeRewriter:
        for database in ("canonicalize", "specialize"):
            optdb[database].register(
                rewrite.__name__, rewrite, "jax", *tags, use_db_name_as_tag=False
            )
        return rewrite

    return register_rewrite


def _has_constant_bounds(node: Apply) -> bool:
    return all(
        isinstance(b, Constant) for b in get_slice_bounds(get_node_indices(node))
    )


@register_jax_simplification()
@node_rewriter([DynamicSubtensor, DynamicIncSubtensor])
def local_dynamic_slice_with_constant_bounds(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """Restore upstream's Op once other rewrites have made every bound constant."""
    if not _has_constant_bounds(node):
        return None
    steps = [i.step for i in get_node_indices(node) if isinstance(i, slice)]
    if any(step is not None and step.data == 0 for step in steps):
        return None
    return [as_plain_subtensor(node)]


def _restore_dynamic_slices(fgraph: FunctionGraph, out: Variable) -> Variable:
    """Restore the canonical form in the part of `out` that is not yet in `fgraph`."""
    while True:
        for variable in ancestors([out], blockers=fgraph.variables):
            node = variable.owner
            if (
                variable not in fgraph.variables
                and isinstance(variable.owner_op, Subtensor)
                and not _has_constant_bounds(node)
            ):
                break
        else:
            return out
        new = dynamic_subtensor(node.inputs[0], get_node_indices(node))
        copy_stack_trace(variable, new)
        out = new if variable is out else graph_replace(out, {variable: new})


def _rewrite_as_subtensor(
    fgraph: FunctionGraph, node: Apply, rewrites: Sequence[NodeRewriter]
) -> list[Variable] | None:
    """Apply the first matching `Subtensor` rewrite of `rewrites` to the dynamic `node`."""
    [old] = node.outputs
    static_node = as_plain_subtensor(node).owner
    for rewrite in rewrites:
        lifted: Any = rewrite.transform(fgraph, static_node)
        if lifted and lifted[0].type.dtype == old.type.dtype:
            return [copy_stack_trace(old, _restore_dynamic_slices(fgraph, lifted[0]))]
    return None


@register_jax_simplification()
@node_rewriter([DynamicSubtensor])
def local_useless_dynamic_subtensor(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """``x[:x.shape[0]] -> x``, a slice that Scan applies to each sequence."""
    return _rewrite_as_subtensor(fgraph, node, [local_useless_subtensor])


@register_jax_simplification()
@node_rewriter([DynamicSubtensor])
def local_dynamic_subtensor_lift(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """``(X @ W)[a:b] -> X[a:b] @ W``, and likewise for reductions and transposes."""
    rewrites = (
        local_subtensor_of_dot,
        local_subtensor_of_reduce,
        local_subtensor_of_softmax,
        local_subtensor_of_squeeze,
        local_subtensor_of_transpose,
    )
    return _rewrite_as_subtensor(fgraph, node, rewrites)


@register_jax_simplification("shape_unsafe")
@node_rewriter([DynamicSubtensor])
def local_dynamic_subtensor_of_batch_dims(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """``exp(x)[a:b] -> exp(x[a:b])``"""
    x = node.inputs[0]
    if any(
        broadcastable and index != slice(None)
        for broadcastable, index in zip(x.type.broadcastable, get_node_indices(node))
    ):
        # No operand would keep this index, so its errors would be lost.
        return None
    rewrites = (local_subtensor_of_batch_dims, local_subtensor_of_expand_dims)
    return _rewrite_as_subtensor(fgraph, node, rewrites)


@register_jax_simplification("shape_unsafe")
@node_rewriter([DynamicSubtensor])
def local_dynamic_subtensor_of_alloc(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """``full(n, v)[a:b] -> full(SliceLength(n, a, b), v)``"""
    x, indices = node.inputs[0], get_node_indices(node)
    if not isinstance(x.owner_op, Alloc):
        return None
    value, *shape = x.owner.inputs
    # An integer index stays, because it can be out of range.
    if not all(value.type.broadcastable) or not all(
        isinstance(index, slice) for index in indices
    ):
        return None
    return [
        copy_stack_trace(
            node.outputs[0], alloc(value, *infer_sliced_shape(shape, indices))
        )
    ]


def is_dynamic_slice(x: Variable) -> bool:
    """Return whether `x` is a `DynamicSubtensor`, possibly behind `DimShuffle` nodes."""
    while isinstance(x.owner_op, DimShuffle):
        x = x.owner.inputs[0]
    return isinstance(x.owner_op, DynamicSubtensor)


@register_jax_simplification()
@node_rewriter([Sum])
def local_sum_of_window_product(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """``(X[a:b] * v).sum(1) -> X[a:b] @ v``, which never stores or masks the product."""
    [product], [out] = node.inputs, node.outputs
    if product.owner_op != mul or len(fgraph.clients[product]) > 1:
        return None
    if (product.type.ndim, out.type.ndim) != (2, 1) or any(product.type.broadcastable):
        return None
    dtype = out.type.dtype
    kept_axis = 1 - node.op.axis[0] % 2
    vectors = [x for x in product.owner.inputs if x.type.broadcastable[kept_axis]]
    matrices = [x for x in product.owner.inputs if not x.type.broadcastable[kept_axis]]
    if len(matrices) != 1 or not is_dynamic_slice(matrix := matrices[0]):
        return None
    vector = variadic_mul(*vectors).squeeze(kept_axis)
    if matrix.type.broadcastable[1 - kept_axis] or vector.type.broadcastable[0]:
        return None
    if {matrix.dtype, vector.dtype, dtype} not in ({"float32"}, {"float64"}):
        return None
    # NumPy sums a row pairwise. A product's rounding error grows with the row's length.
    length = product.type.shape[1]
    if (
        dtype == "float32"
        and not kept_axis
        and (length is None or length > MAX_SEQUENTIAL_PRODUCT)
    ):
        return None
    return [
        copy_stack_trace(out, dot(vector, matrix) if kept_axis else dot(matrix, vector))
    ]


def is_zeros(x: Variable) -> bool:
    value = get_underlying_scalar_constant_value(
        x, elemwise=False, raise_not_constant=False
    )
    return not isinstance(value, Variable) and value == 0


@register_jax_simplification()
@node_rewriter([add])
def local_add_of_dynamic_increment(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """``acc + x[a:b].inc(y) -> (acc + x)[a:b].inc(y)``

    The gradient of a slice has zeros for ``x``, so this leaves an update of ``acc``
    instead of two passes over the entire array.
    """
    [out] = node.outputs
    for k, term in enumerate(node.inputs):
        if (
            not isinstance(term.owner_op, DynamicIncSubtensor)
            or term.type.dtype != out.type.dtype
            or term.type.broadcastable != out.type.broadcastable
        ):
            continue
        x, y, *indices = term.owner.inputs
        if not is_zeros(x) and (
            term.owner.op.set_instead_of_inc or len(fgraph.clients[term]) > 1
        ):
            continue
        if term.owner.op.set_instead_of_inc:
            y = y.astype(x.type.dtype)
        total = variadic_add(*node.inputs[:k], x, *node.inputs[k + 1 :])
        copy_stack_trace(out, total)
        new = DynamicIncSubtensor(term.owner.op.idx_list)(total, y, *indices)
        return [copy_stack_trace([out, term], new)]
    return None
