"""Dependence analysis: the pairs of accesses that must stay in their original order.

Two accesses are dependent if they address the same element and one of them is a store,
unless both accumulate with the same Op.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, Self

from pytensor.bounds import Size
from pytensor.bounds.expr import Atom
from pytensor.bounds.polyhedra import is_feasible, make_equality, substitute_atoms
from pytensor.bounds.prover import IntegerProver
from pytensor.link.jax.loops.polyhedral import statements as ir


#: Read after write, write after read, or write after write.
type DependenceKind = Literal["flow", "anti", "output"]


@dataclass(frozen=True, eq=False)
class Dependence:
    """Some instances of `source` must run before some instances of `sink`.

    Attributes
    ----------
    load
        The access that reads, or None for an output dependence.
    cases
        The polyhedra whose union holds all dependent pairs of instances.
    primed
        The copies that replace, in `cases`, the dimensions of the (first) writing statement.
    """

    kind: DependenceKind
    source: ir.Statement
    sink: ir.Statement
    load: ir.Load | None
    cases: tuple[ir.Constraints, ...]
    primed: ir.Substitution

    @property
    def reader(self) -> ir.Statement:
        return self.source if self.kind == "anti" else self.sink

    def _get_distance(self, source_time: Size, sink_time: Size) -> Size:
        if self.kind == "anti":
            return substitute_atoms(sink_time, self.primed) - source_time
        return sink_time - substitute_atoms(source_time, self.primed)

    def compute_min_distance(self, source_time: Size, sink_time: Size) -> float:
        """Return a lower bound of ``sink_time - source_time`` over the dependent pairs.

        Each time is an affine function of the counters of its statement.
        """
        distance = self._get_distance(source_time, sink_time)
        return min(IntegerProver(c).compute_lower_bound(distance) for c in self.cases)

    def restrict_to_iteration(self, times: Mapping[ir.Statement, Size]) -> Self | None:
        """Return the part of the dependence where source and sink have equal `times`, if any."""
        distance = self._get_distance(times[self.source], times[self.sink])
        same_time = make_equality(distance, 0)
        cases = tuple(filter(is_feasible, (case + same_time for case in self.cases)))
        return replace(self, cases=cases) if cases else None


def _iter_order_cases(a: ir.Timestamp, b: ir.Timestamp) -> Iterator[ir.Constraints]:
    """Yield the disjoint cases in which `a` precedes `b` lexicographically."""
    same_prefix: ir.Constraints = ()
    for x, y in zip(a, b, strict=False):
        difference = y - x
        if not isinstance(difference, int):
            yield (*same_prefix, difference - 1)
            same_prefix += make_equality(x, y)
        elif difference:
            if difference > 0:
                yield same_prefix
            return


def _iter_conflicts(writer: ir.Statement, other: ir.Statement) -> Iterator[Dependence]:
    """Yield the dependences between the store of `writer` and the accesses of `other`."""
    dimensions: Sequence[Atom] = writer.counters + writer.axes
    primed = {x: ir.make_dimension(f"{x}'").as_expr() for x in dimensions}
    accesses: list[tuple[DependenceKind, ir.Load | None, ir.Constraints]] = []
    if writer.buffer is other.buffer and (writer.op is None or writer.op != other.op):
        accesses.append(("output", None, ()))
    for x, domain in ir.iter_loads(other.term):
        if x.buffer is writer.buffer:
            accesses += [("flow", x, domain), ("anti", x, domain)]

    for kind, load, domain in accesses:
        access = load or other
        stored = ir.substitute_all(writer.indices, primed)
        pairs = zip(stored, access.indices, strict=True)
        same_element = (c for pair in pairs for c in make_equality(*pair))
        writer_domain = ir.substitute_all(writer.domain, primed)
        conflict = (*writer_domain, *other.domain, *domain, *same_element)
        source, sink = writer, other
        first, second = ir.substitute_all(writer.timestamp, primed), access.timestamp
        if kind == "anti":
            source, sink, first, second = sink, source, second, first
        candidates = (conflict + case for case in _iter_order_cases(first, second))
        if cases := tuple(filter(is_feasible, candidates)):
            yield Dependence(kind, source, sink, load, cases, primed)


def compute_dependences(statements: Sequence[ir.Statement]) -> list[Dependence]:
    """Return every dependence among `statements`, including self-dependences."""
    pairs = product(statements, repeat=2)
    return [dependence for pair in pairs for dependence in _iter_conflicts(*pair)]
