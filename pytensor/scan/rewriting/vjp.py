"""Replace each `ScanVJP`: by `jax.vjp` of the planned loop, or else by its gradient Scan."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from pytensor.compile import optdb
from pytensor.compile.mode import Mode
from pytensor.compile.side_effects import iter_nested_ops
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import (
    MergeOptimizer,
    copy_stack_trace,
    get_active_mode,
    graph_rewriter,
)
from pytensor.graph.traversal import walk
from pytensor.scan.gradient import regions
from pytensor.scan.gradient.eligibility import (
    has_matching_derivative,
    is_float,
    is_linearizable,
)
from pytensor.scan.gradient.linearization import (
    ApplyPullback,
    ExpansionCost,
    Linearize,
    ResidualsType,
)
from pytensor.scan.gradient.profitability import (
    find_indexed_operands,
    find_updated_states,
    is_nest,
    prefers_loop_fusion,
)
from pytensor.scan.gradient.regions import TraceRead
from pytensor.scan.gradient.vjp import ScanVJP
from pytensor.scan.op import Scan
from pytensor.scan.rewriting.nesting import rewrite_innermost_first
from pytensor.scan.rewriting.ragged_undo import has_undo_log
from pytensor.scan.structure import ScanStructure
from pytensor.tensor.basic import zeros
from pytensor.tensor.math import add
from pytensor.tensor.rewriting.jax_mode import is_jax_mode
from pytensor.tensor.subtensor import Subtensor


def _has_vjp(fgraph: FunctionGraph) -> bool:
    return any(
        isinstance(op, ScanVJP)
        for node in fgraph.apply_nodes
        for op in (iter_nested_ops(node.op) if isinstance(node.op, Scan) else [node.op])
    )


def _split_cotangents(scan_node: Apply, vjp: Apply) -> dict[TraceRead, Variable]:
    """Return the cotangent that `vjp` has for each read of `scan_node`."""
    outputs, terms = scan_node.outputs, defaultdict(list)
    for index, cotangent in vjp.op.get_cotangents(vjp).items():
        if is_float(outputs[index]):
            parts = regions.split_cotangent(outputs, TraceRead(index), cotangent)
            for read, term in parts:
                terms[read].append(term)
    return {read: add(*xs) if len(xs) > 1 else xs[0] for read, xs in terms.items()}


def _can_linearize(scan_node: Apply, vjps: Sequence[Apply]) -> bool:
    """Return whether one `Linearize` of `scan_node` can serve all of `vjps`."""
    indices = {vjp.op.input_index for vjp in vjps}
    active = {scan_node.inputs[k] for k in indices}
    states = ScanStructure.from_info(scan_node.op.info).states
    buffers = indices.intersection(state.outer_input for state in states)
    # A zero cotangent for another gradient's read would turn an infinite derivative into NaN.
    reads = {frozenset(_split_cotangents(scan_node, vjp)) for vjp in vjps}
    return bool(
        len(reads) == 1
        and all(reads)
        and all(map(is_float, active))
        and buffers <= regions.find_initial_rows(scan_node).keys()
        and (
            has_matching_derivative(scan_node, active)
            or (_find_accessed_arrays(scan_node, active) and is_linearizable(scan_node))
        )
    )


def _find_accessed_arrays(scan_node: Apply, active: set[Variable]) -> list[Variable]:
    """Return the arrays for which a gradient Scan adds a whole cotangent in each iteration."""
    indexed = [x for x in find_indexed_operands(scan_node) if x in active]
    return [*find_updated_states(scan_node), *indexed]


def _find_stored_scans(fgraph: FunctionGraph, replaced: set[Apply]) -> set[Apply]:
    """Return the Scans whose traces a gradient Scan still reads once `replaced` are gone."""

    def get_inputs(x: Variable) -> Iterable[Variable]:
        return x.owner.inputs[x.owner in replaced :] if x.owner else ()

    scans = set()
    for node in {x.owner for x in walk(fgraph.outputs, get_inputs) if x.owner}:
        if isinstance(node.op, Scan) and node.op.info.n_mit_mot:
            for sequence in ScanStructure.from_node(node).sequences:
                x = sequence.outer_input
                while isinstance(x.owner_op, Subtensor):
                    x = x.owner.inputs[0]
                scans.add(x.owner)
    return scans


def _select_scans(fgraph: FunctionGraph) -> dict[Apply, list[Apply]]:
    """Return the Scans to linearize, in topological order, with their `ScanVJP` nodes."""
    order, vjps = fgraph.toposort(), defaultdict(list)
    for node in order:
        if isinstance(node.op, ScanVJP):
            vjps[node.op.find_scan_node(node)].append(node)
    selected = {
        node: vjps[node]
        for node in order
        if node in vjps
        and _can_linearize(node, vjps[node])
        and not prefers_loop_fusion(fgraph, node, vjps[node])
    }
    while True:
        # As in a second derivative, whose gradient Scans would repeat the reverse pass.
        replaced = {vjp for nodes in selected.values() for vjp in nodes}
        if not (stored := _find_stored_scans(fgraph, replaced) & selected.keys()):
            return selected
        selected = {x: nodes for x, nodes in selected.items() if x not in stored}


def _convert_like(new: Any, old: Variable) -> Variable:
    return copy_stack_trace(old, old.type.filter_variable(new.astype(old.type.dtype)))


class _Linearization:
    """The replacement of the Scan `node` and its `vjps`, in two steps."""

    def __init__(self, fgraph: FunctionGraph, node: Apply, vjps: Sequence[Apply]):
        self.fgraph, self.node, self.vjps = fgraph, node, vjps
        self.input_indices = sorted({vjp.op.input_index for vjp in vjps})
        self.reads = list(_split_cotangents(node, vjps[0]))
        #: The placeholder for the last output of the `Linearize`.
        self.residuals = Constant(ResidualsType(), None)

    def replace_reverse_pass(self) -> None:
        """Replace `vjps`, which removes the gradient Scans from the clients of `node`."""
        node, initial_rows = self.node, regions.find_initial_rows(self.node)
        operands = [initial_rows.get(k, node.inputs[k]) for k in self.input_indices]
        op, pullbacks = ApplyPullback([x.type for x in operands]), {}
        for vjp in self.vjps:
            if vjp not in self.fgraph.apply_nodes:
                continue
            if (key := tuple(vjp.op.get_cotangents(vjp).items())) not in pullbacks:
                cotangents = _split_cotangents(node, vjp)
                pullbacks[key] = op.make_node(
                    self.residuals, *(cotangents[read] for read in self.reads)
                )
            index = vjp.op.input_index
            gradient = pullbacks[key].outputs[self.input_indices.index(index)]
            if index in initial_rows:
                self._replace_buffer_gradient(vjp.out, node.inputs[index], gradient)
            else:
                self._replace_variable(vjp.out, gradient)

    def _replace_buffer_gradient(self, old: Variable, buffer: Any, rows: Any) -> None:
        """Replace `old`, the gradient of `buffer`, given that of its initial `rows`."""
        update = buffer.owner
        for client, _ in list(self.fgraph.clients[old]):
            is_prefix = client.op == Subtensor(update.op.idx_list)
            if is_prefix and client.inputs[1] is update.inputs[2]:
                self._replace_variable(client.out, rows)
        if old in self.fgraph.variables:
            padded = zeros(buffer.shape, rows.dtype)[: rows.shape[0]].set(rows)
            self._replace_variable(old, padded)

    def _replace_variable(self, old: Variable, new: Variable) -> None:
        self.fgraph.replace(old, _convert_like(new, old), reason="linearize_scans")

    def replace_forward_pass(self, mode: Mode) -> None:
        """Replace `node` and `residuals` by a `Linearize` that is rewritten for `mode`."""
        fgraph, node = self.fgraph, self.node
        if self.residuals not in fgraph.variables:
            return
        uses = [
            use
            for index, output in enumerate(node.outputs)
            for use in regions.find_trace_uses(fgraph, output, TraceRead(index))
        ]
        reads = list(dict.fromkeys([*self.reads, *(use.read for use in uses)]))
        region, inputs = regions.extract_region(node, self.input_indices, reads)
        active = {node.inputs[k] for k in self.input_indices}
        is_matching = has_matching_derivative(node, active)
        arrays = _find_accessed_arrays(node, set() if is_matching else active)
        cost = ExpansionCost(
            [inputs.index(x) for x in arrays if x in inputs],
            has_undo_log(node) and not is_nest(node.op),
            is_preferred=not is_matching,
        )
        op = Linearize(region, mode, len(self.input_indices), len(self.reads), cost)
        outputs = copy_stack_trace(node.outputs[0], op.make_node(*inputs).outputs)
        fgraph.replace(self.residuals, outputs[-1], reason="linearize_scans")
        for variable, read, indices in uses:
            value = outputs[reads.index(read)]
            if variable in fgraph.variables:
                self._replace_variable(variable, value[indices] if indices else value)


def _linearize_outermost_scans(fgraph: FunctionGraph, mode: Mode) -> None:
    if not any(isinstance(node.op, ScanVJP) for node in fgraph.apply_nodes):
        return
    # The value and the gradient may have been built from separate copies of a Scan.
    MergeOptimizer().rewrite(fgraph)
    scans = [_Linearization(fgraph, *item) for item in _select_scans(fgraph).items()]
    # Later Scans first: their gradients are cotangents, and their inputs are reads, of earlier ones.
    for scan in reversed(scans):
        scan.replace_reverse_pass()
    for scan in reversed(scans):
        scan.replace_forward_pass(mode)


@graph_rewriter
def linearize_scans(fgraph: FunctionGraph) -> None:
    """Differentiate Scans by `jax.vjp`, where that gives the same gradient."""
    if _has_vjp(fgraph) and is_jax_mode(fgraph):
        mode = get_active_mode(fgraph)
        rewrite_innermost_first(fgraph, lambda g: _linearize_outermost_scans(g, mode))


def _expand_outermost_vjps(fgraph: FunctionGraph) -> None:
    for node in fgraph.toposort():
        if isinstance(node.op, ScanVJP) and node in fgraph.apply_nodes:
            fgraph.replace(node.out, node.inputs[0], reason="expand_scan_vjps")


@graph_rewriter
def expand_scan_vjps(fgraph: FunctionGraph) -> None:
    """``ScanVJP(gradient, ...) -> gradient``, at any nesting depth."""
    if _has_vjp(fgraph):
        rewrite_innermost_first(fgraph, _expand_outermost_vjps)


# After OpFromGraphs are inlined, and before any rewrite changes a Scan.
optdb.register("jax_linearize_scans", linearize_scans, "jax", position=-0.009)
optdb.register(
    "expand_scan_vjps",
    expand_scan_vjps,
    "fast_run",
    "fast_compile",
    "minimum_compile",
    position=-0.008,
)
