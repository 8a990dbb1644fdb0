"""The inputs and outputs of a `Scan`, grouped by role.

A Scan node has four flat lists, whose orders differ:

=============  ==========================================================================
outer inputs   n_steps, sequences, mit-mots, mit-sots, sit-sots, untraced, nit-sots,
               non-sequences
inner inputs   sequences, mit-mots, mit-sots, sit-sots, untraced, non-sequences
inner outputs  mit-mots, mit-sots, sit-sots, nit-sots, untraced, condition
outer outputs  mit-mots, mit-sots, sit-sots, nit-sots, untraced
=============  ==========================================================================

`ScanStructure` converts between those lists and one record for each role. With indices, it
splits any list that has one of these layouts::

    structure = ScanStructure.from_info(op.info)
    buffers = [values[state.outer_input] for state in structure.mit_sots]

With variables, it builds a modified Scan::

    structure = ScanStructure.from_node(node, node.op.fgraph.unfreeze())
    structure.nit_sots.append(output := NitSot(structure.n_steps, inner_variable))
    structure.make_node(like=node.op)
    trace = output.outer_output

To substitute inner inputs instead, call `renew_inner_inputs` and `bind_inner_outputs`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph


if TYPE_CHECKING:
    from pytensor.scan.op import Scan, ScanInfo


@dataclass(eq=False)
class ScanInput[T]:
    """A sequence or a non-sequence."""

    outer_input: T
    inner_input: T


@dataclass(eq=False)
class ScanState[T]:
    """A loop-carried value, with an inner input or output for each tap.

    `outer_input` is the buffer whose rows the taps address, or the initial value of an
    untraced state. The default taps are those of a sit-sot or an untraced state.
    """

    outer_input: T
    inner_inputs: list[T]
    inner_outputs: list[T]
    input_taps: tuple[int, ...] = (-1,)
    output_taps: tuple[int, ...] = (0,)
    outer_output: T = field(init=False, repr=False)

    @property
    def inner_input(self) -> T:
        """The first inner input. Only a mit-mot or a mit-sot has others."""
        return self.inner_inputs[0]

    @property
    def inner_output(self) -> T:
        """The first inner output. Only a mit-mot has others."""
        return self.inner_outputs[0]

    @property
    def depth(self) -> int:
        """The number of buffer rows that precede tap 0: a mit-sot's initial rows."""
        return -min(self.input_taps)

    @property
    def input_offsets(self) -> list[int]:
        """The buffer row of each inner input, relative to the iteration's index."""
        return [tap + self.depth for tap in self.input_taps]

    @property
    def output_offsets(self) -> list[int]:
        """The buffer row of each inner output, relative to the iteration's index."""
        return [tap + self.depth for tap in self.output_taps]


@dataclass(eq=False)
class NitSot[T]:
    """An output that is not fed back. `outer_input` is the number of rows to keep."""

    outer_input: T
    inner_output: T
    outer_output: T = field(init=False, repr=False)


@dataclass(eq=False)
class ScanStructure[T]:
    """A mutable view of a Scan, whose leaves are variables, indices or any other values."""

    n_steps: T
    sequences: list[ScanInput[T]] = field(default_factory=list)
    mit_mots: list[ScanState[T]] = field(default_factory=list)
    mit_sots: list[ScanState[T]] = field(default_factory=list)
    sit_sots: list[ScanState[T]] = field(default_factory=list)
    nit_sots: list[NitSot[T]] = field(default_factory=list)
    untraced: list[ScanState[T]] = field(default_factory=list)
    non_sequences: list[ScanInput[T]] = field(default_factory=list)
    #: The inner output that ends a while loop. As an index, it may be 0.
    condition: T | None = None

    @staticmethod
    def from_lists[V](
        info: ScanInfo,
        outer_inputs: Iterable[V],
        inner_inputs: Iterable[V],
        inner_outputs: Iterable[V],
        outer_outputs: Iterable[V],
    ) -> ScanStructure[V]:
        """Group the elements of four lists that have the layouts described by `info`."""
        outer, inner, results = map(iter, (outer_inputs, inner_inputs, inner_outputs))

        def take_state(
            reads: Sequence[int] = (-1,), writes: Sequence[int] = (0,)
        ) -> ScanState[V]:
            inputs, outputs = islice(inner, len(reads)), islice(results, len(writes))
            return ScanState(next(outer), [*inputs], [*outputs], (*reads,), (*writes,))

        view = ScanStructure(next(outer))
        view.sequences = [
            ScanInput(next(outer), next(inner)) for _ in range(info.n_seqs)
        ]
        view.mit_mots = [
            *map(take_state, info.mit_mot_in_slices, info.mit_mot_out_slices)
        ]
        view.mit_sots = [*map(take_state, info.mit_sot_in_slices)]
        view.sit_sots = [*map(take_state, info.sit_sot_in_slices)]
        # Nit-sots precede untraced states among the outputs, and follow them as inputs.
        rows = [*islice(results, info.n_nit_sot)]
        view.untraced = [take_state() for _ in range(info.n_untraced_sit_sot)]
        view.nit_sots = [NitSot(next(outer), row) for row in rows]
        view.non_sequences = [
            ScanInput(*pair) for pair in zip(outer, inner, strict=True)
        ]
        view.condition = next(results) if info.as_while else None
        view._set_outer_outputs(outer_outputs)
        return view

    @staticmethod
    def from_info(info: ScanInfo) -> ScanStructure[int]:
        """Return the structure whose leaves are indices into the four lists."""
        return ScanStructure.from_lists(
            info,
            range(info.n_outer_inputs),
            range(info.n_inner_inputs),
            range(info.n_inner_outputs),
            range(info.n_outer_outputs),
        )

    @staticmethod
    def from_node(
        node: Apply, body: FunctionGraph | None = None
    ) -> ScanStructure[Variable]:
        """Return the variables of the Scan `node`.

        The inner ones are those of `body`, an unfrozen copy of the inner graph, if given.
        """
        inner = node.op.fgraph if body is None else body
        return ScanStructure.from_lists(
            node.op.info, node.inputs, inner.inputs, inner.outputs, node.outputs
        )

    @property
    def traced_states(self) -> list[ScanState[T]]:
        """The states that have a buffer."""
        return [*self.mit_mots, *self.mit_sots, *self.sit_sots]

    @property
    def states(self) -> list[ScanState[T]]:
        """All states, in the order of the inputs."""
        return [*self.traced_states, *self.untraced]

    @property
    def outputs(self) -> list[ScanState[T] | NitSot[T]]:
        """The states and nit-sots, in the order of the outer outputs."""
        return [*self.traced_states, *self.nit_sots, *self.untraced]

    @property
    def outer_inputs(self) -> list[T]:
        groups = self.sequences, self.states, self.nit_sots, self.non_sequences
        return [self.n_steps, *(x.outer_input for group in groups for x in group)]

    @property
    def inner_inputs(self) -> list[T]:
        return [
            *(sequence.inner_input for sequence in self.sequences),
            *(x for state in self.states for x in state.inner_inputs),
            *(non_sequence.inner_input for non_sequence in self.non_sequences),
        ]

    @property
    def inner_outputs(self) -> list[T]:
        return [
            *(x for state in self.traced_states for x in state.inner_outputs),
            *(output.inner_output for output in self.nit_sots),
            *(state.inner_output for state in self.untraced),
            *([] if self.condition is None else [self.condition]),
        ]

    def set_inner_outputs(self, values: Iterable[T]) -> None:
        """Replace the inner outputs by `values`, in the order of `inner_outputs`."""
        remaining = iter(values)
        for output in self.outputs:
            if isinstance(output, NitSot):
                output.inner_output = next(remaining)
            else:
                output.inner_outputs = [next(remaining) for _ in output.inner_outputs]
        if self.condition is not None:
            self.condition = next(remaining)

    def renew_inner_inputs(self: ScanStructure[Variable]) -> None:
        """Replace each inner input by a new variable of the same type."""
        for operand in [*self.sequences, *self.non_sequences]:
            operand.inner_input = operand.inner_input.type()
        for state in self.states:
            state.inner_inputs = [x.type() for x in state.inner_inputs]

    def bind_inner_outputs(
        self: ScanStructure[Variable],
        op: Scan,
        replacements: Mapping[Variable, Variable],
    ) -> None:
        """Set the inner outputs to the body of `op`, applied to the inner inputs.

        `replacements` maps an inner input to the value that the body gets instead. The
        structure must still have the layout of `op`.
        """
        arguments = [replacements.get(x, x) for x in self.inner_inputs]
        self.set_inner_outputs(op.fgraph.bind(arguments))

    def make_op(
        self: ScanStructure[Variable], like: Scan | None = None, **options: Any
    ) -> Scan:
        """Return a Scan with this structure, the settings of `like`, and `options`."""
        # `Scan.pullback` depends on this module.
        from pytensor.scan.op import Scan, ScanInfo

        info = ScanInfo(
            n_seqs=len(self.sequences),
            mit_mot_in_slices=tuple(state.input_taps for state in self.mit_mots),
            mit_mot_out_slices=tuple(state.output_taps for state in self.mit_mots),
            mit_sot_in_slices=tuple(state.input_taps for state in self.mit_sots),
            sit_sot_in_slices=tuple(state.input_taps for state in self.sit_sots),
            n_nit_sot=len(self.nit_sots),
            n_untraced_sit_sot=len(self.untraced),
            n_non_seqs=len(self.non_sequences),
            as_while=self.condition is not None,
        )
        if like is not None:
            names = "mode", "truncate_gradient", "name", "profile", "allow_gc"
            options = {name: getattr(like, name) for name in names} | options
        return Scan(self.inner_inputs, self.inner_outputs, info, **options)

    def make_node(self: ScanStructure[Variable], like: Scan | None = None) -> Apply:
        """Apply ``make_op(like)``, and point each `outer_output` at the new node."""
        node: Apply = self.make_op(like).make_node(*self.outer_inputs)
        self._set_outer_outputs(node.outputs)
        return node

    def make_replacement(self: ScanStructure[Variable], node: Apply) -> Apply:
        """Return a node with this structure, and the settings and output types of `node`."""
        outputs = [x.type() for x in node.outputs]
        return Apply(self.make_op(like=node.op), self.outer_inputs, outputs)

    def _set_outer_outputs(self, values: Iterable[T]) -> None:
        for output, value in zip(self.outputs, values, strict=True):
            output.outer_output = value
