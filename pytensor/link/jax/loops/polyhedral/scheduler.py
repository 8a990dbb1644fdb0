"""The search for the cheapest legal schedule of a nest.

Loading on entry
    A load with no flow dependence reads the value that its buffer had on entry, which
    removes its anti dependences.
Distribution
    Statements that are on no common dependence cycle get separate loops::

        for i: a[i] = f(a[i - 1]); b[i] = g(a[i])   ->   for i: a[i] = f(a[i - 1])
                                                         b[:] = g(a)
Interchange and skewing
    The statements on a cycle share one loop. Each runs at a *time* that is one of its
    counters, or the sum or difference of two, such that no dependence distance is negative::

        for i: for j: D[i, j] = f(D[i - 1, j], D[i, j - 1])   ->   for t: all i + j == t

    The dependences that remain within one iteration are scheduled recursively.
Tiling
    A vectorized statement whose intermediate arrays would be too large is tiled on one axis.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from graphlib import TopologicalSorter
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from pytensor.bounds import Size
from pytensor.bounds.expr import combine_linear, get_term_atoms
from pytensor.link.jax.cost_model import polyhedral as thresholds
from pytensor.link.jax.cost_model.costs import Costs
from pytensor.link.jax.loops.polyhedral import statements as ir
from pytensor.link.jax.loops.polyhedral import vectorization
from pytensor.link.jax.loops.polyhedral.dependences import Dependence
from pytensor.link.jax.loops.polyhedral.estimates import estimate_cost
from pytensor.link.jax.loops.polyhedral.printing import format_access, format_dependence
from pytensor.link.jax.loops.polyhedral.schedule import Schedule, ScheduledLoop


#: One dimension of an affine schedule: the time of each statement in one loop.
type ScheduleRow = dict[ir.Statement, Size]


class NoSchedule(ir.Unsupported):
    """The search found no schedule with fewer sequential loops than the original nest."""


class DependenceGraph(NamedTuple):
    statements: Sequence[ir.Statement]
    dependences: Sequence[Dependence]


class _LoopLevel(NamedTuple):
    """The loop body into which statements are being scheduled."""

    context: vectorization.LoopContext
    times: Mapping[ir.Statement, vectorization.LoopTimes]
    #: The `Load.level` of each load that reads a value on entry.
    load_levels: Mapping[tuple[ir.Statement, ir.Load], int]
    depth: int


class Scheduler:
    """Schedules `nest` for a device with these `costs`.

    If `may_speculate`, contractions may assume that their operands are finite.
    """

    def __init__(self, nest: ir.Nest, costs: Costs, may_speculate: bool):
        self.nest, self.costs, self.may_speculate = nest, costs, may_speculate
        self._effort = 0

    def find_schedule(self, dependences: Sequence[Dependence]) -> Schedule:
        """Return the cheapest schedule found that is at least one loop less deep than the nest.

        Raise `NoSchedule` if there is none.
        """
        graph = DependenceGraph(self.nest.statements, dependences)
        context = vectorization.LoopContext.from_nest(self.nest)
        level = _LoopLevel(context, dict.fromkeys(graph.statements, ()), {}, 0)
        schedule = self._distribute_loops(graph, level, max(self.nest.depth - 1, 0))
        assert schedule is not None
        return schedule

    def _distribute_loops(
        self, graph: DependenceGraph, level: _LoopLevel, max_depth: int
    ) -> Schedule | None:
        """Schedule each strongly connected component as a step of at most `max_depth` loops.

        If one fails, return None, or at the outermost level raise `NoSchedule`.
        """
        statements, dependences = graph
        loads = {(d.reader, d.load) for d in dependences if d.load}
        reached = {(d.reader, d.load) for d in dependences if d.kind == "flow"}
        on_entry = dict.fromkeys(loads - reached, level.depth)
        dependences = [d for d in dependences if (d.reader, d.load) not in on_entry]
        level = level._replace(load_levels={**level.load_levels, **on_entry})

        parts = []
        for group in _find_components(DependenceGraph(statements, dependences)):
            inside = [d for d in dependences if d.source in group and d.sink in group]
            cycle = DependenceGraph(group, inside)
            if len(group) == 1 and all(d.kind == "anti" for d in inside):
                part = self._schedule_statement(group[0], level)
            else:
                # Use as few inner loops as possible.
                loops = (self._find_loop(cycle, level, n) for n in range(max_depth))
                part = next(filter(None, loops), None)
            if part is None:
                if level.depth:
                    return None
                raise NoSchedule(self._describe_cycle(cycle))
            parts.append(part)
        steps = tuple(step for part in parts for step in part.steps)
        names = frozenset(name for part in parts for name in part.transformations)
        if len(steps) > 1 and any(isinstance(step, ScheduledLoop) for step in steps):
            names |= {"distribution"}
        return Schedule(steps, sum(part.work for part in parts), names)

    def _describe_cycle(self, cycle: DependenceGraph) -> str:
        """Return the reason why the statements of `cycle` stay in order."""
        # Every cycle has a lexically backward dependence, which a loop must carry.
        number = cycle.statements.index
        backward = [d for d in cycle.dependences if number(d.source) >= number(d.sink)]
        carried = [d for d in backward if d.kind != "anti"] or backward
        names = " and the ".join([*dict.fromkeys(map(format_dependence, carried))][:3])
        reason = f"the order is fixed by the {names}"
        if self._effort > (budget := thresholds.MAX_SEARCH_EFFORT):
            reason += f", and the search for another exceeded its budget of {budget}"
        return reason

    def _schedule_statement(
        self, statement: ir.Statement, level: _LoopLevel
    ) -> Schedule | None:
        """Vectorize `statement`, and tile it if its intermediate arrays are too large."""
        self._effort += thresholds.VECTORIZATION_EFFORT
        levels = {x: k for (s, x), k in level.load_levels.items() if s is statement}
        times, context, costs = level.times[statement], level.context, self.costs
        step = vectorization.vectorize_statement(statement, times, levels, context)
        cost = estimate_cost(step, costs, self.may_speculate)
        names = frozenset(["contraction"] * cost.has_matrix_product)
        if set(statement.counters).isdisjoint(step.axes):
            return Schedule((step,), cost.work, names)
        names |= {"vectorization"}
        expansion_limit = int(costs.max_expansion * cost.max_buffer_size)
        limit = max(costs.max_batch_work, expansion_limit)
        if (size := cost.max_temporary_size) <= limit:
            return Schedule((step,), cost.work, names)
        if loop := self._tile_statement(step, -(-size // limit), limit):
            work = loop.body.work * loop.trip_count
            return Schedule((loop,), work, names | {"tiling"})
        if level.depth:
            return None
        reason = f"vectorizing {format_access(statement)} needs {size} elements"
        raise NoSchedule(f"{reason}, and no tiling meets the limit of {limit}")

    def _tile_statement(
        self, step: vectorization.VectorizedStatement, tile_count: int, limit: int
    ) -> ScheduledLoop | None:
        """Return a loop over about `tile_count` tiles of `step`, of about `limit` elements."""

        def load_before_tiles(_: ir.Load, load: ir.Load) -> ir.Load:
            return replace(load, level=ir.BEFORE_TILES) if load.level is None else load

        statement, context = step.statement, step.context
        term = ir.rewrite_term(statement.term, {}, load_before_tiles)
        stored = get_term_atoms(*statement.indices)
        sizes = {axis: step.estimate_extent(axis) // tile_count for axis in step.axes}
        for axis in sorted(sizes, key=lambda a: (a not in stored, sizes[a] == 0)):
            size, time = max(sizes[axis], 1), ir.make_dimension("tile")
            offset = axis.as_expr() - step.bounds[axis].lows[0]
            offset -= combine_linear([(size, time.as_expr())])
            domain = (*statement.domain, offset, size - 1 - offset)
            bounds = context.compute_bounds(time, domain)
            tiled = replace(statement, domain=domain, term=term)
            tile = context.enter_loop(time, bounds).bound_axes(tiled, step.axes)
            cost = estimate_cost(tile, self.costs, self.may_speculate)
            if cost.max_temporary_size <= thresholds.MAX_TILE_EXCESS * limit:
                body = Schedule((tile,), cost.work)
                return ScheduledLoop(time, bounds, context, body)
        return None

    def _find_loop(
        self, graph: DependenceGraph, level: _LoopLevel, max_inner_depth: int
    ) -> Schedule | None:
        """Return the cheapest schedule found that puts all statements of `graph` into one loop."""
        best, context, statements = None, level.context, graph.statements
        rows = self._iter_legal_rows(graph, level)
        for row in islice(rows, thresholds.MAX_CANDIDATES):
            time = ir.make_dimension(f"t{level.depth}")
            times = {s: (*level.times[s], (time, row[s])) for s in statements}
            domains = [vectorization.bind_times(s, times[s]) for s in statements]
            bounds = context.compute_bounds(time, *domains)
            inner_context = context.enter_loop(time, bounds)
            inner = _LoopLevel(inner_context, times, level.load_levels, level.depth + 1)
            uncarried = (d.restrict_to_iteration(row) for d in graph.dependences)
            inner_graph = DependenceGraph(statements, [*filter(None, uncarried)])
            body = self._distribute_loops(inner_graph, inner, max_inner_depth)
            if body is None:
                continue
            loop = ScheduledLoop(time, bounds, context, body)
            work = (body.work + self.costs.scalar_iteration_work) * loop.trip_count
            if best is None or work < best.work:
                names = body.transformations | _classify_row(row, level.depth)
                best = Schedule((loop,), work, names)
        return best

    def _iter_legal_rows(
        self, graph: DependenceGraph, level: _LoopLevel
    ) -> Iterator[ScheduleRow]:
        """Yield the rows with no negative dependence distance, within the search budget."""
        statements, dependences = graph
        candidates = {s: _list_candidate_times(s, level) for s in statements}

        @cache
        def get_distance(d: Dependence, source_time: Size, sink_time: Size) -> float:
            self._effort += len(d.cases)
            return d.compute_min_distance(source_time, sink_time)

        def add_delays(row: ScheduleRow) -> ScheduleRow | None:
            """Delay each sink until its source has run, or return None past `MAX_DELAY`."""
            delays = dict.fromkeys(row, 0.0)
            relevant = [d for d in dependences if d.source in row and d.sink in row]
            while max(delays.values()) <= thresholds.MAX_DELAY:
                for d in relevant:
                    distance = get_distance(d, row[d.source], row[d.sink])
                    if delays[d.source] - distance > delays[d.sink]:
                        delays[d.sink] = delays[d.source] - distance
                        break
                else:
                    return {s: time + int(delays[s]) for s, time in row.items()}
            return None

        def iter_completions(prefix: ScheduleRow) -> Iterator[ScheduleRow]:
            statement = statements[len(prefix)]
            for time in candidates[statement]:
                self._effort += 1
                if self._effort > thresholds.MAX_SEARCH_EFFORT:
                    return
                row = {**prefix, statement: time}
                if (delayed := add_delays(row)) is None:
                    continue
                if len(row) < len(statements):
                    yield from iter_completions(row)
                elif not all(isinstance(t, int) for t in delayed.values()):
                    self._effort += sum(len(d.cases) for d in dependences)
                    yield delayed

        return iter_completions({})


def _classify_row(row: ScheduleRow, depth: int) -> set[str]:
    """Return the transformation, if any, that makes `row` the loop at `depth`."""
    counters = {s: get_term_atoms(time) for s, time in row.items()}
    if any(len(used) > 1 for used in counters.values()):
        return {"skewing"}
    if any(used != [*s.counters[depth : depth + 1]] for s, used in counters.items()):
        return {"interchange"}
    return set()


def _find_components(graph: DependenceGraph) -> list[list[ir.Statement]]:
    """Return the strongly connected components of `graph`, in topological order."""
    statements, dependences = graph
    edges = np.zeros((len(statements),) * 2, bool)
    for d in dependences:
        edges[statements.index(d.source), statements.index(d.sink)] = True
    labels = connected_components(edges, connection="strong")[1].tolist()
    sorter: TopologicalSorter[int] = TopologicalSorter(dict.fromkeys(labels, ()))
    for source, sink in zip(*np.nonzero(edges), strict=True):
        if labels[source] != labels[sink]:
            sorter.add(labels[sink], labels[source])
    return [
        [s for s, label in zip(statements, labels, strict=True) if label == component]
        for component in sorter.static_order()
    ]


def _list_candidate_times(statement: ir.Statement, level: _LoopLevel) -> list[Size]:
    """Return the free counters, their sums and differences, the negations of all those, and 0."""
    solved, _ = vectorization.solve_counters(statement, level.times[statement])
    free = [c.as_expr() for c in statement.counters if c not in solved]
    times = [*free, *(t for a, b in combinations(free, 2) for t in (a + b, a - b))]
    return [*times, *(-t for t in times), 0]
