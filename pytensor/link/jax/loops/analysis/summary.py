"""The summary of one trace of a loop's body, which is all that planners read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from pytensor.bounds import Size, Symbol, get_symbols
from pytensor.graph.op import Op
from pytensor.link.jax.core.padded import Padded, Value
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.speculation import Path
from pytensor.link.jax.core.trace_info import SizeClasses
from pytensor.link.jax.cost_model.costs import Costs
from pytensor.link.jax.jaxpr_passes import control_flow, dataflow
from pytensor.link.jax.loops.analysis import dependences
from pytensor.link.jax.loops.analysis.accesses import collect_accesses
from pytensor.link.jax.loops.analysis.footprints import Footprint, compute_footprint
from pytensor.link.jax.loops.codegen.body import make_row_placeholder
from pytensor.link.jax.loops.codegen.traced_body import TracedBody
from pytensor.link.jax.loops.plans import ForwardedElement
from pytensor.link.jax.loops.polyhedral.signatures import find_initial_name
from pytensor.tensor.dynamic_subtensor import DynamicIncSubtensor, DynamicSubtensor


class StateSummary(NamedTuple):
    #: Its index among the states, and the name of its initial value, if that has one.
    label: str
    dependence: dependences.StateDependence
    footprint: Footprint | None
    #: Whether its values in earlier iterations are kept too.
    has_history: bool
    #: The largest capacity of the axes whose lengths change between iterations, or 0.
    varying_capacity: int
    size: int
    forwarded: ForwardedElement | None


@dataclass(frozen=True)
class LoopSummary:
    #: Its range is that of the iterations that can run.
    counter: Symbol
    #: How many iterations run, unless `condition` ends the loop earlier.
    trip_count: Size
    #: The path of the node that computes the condition of `until`, if there is one.
    condition: Path | None
    #: Whether the loop is in the body of another.
    is_inner: bool
    node_count: int
    iteration_work: int
    #: The same without the fixed cost of the inner loops' steps, which a batch shares.
    batched_work: int
    #: Whether the body has a loop whose trip count is known only at run time.
    has_ragged_loop: bool
    #: The lengths that depend on the counter, each with its capacity.
    lengths: Mapping[Size, int]
    #: Size classes that a rule has proposed, as that of a list does for its items.
    classes: SizeClasses | None
    sequences: tuple[Footprint | None, ...]
    states: tuple[StateSummary, ...]
    non_sequences: tuple[Footprint | None, ...]
    #: Whether any length or slice in the body is known only at run time.
    is_dynamic: bool
    #: The host Ops that may have side effects.
    effectful_ops: tuple[Op, ...]
    has_jax_effects: bool
    has_host_callback: bool
    #: Whether an output keeps only its last rows.
    has_ring_buffer: bool
    #: Whether the states whose lengths vary only lose elements, all by the same masks.
    is_predicable: bool

    @property
    def max_trip_count(self) -> int:
        return self.counter.range.high + 1

    @property
    def work(self) -> int:
        return self.iteration_work * self.max_trip_count

    @property
    def exits_early(self) -> bool:
        return self.condition is not None

    @property
    def may_hoist(self) -> bool:
        """Whether the body of a single loop is worth searching for work to hoist."""
        return self.is_dynamic and not self.exits_early

    def is_small(self, costs: Costs) -> bool:
        """Return whether no transformation could save as much time as it takes to compile."""
        n = self.max_trip_count
        return n <= 1 or (n < costs.min_trip_count and self.work < costs.min_loop_work)

    def find_retracing_obstacle(self) -> str | None:
        """Return why the body must not be traced once for each of several capacities, if so."""
        # An outer loop that varies this one's trip count may itself be traced many times.
        if self.is_inner and not isinstance(self.trip_count, int):
            return f"the loop is nested, with the run-time trip count {self.trip_count}"
        return None

    def __str__(self) -> str:
        parts = [f"trip count {self.trip_count}", f"{self.node_count} nodes"]
        parts += [f"work {self.iteration_work} x {self.max_trip_count}"]
        parts += [f"{length} <= {size}" for length, size in self.lengths.items()]
        parts += [f"{s.label} is {s.dependence.name}" for s in self.states]
        return "; ".join(parts)


def summarize_loop(
    scope: Scope, full_body: TracedBody, trip_count: Size, is_predicable: bool
) -> LoopSummary:
    """Return the summary of the loop that runs `full_body` for `trip_count` iterations."""
    body, info, jaxpr = full_body.body, full_body.info, full_body.subtrace.jaxpr
    structure, counter, costs = body.structure, full_body.counter, scope.target.costs

    def is_counter_function(size: Size) -> bool:
        """Return whether `size` changes between iterations, and is known before the body runs."""
        symbols = get_symbols(size)
        others = [symbol.as_expr() for symbol in symbols - {counter}]
        return counter in symbols and scope.is_in_scope(*others)

    def analyze_input(x: Value, inner_index: int) -> Footprint | None:
        accesses = collect_accesses(full_body, body.fgraph.inputs[inner_index])
        return compute_footprint(full_body, x, accesses)

    rings = zip(body.recorded, full_body.ring_sizes, strict=True)
    ring_states = [output.state for output, size in rings if size]

    def summarize_state(k: int) -> StateSummary:
        spec, variables = full_body.carries[k], body.get_state_variables(k)
        is_array = k >= body.stack_count and isinstance(spec.initial, Padded)
        is_analyzable = is_array and not spec.varying_axes
        accesses = collect_accesses(full_body, *variables) if is_analyzable else []
        name = find_initial_name(body.node.inputs[structure.states[k].outer_input])
        has_ring = k in ring_states
        return StateSummary(
            f"state {k} ({name})" if name else f"state {k}",
            dependences.classify_dependence(full_body, k, accesses),
            None if has_ring else compute_footprint(full_body, spec.initial, accesses),
            body.has_history(k),
            max((spec.capacities[axis] for axis in spec.varying_axes), default=0),
            prod(spec.capacities),
            dependences.find_forwarded_element(scope, full_body, k, accesses),
        )

    requests = [r for r in info.requests if is_counter_function(r.length)]
    slices = DynamicSubtensor | DynamicIncSubtensor
    has_slices = any(isinstance(node.op, slices) for node in body.nodes)
    last_node = body.fgraph.outputs[-1].owner
    condition = (*scope.path, last_node) if last_node else scope.path
    return LoopSummary(
        counter=counter,
        trip_count=trip_count,
        condition=condition if body.exits_early else None,
        is_inner=bool(scope.loop_depth),
        node_count=len(body.nodes),
        iteration_work=full_body.estimate_work(costs),
        batched_work=full_body.estimate_work(replace(costs, kernel_launch_work=0)),
        has_ragged_loop=any(
            control_flow.has_control_flow([equation])
            for equation in jaxpr.eqns
            if equation.primitive.name in ("while", "scan", "loop_kernel")
        ),
        lengths={request.length: request.choice.capacity for request in requests},
        classes=next(
            (c for c in info.size_classes if is_counter_function(c.case)), None
        ),
        sequences=tuple(
            analyze_input(make_row_placeholder(x), indices.inner_input)
            for x, indices in zip(body.sequences, structure.sequences, strict=True)
        ),
        states=tuple(map(summarize_state, range(len(body.states)))),
        non_sequences=tuple(
            analyze_input(x, indices.inner_input)
            for x, indices in zip(body.non_sequences, structure.non_sequences)
        ),
        is_dynamic=bool(info.requests or info.size_classes or has_slices),
        effectful_ops=tuple(kernel.source.op for kernel in info.effectful_kernels),
        has_jax_effects=bool(jaxpr.effects),
        has_host_callback=bool(info.host_paths) or dataflow.has_callback(jaxpr),
        has_ring_buffer=bool(ring_states),
        is_predicable=is_predicable,
    )
