"""The semantics of each Op that needs no statement, as a function on symbolic tensors."""

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce

import numpy as np

from pytensor.bounds.expr import combine_linear
from pytensor.bounds.polyhedra import substitute_atoms
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph.basic import Apply
from pytensor.link.jax.loops.polyhedral import contractions, tensors
from pytensor.link.jax.loops.polyhedral import statements as ir
from pytensor.link.jax.loops.polyhedral.tensors import IterationDomain, SymbolicTensor
from pytensor.link.jax.lowering.accumulation import get_required_accumulator
from pytensor.link.jax.lowering.rules.integer_ops import get_transfer_function
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import basic as ps
from pytensor.tensor import basic as ptb
from pytensor.tensor.accumulator import DEFAULT_WIDE_ACCUMULATORS, AccumulatorCast
from pytensor.tensor.dynamic_subtensor import DynamicSubtensor, SliceLength
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot, ProdWithoutZeros
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor
from pytensor.tensor.totality import is_total


_IDENTITY_OPS = DeepCopyOp, TypeCastingOp, ptb.ScalarFromTensor, ptb.TensorFromScalar


def lift_op(
    domain: IterationDomain, node: Apply, *inputs: SymbolicTensor
) -> SymbolicTensor:
    """Return the only output of `node`, after checking its `inputs` throughout `domain`.

    An input is None where `node` has `NoneConst`.
    """
    match op := node.op:
        case _ if isinstance(op, _IDENTITY_OPS):
            return inputs[0]
        case CheckAndRaise():
            for condition in inputs[1:]:
                domain.require_order("an assertion", 1, domain.get_integer(condition))
            return inputs[0]
        case SpecifyShape():
            for length, expected in zip(inputs[0].shape, inputs[1:], strict=True):
                if expected is not None:
                    domain.require_equal(length, domain.get_integer(expected))
            return inputs[0]
        case Shape():
            lengths = [ir.Integer("int64", n) for n in inputs[0].shape]
            return _make_vector(lengths, "int64")
        case Shape_i():
            return tensors.make_full((), ir.Integer("int64", inputs[0].shape[op.i]))
        case ptb.MakeVector():
            items = [tensors.cast_term(x.get_element(()), op.dtype) for x in inputs]
            return _make_vector(items, op.dtype)
        case SliceLength():
            length = domain.resolve_slice(domain.get_integer(inputs[0]), *inputs[1:])[2]
            return tensors.make_full((), ir.Integer("int64", length))
        case ptb.ARange():
            start, stop, step = map(domain.get_integer, inputs)
            if op.dtype != "int64" or not isinstance(step, int) or abs(step) != 1:
                raise ir.Unsupported(f"a range of {op.dtype} has the step {step}")
            length = combine_linear([(step, stop - start)])
            domain.require_order("a length", 0, length, ir.MAX_EXTENT)
            return tensors.make_progression((length,), "int64", start, step)
        case ptb.Alloc():
            return _lift_alloc(domain, node.inputs[0].type.broadcastable, *inputs)
        case ptb.AllocEmpty():
            zero = tensors.make_full((), ir.Number(op.dtype, 0))
            return _lift_alloc(domain, (), zero, *inputs)
        case Subtensor() | DynamicSubtensor():
            index = domain.resolve_index(inputs[0], node, inputs[1:])
            return inputs[0].map_indices(index.shape, index.to_source)
        case AdvancedSubtensor() if op.idx_list == (0,):
            return _lift_take(domain, *inputs)
        case DimShuffle():
            for axis in op.drop:
                domain.require_equal(inputs[0].shape[axis], 1)
            return _lift_dimshuffle(op, *inputs)
        case Elemwise() | ps.ScalarOp():
            return _lift_elemwise(domain, node, *inputs)
        case CAReduce():
            return _lift_reduction(domain, node, *inputs)
        case Dot():
            if (dtype := node.outputs[0].type.dtype) == "bool":
                raise ir.Unsupported("a product of dtype bool is not supported")
            domain.require_equal(inputs[0].shape[1], inputs[1].shape[0])
            return _lift_dot(dtype, *inputs)
    raise ir.Unsupported("this Op cannot be expressed as affine statements")


def _make_vector(items: Sequence[ir.Term], dtype: str) -> SymbolicTensor:
    def get_element(indices: ir.Indices) -> ir.Term:
        if not isinstance(k := indices[0], int):
            raise ir.Unsupported(f"a stack of scalars has the non-constant index {k}")
        return items[k]

    return SymbolicTensor((len(items),), dtype, get_element)


def _lift_alloc(
    domain: IterationDomain, broadcastable: Sequence[bool], *inputs: SymbolicTensor
) -> SymbolicTensor:
    """Broadcast ``inputs[0]`` to the shape ``inputs[1:]``, along `broadcastable` axes only."""
    x, shape = inputs[0], tuple(map(domain.get_integer, inputs[1:]))
    for axis in range(-len(broadcastable), 0):
        if not broadcastable[axis]:
            domain.require_equal(x.shape[axis], shape[axis])
    for size in shape:
        domain.require_order("a length", 0, size, ir.MAX_EXTENT)
    return domain.broadcast_tensor(x, shape)


def _lift_take(
    domain: IterationDomain, x: SymbolicTensor, indices: SymbolicTensor
) -> SymbolicTensor:
    """Return ``x[indices]``, for a vector of affine, nonnegative `indices`."""
    if len(indices.shape) != 1 or indices.dtype == "bool":
        raise ir.Unsupported(f"the index is {indices.dtype} of shape {indices.shape}")
    i = ir.make_dimension("k")
    inner = domain.add_dimension(i, indices.shape[0])
    index = inner.get_integer(indices, i.as_expr())
    inner.require_index(index, x.shape[0])
    shape = indices.shape + x.shape[1:]
    return x.map_indices(shape, lambda k: (substitute_atoms(index, {i: k[0]}), *k[1:]))


def _lift_dimshuffle(op: DimShuffle, x: SymbolicTensor) -> SymbolicTensor:
    def to_source(indices: ir.Indices) -> ir.Indices:
        by_axis = dict(zip(op.new_order, indices, strict=True))
        return tuple(by_axis.get(axis, 0) for axis in range(len(x.shape)))

    shape = tuple(1 if axis == "x" else x.shape[axis] for axis in op.new_order)
    return x.map_indices(shape, to_source)


def _lift_elemwise(
    domain: IterationDomain, node: Apply, *inputs: SymbolicTensor
) -> SymbolicTensor:
    """Apply a scalar Op to each element. Integers remain affine expressions if possible."""
    op, dtype = getattr(node.op, "scalar_op", node.op), node.outputs[0].type.dtype
    if not is_total(node):
        raise ir.Unsupported("this Op is not total, so it must not see masked elements")
    patterns = [getattr(v.type, "broadcastable", ()) for v in node.inputs]
    shape: ir.Indices = ()
    for axis in range(len(inputs[0].shape)):
        lengths = [x.shape[axis] for x, p in zip(inputs, patterns) if not p[axis]]
        for length in lengths[1:]:
            domain.require_equal(lengths[0], length)
        shape += (lengths[0] if lengths else 1,)
    operands = [domain.broadcast_tensor(x, shape) for x in inputs]
    input_dtypes = [np.dtype(x.dtype) for x in inputs]
    transfer = get_transfer_function(op, input_dtypes, np.dtype(dtype))
    # With its promotion explicit, a product of mixed dtypes can become a contraction.
    promoted = [x for x in input_dtypes if x != dtype]
    is_float_product = isinstance(op, ps.Mul) and dtype.startswith("float")
    casts = is_float_product and len(promoted) == 1 and np.can_cast(promoted[0], dtype)

    def get_element(indices: ir.Indices) -> ir.Term:
        terms = tuple(x.get_element(indices) for x in operands)
        if casts:
            terms = tuple(tensors.cast_term(x, dtype) for x in terms)
        values = [term.value for term in terms if isinstance(term, ir.Integer)]
        if transfer is not None and len(values) == len(terms):
            with suppress(ir.Unsupported):
                return ir.Integer(dtype, domain.require_affine(transfer(*values)))
        return ir.Map(dtype, op, terms)

    return SymbolicTensor(shape, dtype, get_element)


def _lift_reduction(
    domain: IterationDomain, node: Apply, x: SymbolicTensor
) -> SymbolicTensor:
    """``x.sum(0)[j]  ->  reduce(add, x[k, j] for k)``"""
    op, dtype, ndim = node.op.scalar_op, node.outputs[0].type.dtype, len(x.shape)
    accumulator = str(get_required_accumulator(node) or dtype)
    is_extremum = isinstance(op, ps.Maximum | ps.Minimum)
    is_supported = (is_extremum or isinstance(op, ps.Add | ps.Mul)) and is_total(node)
    if not is_supported or isinstance(node.op, ProdWithoutZeros) or dtype == "bool":
        raise ir.Unsupported(f"a reduction by {op} to {dtype} is not supported")
    if not np.can_cast(x.dtype, accumulator):
        raise ir.Unsupported(f"the accumulator narrows {x.dtype} to {accumulator}")

    def get_operand(indices: ir.Indices) -> ir.Term:
        term = x.get_element(indices)
        if DEFAULT_WIDE_ACCUMULATORS.get(x.dtype) != accumulator:
            return tensors.cast_term(term, accumulator)
        widen = AccumulatorCast(ps.get_scalar_type(accumulator))
        return ir.Map(accumulator, widen, (term,))

    axes = range(ndim) if node.op.axis is None else node.op.axis
    axes = sorted(k % ndim for k in axes)
    for axis in axes if is_extremum else ():
        domain.require_order("the length of the reduced axis", 1, x.shape[axis])
    if isinstance(node.inputs[0].owner_op, ptb.MakeVector) and axes and x.shape[0]:
        items = (get_operand((k,)) for k in range(len(node.inputs[0].owner.inputs)))
        total = reduce(lambda a, b: ir.Map(accumulator, op, (a, b)), items)
        return tensors.make_full((), tensors.cast_term(total, dtype))
    if isinstance(op, ps.Add) and accumulator == "float32":
        op = contractions.PAIRWISE_ADD

    def get_element(indices: ir.Indices) -> ir.Term:
        # An axis of length 1 is in no operand's indices, which would prevent a contraction.
        reduced = {k: ir.make_dimension(f"k{k}") for k in axes if x.shape[k] != 1}
        summed, kept = {k: axis.as_expr() for k, axis in reduced.items()}, iter(indices)
        full = (summed.get(k, 0) if k in axes else next(kept) for k in range(ndim))
        term = get_operand(tuple(full))
        for k in reversed(reduced):
            constraints = ir.make_range_domain(reduced[k], x.shape[k])
            term = ir.Reduce(accumulator, op, reduced[k], constraints, term)
        return tensors.cast_term(term, dtype)

    shape = tuple(n for k, n in enumerate(x.shape) if k not in axes)
    return SymbolicTensor(shape, dtype, get_element)


def _lift_dot(dtype: str, a: SymbolicTensor, b: SymbolicTensor) -> SymbolicTensor:
    def get_element(indices: ir.Indices) -> ir.Term:
        (i, j), k = indices, ir.make_dimension("k")
        terms = a.get_element((i, k.as_expr())), b.get_element((k.as_expr(), j))
        factors = tuple(tensors.cast_term(x, dtype) for x in terms)
        product = ir.Map(dtype, ps.mul, factors)
        constraints = ir.make_range_domain(k, a.shape[1])
        return ir.Reduce(dtype, ps.add, k, constraints, product, is_dot=True)

    return SymbolicTensor((a.shape[0], b.shape[1]), dtype, get_element)
