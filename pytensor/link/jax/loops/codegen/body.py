"""One iteration of a `Scan`, on the values of its outer inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from pytensor.bounds import Size
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.core import abstract_values
from pytensor.link.jax.core.abstract_values import get_expr, is_discrete
from pytensor.link.jax.core.broadcasting import format_shape
from pytensor.link.jax.core.packed_list import PackedList
from pytensor.link.jax.core.padded import Array, IndexProxy, Padded, Value, resize_array
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.slotted_list import SlottedList
from pytensor.link.jax.lowering.indexing import ScalarIndex, SliceIndex, make_axis_index
from pytensor.link.jax.lowering.indexing.read import read_subtensor
from pytensor.link.jax.lowering.indexing.write import write_subtensor
from pytensor.scan.state_types import RAGGED_OUTPUT_HINT
from pytensor.scan.structure import ScanStructure
from pytensor.tensor.rewriting.jax_traces import get_user_trace


@dataclass(frozen=True, eq=False)
class StackedOutput:
    """An output with a row for each iteration, of which Scan returns the last `kept_rows`."""

    outer_index: int
    inner_index: int
    kept_rows: Size
    #: The rows that precede the first iteration, and the index of the state that they start.
    initial: Padded | None = None
    state: int | None = None

    @property
    def is_final_state(self) -> bool:
        """Whether the state after the last iteration holds all the kept rows."""
        return self.initial is not None and self.kept_rows == self.initial.lengths[0]


@dataclass(frozen=True, eq=False)
class LoopBody:
    """A Scan's inner graph, as a map from states to states and recorded rows."""

    node: Apply
    structure: ScanStructure[int]
    #: The inner graph's nodes, in the order of evaluation.
    nodes: Sequence[Apply]
    trip_count: Size
    sequences: Sequence[Padded]
    non_sequences: Sequence[Value]
    #: In order: the whole buffer of each mit-mot, the last rows of each mit-sot, the last
    #: value of each sit-sot, and the untraced values.
    states: Sequence[Value]
    #: The mit-sots, sit-sots and nit-sots.
    outputs: Sequence[StackedOutput]

    @classmethod
    def from_inputs(cls, scope: Scope, node: Apply, inputs: Sequence[Value]) -> Self:
        """Return the body of the Scan `node`, reading its initial states from `inputs`."""
        structure = ScanStructure.from_info(node.op.info)
        nodes, outputs = scope.interpreter.get_toposort(node.op.fgraph), []
        states = [inputs[state.outer_input] for state in structure.states]
        fed_back = [*structure.mit_sots, *structure.sit_sots]
        for k, x in enumerate(fed_back, len(structure.mit_mots)):
            kept, indices = states[k].lengths[0], (x.outer_output, x.inner_output)
            states[k] = _read_initial_rows(scope, states[k], x.depth)
            outputs.append(StackedOutput(*indices, kept, states[k], k))
        for k, state in enumerate(structure.states):
            if state in structure.sit_sots:
                states[k] = _read_row(scope, states[k], 0)
            elif isinstance(states[k], PackedList):
                states[k] = SlottedList.from_list(scope, states[k])
        for y in structure.nit_sots:
            kept = get_expr(inputs[y.outer_input])
            outputs.append(StackedOutput(y.outer_output, y.inner_output, kept))
        n_steps = get_expr(inputs[structure.n_steps])
        sequences = [inputs[x.outer_input] for x in structure.sequences]
        non_sequences = [inputs[x.outer_input] for x in structure.non_sequences]
        return cls(
            node, structure, nodes, n_steps, sequences, non_sequences, states, outputs
        )

    @property
    def fgraph(self) -> FunctionGraph:
        return self.node.op.fgraph

    @property
    def exits_early(self) -> bool:
        return self.structure.condition is not None

    @property
    def stack_count(self) -> int:
        """The number of leading states that are stacks of rows, and not inner inputs."""
        return len(self.structure.mit_mots) + len(self.structure.mit_sots)

    @cached_property
    def recorded(self) -> list[StackedOutput]:
        """The outputs whose rows must be recorded in each iteration."""
        return [output for output in self.outputs if not output.is_final_state]

    def has_history(self, state: int) -> bool:
        """Return whether earlier values of `state` are kept, which fixes its shape."""
        return state < self.stack_count or any(x.state == state for x in self.recorded)

    def get_state_variables(self, state: int) -> tuple[Variable, Variable]:
        """Return the first inner input and the first inner output of `state`."""
        indices, fgraph = self.structure.states[state], self.fgraph
        return fgraph.inputs[indices.inner_input], fgraph.outputs[indices.inner_output]

    def slice_sequences(self, iterations: slice | np.ndarray) -> list[Array | None]:
        """Return each sequence's rows for `iterations`, or None if the counter gives them."""
        return [
            None if _has_index_function(x) else jnp.asarray(x.data)[iterations]
            for x in self.sequences
        ]

    def get_row_shapes(self) -> list[jax.ShapeDtypeStruct | None]:
        get_shape = lambda x: jax.ShapeDtypeStruct(x.capacities[1:], x.dtype)
        return [
            None if _has_index_function(x) else get_shape(x) for x in self.sequences
        ]

    def make_inner_inputs(
        self, scope: Scope, iteration: Size, rows: list[Value], states: list[Value]
    ) -> list[Value]:
        """Return the inner inputs of `iteration`, from the sequences' `rows` and the `states`."""
        structure, sequences = self.structure, zip(self.sequences, rows, strict=True)
        inputs = [_wrap_sequence_row(scope, x, iteration, row) for x, row in sequences]
        for state, stack in zip(structure.states, states[: self.stack_count]):
            first = iteration if state in structure.mit_mots else 0
            inputs += [_read_row(scope, stack, first + k) for k in state.input_offsets]
        inputs += [*states[self.stack_count :], *self.non_sequences]
        names = [variable.name or "<loop state>" for variable in self.fgraph.inputs]
        pairs = zip(inputs, names, strict=True)
        return [abstract_values.ensure_symbolic_value(scope, *pair) for pair in pairs]

    def collect_results(
        self, scope: Scope, iteration: Size, states: list[Value], outputs: list[Value]
    ) -> list[Value]:
        """Return the next `states`, the rows to record, and the exit condition, if any.

        `outputs` are the values of the inner outputs in `iteration`.
        """
        structure, next_states, values = self.structure, [], list(outputs)
        for state, buffer in zip(structure.mit_mots, states):
            for k, offset in zip(state.inner_outputs, state.output_offsets):
                index = make_axis_index(buffer, 0, ScalarIndex(iteration + offset))
                buffer = write_subtensor(scope, buffer, index, values[k], adds=False)
            next_states.append(buffer)
        for output in self.outputs:
            if output.state is not None and self.has_history(output.state):
                if isinstance(old := states[output.state], Padded):
                    k = output.inner_index
                    values[k] = _require_same_shape(scope, values[k], old)
        for state, window in zip(structure.mit_sots, states[len(next_states) :]):
            parts = [window.data[1:], values[state.inner_output].data[None]]
            data = jnp.concatenate(parts, dtype=window.dtype)
            next_states.append(Padded(data, window.lengths))
        for state, old in [*zip(structure.states, states)][self.stack_count :]:
            new = values[state.inner_output]
            is_list = isinstance(old, SlottedList)
            next_states.append(old.assign_list(scope, new) if is_list else new)
        return [
            *next_states,
            *(values[x.inner_index] for x in self.recorded),
            *(values[-1:] if self.exits_early else ()),
        ]


def clone_node(node: Apply, *inputs: Variable) -> list[Any]:
    """Return the outputs of a copy of `node` on `inputs`, with the same source locations."""
    outputs = [variable.type() for variable in node.outputs]
    for old, new in zip(node.outputs, outputs, strict=True):
        new.tag.user_trace = get_user_trace(old)
    return list(Apply(node.op, inputs, outputs).outputs)


def make_row_placeholder(sequence: Padded) -> Padded:
    """Return zeros that take no memory, with the shape of a row of `sequence`."""
    zeros = np.broadcast_to(np.zeros((), sequence.dtype), sequence.capacities[1:])
    return Padded(zeros, sequence.lengths[1:])


def _read_row(scope: Scope, stack: Padded, row: Size) -> Padded:
    return read_subtensor(scope, stack, make_axis_index(stack, 0, ScalarIndex(row)))


def _read_initial_rows(scope: Scope, buffer: Padded, count: int) -> Padded:
    """Return ``buffer[:count]``, extending the capacity of `buffer` if that is smaller."""
    index = make_axis_index(buffer, 0, SliceIndex(0, 1, count, count))
    if buffer.capacities[0] < count:
        if isinstance(length := buffer.lengths[0], int):
            raise IndexError(f"Scan needs {count} initial states, but got {length}")
        data = resize_array(buffer.data, (count, *buffer.capacities[1:]))
        buffer = buffer.with_data(data)
    return read_subtensor(scope, buffer, index)


def _has_index_function(sequence: Padded) -> bool:
    """Return whether the rows of `sequence` are computed from the counter, to keep their bounds."""
    return is_discrete(sequence) and sequence.ndim == 1 and sequence.dtype != "uint64"


def _wrap_sequence_row(
    scope: Scope, sequence: Padded, iteration: Size, data: Value
) -> Value:
    """Return ``sequence[iteration]``, given its `data`, or None for an index function."""
    if isinstance(data, IndexProxy):
        return data
    if data is not None:
        row = Padded(data, sequence.lengths[1:])
    else:
        value = abstract_values.get_element_expr(sequence, iteration)
        row = abstract_values.materialize_exprs(scope, value, sequence.dtype)
    if not is_discrete(row):
        return row
    return replace(row, symbolic_range=abstract_values.get_symbolic_range(sequence))


def _require_same_shape(scope: Scope, new: Padded, old: Padded) -> Padded:
    """Check that `new` has the lengths of the last axes of `old`, and give it their capacities."""
    first = old.ndim - new.ndim
    lengths = old.lengths[first:]
    change = f"from {format_shape(lengths)} to {format_shape(new.lengths)}"
    error = ValueError(
        f"An output of the Scan has changed shape, {change}. {RAGGED_OUTPUT_HINT}"
    )
    for a, b in zip(new.lengths, lengths, strict=True):
        scope.require_equal(a, b, error)
    data = resize_array(new.data, old.capacities[first:])
    return replace(new, data=data, lengths=lengths)
