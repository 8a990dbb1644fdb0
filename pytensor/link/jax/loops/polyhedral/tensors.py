"""Symbolic tensors, which map indices to terms, and the checks on their shapes and indices."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pytensor.bounds import Size, Symbol, normalize_slice
from pytensor.bounds.expr import combine_linear
from pytensor.bounds.prover import IntegerProver, NotAffineError
from pytensor.graph.basic import Apply
from pytensor.link.jax.loops.polyhedral import statements as ir
from pytensor.link.jax.loops.polyhedral.printing import format_access
from pytensor.link.jax.lowering.rules.integer_ops import get_transfer_function
from pytensor.scalar import basic as ps
from pytensor.tensor.subtensor import indices_from_subtensor


_INT64 = np.dtype("int64")

type IndexMap = Callable[[ir.Indices], ir.Indices]


@dataclass(eq=False)
class SymbolicTensor:
    """A tensor whose element at `indices` is the term ``get_element(indices)``."""

    shape: ir.Indices
    dtype: str
    get_element: Callable[[ir.Indices], ir.Term]

    def __post_init__(self) -> None:
        self.get_element = cache(self.get_element)

    def map_indices(self, shape: ir.Indices, to_source: IndexMap) -> "SymbolicTensor":
        """Return the tensor of `shape` whose element `k` is ``self[to_source(k)]``."""
        get_element = self.get_element
        return SymbolicTensor(shape, self.dtype, lambda k: get_element(to_source(k)))

    def get_row(self, row: ir.Indices) -> "SymbolicTensor":
        """Return ``self[*row]``."""
        shape = self.shape[len(row) :]
        return self.map_indices(shape, lambda k: row + k) if row else self


def make_full(shape: ir.Indices, term: ir.Term) -> SymbolicTensor:
    return SymbolicTensor(shape, term.dtype, lambda _: term)


def make_progression(
    shape: ir.Indices, dtype: str, start: Size, step: int
) -> SymbolicTensor:
    """Return the vector of integers ``start + step * k``, or the scalar `start`."""
    get_element = lambda k: ir.Integer(dtype, start + combine_linear([(step, sum(k))]))
    return SymbolicTensor(shape, dtype, get_element)


def cast_term(term: ir.Term, dtype: str) -> ir.Term:
    if term.dtype == dtype:
        return term
    return ir.Map(dtype, ps.Cast(ps.get_scalar_type(dtype)), (term,))


class AffineIndex(NamedTuple):
    """A basic index that selects an array of `shape`. A step of 0 denotes an integer index."""

    starts: ir.Indices
    steps: tuple[int, ...]
    shape: ir.Indices

    def to_source(self, indices: ir.Indices) -> ir.Indices:
        """Map `indices` into the selection to indices into the source array."""
        remaining = iter(indices)
        return tuple(
            combine_linear([(1, start), (step, next(remaining))]) if step else start
            for start, step in zip(self.starts, self.steps, strict=True)
        )


class IterationDomain:
    """Checks shapes and indices at all points of `constraints`, or raises `Unsupported`."""

    def __init__(self, constraints: ir.Constraints):
        self.constraints, self.prover = constraints, IntegerProver(constraints)

    def add_dimension(self, k: Symbol, length: Size) -> "IterationDomain":
        """Return the domain that also has ``0 <= k < length``."""
        return IterationDomain(self.constraints + ir.make_range_domain(k, length))

    def require_order(self, subject: str, *values: Size) -> None:
        """Require `values` to be nondecreasing. The rejection names them as `subject`."""
        if not self.prover.is_nonnegative(*(b - a for a, b in pairwise(values))):
            relation = " <= ".join(map(str, values))
            raise ir.Unsupported(f"cannot prove {relation} for {subject}")

    def require_equal(self, a: Size, b: Size) -> None:
        if not self.prover.is_equal(a, b):
            raise ir.Unsupported(f"cannot prove that the lengths {a} and {b} are equal")

    def require_index(self, index: Size, size: Size) -> None:
        if not self.prover.is_nonnegative(index, size - 1 - index):
            raise ir.Unsupported(f"index {index} may be out of bounds for size {size}")

    def require_affine(self, value: Size) -> Size:
        """Return `value` with each minimum, comparison and select replaced by its outcome."""
        try:
            return self.prover.simplify_to_affine(value)
        except NotAffineError as error:
            raise ir.Unsupported(f"in an index or length, {error}") from None

    def get_integer(self, x: SymbolicTensor, *indices: Size) -> Size:
        """Return ``x[*indices]`` as an affine expression."""
        return self._convert_term(x.get_element(indices))

    def _convert_term(self, term: ir.Term) -> Size:
        if isinstance(term, ir.Integer):
            return term.value
        # The length of a descending range is computed in floating point.
        if isinstance(term, ir.Map) and term.dtype in ("int64", "float64"):
            values = [*map(self._convert_term, term.arguments)]
            if isinstance(term.op, ps.Ceil | ps.Floor):
                return values[0]
            dtypes = [_INT64] * len(values)
            if transfer := get_transfer_function(term.op, dtypes, _INT64):
                value = self.require_affine(transfer(*values))
                self.require_order("an index", -ir.MAX_EXTENT, value, ir.MAX_EXTENT)
                return value
        loads = (format_access(load) for load, _ in ir.iter_loads(term))
        source = next(loads, f"a non-affine {term.dtype} value")
        raise ir.Unsupported(f"an index, length or condition depends on {source}")

    def resolve_slice(
        self, size: Size, *bounds: SymbolicTensor | None
    ) -> tuple[Size, int, Size]:
        """Return the start, step and length of ``slice(*bounds)`` on an axis of `size`."""
        start, stop, step = (self.get_integer(x) if x else None for x in bounds)
        if not isinstance(step := 1 if step is None else step, int) or step == 0:
            raise ir.Unsupported(f"the slice step {step} is not a nonzero constant")
        first, _, length = normalize_slice(size, start, stop, step)
        return self.require_affine(first), step, self.require_affine(length)

    def resolve_index(
        self, x: SymbolicTensor, node: Apply, inputs: Sequence[Any]
    ) -> AffineIndex:
        """Return the basic index into `x` of `node`, whose index operands are `inputs`."""
        items: Iterator[Any] = iter(indices_from_subtensor(inputs, node.op.idx_list))
        starts, steps, shape = [], [], []
        for size in x.shape:
            if isinstance(item := next(items, slice(None)), slice):
                bounds = item.start, item.stop, item.step
                start, step, length = self.resolve_slice(size, *bounds)
                shape.append(length)
            else:
                start, step = self.get_integer(item), 0
                is_nonnegative = self.prover.is_nonnegative
                if is_nonnegative(-1 - start) and not is_nonnegative(start):
                    start += size
                self.require_index(start, size)
            starts.append(start)
            steps.append(step)
        return AffineIndex(tuple(starts), tuple(steps), tuple(shape))

    def broadcast_tensor(self, x: SymbolicTensor, shape: ir.Indices) -> SymbolicTensor:
        """Return `x`, broadcast to `shape` along its missing axes and those of length 1."""
        if (missing := len(shape) - len(x.shape)) < 0:
            raise ir.Unsupported(f"cannot broadcast the shape {x.shape} to {shape}")
        for length, expected in zip(x.shape, shape[missing:], strict=True):
            if length != 1:
                self.require_equal(length, expected)

        def to_source(indices: ir.Indices) -> ir.Indices:
            pairs = zip(indices[missing:], x.shape, strict=True)
            return tuple(0 if n == 1 else k for k, n in pairs)

        return x.map_indices(shape, to_source)
