"""Contraction: a sum of products becomes a matrix product.

It is legal if the factors split into two operands that both have every summed axis::

    for k in range(m):
        C[i, j] += alpha * A[i, k] * B[k, j]    ->    C += (alpha * A) @ B

A mask on a summed axis may put zeros into only one operand, and a factor with no summed axis
may be hoisted out of an empty sum. Either is wrong if a value is not finite, so such a
contraction is *speculative*, and needs a runtime that can rerun the nest.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from pytensor.bounds import Size, Symbol
from pytensor.link.jax.cost_model import polyhedral as thresholds
from pytensor.link.jax.loops.polyhedral.statements import Map, Reduce, Term
from pytensor.link.jax.loops.polyhedral.vectorization import VectorizedStatement
from pytensor.scalar import basic as ps
from pytensor.tensor.accumulator import MAX_SEQUENTIAL_PRODUCT


class PairwiseAdd(ps.Add):
    """The Op of a float32 `Reduce` that comes from a `sum`, which NumPy computes pairwise."""


PAIRWISE_ADD = PairwiseAdd()


class FactorGroup(NamedTuple):
    """The product of `factors` over `axes`, or zero where one of `masks` is negative."""

    factors: tuple[Term, ...]
    masks: tuple[Size, ...]
    axes: frozenset[Symbol]


class Product(NamedTuple):
    """The product of two operands, summed over the axes of a `Reduction`."""

    left: FactorGroup
    right: FactorGroup

    @property
    def is_matrix_product(self) -> bool:
        left, right = self.left.axes, self.right.axes
        return bool(left - right and right - left)


class Epilogue(NamedTuple):
    """`op`, applied to `parts`, which are contractions or terms with no summed axis."""

    op: ps.ScalarOp
    parts: tuple["Contraction | Term", ...]


type Contraction = Product | Epilogue


@dataclass
class Reduction:
    """In `step`, the reduction by `op` of `body` over `axes`, where all `masks` are ``>= 0``."""

    step: VectorizedStatement
    op: ps.ScalarOp
    axes: tuple[Symbol, ...]
    masks: tuple[Size, ...]
    body: Term

    @classmethod
    def from_term(cls, step: VectorizedStatement, term: Reduce) -> "Reduction":
        return cls(
            step, term.op, (term.axis,), term.domain, term.body
        ).merge_nested_reductions()

    def merge_nested_reductions(self) -> "Reduction":
        """Merge directly nested reductions by the same Op, and drop redundant masks."""
        op, axes, domain, body = self.op, self.axes, self.masks, self.body
        while isinstance(body, Reduce) and body.op == op:
            # A `Dot` stays a matrix product only if both operands have the outer axes too.
            operands = [x for x in _list_factors(body.body) if body.axis in x.symbols]
            if body.is_dot and not all(x.symbols.issuperset(axes) for x in operands):
                break
            axes, domain, body = (*axes, body.axis), domain + body.domain, body.body
        return Reduction(self.step, op, axes, tuple(self.step.find_masks(domain)), body)

    def match_contraction(self, may_speculate: bool) -> Contraction | None:
        """Return an equivalent contraction, which is speculative only if `may_speculate`."""
        if isinstance(self.op, ps.Add) and self.body.dtype.startswith("float"):
            contraction = self._match_term(self.body)
            if contraction and (may_speculate or not self.is_speculative(contraction)):
                return contraction
        return None

    def loses_accuracy(self, contraction: Contraction) -> bool:
        """Return whether `contraction` turns a long float32 `sum` into a product with a vector.

        A matrix product adds in blocks, so its rounding error hardly grows with the length.
        """
        if not isinstance(self.op, PairwiseAdd) or _is_all_matrix_products(contraction):
            return False
        return self.step.estimate_size(self.axes) > MAX_SEQUENTIAL_PRODUCT

    def is_speculative(self, contraction: Contraction) -> bool:
        """Return whether `contraction` is correct only if its operands are finite."""
        if isinstance(contraction, Product):
            return contraction.left.masks != contraction.right.masks
        sums = [part for part in contraction.parts if not isinstance(part, Term)]
        if len(sums) < len(contraction.parts):
            bounds = [self.step.bounds[axis] for axis in self.axes]
            spans = [high - low for pair in bounds for low, high in product(*pair)]
            if self.masks or not self.step.is_nonnegative(*spans):
                return True
        return any(map(self.is_speculative, sums))

    def _match_term(self, term: Term) -> Contraction | None:
        """Return the sum of `term` as a contraction, looking through factors, signs and sums."""
        if not isinstance(term, Map):
            return None
        if isinstance(op := term.op, ps.Mul):
            return self._match_product(term)
        is_scaled = isinstance(op, ps.TrueDiv) and self._is_invariant(term.arguments[1])
        if not (is_scaled or isinstance(op, ps.Neg | ps.Add | ps.Sub)):
            return None
        addends = term.arguments[: 1 if is_scaled else None]
        matches = (self._match_term(x) for x in addends if x.dtype == term.dtype)
        if len(parts := [*filter(None, matches)]) < len(addends):
            return None
        # Summing the addends separately loses precision. Only matrix products justify it.
        if len(parts) > 1 and not all(map(_is_all_matrix_products, parts)):
            return None
        return Epilogue(op, (*parts, *term.arguments[len(addends) :]))

    def _is_invariant(self, term: Term) -> bool:
        return term.symbols.isdisjoint(self.axes)

    def _match_product(self, term: Map) -> Contraction | None:
        """Return the sum of the product `term`, with its invariant factors hoisted."""
        factors = _list_factors(term)
        hoisted = [x for x in factors if self._is_invariant(x)]
        summed = [x for x in factors if x not in hoisted]
        inner: Contraction | None = None
        if len(summed) > 1:
            # A scalar stays in an operand, as in the original graph.
            scalars = [x for x in hoisted if not self.step.filter_axes(x.symbols)]
            hoisted = [x for x in hoisted if x not in scalars]
            inner = self._split_factors([*scalars, *summed])
        elif summed and summed[0] is not term and summed[0].dtype == term.dtype:
            inner = self._match_term(summed[0])
        return Epilogue(ps.mul, (*hoisted, inner)) if inner and hoisted else inner

    def _split_factors(self, factors: Sequence[Term]) -> Product | None:
        """Return the legal split of `factors` into the two smallest operands, if any."""
        if len(factors) > thresholds.MAX_FACTORS:
            return None
        step, options = self.step, []

        def make_operand(sides: Iterable[int], side: int) -> FactorGroup:
            group = tuple(x for x, s in zip(factors, sides) if s == side)
            axes = step.filter_axes(symbol for x in group for symbol in x.symbols)
            masks = tuple(mask for mask in self.masks if step.find_axes(mask) <= axes)
            return FactorGroup(group, masks, axes)

        def estimate_work(pair: Product) -> int:
            return sum(step.estimate_size(x.axes) * (len(x.factors) + 1) for x in pair)

        for sides in product((0, 1), repeat=len(factors)):
            left, right = make_operand(sides, 0), make_operand(sides, 1)
            has_all_masks = {*left.masks, *right.masks} == set(self.masks)
            if has_all_masks and left.axes & right.axes >= set(self.axes):
                options.append(Product(left, right))
        return min(options, key=estimate_work, default=None)


def _is_all_matrix_products(x: Contraction | Term) -> bool:
    if isinstance(x, Epilogue):
        return all(map(_is_all_matrix_products, x.parts))
    return isinstance(x, Term) or x.is_matrix_product


def _list_factors(term: Term) -> list[Term]:
    """Flatten the product `term`, unless it promotes the dtype of a factor that varies."""
    if isinstance(term, Map) and isinstance(term.op, ps.Mul):
        if all(x.dtype == term.dtype or not x.symbols for x in term.operands):
            return [factor for x in term.operands for factor in _list_factors(x)]
    return [term]


def split_reduction(step: VectorizedStatement) -> tuple[Reduction | None, list[Size]]:
    """Return the reduction of `step` over the axes that its store lacks, if it accumulates.

    Also return the remaining masks, which have none of those axes.
    """
    statement = step.statement
    stored = step.find_axes(*statement.indices)
    reduced = tuple(axis for axis in step.axes if axis not in stored)
    masks = step.find_masks(statement.domain)
    if statement.op is None or not reduced:
        return None, masks
    inner = tuple(mask for mask in masks if not stored >= step.find_axes(mask))
    reduction = Reduction(step, statement.op, reduced, inner, statement.term)
    return reduction.merge_nested_reductions(), [
        mask for mask in masks if mask not in inner
    ]
