"""Move a scalar `switch` between updates of one array into those updates.

The select then costs the size of the update, and not that of the array::

    switch(c, x[i].set(v), x)   ->   x[j].set(switch(c, v, x[j])),  with j = switch(c, i, 0)
"""

from typing import Any

from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import (
    copy_stack_trace,
    dfs_rewriter,
    graph_rewriter,
    node_rewriter,
)
from pytensor.graph.traversal import ancestors
from pytensor.scan.rewriting.nesting import rewrite_innermost_first
from pytensor.tensor.basic import alloc, as_tensor_variable, atleast_Nd, switch
from pytensor.tensor.masked_ops import MaskedWrite
from pytensor.tensor.math import eq, neq
from pytensor.tensor.rewriting.runtime_lengths import get_node_indices, is_mask
from pytensor.tensor.subtensor import AdvancedIncSubtensor, IncSubtensor, inc_subtensor


def _list_versions(x: Variable) -> list[Variable]:
    """Return the array that a chain of partial updates turns into `x`, and the result of each."""
    versions = [x]
    while isinstance(x.owner_op, IncSubtensor | AdvancedIncSubtensor):
        indices = get_node_indices(x.owner)
        if any(map(is_mask, indices)) or all(i == slice(None) for i in indices):
            break
        versions.append(x := x.owner.inputs[0])
    return versions[::-1]


def _apply_update_if(condition: Any, x: Any, update: Apply) -> Variable:
    """Return `x`, with the indices and the value of `update` applied if `condition` holds."""

    def select_index(index: Any) -> Any:
        # An index may be out of range where the update is discarded.
        return switch(condition, index, as_tensor_variable(index).zeros_like())

    indices = get_node_indices(update)
    old = x[tuple(i if isinstance(i, slice) else select_index(i) for i in indices)]
    value = as_tensor_variable(update.inputs[1])
    if not update.op.set_instead_of_inc:
        ignores = getattr(update.op, "ignore_duplicates", False)
        value = switch(condition, value, value.zeros_like())
        result = inc_subtensor(old, value, ignore_duplicates=ignores)
    elif None not in value.type.shape:
        result = old.set(switch(condition, value.astype(x.type.dtype), old))
    else:
        # Unlike `switch`, this Op broadcasts a length of 1 at run time, as the update does.
        value = atleast_Nd(
            switch(condition, value, value.zeros_like()), n=old.type.ndim
        )
        mask: Any = alloc(condition, old.shape[0])
        result = old.set(MaskedWrite(0, True).make_node(old, value, mask).out)
    return copy_stack_trace(update.out, result)


@node_rewriter([switch])
def local_switch_into_updates(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    condition, *branches = map(as_tensor_variable, node.inputs)
    chains = [_list_versions(x) for x in branches]
    common = [a for a, b in zip(*chains) if a is b]
    chains = [chain[len(common) :] for chain in chains]
    if not (common and any(chains) and all(condition.type.broadcastable)):
        return None
    if any(chain and len(fgraph.clients[chain[-1]]) > 1 for chain in chains):
        return None

    result, scalar = common[-1], condition.squeeze()
    for chain, is_taken in zip(chains, (neq(scalar, 0), eq(scalar, 0)), strict=True):
        replacements: dict[Variable, Variable] = {}
        for version in chain:
            update = version.owner
            # A value may read an earlier version, which must not be computed twice.
            operands = update.inputs[1:]
            if not replacements.keys().isdisjoint(ancestors(operands, common)):
                operands = graph_replace(operands, replacements, strict=False)
                update = update.clone_with_new_inputs([update.inputs[0], *operands])
            result = replacements[version] = _apply_update_if(is_taken, result, update)
    return [result]


def _may_select_update(node: Apply) -> bool:
    return node.op == switch and any(
        len(_list_versions(x)) > 1 for x in node.inputs[1:]
    )


@graph_rewriter
def move_switches_into_updates(fgraph: FunctionGraph) -> None:
    rewrite = dfs_rewriter(local_switch_into_updates).rewrite
    rewrite_innermost_first(fgraph, rewrite, _may_select_update)


# Before slices with run-time bounds become the dynamic Ops.
optdb.register(
    "jax_switch_into_updates",
    move_switches_into_updates,
    "jax",
    position=-0.0055,
)
