"""Assembling a Scan's outputs from its final states and its recorded rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_

import jax
import jax.numpy as jnp
import numpy as np

from pytensor.bounds import Size, less, less_equal, maximum, minimum, select
from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.core.abstract_values import get_value_range, is_discrete
from pytensor.link.jax.core.padded import Padded, Value, get_jax_dtype, resize_array
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.subtraces import FlatPadded, unify_item_lengths
from pytensor.link.jax.loops.codegen.body import LoopBody, StackedOutput
from pytensor.link.jax.loops.codegen.emission import EmittedLoop
from pytensor.link.jax.loops.codegen.list_carry import ListCarrySpec
from pytensor.link.jax.loops.codegen.sequential import LoopState
from pytensor.link.jax.loops.codegen.traced_body import BodyVariant, TracedBody
from pytensor.link.jax.loops.plans import LoopPlan, VectorizedByClass
from pytensor.link.jax.lowering import indexing
from pytensor.link.jax.lowering.rules.joining import concatenate_padded
from pytensor.scan.state_types import RAGGED_OUTPUT_HINT


def assemble_outputs(
    scope: Scope,
    full_body: TracedBody,
    emitted: EmittedLoop,
    state: LoopState,
    stacks: list[list[PyTree]],
    trip_count: Size,
) -> list[Value]:
    """Return a Scan's outer outputs, given the final `state` and `stacks` from `run_loop`."""
    body, count = full_body.body, trip_count
    if body.exits_early:
        low = int(scope.guard_or_false(less(0, trip_count)))
        high = full_body.iterations.stop
        count = scope.symbol("<iterations run>", state.counter, low, high)
        count = minimum(count, trip_count)
    results = {}
    for x, spec, flat in zip(body.structure.states, full_body.carries, state.carry):
        if isinstance(spec, ListCarrySpec):
            results[x.outer_output] = spec.load_final_state(scope, flat, count)
        else:
            results[x.outer_output] = spec.unpack_state(scope, flat)

    for output in body.outputs:
        index = output.outer_index
        if output.state is not None and output.is_final_state:
            if output.state >= body.stack_count:
                last = results[index]
                results[index] = Padded(last.data[None], (1, *last.lengths))
            continue
        k = body.recorded.index(output)
        values = [x.select_recorded(x.subtrace.values)[k] for x in emitted.bodies]
        if ring := state.rings[k]:
            stack = _unroll_ring(scope, ring, count)
            rows = _wrap_stack(scope, stack, values, minimum(count, len(ring.data)))
        else:
            stack = _concatenate_stacks([x[k] for x in stacks], emitted.plan)
            rows = _wrap_stack(scope, stack, values, count)
        rows = select_kept_rows(scope, output, rows, count, trip_count)
        if output.initial is None:
            shape = body.node.outputs[index].type.shape
            rows = _clear_lengths_unless(scope, less(0, trip_count), rows, shape)
        results[index] = rows
    return [results[index] for index in range(len(results))]


def _concatenate_stacks(stacks: Sequence[FlatPadded], plan: LoopPlan) -> FlatPadded:
    """Return the rows of the `stacks` that `plan` recorded, in the order of their iterations."""
    tail = [*map(max, zip(*(s.data.shape[1:] for s in stacks), strict=True))]
    resize_rows = lambda x: resize_array(x, (len(x), *tail))
    stacks = [s._replace(data=resize_rows(s.data)) for s in stacks]
    stack: FlatPadded = jax.tree.map(lambda *parts: jnp.concatenate(parts), *stacks)
    if isinstance(plan, VectorizedByClass):
        order = np.argsort(np.concatenate(plan.classes))
        stack = jax.tree.map(lambda rows: rows[order], stack)
    return stack


def _wrap_stack(
    scope: Scope, stack: FlatPadded, values: Sequence[Padded], count: Size
) -> Padded:
    """Return the first `count` rows of `stack`. `values` has the row as each body traced it."""
    valid = scope.make_mask([count], [len(stack.data)])
    lengths = unify_item_lengths(scope, stack, values, valid, RAGGED_OUTPUT_HINT)
    rows = Padded(stack.data, (count, *lengths))
    if not is_discrete(rows) or rows.dtype == "uint64":
        return rows
    interval = reduce(or_, map(get_value_range, values))
    return rows.with_abstract_value(symbolic_range=(interval.low, interval.high))


def _unroll_ring(scope: Scope, ring: FlatPadded, count: Size) -> FlatPadded:
    """Return the rows in `ring` after `count` iterations, oldest first."""
    if (size := len(ring.data)) > 1:
        oldest = scope.value(maximum(count, size)) % size
        ring = jax.tree.map(lambda rows: jnp.roll(rows, -oldest, axis=0), ring)
    return ring


def select_kept_rows(
    scope: Scope, output: StackedOutput, rows: Padded, count: Size, trip_count: Size
) -> Padded:
    """Return Scan's value of `output`, after `count` of `trip_count` iterations recorded `rows`.

    That is the last `output.kept_rows` of the initial and recorded rows. If there are fewer,
    zeros follow, less one for each iteration that an early exit skipped.
    """
    kept, total, initial = output.kept_rows, count, output.initial
    if initial is not None:
        total += initial.lengths[0]
        if not scope.guard_or_false(less_equal(kept, rows.lengths[0])):
            rows = concatenate_padded(scope, (initial, rows), 0, initial.dtype)

    available = rows.capacities[0]
    if scope.guard_or_false(less_equal(kept, total)):
        return _read_last_rows(scope, rows, kept, *scope.room(kept, available)[:2])

    present = minimum(kept, rows.lengths[0])
    capacity = present if isinstance(present, int) else available
    rows = _read_last_rows(scope, rows, present, present, capacity)
    shortened = maximum(kept - (trip_count - count), 0)
    adds_no_zeros = scope.guard_or_false(less_equal(kept, total + trip_count - count))
    length = select(less(total, kept), shortened, kept)
    length, capacity = scope.room(length, available if adds_no_zeros else None)[:2]
    data = resize_array(scope.fill(rows, 0, [0]), (capacity, *rows.capacities[1:]))
    if bounds := rows.symbolic_range:
        bounds = minimum(bounds[0], 0), maximum(bounds[1], 0)
    return Padded(data, (length, *rows.lengths[1:]), symbolic_range=bounds)


def _read_last_rows(
    scope: Scope, rows: Padded, count: Size, length: Size, capacity: int
) -> Padded:
    """Return the last `count` of `rows`, whose `length` is `count` or its specialized value."""
    last = indexing.SliceIndex(rows.lengths[0] - count, 1, length, capacity)
    return indexing.read_subtensor(scope, rows, indexing.make_axis_index(rows, 0, last))


def _clear_lengths_unless(
    scope: Scope, has_run: Size, rows: Padded, static_shape: Sequence[int | None]
) -> Padded:
    """Return `rows`, with length 0 on each axis that `static_shape` leaves open, unless `has_run`.

    With no iteration, there is no row from which to take those lengths.
    """
    if scope.guard_or_false(has_run):
        return rows
    lengths = list(rows.lengths)
    for axis, size in enumerate(static_shape):
        if axis == 0 or (size is None and scope.target.can_rerun):
            lengths[axis] = select(has_run, lengths[axis], 0)
    return rows.wrap_rearranged(rows.data, lengths)


def infer_row_shapes(scope: Scope, body: LoopBody) -> dict[int, tuple[int, ...]]:
    """Return the static shape of a row of each recorded output, by its outer index.

    Upstream's JAX mode gives these shapes to a Scan whose trip count is statically 0.
    """
    if not isinstance(body.trip_count, int):
        return {}
    sequences = [
        Padded(np.zeros((1, *x.capacities[1:]), x.dtype), (1, *x.lengths[1:]))
        for x in body.sequences
    ]
    variant = BodyVariant.from_body(scope, replace(body, sequences=sequences), 1)
    traced = variant.trace_body(scope)
    rows = zip(body.recorded, traced.select_recorded(traced.subtrace.values))
    return {output.outer_index: x.capacities for output, x in rows if not x.padded_axes}


def make_empty_outputs(
    body: LoopBody, inputs: Sequence[Value], row_shapes: Mapping[int, tuple[int, ...]]
) -> list[Value]:
    """Return the outputs of a Scan with no iteration: its states as given, and empty stacks."""
    results = [inputs[x.outer_input] for x in body.structure.outputs]
    for index in (x.outer_output for x in body.structure.nit_sots):
        output_type = body.node.outputs[index].type
        shape = row_shapes.get(index, [n or 0 for n in output_type.shape[1:]])
        results[index] = jnp.zeros([0, *shape], get_jax_dtype(output_type.dtype))
    return results
