"""Value ranges and strides of integer states, such as an offset that only grows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pytensor.bounds import Interval, compute_range, unwrap
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.link.jax.core import abstract_values
from pytensor.link.jax.core.abstract_values import get_expr, get_value_range
from pytensor.link.jax.core.padded import Padded, Value
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.loops.codegen.traced_body import BodyVariant
from pytensor.tensor.rewriting.runtime_lengths import Index, get_node_indices, is_mask
from pytensor.tensor.subtensor import AdvancedIncSubtensor, IncSubtensor


@dataclass(frozen=True, eq=False)
class _InductionVariant(BodyVariant):
    """Evaluates only the nodes that compute the integer states `candidates`."""

    candidates: Sequence[int]
    #: The result: the range of each state's change in one iteration, and of its next value.
    ranges: dict[int, tuple[Interval, Interval]] = field(default_factory=dict)

    def evaluate_body(
        self, scope: Scope, rows: list[Value], states: list[Value]
    ) -> list[Value]:
        body, interpreter = self.body, scope.interpreter
        inputs = body.make_inner_inputs(scope, self.iteration, rows, states)
        values = dict(zip(body.fgraph.inputs, inputs, strict=True))
        for k in self.candidates:
            before, after = body.get_state_variables(k)
            for _ in interpreter.walk_nodes(scope, toposort([after]), values):
                pass
            old, new = values[before], interpreter.get_value(after, values)
            change = unwrap(get_expr(new) - get_expr(old), 8 * old.dtype.itemsize)
            self.ranges[k] = compute_range(change), get_value_range(new)
        return []


def _is_scalar_arithmetic(variable: Variable) -> bool:
    return all(
        getattr(output.type, "ndim", None) == 0 and not hasattr(node.op, "inner_inputs")
        for node in toposort([variable])
        for output in node.outputs
    )


def _count_element_writes(before: Variable, after: Variable) -> int | None:
    """Return how many writes to one element turn `before` into `after`, if only those do."""
    count = 0
    while after is not before:
        if not isinstance(after.owner_op, IncSubtensor | AdvancedIncSubtensor):
            return None
        indices = get_node_indices(node := after.owner)
        if len(indices) != after.type.ndim or not all(map(_is_scalar_index, indices)):
            return None
        after, count = node.inputs[0], count + 1
    return count


def _is_scalar_index(index: Index) -> bool:
    return not (isinstance(index, slice) or is_mask(index) or index.type.ndim)


def _count_nonzero(x: Padded) -> int | None:
    """Return an upper bound on the elements of `x` that are not zero, if one is known."""
    if x.is_known:
        return int(np.count_nonzero(x.data))
    is_zero = abstract_values.is_discrete(x) and get_value_range(x) == Interval(0, 0)
    return 0 if is_zero else x.max_nonzero


def _bound_nonzero_counts(variant: BodyVariant) -> BodyVariant:
    """Return `variant`, with a bound for each state that gains few nonzero elements at a time."""
    body, carries = variant.body, list(variant.carries)
    for k, x in enumerate(body.states):
        if k >= body.stack_count and isinstance(x, Padded) and x.ndim:
            gain = _count_element_writes(*body.get_state_variables(k))
            if gain is not None and (count := _count_nonzero(x)) is not None:
                carries[k] = replace(carries[k], nonzero_growth=(count, gain))
    return replace(variant, carries=carries)


def bound_induction_variables(scope: Scope, variant: BodyVariant) -> BodyVariant:
    """Return `variant`, with the range and the stride of each signed integer scalar state.

    An array state gets a bound on its nonzero elements, if that follows from the loop.
    """
    variant = _bound_nonzero_counts(variant)
    body, carries, counter = variant.body, list(variant.carries), variant.counter
    candidates = [
        k
        for k, x in enumerate(body.states)
        if k >= body.stack_count
        and abstract_values.is_discrete(x)
        and (x.ndim, x.dtype.kind) == (0, "i")
        and _is_scalar_arithmetic(body.get_state_variables(k)[1])
    ]
    if not candidates:
        return variant
    probe = _InductionVariant(body, variant.carries, counter, candidates)
    probe.trace_body(scope)
    for k, (change, next_range) in probe.ranges.items():
        initial, drift = get_value_range(body.states[k]), change * counter.range
        linear = Interval(initial.low + drift.low, initial.high + drift.high)
        interval = initial | next_range
        if linear.is_within(Interval.from_dtype(body.states[k].dtype)):
            low, high = max(interval.low, linear.low), min(interval.high, linear.high)
            interval = Interval(low, high)
        stride = change.low if change.size == 1 else None
        carries[k] = replace(carries[k], interval=interval, stride=stride)
    return replace(variant, carries=carries)
