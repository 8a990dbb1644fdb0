"""Unrolling of a loop whose lengths change geometrically, as in an FFT or a pyramid.

One capacity for each length would be far too large, above all where lengths have a fixed
product. Such a loop is short, and each of its iterations has static shapes::

    for k in range(18):                          x = f(x.reshape(1, 2, 131072))
        x = f(x.reshape(2**k, 2, -1))    ->      x = f(x.reshape(2, 2, 65536))
                                                 ...
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise

import jax
import numpy as np

from pytensor.bounds import Size, all_of, equal, get_symbols, less
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.link.jax.core.abstract_values import get_expr, is_discrete
from pytensor.link.jax.core.padded import Padded, Value
from pytensor.link.jax.core.planner import Planner, UnboundedLengthError
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.subtraces import FlatPadded, Subtrace, trace_jaxpr
from pytensor.link.jax.core.trace_info import LoopDecision
from pytensor.link.jax.cost_model import capacities as thresholds
from pytensor.link.jax.loops.codegen import outputs
from pytensor.link.jax.loops.codegen.body import LoopBody
from pytensor.link.jax.loops.codegen.carry import STATE_LENGTH_NAME
from pytensor.link.jax.loops.codegen.traced_body import TracedBody, tabulate_size
from pytensor.link.jax.loops.plans import LoopPlan
from pytensor.link.jax.lowering.rules.joining import concatenate_padded
from pytensor.scalar import basic as ps
from pytensor.tensor.rewriting.runtime_lengths import get_length_inputs


_POWER_OPS = ps.Pow, ps.Exp2


@dataclass(frozen=True)
class GeometricallyUnrolled(LoopPlan):
    """One copy of the body for each iteration."""

    name = "unrolling"
    trip_count: int

    def __str__(self) -> str:
        return (
            f"unrolled {self.trip_count} times, since its lengths change geometrically"
        )


class _NotUnrollableError(NotImplementedError):
    """The loop is too long, or its trip count or a length is data-dependent."""


def trace_or_unroll(
    scope: Scope, body: LoopBody, trip_count: Size, trace: Callable[[], TracedBody]
) -> TracedBody | list[Value]:
    """Return the outputs of the loop if it is unrolled, and else the full body ``trace()``."""
    try:
        full_body = trace()
    except UnboundedLengthError:
        if (unrolled := _trace_unrolled(scope, body, trip_count)) is None:
            raise
        return _emit_unrolled(scope, unrolled)
    # Each trace of an enclosing loop would probe this one again.
    key = body.fgraph, *(isinstance(n, int) for n in (trip_count, *_list_lengths(body)))
    is_rolled = key in scope.planner.rolled_loops and full_body.subtrace.values
    if not is_rolled and _may_benefit(scope, full_body):
        if unrolled := _trace_unrolled(scope, body, trip_count):
            return _emit_unrolled(scope, unrolled)
        scope.planner.rolled_loops.add(key)
    return full_body


def _list_lengths(body: LoopBody) -> list[Size]:
    operands = *body.states, *body.non_sequences
    return [n for x in operands if isinstance(x, Padded) for n in x.lengths]


def _is_geometric(lengths: Sequence[Size]) -> bool:
    """Return whether `lengths` are static, and all rise or all fall by a large factor."""
    values = [n for n in lengths if isinstance(n, int) and n > 0]
    if not len(values) == len(lengths) >= thresholds.PROBED_ITERATION_COUNT:
        return False
    pairs = list(pairwise(values if values[0] < values[-1] else values[::-1]))
    is_affine = len({b - a for a, b in pairs}) == 1
    return not is_affine and all(
        b >= thresholds.MIN_GEOMETRIC_RATIO * a for a, b in pairs
    )


def _may_benefit(scope: Scope, full_body: TracedBody) -> bool:
    """Return whether `full_body` is expensive, and has a length that may be geometric."""
    subtrace, info = full_body.subtrace, full_body.info
    if subtrace.values is None:
        return isinstance(subtrace.scope.error, MemoryError)
    if info.host_paths:
        return False

    def may_be_geometric(length: Size) -> bool:
        if (values := tabulate_size(length, full_body.counter)) is not None:
            return _is_geometric(values[: thresholds.PROBED_ITERATION_COUNT].tolist())
        symbols = get_symbols(length) - {full_body.counter}
        return not scope.is_in_scope(*(symbol.as_expr() for symbol in symbols))

    is_varying = any(spec.varying_axes for spec in full_body.carries)
    if not (is_varying or any(may_be_geometric(r.length) for r in info.requests)):
        return False
    # A speculated capacity may be far below the one that a run requires.
    is_speculated = any(r.choice.is_speculated for r in info.requests)
    is_speculated |= any(spec.speculated_axes for spec in full_body.carries)
    work = full_body.estimate_work(scope.target.costs) * full_body.iterations.stop
    return is_speculated or work >= thresholds.MIN_UNROLLED_WORK


def _trace_unrolled(scope: Scope, body: LoopBody, trip_count: Size) -> Subtrace | None:
    """Return the trace of the unrolled loop, or None if it has no geometric length."""
    planner, limit = scope.planner, _get_max_trip_count(body)
    if (hint := planner.peek_value(trip_count)) is None:
        if scope.loop_depth or not scope.target.can_rerun:
            return None
    elif hint < thresholds.PROBED_ITERATION_COUNT or (
        hint > limit and not body.exits_early
    ):
        return None
    if not _has_geometric_length(scope, body):
        return None
    # All longer loops share one program.
    if not body.exits_early and _specialize_size(scope, less(limit, trip_count)) != 0:
        return None
    if (count := _specialize_size(scope, trip_count)) is None or count < 1:
        return None
    lower = partial(_lower_iterations, _specialize_inputs(scope, body), count)
    try:
        return Subtrace.from_function(scope, lower, is_loop_body=True)
    except (_NotUnrollableError, UnboundedLengthError):
        return None


def _specialize_size(scope: Scope, size: Size) -> int | None:
    return (
        size if isinstance(size, int) else scope.planner.specialize_value(scope, size)
    )


def _specialize_inputs(scope: Scope, body: LoopBody) -> LoopBody:
    """Return `body` with a constant for each integer scalar input of a power in a length.

    Those take few values, unlike an offset.
    """
    lengths = ancestors(x for node in body.nodes for x in get_length_inputs(node))
    is_power = lambda op: isinstance(getattr(op, "scalar_op", op), _POWER_OPS)
    operands = set(ancestors(x for x in lengths if is_power(x.owner_op)))

    def specialize_input(x: Value, inner_index: int) -> Value:
        is_size = body.fgraph.inputs[inner_index] in operands and is_discrete(x)
        if not is_size or x.ndim or x.symbolic_values is None or x.dtype == "uint64":
            return x
        value = _specialize_size(scope, get_expr(x))
        return x if value is None else Padded.from_array(np.array(value, x.dtype))

    states = [x.inner_input for x in body.structure.states]
    non_sequences = [x.inner_input for x in body.structure.non_sequences]
    return replace(
        body,
        states=[*map(specialize_input, body.states, states)],
        non_sequences=[*map(specialize_input, body.non_sequences, non_sequences)],
    )


def _emit_unrolled(scope: Scope, unrolled: Subtrace) -> list[Value]:
    """Return the outputs of the `unrolled` loop, or raise the error that ended its trace."""
    flat, status = unrolled()
    scope.merge_children(status, unrolled.scope)
    if unrolled.values is None:
        assert unrolled.scope.error is not None
        raise unrolled.scope.error
    pairs = zip(unrolled.values, flat, strict=True)
    return [_export_value(scope, *pair) for pair in pairs]


def _export_value(scope: Scope, value: Value, flat: Value) -> Value:
    """Return the `value` of a child of `scope`, given its `flat` form in `scope`."""
    if not isinstance(flat, FlatPadded):
        return flat
    if value.is_known:
        return value
    lengths = [
        length
        if scope.is_in_scope(length)
        else scope.symbol(STATE_LENGTH_NAME, traced, 0, capacity)
        for length, traced, capacity in zip(
            value.lengths, flat.lengths, value.capacities
        )
    ]
    return Padded(flat.data, tuple(lengths))


def _get_max_trip_count(body: LoopBody) -> int:
    limit = thresholds.MAX_UNROLLED_NODE_COUNT // max(len(body.nodes), 1)
    return min(limit, thresholds.MAX_UNROLLED_TRIP_COUNT)


def _run_iterations(
    scope: Scope, body: LoopBody, values: dict[Variable, Value]
) -> Iterator[list[Value]]:
    """Yield the results of each iteration, and leave its intermediates in `values`."""
    states = list(body.states)
    for k in range(_get_max_trip_count(body)):
        rows = jax.tree.map(lambda x: x[0], body.slice_sequences(slice(k, k + 1)))
        inputs = body.make_inner_inputs(scope, k, rows, states)
        values.clear()
        values.update(zip(body.fgraph.inputs, inputs, strict=True))
        inner_outputs = scope.interpreter.compute_outputs(scope, body.fgraph, values)
        results = body.collect_results(scope, k, states, inner_outputs)
        states = results[: len(states)]
        yield results
    raise _NotUnrollableError


def _has_geometric_length(scope: Scope, body: LoopBody) -> bool:
    """Return whether the first iterations of `body` have a static length that is geometric."""
    history: dict[tuple[Variable, int], list[Size]] = {}

    def record_lengths() -> None:
        # This planner adds no guard and no assumption to the program.
        planner = Planner(scope.target)
        planner.rolled_loops = scope.planner.rolled_loops
        probe = Scope(scope.interpreter, planner, scope, is_loop_body=True)
        values: dict[Variable, Value] = {}
        iterations = _run_iterations(probe, body, values)
        # The program reports any error from the trace that it keeps.
        with suppress(Exception):
            for _ in islice(iterations, thresholds.PROBED_ITERATION_COUNT):
                for variable, value in values.items():
                    lengths = value.lengths if isinstance(value, Padded) else ()
                    for axis, length in enumerate(lengths):
                        history.setdefault((variable, axis), []).append(length)

    trace_jaxpr(record_lengths)
    return any(map(_is_geometric, history.values()))


def _lower_iterations(body: LoopBody, trip_count: int, scope: Scope) -> list[Value]:
    """Return the outputs of the Scan, after `trip_count` iterations or an earlier exit."""
    history = []
    for results in islice(_run_iterations(scope, body, {}), trip_count):
        history.append(results)
        if scope.trace_info.host_paths or (
            body.exits_early and not results[-1].is_known
        ):
            raise _NotUnrollableError
        if body.exits_early and results[-1].data:
            break
    count = len(history)
    scope.trace_info.loops.append(
        LoopDecision(scope.path, GeometricallyUnrolled(count), ())
    )

    values = {x.outer_output: y for x, y in zip(body.structure.states, history[-1])}
    for output in body.outputs:
        index, kept = output.outer_index, output.kept_rows
        if output.state is not None and output.is_final_state:
            if output.state >= body.stack_count:
                values[index] = _add_row_axis(values[index])
            continue
        column = len(body.states) + body.recorded.index(output)
        last = history[-max(kept, 1) :] if isinstance(kept, int) else history
        rows = tuple(_add_row_axis(results[column]) for results in last)
        error = ValueError("An output of the Scan has changed shape between iterations")
        for row in rows:
            scope.require(all_of(*map(equal, row.lengths, rows[0].lengths)), error)
        stack = concatenate_padded(scope, rows, 0, rows[0].dtype)
        if all(row.is_known and row.lengths == rows[0].lengths for row in rows):
            # Such as the lengths from which a gradient's loop slices its states.
            stack = Padded.from_array(np.concatenate([row.data for row in rows]))
        values[index] = outputs.select_kept_rows(
            scope, output, stack, count, trip_count
        )
    return [values[index] for index in range(len(values))]


def _add_row_axis(x: Padded) -> Padded:
    return Padded(x.data[None], (1, *x.lengths))
