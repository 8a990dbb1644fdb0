"""Vectorization: the loops of a statement that a schedule does not keep become array axes.

It is legal if no instance of the statement reads or overwrites what another one writes::

    for j in range(i, n):
        M[i, j] -= M[i, :i] @ M[:i, j]    ->    M[i, i:] -= M[i, :i] @ M[:i, i:]

The bounds of each axis may depend on the enclosing loops, but not on other axes. Masks
exclude the points of the resulting bounding box that are outside the domain.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from math import inf, prod
from typing import NamedTuple, cast

from pytensor.bounds import Size, Symbol, polyhedra
from pytensor.bounds.expr import Atom, combine_linear, get_term_atoms
from pytensor.bounds.polyhedra import get_coefficient, make_equality, substitute_atoms
from pytensor.bounds.prover import IntegerProver
from pytensor.link.jax.cost_model import polyhedral as thresholds
from pytensor.link.jax.loops.polyhedral import statements as ir


#: The counter of each enclosing scheduled loop, and its value in a statement's own counters.
type LoopTimes = tuple[tuple[Symbol, Size], ...]


class AxisBounds(NamedTuple):
    """The integers from ``max(lows)`` to ``min(highs)`` inclusive."""

    lows: tuple[Size, ...]
    highs: tuple[Size, ...]

    def make_domain(self, axis: Symbol) -> ir.Constraints:
        x = axis.as_expr()
        return (*(x - low for low in self.lows), *(high - x for high in self.highs))


class LoopContext(NamedTuple):
    """The symbols that are fixed while a statement runs: parameters and loop counters.

    Attributes
    ----------
    typical_values
        A value for each of those symbols, at which costs are estimated.
    """

    domain: ir.Constraints
    typical_values: Mapping[Atom, int]

    @classmethod
    def from_nest(cls, nest: ir.Nest) -> "LoopContext":
        return cls(nest.context, {p: p.range.high for p in nest.parameters})

    def estimate_values(self, expressions: ir.Indices) -> tuple[int, ...]:
        """Return the typical values of `expressions`, which must not depend on an axis."""
        values = ir.substitute_all(expressions, self.typical_values)
        return cast(tuple[int, ...], values)

    def _estimate_range(self, bounds: AxisBounds) -> tuple[int, int]:
        lows, highs = map(self.estimate_values, bounds)
        return max(lows), min(highs)

    def estimate_extent(self, bounds: AxisBounds) -> int:
        low, high = self._estimate_range(bounds)
        return max(high - low + 1, 1)

    def enter_loop(self, time: Symbol, bounds: AxisBounds) -> "LoopContext":
        """Return the context inside a loop whose counter `time` has these `bounds`."""
        values = {**self.typical_values, time: sum(self._estimate_range(bounds)) // 2}
        return LoopContext(self.domain + bounds.make_domain(time), values)

    def compute_bounds(self, axis: Symbol, *domains: ir.Constraints) -> AxisBounds:
        """Return bounds on `axis` that hold at every point of each of `domains`."""
        x, fixed, sides = axis.as_expr(), self.typical_values, []
        domains = tuple(self.domain + domain for domain in domains)
        provers = [*map(IntegerProver, domains)]
        symbols = {axis, *fixed}
        projections = (polyhedra.project_constraints(d, symbols) for d in domains)
        rows = [row for projection in projections for row in projection or ()]
        if len(domains) == 1:
            # A bound that matters only while the domain is empty is not worth computing.
            outer_domain = polyhedra.project_constraints(domains[0], fixed)
            outer = IntegerProver(outer_domain or ())
        else:
            outer = IntegerProver(self.domain)
            rows = [c for c in rows if abs(get_coefficient(c, axis)) == 1]
            rows = [c for c in rows if all(p.is_nonnegative(c) for p in provers)]
        for sign in (1, -1):
            signed_axis = combine_linear([(sign, x)])
            minimum = min(p.compute_lower_bound(signed_axis) for p in provers)
            if minimum == inf:
                return AxisBounds((0,), (-1,))
            if minimum == -inf:
                raise ir.Unsupported(f"the loop over {axis} is unbounded")
            valid = [row for row in rows if get_coefficient(row, axis) == sign]
            kept = list(dict.fromkeys([signed_axis - int(minimum), *valid]))
            for row in kept[:]:
                others = [other for other in kept if other is not row]
                if others and outer.add_constraints(*others).is_nonnegative(row):
                    kept = others
            sides.append(tuple(x - combine_linear([(sign, row)]) for row in kept))
        return AxisBounds(*sides)

    def bound_axes(
        self, statement: ir.Statement, axes: tuple[Symbol, ...]
    ) -> "VectorizedStatement":
        """Return `statement`, vectorized over `axes`, with the bounds of every axis."""
        bounds = {axis: self.compute_bounds(axis, statement.domain) for axis in axes}
        for x, outer_domain in ir.iter_reductions(statement.term):
            domain = statement.domain + outer_domain + x.domain
            bounds[x.axis] = self.compute_bounds(x.axis, domain)
        return VectorizedStatement(statement, axes, bounds, self)


@dataclass(frozen=True, eq=False)
class VectorizedStatement:
    """A step of a schedule that runs `statement` at all points of `axes` simultaneously.

    Attributes
    ----------
    bounds
        The bounds of each of `axes`, and of each reduction axis.
    """

    statement: ir.Statement
    axes: tuple[Symbol, ...]
    bounds: Mapping[Symbol, AxisBounds]
    context: LoopContext

    def filter_axes(self, symbols: Iterable[Atom]) -> frozenset[Symbol]:
        return frozenset(self.bounds).intersection(symbols)

    def find_axes(self, *expressions: Size) -> frozenset[Symbol]:
        return self.filter_axes(get_term_atoms(*expressions))

    def estimate_extent(self, axis: Symbol) -> int:
        return self.context.estimate_extent(self.bounds[axis])

    def estimate_size(self, symbols: Iterable[Atom]) -> int:
        """Return the typical size of an array over the axes among `symbols`."""
        return prod(map(self.estimate_extent, self.filter_axes(symbols)))

    def is_nonnegative(self, *expressions: Size) -> bool:
        """Return whether all `expressions` are provably ``>= 0`` in the bounding box."""
        axes = sorted(self.find_axes(*expressions), key=hash)
        box = (c for axis in axes for c in self.bounds[axis].make_domain(axis))
        return IntegerProver((*self.context.domain, *box)).is_nonnegative(*expressions)

    def find_masks(self, domain: Iterable[Size]) -> list[Size]:
        """Return the constraints of `domain` that the bounding box does not imply."""
        return [c for c in dict.fromkeys(domain) if not self.is_nonnegative(c)]

    def find_sliceable(self, indices: ir.Indices) -> list[bool]:
        """Return, for each of `indices`, whether it has at most one axis and shares none."""
        axes = [self.find_axes(index) for index in indices]
        return [len(a) <= 1 and sum(bool(a & b) for b in axes) <= 1 for a in axes]


def bind_times(statement: ir.Statement, times: LoopTimes) -> ir.Constraints:
    """Return the domain of `statement`, with each loop counter in `times` equal to its value."""
    equalities = (c for t, value in times for c in make_equality(t.as_expr(), value))
    return (*statement.domain, *equalities)


def solve_counters(
    statement: ir.Statement, times: LoopTimes
) -> tuple[ir.Substitution, ir.Constraints]:
    """Return the counters of `statement` that `times` determine, and the residual constraints."""
    values: dict[Atom, Size] = {}
    constraints: ir.Constraints = ()
    for time, function in times:
        residual = substitute_atoms(function, values) - time.as_expr()
        signs = {c: get_coefficient(residual, c) for c in statement.counters}
        if not (solvable := [c for c in signs if signs[c] in (1, -1)]):
            constraints += make_equality(residual, 0)
            continue
        counter = solvable[-1]
        value = counter.as_expr() - combine_linear([(signs[counter], residual)])
        values = {c: substitute_atoms(v, {counter: value}) for c, v in values.items()}
        values[counter] = value
    return values, ir.substitute_all(constraints, values)


def vectorize_statement(
    statement: ir.Statement,
    times: LoopTimes,
    load_levels: Mapping[ir.Load, int],
    context: LoopContext,
) -> VectorizedStatement:
    """Return the step that runs the instances of `statement` that are scheduled at `times`.

    `load_levels` gives the `Load.level` of the loads that have one.
    """

    def set_level(old: ir.Load, new: ir.Load) -> ir.Load:
        return replace(new, timestamp=(), level=load_levels.get(old))

    values, constraints = solve_counters(statement, times)
    term = _rename_reduction_axes(ir.rewrite_term(statement.term, values, set_level))
    statement = statement.substitute_symbols(values, term)
    statement = replace(statement, domain=statement.domain + constraints)
    axes = (*(c for c in statement.counters if c not in values), *statement.axes)
    return context.bound_axes(_align_axes(statement, axes, context), axes)


def _rename_reduction_axes(term: ir.Term) -> ir.Term:
    """Return `term` with a distinct new axis for each reduction."""

    @cache
    def rebuild_term(x: ir.Term) -> ir.Term:
        if isinstance(x, ir.Map):
            return replace(x, arguments=tuple(map(rebuild_term, x.arguments)))
        if not isinstance(x, ir.Reduce):
            return x
        axis = ir.make_dimension(x.axis.name)
        values: ir.Substitution = {x.axis: axis.as_expr()}
        x = replace(x, axis=axis, domain=ir.substitute_all(x.domain, values))
        return replace(x, body=rebuild_term(ir.rewrite_term(x.body, values)))

    return rebuild_term(term)


def _align_axes(
    statement: ir.Statement, axes: tuple[Symbol, ...], context: LoopContext
) -> ir.Statement:
    """Offset or reverse each axis so that as many indices as possible become slices.

    ``sum(A[i + 1 + k, i] for k < n - i - 1)  ->  sum(A[k, i] for i < k < n)``
    """
    visible: list[tuple[Symbol, frozenset[Atom]]] = [(a, frozenset(axes)) for a in axes]
    for x, _ in ir.iter_reductions(statement.term):
        visible.append((x.axis, x.symbols | {x.axis}))
    all_axes = {axis for axis, _ in visible}

    def find_axes(index: Size) -> set[Symbol]:
        return all_axes.intersection(get_term_atoms(index))

    def get_index_cost(index: Size) -> float:
        strides = [get_coefficient(index, axis) for axis in find_axes(index)]
        is_descending = any(k < 0 for k in strides)
        return (len(strides) > 1) + thresholds.DESCENDING_INDEX_COST * is_descending

    for axis, symbols in visible:
        indices = [*statement.indices * thresholds.STORE_INDEX_WEIGHT]
        indices += [k for x, _ in ir.iter_loads(statement.term) for k in x.indices]
        options = [axis.as_expr()]
        for index in dict.fromkeys(indices):
            sign = get_coefficient(index, axis)
            if sign in (1, -1) and find_axes(index) <= symbols:
                offset = substitute_atoms(index, {axis: 0})
                options.append(combine_linear([(sign, axis.as_expr() - offset)]))
        rewritten = (ir.substitute_all((*indices,), {axis: x}) for x in options)
        costs = [sum(map(get_index_cost, option)) for option in rewritten]
        best = options[costs.index(min(costs))]
        if best is not options[0]:
            term = ir.rewrite_term(statement.term, {axis: best})
            aligned = statement.substitute_symbols({axis: best}, term)
            old_extent = context.bound_axes(statement, axes).estimate_extent(axis)
            new_extent = context.bound_axes(aligned, axes).estimate_extent(axis)
            # A sliding window would become as long as the whole array.
            if new_extent <= thresholds.MAX_ALIGNMENT_GROWTH * old_extent:
                statement = aligned
    return statement
