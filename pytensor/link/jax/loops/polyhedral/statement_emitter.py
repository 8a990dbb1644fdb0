"""The graph that computes one vectorized statement."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import pytensor.tensor as pt
from pytensor.bounds import Size, Symbol, polyhedra
from pytensor.bounds.polyhedra import get_coefficient, substitute_atoms
from pytensor.link.jax.core.speculation import Site
from pytensor.link.jax.loops.polyhedral import contractions, ops, printing
from pytensor.link.jax.loops.polyhedral import statements as ir
from pytensor.link.jax.loops.polyhedral.contractions import FactorGroup, Reduction
from pytensor.link.jax.loops.polyhedral.graph_builder import GraphBuilder
from pytensor.link.jax.loops.polyhedral.vectorization import VectorizedStatement
from pytensor.link.jax.lowering.rules.reductions import get_extreme_value
from pytensor.scalar import basic as ps
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot, Max, Min, Prod, Sum
from pytensor.tensor.rewriting.dynamic_subtensor import dynamic_subtensor
from pytensor.tensor.variable import TensorVariable


class LabeledTensor(NamedTuple):
    """A tensor, with the symbol that labels each of its axes."""

    tensor: TensorVariable
    axes: tuple[Symbol, ...] = ()

    def align_axes(self, axes: Sequence[Symbol | None]) -> TensorVariable:
        """Return `tensor` transposed to `axes`, with a broadcast axis for each that it lacks."""
        if tuple(axes) == self.axes:
            return self.tensor
        order = [self.axes.index(axis) if axis in self.axes else "x" for axis in axes]
        return self.tensor.dimshuffle(order)

    def cast_to(self, dtype: str) -> "LabeledTensor":
        return LabeledTensor(self.tensor.astype(dtype), self.axes)


def _make_scalar(value: ArrayLike, dtype: str) -> LabeledTensor:
    return LabeledTensor(pt.constant(np.array(value, dtype)))


def _make_identity(op: Any, dtype: str) -> LabeledTensor:
    """Return the identity element of a reduction by `op`."""
    if isinstance(op, ps.Maximum | ps.Minimum):
        value = get_extreme_value(np.dtype(dtype), greatest=isinstance(op, ps.Minimum))
        return _make_scalar(value, dtype)
    return _make_scalar(op.identity, dtype)


@dataclass
class StatementEmitter:
    """Builds the graph of `step` from the variables of `builder`.

    Parameters
    ----------
    site
        The site of speculative contractions, or None to forbid them.
    may_differentiate
        Whether `jax.grad` may be applied, so that masked elements must not yield a NaN.
    """

    step: VectorizedStatement
    builder: GraphBuilder
    site: Site | None
    may_differentiate: bool

    def __post_init__(self) -> None:
        self._emit_term, statement = cache(self._build_term), self.step.statement
        self._reduction_domains = dict(ir.iter_subterms(statement.term))
        stored = (axis for k in statement.indices for axis in self._list_axes(k))
        self._axis_order = dict.fromkeys([*stored, *self.step.bounds])

    def _apply_elemwise(
        self, function: Callable[..., Any], *operands: LabeledTensor
    ) -> LabeledTensor:
        """Apply the elementwise `function`, if possible without transposing the largest operand."""
        axes = max((x.axes for x in operands), key=len)
        all_axes = {axis for x in operands for axis in x.axes}
        if len(axes) < len(all_axes):
            axes = tuple(axis for axis in self._axis_order if axis in all_axes)
        return LabeledTensor(function(*(x.align_axes(axes) for x in operands)), axes)

    def _combine_operands(
        self, op: Elemwise, *operands: LabeledTensor
    ) -> LabeledTensor:
        return reduce(lambda a, b: self._apply_elemwise(op, a, b), operands)

    def _list_axes(self, size: Size) -> list[Symbol]:
        return [axis for axis in self.step.bounds if get_coefficient(size, axis)]

    def _get_offset(self, size: Size) -> Size:
        """Return the value of `size` where all of its axes are 0."""
        return substitute_atoms(size, dict.fromkeys(self._list_axes(size), 0))

    def _emit_arange(self, axis: Symbol, scale: int = 1) -> LabeledTensor:
        start, stop = self.builder.emit_range(self.step.bounds[axis], self.step.context)
        x = pt.arange(start, stop, dtype="int64")
        return LabeledTensor(x if scale == 1 else np.int64(scale) * x, (axis,))

    def _emit_affine(self, size: Size) -> LabeledTensor:
        axes, offset = self._list_axes(size), self._get_offset(size)
        terms = [LabeledTensor(self.builder.emit_integer(offset))]
        terms *= not axes or offset != 0
        terms += [self._emit_arange(axis, get_coefficient(size, axis)) for axis in axes]
        return self._combine_operands(pt.add, *terms)

    def _emit_constraint(self, size: Size) -> LabeledTensor:
        """``i - j >= 0  ->  i >= j``, so that only the comparison has both axes."""
        left = substitute_atoms(size, dict.fromkeys(self._list_axes(size)[-1:], 0))
        sides, limit = (left, left - size), np.iinfo("int32").max
        fits_int32 = (c for side in sides for c in (limit - side, limit + side))
        dtype = "int32" if self.step.is_nonnegative(*fits_int32) else "int64"
        compare = lambda a, b: a.astype(dtype) >= b.astype(dtype)
        return self._apply_elemwise(compare, *map(self._emit_affine, sides))

    def _apply_masks(
        self, masks: Iterable[Size], x: LabeledTensor, fill_value: LabeledTensor
    ) -> LabeledTensor:
        """Return `x` where all `masks` are ``>= 0``, and `fill_value` elsewhere."""
        if not (conditions := [*map(self._emit_constraint, masks)]):
            return x
        mask = self._combine_operands(pt.and_, *conditions)
        # `x` comes first, since the first of the largest operands sets the order of the axes.
        select = lambda x, condition, y: pt.switch(condition, x, y)
        return self._apply_elemwise(select, x, mask, fill_value)

    def _emit_index(
        self, access: ir.BufferAccess
    ) -> tuple[tuple[slice | TensorVariable, ...], tuple[Symbol, ...]]:
        """Return the NumPy index for `access`, and the axes of what it selects."""
        step, builder, sliced = self.step, self.builder, []
        items: dict[int, slice | TensorVariable] = {}
        arrays: dict[int, LabeledTensor] = {}
        for k, may_slice in enumerate(step.find_sliceable(access.indices)):
            index, last = access.indices[k], access.buffer.shape[k] - 1
            axes = self._list_axes(index)
            is_in_range = step.is_nonnegative(index, last - index)
            stride = get_coefficient(index, axes[0]) if axes else 0
            if may_slice and is_in_range and stride > 0:
                bounds, offset = step.bounds[axes[0]], self._get_offset(index)
                ends = builder.emit_range(bounds, step.context, offset, stride)
                slice_step = None if stride == 1 else builder.emit_integer(stride)
                items[k] = slice(*ends, slice_step)
                sliced.append(axes[0])
                continue
            x = arrays[k] = self._emit_affine(index)
            if not is_in_range:
                if not step.is_nonnegative(last):
                    raise ir.Unsupported(f"{access.buffer.name} may be empty")
                clipped = pt.clip(x.tensor, 0, builder.emit_integer(last))
                arrays[k] = LabeledTensor(clipped, x.axes)

        gathered = tuple(dict.fromkeys(a for x in arrays.values() for a in x.axes))
        for k, x in arrays.items():
            items[k] = x.align_axes(gathered if x.axes else ())
        # As in NumPy, the axes of adjacent array indices stay in position. Others go first.
        k = min(arrays) if gathered and max(arrays) - min(arrays) < len(arrays) else 0
        result_axes = (*sliced[:k], *gathered, *sliced[k:])
        return tuple(items[i] for i in sorted(items)), result_axes

    def _emit_load(self, access: ir.BufferAccess, level: int | None) -> LabeledTensor:
        key = access.buffer if level is None else (access.buffer, level)
        tensor = self.builder.get_value(key)
        index, axes = self._emit_index(access)
        if any(not isinstance(k, slice) and k.ndim for k in index):
            return LabeledTensor(tensor[index], axes)
        view: Any = dynamic_subtensor(tensor, index) if index else tensor
        return LabeledTensor(view, axes)

    def _build_term(self, x: ir.Term) -> LabeledTensor:
        """Return the value of `x` at all points of the bounding box of its axes."""
        match x:
            case ir.Number():
                return _make_scalar(x.value, x.dtype)
            case ir.Integer():
                return self._emit_affine(x.value).cast_to(x.dtype)
            case ir.Load():
                return self._emit_load(x, x.level)
            case ir.Reduce():
                return self._emit_reduction(Reduction.from_term(self.step, x))
        assert isinstance(x, ir.Map)
        operands = [self._emit_argument(x, argument) for argument in x.arguments]
        return self._apply_elemwise(Elemwise(x.op), *operands).cast_to(x.dtype)

    def _emit_argument(self, x: ir.Map, argument: ir.Term) -> LabeledTensor:
        """Return `argument`. Under `jax.grad`, it is 1 outside the domain of `x`."""
        value, step, dtype = self._emit_term(argument), self.step, argument.dtype
        if not (self.may_differentiate and dtype.startswith(("float", "complex"))):
            return value
        domain = step.statement.domain + self._reduction_domains[x]
        symbols = {*step.filter_axes(x.symbols), *step.context.typical_values}
        implied = polyhedra.project_constraints(step.context.domain + domain, symbols)
        masks = step.find_masks(implied or ())
        return self._apply_masks(masks, value, _make_scalar(1, dtype))

    def _emit_reduction(self, reduction: Reduction) -> LabeledTensor:
        """Return `reduction` as a contraction if possible, and otherwise as a masked reduction."""
        contraction = reduction.match_contraction(may_speculate=self.site is not None)
        if contraction and not reduction.loses_accuracy(contraction):
            result = self._emit_contraction(contraction, reduction)
            if self.site and reduction.is_speculative(contraction):
                return self._apply_elemwise(ops.ExpectFinite(self.site), result)
            return result
        op, axes, dtype = reduction.op, reduction.axes, reduction.body.dtype
        x = self._emit_term(reduction.body)
        x = self._apply_masks(reduction.masks, x, _make_identity(op, dtype))
        for axis in axes:
            if axis not in x.axes:
                broadcast = lambda x, indices: pt.second(indices, x)
                x = self._apply_elemwise(broadcast, x, self._emit_arange(axis))
        numbers = tuple(map(x.axes.index, axes))
        if isinstance(op, ps.Maximum | ps.Minimum):
            extremum = Max if isinstance(op, ps.Maximum) else Min
            total: Any = extremum(numbers, initial=True)
        else:
            total = (Sum if isinstance(op, ps.Add) else Prod)(numbers, dtype=dtype)
        return LabeledTensor(total(x.tensor), tuple(a for a in x.axes if a not in axes))

    def _emit_operand(self, operand: FactorGroup, dtype: str) -> LabeledTensor:
        factors = map(self._emit_term, operand.factors)
        x = self._combine_operands(pt.mul, *factors).cast_to(dtype)
        return self._apply_masks(operand.masks, x, _make_scalar(0, dtype))

    def _emit_contraction(
        self, x: contractions.Contraction | ir.Term, reduction: Reduction
    ) -> LabeledTensor:
        """Return `x`, with a `Dot` for each product with a vector and a `Contract` for others."""
        if isinstance(x, ir.Term):
            return self._emit_term(x)
        dtype, summed = reduction.body.dtype, reduction.axes
        if isinstance(x, contractions.Epilogue):
            parts = (self._emit_contraction(part, reduction) for part in x.parts)
            return self._apply_elemwise(Elemwise(x.op), *parts).cast_to(dtype)
        a, b = (self._emit_operand(operand, dtype) for operand in x)
        if len(b.axes) > len(a.axes) and b.axes[0] not in summed:
            a, b = b, a
        rows, columns = ([k for k in y.axes if k not in summed] for y in (a, b))
        axes = tuple(dict.fromkeys(rows + columns))
        if len(summed) > 1 or len(rows) + len(columns) > 1:
            get_label = (axes + summed).index
            labels = (tuple(map(get_label, y)) for y in (a.axes, b.axes, axes))
            product: Any = ops.Contract(*labels)(a.tensor, b.tensor)
            return LabeledTensor(product, axes)
        # The rule for `Dot` avoids copying a large operand in each iteration of a loop.
        left = a.align_axes([rows[0] if rows else None, *summed])
        product = Dot()(left, b.align_axes([*summed, columns[0] if columns else None]))
        kept = [k for k, free in enumerate((rows, columns)) if free]
        return LabeledTensor(product.dimshuffle(kept), axes)

    def emit_store(self) -> TensorVariable:
        """Return the value of the statement's buffer after the statement has run."""
        step, statement = self.step, self.step.statement
        op, term, dtype = statement.op, statement.term, statement.buffer.dtype
        old = self.builder.get_value(statement.buffer)
        target = printing.format_access(statement)
        reduction, masks = contractions.split_reduction(step)
        stored = step.find_axes(*statement.indices)
        if reduction is None and len(stored) < len(step.axes):
            raise ir.Unsupported(f"several iterations store to {target}")
        value = self._emit_reduction(reduction) if reduction else self._emit_term(term)

        if is_increment := isinstance(op, ps.Add):
            value = self._apply_masks(masks, value, _make_scalar(0, dtype))
        elif op or masks:
            if not self._is_injective(stored):
                raise ir.Unsupported(f"masked stores to {target} may collide")
            previous = self._emit_load(statement, level=None)
            value = self._apply_elemwise(Elemwise(op), previous, value) if op else value
            value = self._apply_masks(masks, value, previous)
        index, axes = self._emit_index(statement)
        if not index:
            return old + value.tensor if is_increment else value.tensor
        update = value.align_axes(axes)
        return pt.inc_subtensor(old[index], update, set_instead_of_inc=not is_increment)

    def _is_injective(self, axes: frozenset[Symbol]) -> bool:
        """Return whether each point of the bounding box of `axes` stores to its own element."""
        step, indices = self.step, self.step.statement.indices
        matrix = [[get_coefficient(index, axis) for axis in axes] for index in indices]
        pairs = zip(indices, step.statement.buffer.shape, strict=True)
        in_range = [c for k, n in pairs if step.find_axes(k) for c in (k, n - 1 - k)]
        rank = np.linalg.matrix_rank(matrix) if axes else 0
        return rank == len(axes) and all(map(step.is_nonnegative, in_range))
