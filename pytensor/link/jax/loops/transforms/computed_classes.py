"""Size classes for a length that the body computes, such as the count of a mask.

The nodes that compute the length run first. The others run in the branch of its class::

    for t in range(n):                      for t in range(n):
        m = f(state)                            m = f(state)
        g(x[m])  # capacity 900     ->          if m.sum() <= 16: g(x[m])  # capacity 16
                                                elif m.sum() <= 32: ...
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from pytensor.bounds import Size, get_scope_depth, get_symbols, less, maximum
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors
from pytensor.link.jax.core.padded import Value
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.subtraces import Subtrace, lower_branches
from pytensor.link.jax.core.trace_info import Rejection
from pytensor.link.jax.cost_model import capacities as thresholds
from pytensor.link.jax.cost_model.loops import GRADIENT_NODE_FACTOR
from pytensor.link.jax.loops.analysis.summary import LoopSummary
from pytensor.link.jax.loops.codegen import emission
from pytensor.link.jax.loops.codegen.traced_body import BodyVariant, TracedBody
from pytensor.link.jax.loops.plans import LoopPlan
from pytensor.link.jax.lowering.indexing import count_true
from pytensor.tensor.basic import Nonzero
from pytensor.tensor.rewriting.runtime_lengths import get_length_inputs


@dataclass(frozen=True)
class SwitchedOnComputedLength(LoopPlan):
    """One loop, which branches to the least of `capacities` that holds a computed length."""

    name = "switching by a computed length"
    capacities: Sequence[int]

    def __str__(self) -> str:
        listed = ", ".join(map(str, self.capacities))
        return f"one loop over the capacities {listed} of a length that it computes"


def emit_computed_classes(
    scope: Scope, full_body: TracedBody, loop: LoopSummary
) -> emission.EmittedLoop | Rejection | None:
    """Return a loop that switches by size class, or None if the body computes no long length."""
    costs, reject = (
        scope.target.costs,
        partial(Rejection, SwitchedOnComputedLength.name),
    )
    smallest = costs.min_class_capacity
    if not (nodes := _find_length_nodes(scope, full_body, smallest)):
        return None
    if scope.is_batched:
        return reject("a batch of loops would run every branch")
    if reason := loop.find_retracing_obstacle():
        return reject(reason)
    if loop.work < costs.min_switched_work:
        return reject(f"the work {loop.work} is below {costs.min_switched_work}")

    def trace_classes(limits: Sequence[int | None]) -> TracedBody:
        arguments = full_body.body, full_body.carries, full_body.counter
        return _SplitVariant(*arguments, [*nodes], limits).trace_body(scope)

    # XLA may copy a state that passes through a conditional.
    overhead = thresholds.SWITCH_WORK + sum(state.size for state in loop.states)
    least_work = trace_classes([smallest]).estimate_work(costs) + overhead
    if thresholds.MIN_SWITCH_GAIN * least_work > loop.iteration_work:
        work = f"{least_work} of {loop.iteration_work}"
        return reject(f"the smallest class leaves the work of an iteration at {work}")

    top = max(nodes.values())
    factor = GRADIENT_NODE_FACTOR if scope.target.may_differentiate else 1
    count = costs.choose_segment_count(loop.node_count * factor)
    count = min(
        count, 1 + round(np.log(top / smallest) / np.log(thresholds.MIN_CLASS_RATIO))
    )
    unit = min(thresholds.CLASS_ALIGNMENT, smallest)
    sizes = unit * np.round(np.geomspace(smallest, top, count)[:-1] / unit).astype(int)
    plan = SwitchedOnComputedLength([*sizes.tolist(), top])
    bodies = [trace_classes([*sizes.tolist(), None])]
    make_runner = emission.make_sequential_runner
    return emission.collect_bodies(scope, full_body, plan, bodies, make_runner)


def _find_length_nodes(
    scope: Scope, full_body: TracedBody, smallest: int
) -> dict[Apply, int]:
    """Return the first nodes that need a capacity for a computed length, with that capacity.

    None of them depends on another, and each capacity is well above `smallest`.
    """
    depth, capacities = len(scope.path), dict[Apply, int]()
    for path, length, choice, _ in full_body.info.requests:
        symbols = (
            get_symbols(length) - {full_body.counter} - scope.planner.state_lengths
        )
        is_computed = any(symbol.depth == scope.depth + 1 for symbol in symbols)
        if is_computed and len(path) > depth:
            if choice.capacity >= thresholds.MIN_CLASS_RATIO * smallest:
                node = path[depth]
                capacities[node] = max(choice.capacity, capacities.get(node, 0))
    return {
        node: capacity
        for node, capacity in capacities.items()
        if not any(x.owner in capacities for x in ancestors(node.inputs))
    }


@dataclass(frozen=True, eq=False)
class _SplitVariant(BodyVariant):
    """The body, which branches once the inputs of `nodes` are known."""

    nodes: Sequence[Apply]
    #: The capacity of each class, in ascending order. None is the full capacity.
    limits: Sequence[int | None]

    def evaluate_body(
        self, scope: Scope, rows: list[Value], states: list[Value]
    ) -> list[Value]:
        body, interpreter, fgraph = self.body, scope.interpreter, self.body.fgraph
        inputs = body.make_inner_inputs(scope, self.iteration, rows, states)
        values = dict(zip(fgraph.inputs, inputs, strict=True))
        required = {x.owner for x in ancestors(x for n in self.nodes for x in n.inputs)}
        prefix = [node for node in body.nodes if node in required]
        tracker = interpreter.make_poison_tracker(scope, fgraph)
        for _ in interpreter.walk_nodes(scope, prefix, values, tracker):
            pass
        lengths = [n for node in self.nodes for n in _find_lengths(scope, node, values)]

        def run_class(limit: int | None, scope: Scope) -> list[Value]:
            if limit is not None:
                scope.capacity_limits |= dict.fromkeys(lengths, limit)
            class_values, class_tracker = dict(values), tracker.copy_to(scope)
            for _ in interpreter.walk_nodes(
                scope, body.nodes, class_values, class_tracker
            ):
                pass
            for output in fgraph.outputs:
                class_tracker.consume_variable(output)
            return [interpreter.get_value(x, class_values) for x in fgraph.outputs]

        longest = reduce(maximum, [0, *lengths])
        index = sum(less(limit or 0, longest) for limit in self.limits[:-1])
        branches = [partial(run_class, limit) for limit in self.limits]
        rematerialize = scope.target.may_differentiate
        outputs = lower_branches(scope, index, branches, rematerialize=rematerialize)
        return body.collect_results(scope, self.iteration, states, outputs)


def _find_lengths(
    scope: Scope, node: Apply, values: dict[Variable, Value]
) -> list[Size]:
    """Return the lengths that `node` needs a capacity for, and that `scope` has computed."""
    interpreter = scope.interpreter
    for x in get_length_inputs(node):
        if isinstance(node.op, Nonzero) or (
            getattr(x.type, "dtype", None) == "bool" and x.type.ndim
        ):
            # The node then reuses this symbol, in any child of `scope`.
            count_true(scope, interpreter.get_value(x, values))
    inputs = [interpreter.get_value(x, values) for x in node.inputs]
    probe = Subtrace.from_function(
        scope, lambda s: interpreter.apply_node(s, node, inputs)
    )
    lengths = dict.fromkeys(r.length for r in probe.scope.trace_info.requests)
    return [n for n in lengths if get_scope_depth(n) == scope.depth]
