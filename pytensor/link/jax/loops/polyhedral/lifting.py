"""Lifting: the translation of a Scan and its inner Scans to statements.

A state that is only partially updated stays in one buffer. Any other updated tensor is
privatized: it gets a new buffer with an extra axis for each enclosing loop.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pytensor.bounds import Size, Symbol
from pytensor.bounds.polyhedra import get_coefficient
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import AbstractFunctionGraph
from pytensor.link.jax.core.registry import has_foreign_lowering
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.cost_model import polyhedral as thresholds
from pytensor.link.jax.interpreter.graph_walk import is_tensor
from pytensor.link.jax.loops.polyhedral import accumulations, tensors
from pytensor.link.jax.loops.polyhedral import statements as ir
from pytensor.link.jax.loops.polyhedral.op_lifting import lift_op
from pytensor.link.jax.loops.polyhedral.tensors import IterationDomain, SymbolicTensor
from pytensor.scalar import basic as ps
from pytensor.scan.deferred_errors import DeferErrors, RaiseDeferred
from pytensor.scan.op import Scan
from pytensor.scan.structure import ScanState, ScanStructure
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.dynamic_subtensor import DynamicIncSubtensor
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.subtensor import IncSubtensor


class BufferRegion(NamedTuple):
    """The leading `shape` elements of ``buffer[..., *iteration]``.

    The iteration axes come last, so that vectorized iterations are contiguous.
    """

    buffer: ir.Buffer
    iteration: ir.Indices
    shape: ir.Indices


class CountedLoop(NamedTuple):
    """A loop in which `counter` runs from 0 to ``trip_count - 1``."""

    counter: Symbol
    trip_count: Size


class StoredTensor(SymbolicTensor):
    """The contents of `region` at `timestamp`."""

    def __init__(self, region: BufferRegion, timestamp: ir.Timestamp):
        def load_element(indices: ir.Indices) -> ir.Term:
            return ir.Load(buffer.dtype, buffer, indices + iteration, timestamp)

        buffer, iteration, shape = region
        super().__init__(shape, buffer.dtype, load_element)
        self.region, self.timestamp = region, timestamp


def load_initial_value(buffer: ir.Buffer) -> StoredTensor:
    return StoredTensor(BufferRegion(buffer, (), buffer.shape), (0,))


def _lift_constant(value: ArrayLike, dtype: str) -> SymbolicTensor:
    """Return `value` as an arithmetic progression, a single number or a constant buffer."""
    data = np.asarray(value, dtype)
    if dtype == "int64" and data.ndim == 1:
        if len(steps := set(np.diff(data).tolist())) == 1:
            return tensors.make_progression(data.shape, dtype, int(data[0]), *steps)
    if data.size != 1:
        return load_initial_value(ir.Buffer(data.shape, dtype, data))
    if data.dtype.kind in "biu" and dtype != "uint64":
        return tensors.make_full(data.shape, ir.Integer(dtype, int(data.item())))
    return tensors.make_full(data.shape, ir.Number(dtype, data.item()))


class BlockLifter:
    """Adds to `nest` the statements of one loop body, or those outside every loop."""

    def __init__(self, nest: ir.Nest, scope: Scope):
        self.nest, self.scope = nest, scope
        self.domain = IterationDomain(nest.context)
        self.counters: tuple[Symbol, ...] = ()
        #: The newest value of each buffer that this block may update in place.
        self.current: dict[ir.Buffer, StoredTensor] = {}
        self._timestamp_prefix: ir.Timestamp = ()
        self._statement_numbers = count(1)
        self._totals: Counter[str] = Counter()

    def _enter_loop(self, loop: CountedLoop) -> "BlockLifter":
        body = BlockLifter(self.nest, self.scope)
        body.domain = self.domain.add_dimension(*loop)
        body.counters, body._totals = (*self.counters, loop.counter), self._totals
        body._timestamp_prefix = (*self._next_timestamp(), loop.counter.as_expr())
        return body

    def _next_timestamp(self) -> ir.Timestamp:
        return (*self._timestamp_prefix, next(self._statement_numbers))

    def _charge_budget(self, resource: str, amount: int, limit: int) -> None:
        self._totals[resource] += amount
        if self._totals[resource] > limit:
            raise ir.Unsupported(f"the nest exceeds the limit of {limit} {resource}")

    def _count_terms(self, x: SymbolicTensor) -> SymbolicTensor:
        """Return `x`, such that each distinct element that is built counts toward `MAX_TERMS`."""

        def count_term(indices: ir.Indices) -> ir.Indices:
            self._charge_budget("terms", 1, thresholds.MAX_TERMS)
            return indices

        return x if isinstance(x, StoredTensor) else x.map_indices(x.shape, count_term)

    def _has_ties(self, op: object, dtype: str) -> bool:
        """Return whether `jax.grad` of `op` depends on how its operands are grouped."""
        has_gradient = self.scope.target.may_differentiate and dtype.startswith("float")
        return has_gradient and isinstance(op, ps.Maximum | ps.Minimum)

    def _reload_region(self, region: BufferRegion) -> StoredTensor:
        """Return the present contents of `region`, which this block may then update in place."""
        self.current[region.buffer] = StoredTensor(region, self._next_timestamp())
        return self.current[region.buffer]

    def make_writable(self, x: SymbolicTensor) -> StoredTensor:
        """Return `x` if its buffer may be updated in place, and otherwise a private copy."""
        if isinstance(x, StoredTensor) and self.current.get(x.region.buffer) is x:
            return x
        shape, iteration = x.shape, tuple(c.as_expr() for c in self.counters)
        if iteration:
            sizes = (*shape, *(k + 1 for k in iteration))
            bounds = [*map(self.domain.prover.compute_upper_bound, sizes)]
            if not all(0 < n <= ir.MAX_EXTENT for n in bounds):
                raise ir.Unsupported(f"cannot bound a private array of shape {sizes}")
            shape = tuple(map(int, bounds))
        self._totals["buffers"] += 1
        buffer = ir.Buffer(shape, x.dtype, name=f"temp{self._totals['buffers']}")
        return self._add_store(BufferRegion(buffer, iteration, x.shape), x, lambda k: k)

    def _add_store(
        self,
        region: BufferRegion,
        value: SymbolicTensor,
        to_region: tensors.IndexMap,
        op: ps.ScalarOp | None = None,
    ) -> StoredTensor:
        """Add ``region[to_region(k)] = value[k]``, or an accumulation by `op`, for each `k`.

        Return the new contents of `region`.
        """
        buffer, statements = region.buffer, self.nest.statements
        if len(statements) >= (limit := thresholds.MAX_STATEMENTS):
            raise ir.Unsupported(f"the nest exceeds the limit of {limit} statements")
        domain, axes = self.domain.constraints, []
        element: ir.Indices = ()
        for k, length in enumerate(value.shape):
            if length != 1:
                axes.append(ir.make_dimension(f"j{k}"))
                domain += ir.make_range_domain(axes[-1], length)
            element += (0 if length == 1 else axes[-1].as_expr(),)
        indices = to_region(element) + region.iteration
        term, dtype = value.get_element(element), buffer.dtype
        if op is not None and not np.can_cast(term.dtype, dtype, "same_kind"):
            raise ir.Unsupported(f"a {term.dtype} increment is rounded to {dtype}")
        term, old = tensors.cast_term(term, dtype), self.current.get(buffer)
        if op is None and old and not self._has_ties(getattr(term, "op", None), dtype):
            current = ir.Load(dtype, buffer, indices, old.timestamp)
            op, term = accumulations.match_accumulation(term, current)
        instances = self.counters, tuple(axes), domain, self._next_timestamp()
        statements.append(ir.Statement(buffer, indices, term, op, *instances))
        return self._reload_region(region)

    def _lift_graph(
        self, fgraph: AbstractFunctionGraph, inputs: Sequence[SymbolicTensor]
    ) -> list[SymbolicTensor]:
        """Lift each node of `fgraph`, and return its outputs."""
        values = dict(zip(fgraph.inputs, inputs, strict=True))

        def get_value(variable: Variable) -> Any:
            if isinstance(variable, Constant) and variable.data is None:
                return None
            if not is_tensor(variable):
                raise ir.Unsupported(f"the body has a value of type {variable.type}")
            if isinstance(variable, Constant) and variable not in values:
                values[variable] = _lift_constant(variable.data, variable.type.dtype)
            return values[variable]

        nodes = self.scope.interpreter.get_toposort(fgraph)
        self._charge_budget("nodes", len(nodes), thresholds.MAX_NODES)
        for node in nodes:
            op, operands = node.op, [*map(get_value, node.inputs)]
            if has_foreign_lowering(op):
                raise ir.Unsupported(f"{op} is lowered by another library")
            if isinstance(op, Scan):
                outputs = self.lift_scan(op, operands)
            elif isinstance(op, DeferErrors):
                outputs = self._lift_graph(op.fgraph, operands)
            else:
                try:
                    outputs = [self._lift_node(node, operands)]
                except ir.Unsupported as error:
                    raise ir.Unsupported(f"{op}: {error}") from None
            values.update(zip(node.outputs, outputs, strict=True))
        return [*map(get_value, fgraph.outputs)]

    def _lift_node(self, node: Apply, inputs: list[SymbolicTensor]) -> SymbolicTensor:
        """Return the output of `node`. Only an indexed update adds statements."""
        op, domain = node.op, self.domain
        if len(node.outputs) > 1:
            raise ir.Unsupported(f"this Op has {len(node.outputs)} outputs")
        if isinstance(op, CAReduce) and self._has_ties(op.scalar_op, inputs[0].dtype):
            if isinstance(node.inputs[0].owner_op, MakeVector):
                raise ir.Unsupported("the gradient at a tie among scalars would change")
            inputs = [accumulations.isolate_reduction(inputs[0])]
        if isinstance(op, RaiseDeferred):
            domain.require_order("an error code", 0, domain.get_integer(inputs[1]), 0)
            return inputs[0]
        if not isinstance(op, IncSubtensor | DynamicIncSubtensor):
            return self._count_terms(lift_op(domain, node, *inputs))
        x, y, *index_operands = inputs
        index = domain.resolve_index(x, node, index_operands)
        y = domain.broadcast_tensor(y, index.shape)
        update_op = None if op.set_instead_of_inc else ps.add
        if update_op and x.dtype == "bool":
            raise ir.Unsupported("an increment of dtype bool is not supported")
        region = self.make_writable(x).region
        return self._add_store(region, y, index.to_source, update_op)

    def _get_tap_rows(
        self, state: ScanState[int], length: Size, loop: CountedLoop, is_mit_mot: bool
    ) -> tuple[list[ir.Indices], list[ir.Indices]]:
        """Return the rows that an iteration reads and writes, of the `length` rows of `state`."""
        i, trip_count = loop.counter.as_expr(), loop.trip_count
        if not is_mit_mot:
            if state.input_taps == (-1,) and length == 1:
                return [(0,)], [(0,)]
            self.domain.require_equal(length, trip_count + state.depth)
        reads, writes = state.input_offsets, state.output_offsets
        self.domain.require_order("a state", trip_count + max(reads + writes), length)
        return [(i + k,) for k in reads], [(i + k,) for k in writes]

    def lift_scan(self, op: Scan, inputs: list[SymbolicTensor]) -> list[SymbolicTensor]:
        """Add the statements of `op`, with a buffer for each state, and return its outputs."""
        if op.info.as_while:
            raise ir.Unsupported("a loop has an `until` condition")
        scan, domain = ScanStructure.from_info(op.info), self.domain
        trip_count = domain.get_integer(inputs[scan.n_steps])
        loop = CountedLoop(ir.make_dimension(f"i{len(self.counters)}"), trip_count)
        domain.require_order("the trip count", 0, trip_count, ir.MAX_EXTENT)
        sequences = [inputs[x.outer_input] for x in scan.sequences]
        for x in sequences:
            domain.require_order("the length of a sequence", trip_count, x.shape[0])
        initial = {state: inputs[state.outer_input] for state in scan.states}
        reads: dict[object, list[ir.Indices]] = {s: [()] for s in scan.untraced}
        writes = reads.copy()
        for s in scan.traced_states:
            length, is_mit_mot = initial[s].shape[0], s in scan.mit_mots
            reads[s], writes[s] = self._get_tap_rows(s, length, loop, is_mit_mot)

        invariants = [inputs[x.outer_input] for x in scan.non_sequences]
        invariants = [*map(self._hoist_reduction, invariants)]
        first = len(self.nest.statements)
        regions = {
            state: self._reload_region(self.make_writable(x).region).region
            for state, x in initial.items()
        }
        body = self._enter_loop(loop)
        body_inputs = [x.get_row((loop.counter.as_expr(),)) for x in sequences]
        for state, region in regions.items():
            body_inputs += map(body._reload_region(region).get_row, reads[state])
        results = body._lift_graph(op.fgraph, [*body_inputs, *invariants])
        for state, region in regions.items():
            for row, k in zip(writes[state], state.inner_outputs, strict=True):
                body._store_state(region, row, results[k])

        outputs: dict[object, SymbolicTensor] = {}
        private = {}
        for state, region in regions.items():
            outputs[state] = self._reload_region(region)
            if self.counters and getattr(initial[state], "region", None) != region:
                private[region.buffer] = state
        traces = [results[x.inner_output] for x in scan.nit_sots]
        statements = self.nest.statements[first:]
        coupled = accumulations.find_coupled_arrays(set(private), statements, traces)
        for state in (s for buffer, s in private.items() if buffer not in coupled):
            total = self._extract_reduction(initial[state], regions[state], first, loop)
            outputs[state] = total or outputs[state]
        for nit_sot, x in zip(scan.nit_sots, traces, strict=True):
            row_count = domain.get_integer(inputs[nit_sot.outer_input])
            domain.require_order("the rows of an output", 0, row_count, trip_count)
            outputs[nit_sot] = _stack_iterations(x, loop, row_count)
        return [outputs[x] for x in scan.outputs]

    def _hoist_reduction(self, x: SymbolicTensor) -> SymbolicTensor:
        """Return `x` in a buffer if it has a reduction, which an inner loop would repeat."""
        if x is None or not self.nest.stores_reductions:
            return x
        return self.make_writable(x) if accumulations.has_reduction(x) else x

    def _store_state(
        self, region: BufferRegion, row: ir.Indices, value: SymbolicTensor
    ) -> None:
        """End an iteration by storing `value` to ``region[*row]``, unless it is there already."""
        if value is not self.current[region.buffer]:
            shape = region.shape[len(row) :]
            for length, expected in zip(value.shape, shape, strict=True):
                self.domain.require_equal(length, expected)
            value = value.map_indices(shape, lambda k: k)
            self._add_store(region, value, lambda k: row + k)

    def _extract_reduction(
        self,
        initial: SymbolicTensor,
        region: BufferRegion,
        first: int,
        loop: CountedLoop,
    ) -> SymbolicTensor | None:
        """Return the final value of a state that only accumulates, and remove its statements.

        ``s = initial; for k: s += f(k)  ->  initial + sum(f(k) for k)``

        The state is in `region`, and the loop's statements start at the index `first`.
        """
        statements, buffer = self.nest.statements, region.buffer
        counter, trip_count = loop
        stores = [s for s in statements[first:] if s.buffer is buffer]
        if len(stores) != 2 or stores[0].op or (op := stores[1].op) is None:
            return None
        update, dtype = stores[1], buffer.dtype
        is_covering = accumulations.is_covering(update, region.shape)
        if update.counters[-1] is not counter or not is_covering:
            return None
        statements[first:] = [s for s in statements[first:] if s not in stores]
        del self.current[buffer]

        def get_element(indices: ir.Indices) -> ir.Term:
            k = ir.make_dimension("k")
            free_indices = (i for i, n in zip(indices, region.shape) if n != 1)
            values = zip((counter, *update.axes), (k.as_expr(), *free_indices))
            body = ir.rewrite_term(update.term, dict(values))
            total = ir.Reduce(dtype, op, k, ir.make_range_domain(k, trip_count), body)
            return ir.Map(dtype, op, (initial.get_element(indices), total))

        return SymbolicTensor(region.shape, dtype, get_element)


def _stack_iterations(
    x: SymbolicTensor, loop: CountedLoop, row_count: Size
) -> SymbolicTensor:
    """Return the values of `x` in the last `row_count` iterations of `loop`."""
    counter, trip_count = loop
    if any(get_coefficient(n, counter) for n in x.shape):
        raise ir.Unsupported(f"the shape {x.shape} of an output depends on {counter}")

    def get_element(indices: ir.Indices) -> ir.Term:
        iteration = indices[0] + trip_count - row_count
        return ir.rewrite_term(x.get_element(indices[1:]), {counter: iteration})

    return SymbolicTensor((row_count, *x.shape), x.dtype, get_element)


def lift_nest(
    nest: ir.Nest, scope: Scope, op: Scan, inputs: list[SymbolicTensor]
) -> None:
    """Add to the empty `nest` the statements and outputs of `op`, applied to `inputs`."""
    block, scan = BlockLifter(nest, scope), ScanStructure.from_info(op.info)
    block.current = {x.region.buffer: x for x in inputs if isinstance(x, StoredTensor)}
    if scan.nit_sots:
        # Without iterations, the shape of a nit-sot follows other rules.
        trip_count = block.domain.get_integer(inputs[scan.n_steps])
        block.domain.require_order("the trip count", 1, trip_count)
    for output, x in zip(scan.outputs, block.lift_scan(op, inputs), strict=True):
        nest.outputs.append(block.make_writable(x).region.buffer)
        if output in scan.nit_sots and x.shape[0] != 1:
            # In the original order, the rows of a nit-sot are the iterations of a loop.
            s = nest.statements[-1]
            row, axes = s.axes[0], s.axes[1:]
            time = (*s.timestamp, row.as_expr())
            nest.statements[-1] = replace(s, counters=(row,), axes=axes, timestamp=time)
