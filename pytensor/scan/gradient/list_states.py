"""The gradient of a `Scan` that has typed lists among its states.

A gradient Scan reads each state from its trace, which a list does not have. So the Scan that
is differentiated carries three tensors for each list: its items padded to one shape, their
shapes, and their number::

    items = items.append(x)    ->    stack = stack[n].set(zeros(capacity)[: len(x)].set(x))
                                     shapes, n = shapes[n].set(x.shape), n + 1

An earlier Scan measures the capacities. An Op that has no such translation gets the list that
the tensors represent, at a cost that is linear in the size of the whole list.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import pytensor.tensor as pt
from pytensor.conditional.op import IfElse, ifelse
from pytensor.configdefaults import config
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.structure import ScanState, ScanStructure
from pytensor.scan.utils import expand_empty
from pytensor.tensor.type import TensorType, discrete_dtypes
from pytensor.typed_list.basic import Append, GetItem, Length
from pytensor.typed_list.entries import is_tensor_list
from pytensor.typed_list.stacking import (
    ItemShapes,
    StackItems,
    UnstackItems,
    unstack_like,
)
from pytensor.typed_list.updates import SetItem


if TYPE_CHECKING:
    from pytensor.scan.op import Scan

#: A tensor variable. Upstream's annotations lose that type at most Ops.
type Tensor = Any


class _Write(NamedTuple):
    index: Tensor
    item: Tensor


class _StackedList(NamedTuple):
    """The first `length` rows of `stack`, after `writes`. The last row is never an item."""

    stack: Tensor
    shapes: Tensor
    length: Tensor
    writes: tuple[_Write, ...] = ()

    @classmethod
    def from_list(cls, items: Any, capacities: Sequence[Tensor]) -> _StackedList:
        count, ndim = items.length(), len(capacities) - 1
        shapes = pt.zeros((capacities[0], ndim), "int64")[:count].set(
            ItemShapes()(items)
        )
        return cls(StackItems()(items, *capacities), shapes, count)

    def apply_writes(self) -> _StackedList:
        stack, shapes = self.stack, self.shapes
        for index, item in self.writes:
            row = item
            if item.ndim:
                zeros = pt.zeros(tuple(self.stack.shape)[1:], item.dtype)
                row = zeros[*map(slice, item.shape)].set(item)
            stack, shapes = stack[index].set(row), shapes[index].set(item.shape)
        return _StackedList(stack, shapes, self.length)

    def normalize_index(self, index: Tensor) -> Tensor:
        is_valid = (-self.length <= index) & (index < self.length)
        check = CheckAndRaise(IndexError, "list index out of range")
        return check(pt.switch(index < 0, index + self.length, index), is_valid)

    def read_item(self, index: Tensor) -> Tensor:
        (stack, shapes, *_), index = self.apply_writes(), self.normalize_index(index)
        return stack[index][*(slice(shapes[index, k]) for k in range(stack.ndim - 1))]

    def write_item(self, index: Tensor, item: Tensor) -> _StackedList:
        return self._replace(writes=(*self.writes, _Write(index, item)))

    def make_list(self, item_type: TensorType) -> Variable:
        stack, shapes, length, _ = self.apply_writes()
        return UnstackItems(item_type.shape)(stack, shapes[:length])  # type: ignore[return-value]


def _select_list(condition: Tensor, a: _StackedList, b: _StackedList) -> _StackedList:
    """Return `a` if `condition` is true, and otherwise `b`, which has the same `stack`."""
    # The writes of the other branch go to the last row, so no gradient selects a whole stack.
    stack = a.stack
    empty = pt.zeros([0] * (stack.ndim - 1), stack.dtype)
    skipped = _Write(stack.shape[0] - 1, empty)
    common = [x for x in a.writes if x in b.writes]
    pairs = [(x, skipped) for x in a.writes if x not in common]
    pairs += [(skipped, x) for x in b.writes if x not in common]
    select: Any = partial(ifelse, condition)
    writes = [_Write(*map(select, *pair)) for pair in pairs]
    return a._replace(length=select(a.length, b.length), writes=(*common, *writes))


def _get_sources(items: Variable) -> list[Variable]:
    """Return the list of which `items` is an update, or the two between which it selects.

    Those two must be updates of one list.
    """
    op = items.owner_op
    if isinstance(op, IfElse):
        branches = items.owner.inputs[1:][items.index :: op.n_outs]
        return branches if len(set(map(_find_root, branches))) == 1 else []
    return items.owner.inputs[:1] if isinstance(op, Append | SetItem) else []


def _find_root(items: Variable) -> Variable:
    while sources := _get_sources(items):
        items = sources[0]
    return items


def _iter_versions(items: Variable) -> Iterator[Variable]:
    """Yield `items`, and each list that it has among its sources, directly or not."""
    pending, visited = [items], set()
    while pending:
        if (version := pending.pop()) not in visited:
            visited.add(version)
            pending += _get_sources(version)
            yield version


def _measure_list(items: Any) -> Tensor:
    """Return the length of `items`, followed by their greatest length along each axis."""
    shapes = pt.concatenate(
        [ItemShapes()(items), pt.zeros((1, items.ttype.ndim), "int64")]
    )
    return pt.concatenate([items.length()[None], shapes.max(axis=0)])


def _make_sit_sot(
    scan: ScanStructure[Any], initial: Tensor, current: Tensor, updated: Tensor
) -> ScanState[Any]:
    buffer = expand_empty(initial[None], scan.n_steps)
    scan.sit_sots.append(state := ScanState(buffer, [current], [updated]))
    return state


def _unfreeze_scan(
    op: Scan, inputs: Sequence[Variable], outputs: Sequence[Variable]
) -> tuple[ScanStructure[Any], list[ScanState[Any]]]:
    """Return the structure of `op` with an unfrozen body, and its list states."""
    body = op.fgraph.unfreeze()
    scan = ScanStructure.from_lists(op.info, inputs, body.inputs, body.outputs, outputs)
    return scan, [state for state in scan.untraced if is_tensor_list(state.outer_input)]


def _compute_capacities(
    op: Scan, inputs: Sequence[Variable], outputs: Sequence[Variable]
) -> list[list[Tensor]]:
    """Return the shape of the stack for each list state, from a Scan that measures them."""
    (scan, states), maxima = _unfreeze_scan(op, inputs, outputs), {}
    for state in states:
        initial = _measure_list(state.outer_input)
        maxima[state.inner_input] = initial, pt.lvector(shape=initial.type.shape)

    def measure_state(state: ScanState[Any]) -> ScanState[Any]:
        initial, maximum = maxima[state.inner_input]

        @cache
        def measure_version(items: Any) -> Tensor:
            if items is state.inner_input:
                return maximum
            if not (sources := [*map(measure_version, _get_sources(items))]):
                return pt.maximum(maximum, _measure_list(items))
            if isinstance(items.owner_op, IfElse):
                return ifelse(items.owner.inputs[0], *sources)
            shape = items.owner.inputs[-1].shape
            return pt.maximum(*sources, pt.stack([items.length(), *shape]))

        return _make_sit_sot(
            scan, initial, maximum, measure_version(state.inner_output)
        )

    traces = [*map(measure_state, states)]
    scan.make_node(like=op)
    return [
        [
            trace.outer_output[-1][k] + int(k == 0)
            for k in range(state.inner_input.ttype.ndim + 1)
        ]
        for state, trace in zip(states, traces, strict=True)
    ]


class _BodyTranslator:
    """Rebuilds a body in which tensors replace the list `states`.

    `inputs` has the tensors for the inner input of each.
    """

    def __init__(
        self, states: Sequence[ScanState[Any]], inputs: Sequence[_StackedList]
    ):
        self._inputs = dict(zip(states, inputs, strict=True))
        self._translated: dict[Variable, Variable] = {}
        #: The tensors for each list that leads to a state, with the capacities of that state.
        self._versions = {x: {x.inner_input: self._inputs[x]} for x in states}
        self._updates = {x: set(_iter_versions(x.inner_output)) for x in states}

    def _find_stacked(self, items: Variable | None) -> _StackedList | None:
        return next((v[items] for v in self._versions.values() if items in v), None)

    def get_variable(self, x: Variable) -> Any:
        """Return the equivalent of `x` in the new body."""
        if x not in self._translated and (stacked := self._find_stacked(x)):
            self._translated[x] = stacked.make_list(x.type.ttype)
        return self._translated.get(x, x)

    def get_stacked(self, state: ScanState[Any], items: Variable) -> _StackedList:
        """Return the tensors for `items`, with the capacities of `state`."""
        if items not in (versions := self._versions[state]):
            capacities = tuple(self._inputs[state].stack.shape)
            versions[items] = _StackedList.from_list(
                self.get_variable(items), capacities
            )
        return versions[items]

    def translate_node(self, node: Apply) -> None:
        stacked = self._find_stacked(next(iter(node.inputs), None))
        inputs, output = [*map(self.get_variable, node.inputs)], node.outputs[0]
        if stacked and isinstance(node.op, Length):
            results = [stacked.length]
        elif stacked and isinstance(node.op, GetItem) and not is_tensor_list(output):
            results = [
                pt.specify_shape(stacked.read_item(inputs[1]), output.type.shape)
            ]
        elif inputs == node.inputs:
            results = node.outputs
        elif isinstance(node.op, IfElse):
            # A conditional for each output, so that using one does not compute a list.
            count = node.op.n_outs
            results = [ifelse(inputs[0], *inputs[1 + k :: count]) for k in range(count)]
        else:
            results = node.clone_with_new_inputs(inputs, strict=False).outputs
        self._translated.update(zip(node.outputs, results, strict=True))
        for state, updates in self._updates.items():
            for items in filter(updates.__contains__, node.outputs):
                if sources := [self.get_stacked(state, x) for x in _get_sources(items)]:
                    self._versions[state][items] = _update_list(node, inputs, *sources)


def _update_list(
    node: Apply, inputs: list[Tensor], *sources: _StackedList
) -> _StackedList:
    """Return the result of `node`, given its translated `inputs` and its `_get_sources`."""
    if isinstance(node.op, IfElse):
        return _select_list(inputs[0], *sources)
    [source], item = sources, inputs[-1]
    if isinstance(node.op, SetItem):
        return source.write_item(source.normalize_index(inputs[1]), item)
    return source.write_item(source.length, item)._replace(length=source.length + 1)


def pullback_through_list_states(
    op: Scan,
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    cotangents: Sequence[Variable],
) -> list[Variable]:
    """Return the gradients for `inputs`, from a Scan that carries tensors in place of lists."""
    capacities = _compute_capacities(op, inputs, outputs)
    scan, states = _unfreeze_scan(op, inputs, outputs)
    records = [*_iter_input_records(scan)]
    output_cotangents = dict(zip(scan.outputs, cotangents, strict=True))
    initials = [
        _StackedList.from_list(state.outer_input, shape)
        for state, shape in zip(states, capacities, strict=True)
    ]
    currents = [_StackedList(*(x.type() for x in initial[:3])) for initial in initials]
    translator = _BodyTranslator(states, currents)
    for node in toposort(scan.inner_outputs):
        translator.translate_node(node)
    scan.untraced = [state for state in scan.untraced if state not in states]
    scan.set_inner_outputs([*map(translator.get_variable, scan.inner_outputs)])
    stacks = {}
    for state, initial, current in zip(states, initials, currents, strict=True):
        updated = translator.get_stacked(state, state.inner_output).apply_writes()
        tensors = zip(initial[:3], current, updated)
        stacks[state], *_ = [_make_sit_sot(scan, *versions) for versions in tensors]
    node = scan.make_node(like=op)

    for (state, stack), shape in zip(stacks.items(), capacities, strict=True):
        if not isinstance(
            (cotangent := output_cotangents[state]).type, DisconnectedType
        ):
            zeros = stack.outer_output.zeros_like(cotangent.type.dtype)
            output_cotangents[stack] = zeros[-1].inc(StackItems()(cotangent, *shape))
    new_cotangents = [
        output_cotangents.get(x, disconnected_type()) for x in scan.outputs
    ]
    new_gradients = node.op.pullback(node.inputs, node.outputs, new_cotangents)
    gradients = dict(zip(_iter_input_records(scan), new_gradients, strict=True))
    for state, stack in stacks.items():
        gradients[state] = gradient = gradients[stack]
        if isinstance(gradient.type, TensorType):
            gradients[state] = unstack_like(state.outer_input, gradient[0])

    # The two Scans may differ in their connection patterns.
    results, pattern = [], op.connection_pattern(outputs[0].owner)
    is_used = [not isinstance(x.type, DisconnectedType) for x in cotangents]
    for record, x, connections in zip(records, inputs, pattern, strict=True):
        gradient = gradients[record]
        if not any(map(all, zip(connections, is_used, strict=True))):
            gradient = disconnected_type()
        elif isinstance(gradient.type, DisconnectedType):
            gradient = _make_zero_gradient(x)
        results.append(gradient)
    return results


def _iter_input_records(scan: ScanStructure[Any]) -> Iterator[object]:
    """Yield a key for each outer input of `scan`, which is None for `n_steps`."""
    yield None
    for group in scan.sequences, scan.states, scan.nit_sots, scan.non_sequences:
        yield from group


def _make_zero_gradient(x: Any) -> Variable:
    is_discrete = x.type.dtype in discrete_dtypes
    return x.zeros_like(config.floatX if is_discrete else None)
