"""Loop-invariant code motion for JAX mode, decided for each node.

`scan` clones whatever a closure captures into its body, earlier Scans included. An invariant
node is hoisted unless it builds the buffer of an inner Scan that is not. If it can raise and
the loop might never run it, then it is hoisted only together with expensive work, and its
error is deferred to its original location.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.compile.side_effects import may_have_side_effects
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import (
    SequentialGraphRewriter,
    copy_stack_trace,
    dfs_rewriter,
    graph_rewriter,
    node_rewriter,
)
from pytensor.graph.traversal import ancestors, apply_ancestors, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.deferred_errors import DeferErrors, RaiseDeferred
from pytensor.scan.gradient.linearization import Linearize
from pytensor.scan.op import Scan
from pytensor.scan.rewriting.db import scan_seqopt1
from pytensor.scan.rewriting.nesting import rewrite_innermost_first
from pytensor.scan.rewriting.ragged import is_sliced_by
from pytensor.scan.structure import ScanInput, ScanStructure
from pytensor.tensor.basic import AllocEmpty, alloc, constant
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.dynamic_subtensor import DynamicIncSubtensor, DynamicSubtensor
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Argmax, Dot, Max, Min, gt
from pytensor.tensor.rewriting.runtime_lengths import RuntimeLengths
from pytensor.tensor.shape import Shape
from pytensor.tensor.sort import ArgSortOp, SortOp
from pytensor.tensor.specify import SpecifyRange
from pytensor.tensor.subtensor import BaseSubtensor, IncSubtensor
from pytensor.tensor.totality import is_total
from pytensor.tensor.type import TensorType


#: For each node of a body, the conditions that may keep it from running.
type Guards = dict[Apply, frozenset[object]]

FALLIBLE_OPS = (
    *(BaseSubtensor, DynamicSubtensor, DynamicIncSubtensor, Scan, Linearize),
    *(CheckAndRaise, RaiseDeferred, SpecifyRange, Max, Min, Argmax),
)
EXPENSIVE_OPS = (
    *(Scan, OpFromGraph, Blockwise, Dot),
    *(CAReduce, CumOp, Argmax, SortOp, ArgSortOp),
)


def _is_fallible(node: Apply) -> bool:
    if isinstance(node.op, Elemwise):
        return not is_total(node)
    return isinstance(node.op, FALLIBLE_OPS)


def _is_buffer(variable: Variable) -> bool:
    """Return whether `variable` is an inner Scan's buffer.

    Once hoisted, a buffer could no longer be truncated to one row.
    """
    if isinstance(variable.owner_op, IncSubtensor):
        variable = variable.owner.inputs[0]
    return isinstance(variable.owner_op, AllocEmpty)


def _is_shape_arithmetic(variable: Variable) -> bool:
    """Return whether `variable` may compute a buffer's shape or its initial rows.

    The trace rewrites match those too, so they are not hoisted either.
    """
    is_index = (
        getattr(variable.type, "dtype", None) == "int64" and not variable.type.ndim
    )
    if isinstance(variable.owner_op, Shape | DimShuffle):
        return True
    return is_index and not isinstance(variable.owner_op, EXPENSIVE_OPS)


def _find_frontier(body: FunctionGraph, nodes: set[Apply]) -> list[Variable]:
    """Return the outputs of `nodes` that the rest of `body` uses, except buffers."""
    frontier, visited, stack = [], set(), [(x, False) for x in body.outputs]
    while stack:
        variable, is_in_buffer = item = stack.pop()
        if item in visited or variable.owner is None:
            continue
        visited.add(item)
        is_kept = _is_buffer(variable) or (
            is_in_buffer and _is_shape_arithmetic(variable)
        )
        if is_kept or variable.owner not in nodes:
            stack += [(x, is_kept) for x in variable.owner.inputs]
        else:
            frontier.append(variable)
    return list(dict.fromkeys(frontier))


def _find_guards(fgraph: FunctionGraph, node: Apply, body: FunctionGraph) -> Guards:
    """Return the guards of each node of `body`, the inner graph of the Scan `node`.

    A guard is a branch of an `IfElse`, or `node` itself if its trip count may be 0.
    """
    guards: Guards = defaultdict(frozenset)
    conditionals = [x for x in body.apply_nodes if isinstance(x.op, IfElse)]
    for conditional in conditionals:
        values, n_outputs = conditional.inputs[1:], conditional.op.n_outs
        for k, branch in enumerate([values[:n_outputs], values[-n_outputs:]]):
            for inner in apply_ancestors(branch):
                guards[inner] |= {(conditional, k)}
    # A node that the outputs need outside of any branch runs in every iteration.
    roots = [*body.outputs, *(x.inputs[0] for x in conditionals if not guards[x])]
    blockers = [output for x in conditionals for output in x.outputs]
    for variable in ancestors(roots, blockers):
        guards.pop(variable.owner, None)
    if RuntimeLengths(fgraph, fgraph.inputs).has_runtime_value(node.inputs[:1]):
        for inner in body.apply_nodes:
            guards[inner] |= {node}
    return guards


def _clone_variables(
    variables: Sequence[Variable], memo: dict[Variable, Variable]
) -> list[Variable]:
    """Clone `variables` with the substitutions in `memo`, and add the clones to `memo`."""
    for node in toposort(variables, blockers=memo):
        inputs = [memo.get(x, x) for x in node.inputs]
        # `make_node` would drop a static shape that the rest of the body relies on.
        clone = Apply(node.op, inputs, [x.clone() for x in node.outputs])
        memo.update(zip(node.outputs, clone.outputs, strict=True))
    return [memo[x] for x in variables]


def _defer_errors(
    variables: Sequence[Variable], memo: dict[Variable, Variable]
) -> list[Variable]:
    """Return `variables` as outer outputs of a `DeferErrors`, followed by its error code.

    `memo` maps inner variables to outer ones.
    """
    inputs = [x for x in ancestors(variables, blockers=memo) if x in memo]
    placeholders = [x.type() for x in inputs]
    outputs = _clone_variables(variables, dict(zip(inputs, placeholders, strict=True)))
    op = DeferErrors(placeholders, [*outputs, constant(np.int32(0))])
    outer_outputs = op.make_node(*(memo[x] for x in inputs)).outputs
    return copy_stack_trace(variables[0], outer_outputs)


def _has_op(variable: Variable, op_types: tuple[type, ...], nodes: set[Apply]) -> bool:
    """Return whether `variable` depends on one of `nodes` whose Op is of `op_types`."""
    return any(
        isinstance(x.op, op_types) for x in apply_ancestors([variable]) if x in nodes
    )


def _must_run_once(variable: Variable) -> bool:
    """Return whether computing `variable` is expensive or may have side effects."""
    return any(
        isinstance(x.op, EXPENSIVE_OPS) or may_have_side_effects(x.op)
        for x in apply_ancestors([variable])
    )


def _plan_hoisting(
    body: FunctionGraph, non_sequences: Iterable[Variable], guards: Guards
) -> tuple[list[Variable], list[list[Variable]]]:
    """Return the variables that are safe to hoist, and those that need deferred errors.

    The latter are grouped by their `guards`.
    """
    invariant, constants = set(non_sequences), set[Variable]()
    movable, unsafe = set[Apply](), set[Apply]()
    for node in body.toposort():
        inputs = {x for x in node.inputs if not isinstance(x, Constant)}
        has_effect = guards[node] and may_have_side_effects(node.op)
        if has_effect or isinstance(node.op, ViewOp | DeepCopyOp) or inputs - invariant:
            continue
        movable.add(node)
        invariant.update(node.outputs)
        is_unsafe = guards[node] and _is_fallible(node)
        if is_unsafe or any(x.owner in unsafe for x in inputs):
            unsafe.add(node)
        if not isinstance(node.op, EXPENSIVE_OPS) and inputs <= constants:
            constants.update(node.outputs)

    groups = defaultdict(list)
    for x in _find_frontier(body, movable):
        # An invariant output may make the Scan unnecessary.
        is_output = x in body.outputs and not isinstance(x.owner_op, RaiseDeferred)
        # In each iteration, the gradient of a read would accumulate a whole array.
        is_in_branch = any(isinstance(guard, tuple) for guard in guards[x.owner])
        is_float = getattr(x.type, "dtype", "").startswith("float")
        reads = (BaseSubtensor,) if is_in_branch and is_float else ()
        is_profitable = is_output or _has_op(x, EXPENSIVE_OPS + reads, unsafe)
        if isinstance(x.type, TensorType) and x.owner in unsafe and is_profitable:
            groups[guards[x.owner]].append(x)
    # Constant expressions are left for the body's own constant folding.
    safe = [x for x in _find_frontier(body, movable - unsafe) if x not in constants]
    return safe, list(groups.values())


@node_rewriter([Scan])
def scan_hoist_invariants(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Hoist the nodes that depend only on non-sequences and constants out of `node`."""
    body = node.op.fgraph.unfreeze()
    scan = ScanStructure.from_node(node, body)
    memo = {x.inner_input: x.outer_input for x in scan.non_sequences}
    safe, groups = _plan_hoisting(body, memo, _find_guards(fgraph, node, body))
    if not (safe or groups):
        return None

    def add_non_sequence(outer: Variable) -> Variable:
        scan.non_sequences.append(ScanInput(outer, inner := outer.type()))
        return inner

    hoisted = dict(zip(safe, _clone_variables(safe, dict(memo)), strict=True))
    replacements = {x: add_non_sequence(outer) for x, outer in hoisted.items()}
    # A group repeats cheap work, so that its Scans can relate buffers to trip counts.
    reused = {x: outer for x, outer in hoisted.items() if _must_run_once(x)}
    for group in groups:
        *values, error_code = map(add_non_sequence, _defer_errors(group, memo | reused))
        for x, value in zip(group, values, strict=True):
            replacements[x] = copy_stack_trace(x, RaiseDeferred()(value, error_code))
    replacements |= {x: x for x in [*body.inputs, *body.outputs] if x.owner is None}
    scan.set_inner_outputs(_clone_variables(body.outputs, replacements))
    return copy_stack_trace(node.outputs[0], scan.make_node(like=node.op).outputs)


@node_rewriter([Scan])
def scan_repeat_invariant_outputs(
    fgraph: FunctionGraph, node: Apply
) -> dict[Variable, Any] | None:
    """``scan(lambda: x, n_steps=n) -> alloc(x, n, *x.shape)``, for nit-sots and sit-sots."""
    if node.op.info.as_while:
        return None
    scan: ScanStructure[Any] = ScanStructure.from_node(node)
    values = {x.inner_input: x.outer_input for x in scan.non_sequences}
    for row in scan.inner_outputs:
        if isinstance(row.owner_op, RaiseDeferred):
            value, error_code = map(values.get, row.owner.inputs)
            if value is not None and error_code is not None:
                values[row] = RaiseDeferred()(value, error_code * gt(scan.n_steps, 0))
    traces = [(x.inner_output, x.outer_output, x.outer_input) for x in scan.nit_sots]
    for state in scan.sit_sots:
        traces += [
            (state.inner_output, x, state.outer_input.shape[0] - 1)
            for client, _ in fgraph.clients[state.outer_output]
            for x in client.outputs
            if is_sliced_by(x, slice(1, None))
        ]
    return {
        trace: alloc(values[row], row_count, *values[row].shape)
        for row, trace, row_count in traces
        if row in values and fgraph.clients[trace]
    } or None


@graph_rewriter
def hoist_nested_invariants(fgraph: FunctionGraph) -> None:
    """Hoist from the innermost Scans first, so that a node can move out of a whole nest."""
    rewriter = SequentialGraphRewriter(
        dfs_rewriter(scan_hoist_invariants, ignore_newtrees=True),
        dfs_rewriter(scan_repeat_invariant_outputs, ignore_newtrees=True),
    )
    rewrite_innermost_first(fgraph, rewriter.rewrite)


scan_seqopt1.register(
    "jax_scan_push_out_non_seq",
    hoist_nested_invariants,
    "jax",
    "scan_pushout",
    "scan_pushout_nonseqs_ops",
    use_db_name_as_tag=False,
    position=scan_seqopt1.__position__["scan_push_out_non_seq"],
)
