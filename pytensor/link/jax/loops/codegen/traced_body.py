"""Tracing a loop's body to a jaxpr, which a range of iterations shares."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxpr_as_fun

from pytensor.bounds import Interval, Size, Symbol, is_enumerable
from pytensor.bounds.expr import get_counters
from pytensor.bounds.ranges import enumerate_values
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.core.abstract_values import ensure_symbolic_value
from pytensor.link.jax.core.padded import Array, Value, get_jax_dtype
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.subtraces import Subtrace, flatten_value, lower_branches
from pytensor.link.jax.core.trace_info import SizeClasses, TraceInfo
from pytensor.link.jax.cost_model import work
from pytensor.link.jax.cost_model.costs import Costs
from pytensor.link.jax.cost_model.loops import MAX_FIXPOINT_ROUNDS, MIN_ACTIVE_SHARE
from pytensor.link.jax.loops.codegen.body import LoopBody
from pytensor.link.jax.loops.codegen.carry import CarrySpec
from pytensor.link.jax.loops.codegen.list_carry import make_carry_specs


def make_counter(scope: Scope, iterations: range) -> Symbol:
    bounds = Interval(iterations.start, iterations.stop - 1)
    return Symbol("<step>", bounds, scope.depth + 1, is_counter=True)


def tabulate_size(size: Size, counter: Symbol) -> np.ndarray | None:
    """Return the value of `size` in each iteration, if it depends on `counter` alone."""
    has_other_counter = any(other != counter for other in get_counters(size) or ())
    if has_other_counter or not is_enumerable(size, counter.as_expr()):
        return None
    return np.broadcast_to(enumerate_values(size), counter.range.size)


def is_mostly_active(trip_count: Size, capacity: int) -> bool:
    """Return whether the mean `trip_count` over the enclosing loops is known to be near `capacity`."""
    minimum = MIN_ACTIVE_SHARE * capacity
    return is_enumerable(trip_count) and enumerate_values(trip_count).mean() >= minimum


@dataclass(frozen=True, eq=False)
class BodyVariant:
    """A way to trace `body` for the range of `counter`. Transformations override its methods."""

    body: LoopBody
    carries: Sequence[CarrySpec]
    counter: Symbol
    _: KW_ONLY
    #: If given, each iteration branches to the trace for its size class.
    classes: SizeClasses | None = None
    #: Replaces the inner graph. Its last inputs and outputs are additional states, whose
    #: specs are the last of `carries`.
    fgraph: FunctionGraph | None = None

    @staticmethod
    def from_body(scope: Scope, body: LoopBody, capacity: int) -> "BodyVariant":
        """Return the untransformed variant of `body`, for up to `capacity` iterations."""
        carries = make_carry_specs(scope, body, capacity)
        return BodyVariant(body, carries, make_counter(scope, range(capacity)))

    def trace_body(self, scope: Scope) -> "TracedBody":
        carry = jax.eval_shape(lambda: self.make_initial_carry(scope.make_child()))
        shapes = *self.get_input_shapes(), carry
        subtrace = Subtrace.from_function(
            scope, self.trace_iteration, *shapes, is_loop_body=True
        )
        iterations = range(self.counter.range.low, self.counter.range.high + 1)
        return TracedBody(self, subtrace, self.carries, carry, iterations)

    def trace_to_fixpoint(self, scope: Scope) -> "TracedBody":
        """Trace the body, widening `carries` until they hold the states after an iteration."""
        traced, rounds = self.trace_body(scope), 1
        while (carries := traced.widen_carries(scope)) is not None:
            if rounds >= MAX_FIXPOINT_ROUNDS:
                carries = [
                    old.extrapolate_growth(scope, new, traced.iterations.stop)
                    for old, new in zip(traced.carries, carries, strict=True)
                ]
            traced = replace(self, carries=carries).trace_body(scope)
            rounds += 1
        return traced

    @property
    def iteration(self) -> Size:
        """The index of the current iteration in the original loop."""
        return self.counter.as_expr()

    def make_initial_carry(self, scope: Scope) -> list[PyTree]:
        return [x.pack_state(flatten_value(scope, x.initial)) for x in self.carries]

    def get_input_shapes(self) -> tuple[jax.ShapeDtypeStruct, list[PyTree]]:
        """Return the shapes of the counter and of one row of each sequence."""
        counter = jax.ShapeDtypeStruct((), get_jax_dtype("int64"))
        return counter, self.body.get_row_shapes()

    def slice_sequences(self, iterations: range) -> list[Array | None]:
        """Return the rows of each sequence for these values of the counter."""
        return self.body.slice_sequences(slice(iterations.start, iterations.stop))

    def load_state(self, scope: Scope, k: int, carried: PyTree) -> Value:
        """Return the value that the body receives as state `k`."""
        return self.carries[k].load_state(scope, carried, self.iteration)

    def evaluate_body(
        self, scope: Scope, rows: list[Value], states: list[Value]
    ) -> list[Value]:
        """Return the next `states`, the rows to record, and the exit condition, if any."""
        body, iteration, n = self.body, self.iteration, len(self.body.states)
        inputs = body.make_inner_inputs(scope, iteration, rows, states[:n])
        inputs += [ensure_symbolic_value(scope, x, "<loop state>") for x in states[n:]]
        outputs = scope.interpreter.run_graph(scope, self.fgraph or body.fgraph, inputs)
        split = len(body.fgraph.outputs)
        results = body.collect_results(scope, iteration, states[:n], outputs[:split])
        return [*results[:n], *outputs[split:], *results[n:]]

    def trace_iteration(
        self, scope: Scope, counter: Array, rows: list[PyTree], carry: list[PyTree]
    ) -> list[Value]:
        """Evaluate the body on `carry`, in the branch of its size class if there are `classes`."""
        scope.bind_symbol(self.counter, counter)
        states = [self.load_state(scope, k, carried) for k, carried in enumerate(carry)]

        def evaluate_class(limits: dict[Size, int], scope: Scope) -> list[Value]:
            scope.capacity_limits |= limits
            return self.evaluate_body(scope, rows, states)

        index, class_limits = self.classes or (0, [{}])
        branches = [partial(evaluate_class, limits) for limits in class_limits]
        rematerialize = scope.target.may_differentiate
        results = lower_branches(scope, index, branches, rematerialize=rematerialize)
        for spec, state in zip(self.carries, results):
            spec.report_required_capacities(scope, state)
        return results


@dataclass(frozen=True, eq=False)
class TracedBody:
    """The trace of a `variant`, to be run for `iterations`."""

    variant: BodyVariant
    #: Takes the counter, the result of `make_rows` at one iteration, and the carry.
    subtrace: Subtrace
    #: The specs of the carry after an iteration, and the shapes of the carry before it.
    carries: Sequence[CarrySpec]
    carry_shapes: list[PyTree]
    iterations: range
    #: Computes the hoisted results from the counter, the sequences' rows and the carry.
    hoisted: Jaxpr | None = None

    @property
    def body(self) -> LoopBody:
        return self.variant.body

    @property
    def counter(self) -> Symbol:
        return self.variant.counter

    @property
    def info(self) -> TraceInfo:
        return self.subtrace.scope.trace_info

    @property
    def ring_sizes(self) -> list[int | None]:
        """For each recorded output, the size of its ring buffer, or None if all rows are stacked."""
        body, limit = self.body, self.iterations.stop
        is_counted = isinstance(body.trip_count, int) and not body.exits_early
        if self.subtrace.scope.target.may_differentiate and is_counted:
            # `jax.grad` saves every iteration anyway, and passes over a ring thrice per row.
            limit = min(limit, 2)
        kept = (output.kept_rows for output in body.recorded)
        return [max(n, 1) if isinstance(n, int) and n < limit else None for n in kept]

    @property
    def recorded_shapes(self) -> list[PyTree]:
        """The flattened shape of one row of each recorded output."""
        return self.select_recorded(self.subtrace.shapes)

    def estimate_work(self, costs: Costs) -> int:
        """Return the work of one iteration, in which a while loop counts as one of its own."""
        return int(sum(work.estimate_work(self.subtrace.jaxpr.eqns, 1, costs)))

    def replace_jaxpr(self, jaxpr: Jaxpr) -> "TracedBody":
        return replace(self, subtrace=replace(self.subtrace, jaxpr=jaxpr))

    def widen_carries(self, scope: Scope) -> list[CarrySpec] | None:
        """Return the specs that the next states need, or None if they fit `carries`."""
        pairs = zip(self.carries, self.subtrace.values or ())
        wider = [spec.widen_to_fit(scope, state) for spec, state in pairs]
        return None if all(a is b for a, b in zip(wider, self.carries)) else wider

    def make_rows(self, carry: Sequence[PyTree]) -> PyTree:
        """Return the sequences and the hoisted results, each with a row for each iteration.

        `carry` is that before the first iteration.
        """
        rows = self.variant.slice_sequences(self.iterations)
        if self.hoisted is None:
            return rows, None
        compute = jaxpr_as_fun(self.hoisted)
        compute_rows = jax.vmap(lambda *x: compute(*jax.tree.leaves((x, carry))))
        counters = jnp.arange(self.iterations.start, self.iterations.stop)
        return rows, compute_rows(counters, rows)

    def select_recorded[T](self, results: Sequence[T] | None) -> list[T]:
        """Return the recorded rows among the `results` of an iteration, if that was traced."""
        return list(results or ())[len(self.carries) :][: len(self.body.recorded)]
