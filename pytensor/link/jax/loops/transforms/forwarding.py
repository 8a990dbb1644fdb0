"""Store-to-load forwarding: an element that the next iteration reads is carried as a scalar.

It requires that an iteration writes nothing else to that array::

    for j in range(n):                          left = D[i, 0]
        D[i, j + 1] = f(D[i, j])      ->        for j in range(n):
                                                    D[i, j + 1] = left = f(left)

A loop on scalars is limited by the latency of the operations from one iteration to the next.
So minima and maxima are also reassociated, to use the forwarded element last.
"""

from collections.abc import Sequence
from functools import partial

from jax import lax

from pytensor.bounds import Size
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors
from pytensor.link.jax.core.padded import Padded
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.target import Target
from pytensor.link.jax.core.trace_info import Rejection
from pytensor.link.jax.loops.analysis.summary import LoopSummary
from pytensor.link.jax.loops.codegen import sequential
from pytensor.link.jax.loops.codegen.body import clone_node
from pytensor.link.jax.loops.codegen.carry import CarrySpec
from pytensor.link.jax.loops.codegen.emission import EmittedLoop, verify_trace
from pytensor.link.jax.loops.codegen.traced_body import BodyVariant, TracedBody
from pytensor.link.jax.loops.plans import Forwarded, ForwardedElement, Planned
from pytensor.link.jax.loops.transforms.hoisting import apply_hoisting
from pytensor.tensor.math import maximum, minimum


def plan_forwarding(loop: LoopSummary, target: Target) -> Planned[Forwarded]:
    elements = [state.forwarded for state in loop.states if state.forwarded]
    if elements and loop.lengths:
        reason = f"the length {next(iter(loop.lengths))} depends on the counter"
        return Rejection(Forwarded.name, reason)
    return Forwarded(loop.may_hoist, elements) if elements else None


def emit_forwarded_loop(
    scope: Scope, full_body: TracedBody, loop: LoopSummary, plan: Forwarded
) -> EmittedLoop | Rejection:
    """Trace the body with one more state for each of `plan.elements`."""
    body, carries = full_body.body, list(full_body.carries)
    # The gradient at a tie depends on the association.
    reassociates = not scope.target.may_differentiate
    # Different bodies share the variables that they compute in the same way.
    key = body.fgraph, reassociates, *((x.read, x.written) for x in plan.elements)
    build = lambda: _build_forwarded_graph(body.fgraph, plan.elements, reassociates)
    fgraph = scope.interpreter.get_or_compute(key, build)
    for element in plan.elements:
        data = carries[element.state].initial.data
        start = [scope.value(index) for index in element.first_index]
        initial = lax.dynamic_slice(data, start, [1] * len(start)).reshape(())
        carries.append(CarrySpec(Padded.from_array(initial)))
    traced = BodyVariant(body, carries, loop.counter, fgraph=fgraph).trace_body(scope)
    if plan.hoists:
        traced = apply_hoisting(scope, traced)
    runner = partial(_run_forwarded_loop, traced)
    return verify_trace(scope, plan, traced) or EmittedLoop(plan, [traced], [runner])


def _build_forwarded_graph(
    fgraph: FunctionGraph, elements: Sequence[ForwardedElement], reassociates: bool
) -> FunctionGraph:
    """Return a copy of `fgraph` with `elements` as its last inputs and outputs."""
    copies = {v: v.type() for v in (*fgraph.inputs, *(x.read for x in elements))}
    inputs = list(copies.values())
    for node in fgraph.toposort():
        if node.outputs[0] not in copies:
            outputs = clone_node(node, *(copies.get(v, v) for v in node.inputs))
            copies.update(zip(node.outputs, outputs, strict=True))
    outputs = [copies.get(v, v) for v in fgraph.outputs]
    for _, written, read, _ in elements:
        outputs.append(copies.get(written, written).astype(read.type.dtype))
    result = FunctionGraph(inputs, outputs, clone=False)
    if reassociates:
        _reassociate_extrema(result, result.inputs[len(fgraph.inputs) :])
    return result


def _reassociate_extrema(fgraph: FunctionGraph, forwarded: Sequence[Variable]) -> None:
    """``minimum(minimum(a, forwarded), b)  ->  minimum(minimum(a, b), forwarded)``"""

    def is_carried(x: Variable) -> bool:
        return any(v in forwarded for v in ancestors([x]))

    for node in fgraph.toposort():
        if node.op not in (minimum, maximum) or len(node.inputs) != 2:
            continue
        [out], (b, inner) = node.outputs, sorted(node.inputs, key=is_carried)
        if inner.owner_op == node.op and len(inner.owner.inputs) == 2:
            a, last = sorted(inner.owner.inputs, key=is_carried)
            is_only_carried = is_carried(last) and not (is_carried(a) or is_carried(b))
            if is_only_carried and a.type == b.type == last.type:
                fgraph.replace(out, node.op(node.op(a, b), last))


def _run_forwarded_loop(
    traced: TracedBody, scope: Scope, trip_count: Size, state: sequential.LoopState
) -> sequential.LoopResult:
    """Run `traced`, with the forwarded elements appended to the carry while it runs."""
    count = len(state.carry)
    elements = traced.variant.make_initial_carry(scope)[count:]
    state = state._replace(carry=[*state.carry, *elements])
    state, stacks = sequential.run_sequentially(traced, scope, trip_count, state)
    return state._replace(carry=state.carry[:count]), stacks
