"""The static shapes with which `scan` calls the user's step function.

Graph construction folds static lengths into constants, so a length of the initial state may
be declared inside the step function only if every later iteration starts with that length.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pytensor.compile.sharedvalue import collect_new_shareds
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape_i
from pytensor.tensor.type import TensorType


RAGGED_OUTPUT_HINT = (
    "To collect results of different shapes, append them to a typed list, as in "
    "`scan(lambda n, items: items.append(x[:n]), sequences=lengths, "
    "outputs_info=[pytensor.typed_list.empty_list(pt.dvector)])`"
)

#: The condition, outputs and updates that a step function returns.
type StepResult = tuple[Variable | None, list[Variable], Mapping[Variable, Variable]]


class StepTrace(NamedTuple):
    """The result of one call of the step function.

    Attributes
    ----------
    replacements
        The variable that was passed in place of each original state.
    """

    condition: Variable | None
    outputs: list[Variable]
    updates: Mapping[Variable, Variable]
    new_shareds: Sequence[Variable]
    replacements: dict[Variable, Variable]


def _is_contracted_with_invariant(
    state_input: Variable, state_output: Variable
) -> bool:
    """Return whether `state_output` multiplies `state_input` by an independent matrix.

    Such a `Dot` checks the shape of `state_input` at run time.
    """
    dependent, same_length = {state_input}, {state_input}
    for node in toposort([state_output]):
        if dependent.isdisjoint(node.inputs):
            continue
        if not same_length.isdisjoint(node.inputs):
            is_product = isinstance(getattr(node.op, "core_op", node.op), Dot)
            if is_product and not dependent.issuperset(node.inputs):
                return True
            if isinstance(node.op, Elemwise | DimShuffle | Join):
                same_length.update(node.outputs)
        dependent.update(node.outputs)
    return False


def _should_keep_length(
    state_input: Variable, state_output: Variable, axis: int, *, has_side_effects: bool
) -> bool:
    """Return whether to keep the static length of `state_input` along `axis`.

    This is a heuristic: where the type of `state_output` does not prove the length,
    `scan_check_state_shapes` adds a run-time check.
    """
    # The rewrites import Scan.
    from pytensor.tensor.rewriting.shape import ShapeFeature

    if state_output.type.shape[axis] is not None or state_input.type.shape[axis] == 1:
        return state_output.type.shape[axis] == state_input.type.shape[axis]
    length = ShapeFeature().shape_tuple(state_output)[axis]
    if not isinstance(length.owner_op, Shape_i) or length.owner.inputs[0].owner:
        return False
    # As in ``tanh(h @ W)``, the length is that of an input whose shape is not declared.
    return has_side_effects or _is_contracted_with_invariant(state_input, state_output)


def _widen_next_list(
    index: int, state_input: Variable, state_output: Variable
) -> Variable:
    """Return `state_output`, with a type that includes that of the list `state_input`."""
    # PyTensor imports typed lists on demand.
    from pytensor.typed_list.updates import widen_list

    if not hasattr(state_output, "ttype"):
        raise TypeError(
            f"Output {index} of the step function must be a {state_input.type}, like its "
            f"initial state, but is a {state_output.type}. Return `items.append(x)` or "
            "`items[k].set(x)`."
        )
    return widen_list(state_output, state_input.type.ttype)


def _relax_types(
    states: Mapping[int, Variable], trace: StepTrace
) -> dict[Variable, Variable]:
    """Map each of `states` that loses a static length in `trace` to a variable without it."""
    relaxed = {}
    for index, state in states.items():
        state_input = trace.replacements.get(state, state)
        # `scan` itself reports outputs that are missing or have the wrong rank.
        state_output = (
            trace.outputs[index] if index < len(trace.outputs) else state_input
        )
        if hasattr(state_input, "ttype"):
            list_type = _widen_next_list(index, state_input, state_output).type
            if list_type != state_input.type:
                relaxed[state] = list_type(name=state_input.name)
            continue
        if (
            not isinstance(state_input.type, TensorType)
            or not isinstance(state_output.type, TensorType)
            or state_output.type.ndim != state_input.type.ndim
        ):
            continue
        has_side_effects = bool(trace.new_shareds)
        shape = tuple(
            length
            if length is not None
            and _should_keep_length(
                state_input, state_output, axis, has_side_effects=has_side_effects
            )
            else None
            for axis, length in enumerate(state_input.type.shape)
        )
        if shape != state_input.type.shape:
            relaxed[state] = state_input.type.clone(shape=shape)(name=state_input.name)
    return relaxed


def trace_step(
    step: Callable[..., StepResult],
    arguments: Sequence[Variable],
    states: Mapping[int, Variable],
) -> StepTrace:
    """Call `step` on `arguments`, relaxing the static shapes of `states` to a fixed point.

    Parameters
    ----------
    states
        The `arguments` that are fed back, by the index of their output.
    """

    def call_step(replacements: dict[Variable, Variable]) -> StepTrace:
        with collect_new_shareds() as new_shareds:
            result = step(*(replacements.get(x, x) for x in arguments))
        return StepTrace(*result, new_shareds, replacements)

    trace = call_step({})
    while relaxed := _relax_types(states, trace):
        try:
            trace = call_step(trace.replacements | relaxed)
        except Exception:
            # The step needs the static lengths, which are then checked at run time.
            break
    for index, state in states.items():
        if hasattr(state, "ttype") and index < len(trace.outputs):
            state_input = trace.replacements.get(state, state)
            next_list = _widen_next_list(index, state_input, trace.outputs[index])
            if next_list.type != state_input.type:
                raise TypeError(
                    f"The step function fails for a {next_list.type}, which it returns "
                    f"as output {index}, given a {state_input.type}"
                )
            trace.outputs[index] = next_list
    return trace
