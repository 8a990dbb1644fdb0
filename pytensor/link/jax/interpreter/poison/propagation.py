"""How each Op propagates the poison of its operands.

A poison array has the rank of its value, and along each axis either the same capacity or 1.
For an Op that is not named here, one poisoned element of an operand poisons all results.
"""

from collections.abc import Iterable, Sequence
from functools import reduce

import jax.numpy as jnp
import numpy as np

from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Apply
from pytensor.link.jax.core.padded import Array, Padded, Value, apply_mask, resize_array
from pytensor.link.jax.core.registry import get_rule_for_type
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.interpreter.poison.selects import get_scalar_op
from pytensor.scalar import basic as ps
from pytensor.tensor.basic import Alloc, Join, MakeVector
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import LogSoftmax, Softmax


#: An error code or 0 for each element, or None if no element can be poisoned.
type Poison = Array | None


def merge_poisons(poisons: Iterable[Poison]) -> Poison:
    """Return the elementwise maximum of `poisons`."""
    arrays = [poison for poison in poisons if poison is not None]
    return reduce(jnp.maximum, arrays) if arrays else None


def reduce_poisons(poisons: Iterable[Poison], ndim: int = 0) -> Poison:
    """Return the maximum code in `poisons`, as the poison of a whole value of rank `ndim`."""
    code = merge_poisons(p.max(initial=0) for p in poisons if p is not None)
    return None if code is None else code.reshape((1,) * ndim)


def make_broadcastable(array: Array, capacities: Sequence[int]) -> Array:
    """Resize `array` to `capacities`, except along its axes of length 1."""
    pairs = zip(array.shape, capacities, strict=True)
    return resize_array(array, [1 if n == 1 else capacity for n, capacity in pairs])


def mask_poison(poison: Array, mask: Array) -> Array:
    """Return `poison`, cleared where `mask` is false. Their capacities may differ."""
    shape = list(map(max, poison.shape, mask.shape))
    return apply_mask(
        make_broadcastable(poison, shape), make_broadcastable(mask, shape)
    )


def _broadcast_poison(poison: Poison, x: Padded) -> Padded:
    data = jnp.int32(0) if poison is None else poison
    return Padded(jnp.broadcast_to(data, x.capacities), x.lengths)


def _apply_rule(op_type: type, scope: Scope, node: Apply, *inputs: Value) -> Array:
    """Return the data that the rule of `op_type` computes for `node`, padded with 0."""
    rule = get_rule_for_type(op_type)
    assert rule is not None
    result = rule.function(scope, node, *inputs)
    return scope.fill(result[0] if isinstance(result, list) else result, 0)


def rearrange_poison(
    scope: Scope, node: Apply, inputs: Sequence[Value], poison: Array
) -> Array:
    """Apply `node`, which only rearranges the elements of ``inputs[0]``, to their `poison`."""
    codes = _broadcast_poison(poison, inputs[0])
    return _apply_rule(type(node.op), scope, node, codes, *inputs[1:])


def propagate_poison(
    scope: Scope,
    node: Apply,
    inputs: Sequence[Value],
    poisons: Sequence[Poison],
    output: Padded,
    is_zeroed: Sequence[bool],
) -> tuple[Poison, Padded]:
    """Return the poison of the single `output` of `node`, and the value to use for `output`.

    Parameters
    ----------
    poisons
        The poison of each of `inputs`.
    is_zeroed
        For each input, whether a 0 in it discards the other factors of a product.
    """
    op = node.op
    if isinstance(scalar_op := get_scalar_op(node), ps.ScalarOp):
        return _propagate_elemwise(scope, scalar_op, inputs, poisons, output, is_zeroed)
    poison: Poison = None
    if isinstance(op, Dot):
        poison = merge_poisons(
            _contract_poison(
                scope, p, 1 - k, inputs[1 - k] if is_zeroed[1 - k] else None
            )
            for k, p in enumerate(poisons)
            if p is not None
        )
    elif isinstance(op, Blockwise):
        ndim = op.batch_ndim(node)
        arrays = (p for p in poisons if p is not None)
        batches = (p.max(tuple(range(ndim, p.ndim)), initial=0) for p in arrays)
        batch_shape = output.capacities[:ndim]
        poison = merge_poisons(make_broadcastable(p, batch_shape) for p in batches)
        assert poison is not None
        poison = poison.reshape(poison.shape + (1,) * (output.ndim - ndim))
    elif isinstance(op, MakeVector):
        poison = jnp.stack([p.data for p in map(_broadcast_poison, poisons, inputs)])
    elif isinstance(op, Join):
        # The rule casts to the declared dtype, so the codes need a node of their own.
        int_node = op.make_node(*(v.type.clone(dtype="int32")() for v in node.inputs))
        codes = map(_broadcast_poison, poisons, inputs)
        poison = _apply_rule(Join, scope, int_node, *codes)
    elif poisons[0] is not None and merge_poisons(poisons[1:]) is None:
        poison = _propagate_first_operand(scope, node, inputs, poisons[0])
    if poison is None:
        return reduce_poisons(poisons, output.ndim), output
    return make_broadcastable(poison, output.capacities), output


def _propagate_first_operand(
    scope: Scope, node: Apply, inputs: Sequence[Value], poison: Array
) -> Poison:
    """Propagate the `poison` of ``inputs[0]``, or return None if `node` has no rule for it."""
    op = node.op
    if isinstance(op, DimShuffle):
        reduced = poison.max(op.drop, keepdims=True, initial=0)
        shape = [1 if axis == "x" else reduced.shape[axis] for axis in op.new_order]
        return reduced.transpose([*op.shuffle, *op.drop]).reshape(shape)
    if isinstance(op, CAReduce | Argmax):
        return poison.max(op.axis, initial=0)
    if isinstance(op, Softmax | LogSoftmax | CumOp) and op.axis is not None:
        return poison.max(op.axis, keepdims=True, initial=0)
    if isinstance(op, SpecifyShape | TypeCastingOp):
        return poison
    if isinstance(op, Alloc):
        return poison.reshape((1,) * (len(inputs) - 1 - poison.ndim) + poison.shape)
    if isinstance(op, Reshape):
        return rearrange_poison(scope, node, inputs, poison)
    return None


def _contract_poison(
    scope: Scope, poison: Array, axis: int, other: Padded | None
) -> Array:
    """Reduce a matrix's `poison` along `axis`, skipping indices at which `other` is all 0."""
    if other is not None:
        is_used = (scope.fill(other, 0) != 0).any(axis, keepdims=True).T
        poison = mask_poison(poison, is_used)
    return poison.max(axis, keepdims=True, initial=0)


def _propagate_elemwise(
    scope: Scope,
    op: ps.ScalarOp,
    inputs: Sequence[Padded],
    poisons: Sequence[Poison],
    output: Padded,
    is_zeroed: Sequence[bool],
) -> tuple[Poison, Padded]:
    """Implement `propagate_poison` for a node that applies the scalar `op`."""
    shape = output.capacities
    poisons = [None if p is None else make_broadcastable(p, shape) for p in poisons]

    def is_true(k: int) -> Array:
        return make_broadcastable(inputs[k].data, shape) != 0

    def has_defined_operand(indices: Iterable[int], value: bool) -> Array:
        """Return where an operand at one of `indices` has no poison and this truth `value`."""
        masks = (
            (is_true(k) == value) & (poisons[k] is None or poisons[k] == 0)
            for k in indices
        )
        return reduce(jnp.logical_or, masks)

    poison = merge_poisons(poisons)
    assert poison is not None
    factor_count = 1 if isinstance(op, ps.TrueDiv) else len(inputs)
    zeroed_factors = [k for k in range(factor_count) if is_zeroed[k]]
    if isinstance(op, ps.Second):
        return poisons[1], output
    if isinstance(op, ps.Switch):
        if_true, if_false = (np.int32(0) if p is None else p for p in poisons[1:])
        poison = jnp.where(is_true(0), if_true, if_false)
        if poisons[0] is not None:
            # A gradient that is 0 in both branches does not depend on the condition.
            is_zero = has_defined_operand([1], False) & has_defined_operand([2], False)
            is_used = ~(is_zero & any(is_zeroed[1:]))
            poison = jnp.maximum(poison, apply_mask(poisons[0], is_used))
    elif isinstance(op, ps.AND | ps.OR) and output.dtype == bool:
        short_circuits = has_defined_operand(range(len(inputs)), isinstance(op, ps.OR))
        poison = apply_mask(poison, ~short_circuits)
    elif isinstance(op, ps.Mul | ps.TrueDiv) and zeroed_factors:
        # The element that a clamped index read may not be finite, so force the 0.
        is_zero = has_defined_operand(zeroed_factors, False) & (poison != 0)
        poison = apply_mask(poison, ~is_zero)
        output = output.with_data(apply_mask(output.data, ~is_zero))
    else:
        return poison, output
    return apply_mask(poison, scope.mask(output)), output
