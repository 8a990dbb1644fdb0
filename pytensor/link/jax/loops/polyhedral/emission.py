"""Emission: the translation of a schedule to a graph of slices and Scans."""

from dataclasses import dataclass

import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import MergeOptimizer
from pytensor.link.jax.core.speculation import Site
from pytensor.link.jax.loops.polyhedral.graph_builder import GraphBuilder
from pytensor.link.jax.loops.polyhedral.ops import ScheduledScan
from pytensor.link.jax.loops.polyhedral.schedule import Schedule, ScheduledLoop
from pytensor.link.jax.loops.polyhedral.statement_emitter import StatementEmitter
from pytensor.link.jax.loops.polyhedral.statements import Nest
from pytensor.scan.op import ScanInfo
from pytensor.scan.structure import ScanInput, ScanState, ScanStructure


@dataclass
class Emitter:
    """Builds the graph of a schedule. See `StatementEmitter` for the parameters."""

    site: Site | None
    may_differentiate: bool

    def build_graph(
        self, nest: Nest, schedule: Schedule
    ) -> tuple[FunctionGraph, list[int]]:
        """Return the graph, and the indices of the Scan inputs that follow its parameters."""
        builder = GraphBuilder()
        parameters = [pt.lscalar() for _ in nest.parameters]
        builder.values.update(zip(nest.parameters, parameters, strict=True))
        self._emit_schedule(builder, schedule)
        outputs = [*map(builder.get_value, nest.outputs)]
        inputs = [*parameters, *builder.inputs.values()]
        fgraph = FunctionGraph(inputs, outputs, clone=False)
        # Statements that share a term each have a copy of it.
        MergeOptimizer().rewrite(fgraph)
        return fgraph, list(builder.inputs)

    def _emit_schedule(self, builder: GraphBuilder, schedule: Schedule) -> None:
        for step in schedule.steps:
            if isinstance(step, ScheduledLoop):
                self._emit_loop(builder, step)
            else:
                options = self.site, self.may_differentiate
                value = StatementEmitter(step, builder, *options).emit_store()
                builder.store_buffer(step.statement.buffer, value)

    def _emit_loop(self, builder: GraphBuilder, loop: ScheduledLoop) -> None:
        """Add to `builder` a Scan whose states are the buffers that `loop` stores to."""
        buffers = (step.statement.buffer for step, _ in loop.body.iter_statements())
        states = {x: x.make_variable() for x in dict.fromkeys(buffers)}
        body, time = GraphBuilder(builder), pt.lscalar()
        body.values.update([(loop.time, time), *states.items()])
        self._emit_schedule(body, loop.body)
        start, stop = builder.emit_range(loop.bounds, loop.context)
        times = pt.arange(start, stop, dtype="int64")
        scan = ScanStructure(stop - start, [ScanInput(times, time)])
        for buffer, state in states.items():
            result = state.type.filter_variable(body.get_value(buffer))
            initial = builder.get_value(buffer)
            scan.untraced.append(ScanState(initial, [state], [result]))
        scan.non_sequences = [ScanInput(*pair) for pair in body.captured.items()]
        info = ScanInfo(1, (), (), (), (), 0, len(states), len(body.captured), False)
        op = ScheduledScan(scan.inner_inputs, scan.inner_outputs, info, name="planned")
        # `make_node` would require the same static shapes inside and outside.
        outputs = [buffer.make_variable() for buffer in states]
        Apply(op, scan.outer_inputs, outputs)
        for buffer, output in zip(states, outputs, strict=True):
            builder.store_buffer(buffer, output)
