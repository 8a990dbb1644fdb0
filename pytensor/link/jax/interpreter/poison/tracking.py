"""Tracking poison through one walk over a graph."""

from collections.abc import Sequence

from pytensor.bounds import equal, product
from pytensor.graph.basic import Apply, Variable
from pytensor.link.jax.core.errors import is_bounds_error
from pytensor.link.jax.core.padded import Array, Padded, Value, apply_mask
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.interpreter.poison.indices import (
    align_index_poison,
    clamp_index,
    find_integer_indices,
)
from pytensor.link.jax.interpreter.poison.propagation import (
    Poison,
    make_broadcastable,
    mask_poison,
    merge_poisons,
    propagate_poison,
    rearrange_poison,
    reduce_poisons,
)
from pytensor.link.jax.interpreter.poison.selects import SelectAnalysis, is_select
from pytensor.link.jax.lowering.indexing import ArrayIndex, SliceIndex
from pytensor.link.jax.lowering.switch_operands import record_switch_operands
from pytensor.tensor.math import Dot
from pytensor.tensor.rewriting.runtime_lengths import READ_OPS, UPDATE_OPS
from pytensor.tensor.shape import Shape, Shape_i


class PoisonTracker:
    """Lowers nodes in `scope`, and records the poison of their results."""

    def __init__(self, scope: Scope, selects: SelectAnalysis):
        self.scope, self.selects = scope, selects
        self._poisons: dict[Variable, Array] = {}
        record_switch_operands(scope, selects.switch_operands)

    def copy_to(self, scope: Scope) -> "PoisonTracker":
        """Return a tracker that continues this walk in the child `scope`."""
        tracker = PoisonTracker(scope, self.selects)
        tracker._poisons = dict(self._poisons)
        return tracker

    def consume_variable(self, variable: Variable) -> None:
        """Make the call raise if any element of `variable` is poisoned."""
        self._report_poisons([self._poisons.get(variable)])

    def _report_poisons(self, poisons: Sequence[Poison]) -> None:
        if (code := reduce_poisons(poisons)) is not None:
            self.scope.status_builder.error_codes.append(code)

    def apply_node(self, node: Apply, inputs: list[Value]) -> list[Value]:
        """Return the values of the outputs of `node`, and record or report their poison."""
        scope, op, discardable = self.scope, node.op, self.selects.discardable
        if not discardable or isinstance(op, Shape | Shape_i):
            return scope.interpreter.apply_node(scope, node, inputs)
        poisons = [self._poisons.get(variable) for variable in node.inputs]
        may_discard = not discardable.isdisjoint(node.outputs)
        is_zeroed = isinstance(op, UPDATE_OPS) and node.inputs[1] in self.selects.zeroed
        if isinstance(op, READ_OPS + UPDATE_OPS) and (may_discard or is_zeroed):
            outputs, poison = self._apply_indexing(node, inputs, poisons)
        else:
            outputs, poison = self._apply_generic_node(
                node, inputs, poisons, may_discard
            )

        if poison is None or not may_discard:
            self._report_poisons([poison])
            return outputs
        for variable, value in zip(node.outputs, outputs, strict=True):
            ndim = len(getattr(value, "lengths", ()))
            if len(outputs) == 1 and poison.ndim == ndim:
                self._poisons[variable] = poison
            else:
                self._poisons[variable] = poison.max(initial=0).reshape((1,) * ndim)
        return outputs

    def _apply_generic_node(
        self, node: Apply, inputs: list[Value], poisons: list[Poison], may_discard: bool
    ) -> tuple[list[Value], Poison]:
        """Return the outputs of `node` and their poison, given the `poisons` of `inputs`.

        `may_discard` says whether a select may discard those outputs.
        """
        scope = self.scope
        if not (may_discard or is_select(node, self.selects.zeroed)):
            # Report first, so that no loop starts on a value that a clamped index read.
            self._report_poisons(poisons)
            poisons = []
        is_zeroed = [variable in self.selects.zeroed for variable in node.inputs]
        has_poison = any(poison is not None for poison in poisons)
        if has_poison and isinstance(node.op, Dot) and any(is_zeroed):
            inputs = [
                x if poison is None else x.with_data(apply_mask(x.data, poison == 0))
                for x, poison in zip(inputs, poisons, strict=True)
            ]
        outputs, node_poison = self._capture_bounds_errors(node, inputs, may_discard)

        poison = reduce_poisons(poisons)
        if has_poison and len(outputs) == 1 and isinstance(outputs[0], Padded):
            if all(p is None or isinstance(x, Padded) for p, x in zip(poisons, inputs)):
                scope.enter_node(node)
                poison, outputs[0] = propagate_poison(
                    scope, node, inputs, poisons, outputs[0], is_zeroed
                )
                scope.exit_node()
        return outputs, merge_poisons([poison, node_poison])

    def _capture_bounds_errors(
        self, node: Apply, inputs: list[Value], may_discard: bool
    ) -> tuple[list[Value], Poison]:
        """Lower `node`. If `may_discard`, turn its bounds errors into poison.

        Such errors come from a loop, a list or another Op that indexes internally.
        """
        scope, builder = self.scope, self.scope.status_builder
        start, check_count = len(builder.error_codes), len(scope.planner.checks)
        previous, scope.may_discard = (
            scope.may_discard,
            scope.may_discard or may_discard,
        )
        try:
            outputs = scope.interpreter.apply_node(scope, node, inputs)
        finally:
            scope.may_discard = previous
        checks = enumerate(scope.planner.checks[check_count:], check_count + 1)
        codes = [code for code, check in checks if is_bounds_error(check.error)]
        if may_discard and codes:
            return outputs, merge_poisons(builder.extract_codes(start, codes))
        return outputs, None

    def _apply_indexing(
        self, node: Apply, inputs: list[Value], poisons: list[Poison]
    ) -> tuple[list[Value], Poison]:
        """Like `_apply_generic_node`, for an indexing `node`, whose indices it clamps."""
        scope, x = self.scope, inputs[0]
        inputs, index_poisons = list(inputs), []
        scope.enter_node(node)
        for k, axis in find_integer_indices(node, inputs).items():
            inputs[k], new_poison = clamp_index(scope, inputs[k], axis, x.lengths[axis])
            if (poison := merge_poisons([poisons[k], new_poison])) is not None:
                index_poisons.append(poison)
            poisons[k] = None
        scope.exit_node()
        [output] = scope.interpreter.apply_node(scope, node, inputs)

        if isinstance(node.op, UPDATE_OPS):
            if node.inputs[1] in self.selects.zeroed and not node.op.set_instead_of_inc:
                index_poisons = [
                    self._mask_zero_increments(node, inputs, p) for p in index_poisons
                ]
            return [output], reduce_poisons([*poisons, *index_poisons])

        aligned = (
            align_index_poison(node, inputs, p, output.ndim) for p in index_poisons
        )
        output_poisons = [make_broadcastable(p, output.capacities) for p in aligned]
        if (poison := merge_poisons(output_poisons)) is not None:
            if scope.target.may_differentiate:
                output = output.with_data(scope.shield(output.data, poison == 0))
            # An empty result has no element to carry the poison.
            if (is_empty := equal(product(output.lengths), 0)) != 0:
                masked = [
                    apply_mask(p, scope.value(is_empty) != 0) for p in index_poisons
                ]
                self._report_poisons(masked)
        if poisons[0] is not None and isinstance(x, Padded):
            scope.enter_node(node)
            output_poisons.append(rearrange_poison(scope, node, inputs, poisons[0]))
            scope.exit_node()
            poisons[0] = None
        other_poison = reduce_poisons(poisons, output.ndim)
        return [output], merge_poisons([*output_poisons, other_poison])

    def _mask_zero_increments(
        self, node: Apply, inputs: Sequence[Value], poison: Array
    ) -> Array:
        """Return the `poison` of an index, cleared where the increment ``inputs[1]`` is 0."""
        axes = self.scope.trace_info.indices[node]
        ranks = [axis.array.ndim for axis in axes if isinstance(axis, ArrayIndex)]
        ndim = sum(isinstance(a, SliceIndex) for a in axes) + max(ranks, default=0)
        mask = self.scope.fill(inputs[1], 0) != 0
        mask = mask.reshape(((1,) * ndim + mask.shape)[mask.ndim :])
        return mask_poison(align_index_poison(node, inputs, poison, ndim), mask)
