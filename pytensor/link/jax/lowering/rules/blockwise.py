"""`Blockwise`: the rule of the core Op, mapped over the batch axes."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp

from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array, PyTree
from pytensor.link.jax.core.abstract_values import (
    ensure_symbolic_value,
    get_symbolic_values,
)
from pytensor.link.jax.core.broadcasting import resize_for_broadcast, unify_shapes
from pytensor.link.jax.core.padded import Padded, is_padded
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.status import Status
from pytensor.link.jax.core.subtraces import (
    FlatPadded,
    Subtrace,
    map_sequentially,
    unify_item_lengths,
)
from pytensor.link.jax.jaxpr_passes.dataflow import has_callback
from pytensor.link.jax.lowering.host_callback.selection import get_core_node
from pytensor.tensor.blockwise import Blockwise


#: Arrays by the index of the input that they belong to.
type Operands = dict[int, Array]
type CoreFunction = Callable[[Operands], PyTree]


@rule(Blockwise, always=True)
def lower_blockwise(scope: Scope, node: Apply, *inputs: Padded) -> list[Padded]:
    """Trace the core Op once, and map it by `jax.vmap`, or sequentially if it has effects."""
    interpreter, ndim = scope.interpreter, node.op.batch_ndim(node)
    if not any(map(is_padded, inputs)):
        node.op._check_runtime_broadcast(node, [x.data for x in inputs])
    patterns = [variable.type.broadcastable[:ndim] for variable in node.inputs]
    lengths, capacities = unify_shapes(scope, inputs, patterns)
    mask = scope.make_mask(lengths, capacities)

    batched: Operands = {}
    for k, (x, pattern) in enumerate(zip(inputs, patterns, strict=True)):
        data = resize_for_broadcast(x, pattern, capacities)
        if mask is not None:
            data = scope.shield(data, mask.reshape(mask.shape + (1,) * (x.ndim - ndim)))
        if not all(pattern) or data.shape != x.capacities:
            batched[k] = jnp.asarray(data)

    def lower_core(scope: Scope, slices: Operands) -> list[Padded]:
        scope.is_batched |= len(slices) > 1
        cores = [_get_core_value(x, ndim, slices.get(k)) for k, x in enumerate(inputs)]
        operands = [ensure_symbolic_value(scope, x, "<core input>") for x in cores]
        return interpreter.apply_node(scope, get_core_node(interpreter, node), operands)

    specs = {
        k: jax.ShapeDtypeStruct(v.shape[ndim:], v.dtype) for k, v in batched.items()
    }
    subtrace = Subtrace.from_function(scope, lower_core, specs, is_loop_body=True)

    def drop_shared_lengths(outputs: list[FlatPadded] | None, status: Status) -> PyTree:
        # Lengths that are equal for all batch elements need no batch axis.
        return [
            flat._replace(lengths=()) if scope.is_in_scope(*value.lengths) else flat
            for flat, value in zip(outputs or [], subtrace.values or [], strict=True)
        ], status

    passes_padding_to_host = mask is not None and has_callback(subtrace.jaxpr)
    if subtrace.scope.trace_info.effectful_kernels or passes_padding_to_host:
        results = map_sequentially(subtrace, batched, capacities, mask)
        stacks, status = drop_shared_lengths(*results)
    else:
        mapped = lambda slices: drop_shared_lengths(*subtrace(slices))
        for axis in reversed(range(ndim)):
            mapped = _map_axis(mapped, batched, axis, capacities[axis])
        stacks, status = mapped(batched)

    scope.merge_children(status.clear_unless(mask).reduce_batch(), subtrace.scope)
    if subtrace.values is None:
        assert subtrace.scope.error is not None
        raise subtrace.scope.error
    outputs = []
    for stack, value in zip(stacks, subtrace.values, strict=True):
        core_lengths = unify_item_lengths(scope, stack, [value], mask) or value.lengths
        outputs.append(Padded(stack.data, (*lengths, *core_lengths)))
    return outputs


def _get_core_value(x: Padded, ndim: int, data: Array | None) -> Padded:
    """Return `x` without its `ndim` batch axes: its slice `data`, or all of a shared `x`."""
    if data is not None:
        return x.wrap_rearranged(data, x.lengths[ndim:])
    core = x.wrap_rearranged(x.data.reshape(x.capacities[ndim:]), x.lengths[ndim:])
    if (exprs := get_symbolic_values(x)) is None:
        return core
    return replace(core, symbolic_values=exprs.reshape(core.capacities))


def _map_axis(
    function: CoreFunction, batched: Operands, axis: int, size: int
) -> CoreFunction:
    """Map `function` over a leading axis of `size`, which is `axis` of `batched`."""
    in_axes = {k: 0 if x.shape[axis] == size else None for k, x in batched.items()}
    mapped = jax.vmap(function, in_axes=(in_axes,), axis_size=size)
    return lambda slices: mapped(
        {k: data[0] if in_axes[k] is None else data for k, data in slices.items()}
    )
