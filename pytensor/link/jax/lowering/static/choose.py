"""The rule for `Choose`, which upstream does not lower."""

import jax.numpy as jnp

from pytensor.bounds import less
from pytensor.graph.basic import Apply
from pytensor.link.jax.core.broadcasting import (
    apply_numpy_broadcast,
    infer_numpy_broadcast,
)
from pytensor.link.jax.core.padded import Padded, Value, resize_array
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.tensor.basic import Choose


@rule(Choose, always=True)
def lower_choose(scope: Scope, node: Apply, index: Padded, choices: Value) -> Padded:
    """Select from `choices`, a tensor or a typed list, with NumPy's checks and messages."""
    if isinstance(choices, Padded):
        count, (capacity, *item_capacities) = choices.lengths[0], choices.capacities
        stack = resize_array(choices.data, [max(capacity, 1), *item_capacities])
        items = [Padded(item, choices.lengths[1:]) for item in stack[:1]]
    else:
        items = choices.get_items(scope)
        count = len(items)
    scope.require(less(0, count), ValueError("0-length sequence."))

    shapes = " ".join(str(x.lengths) for x in (index, *items))
    error = ValueError(
        f"shape mismatch: objects cannot be broadcast to a single shape: {shapes}"
    )
    lengths, capacities = shape = infer_numpy_broadcast(scope, [index, *items])
    if isinstance(choices, Padded):
        n, new_axes = len(stack), (1,) * (len(lengths) + 1 - choices.ndim)
        stack = stack.reshape(n, *new_axes, *stack.shape[1:])
        expanded = Padded(stack, (n, *new_axes, *choices.lengths[1:]))
        stack_shape = (n, *lengths), (n, *capacities)
        stack = apply_numpy_broadcast(scope, expanded, stack_shape, error)
    else:
        arrays = [apply_numpy_broadcast(scope, x, shape, error) for x in items]
        stack = jnp.stack(jnp.broadcast_arrays(*arrays))

    indices = apply_numpy_broadcast(scope, index, shape, error)
    indices = jnp.broadcast_to(indices, capacities).astype(int)
    limit = scope.value(count)
    if node.op.mode == "raise":
        is_valid = Padded((indices >= 0) & (indices < limit), lengths)
        error = ValueError("invalid entry in choice array")
        scope.require(jnp.all(scope.fill(is_valid, True)), error)
    indices = indices % limit if node.op.mode == "wrap" else indices.clip(0, limit - 1)
    return Padded(jnp.take_along_axis(stack, indices[None], 0, mode="clip")[0], lengths)
