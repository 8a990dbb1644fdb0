"""Ops with an inner graph: the choice between that graph and the Op's own lowering."""

from collections.abc import Sequence

from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply
from pytensor.link.jax.core.padded import Padded, Value, is_padded
from pytensor.link.jax.core.registry import is_built_in, rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.lowering.exact_shape import run_at_exact_shape
from pytensor.link.jax.lowering.host_callback.selection import has_inner_graph_lowering
from pytensor.link.jax.lowering.op_pullback import lower_with_pullback
from pytensor.tensor.einsum import Einsum
from pytensor.tensor.linalg.products import KroneckerProduct
from pytensor.tensor.linalg.solvers.linear_control import SolveSylvester
from pytensor.tensor.pad import Pad


@rule(OpFromGraph, always=True)
def lower_op_from_graph(scope: Scope, node: Apply, *inputs: Value) -> Value:
    """Trace the inner graph, unless the Op has its own lowering and no input is padded."""
    op = node.op
    uses_graph = has_inner_graph_lowering(op) or any(map(is_padded, inputs))

    def lower_node(scope: Scope, inputs: Sequence[Value]) -> list[Value]:
        if uses_graph:
            return scope.interpreter.run_graph(scope, op.fgraph, inputs)
        return run_at_exact_shape(scope, node, inputs)

    has_user_pullback = op.pullback_overrides or not is_built_in(type(op).pullback)
    if has_user_pullback and (
        outputs := lower_with_pullback(scope, node, inputs, lower_node)
    ):
        return outputs
    return lower_node(scope, inputs) if uses_graph else NotImplemented


@rule(Einsum, KroneckerProduct, always=True)
def lower_tensor_product(scope: Scope, node: Apply, *inputs: Padded) -> Value:
    """Use the inner graph for mixed dtypes, which JAX promotes less than is declared."""
    if all(v.type.dtype == node.outputs[0].type.dtype for v in node.inputs):
        return lower_op_from_graph(scope, node, *inputs)
    return scope.interpreter.run_graph(scope, node.op.fgraph, inputs)


@rule(Pad, always=True)
def lower_pad(scope: Scope, node: Apply, *inputs: Padded) -> Value:
    """Use the inner graph where `jnp.pad` does not apply.

    It needs static widths, keeps the dtype, and takes only `constant_values` as an array.
    """
    _, widths, *options = inputs
    keeps_dtype = node.inputs[0].type.dtype == node.outputs[0].type.dtype
    has_valid_options = node.op.pad_mode == "constant" or not options
    if widths.is_known and keeps_dtype and has_valid_options:
        return lower_op_from_graph(scope, node, *inputs)
    return scope.interpreter.run_graph(scope, node.op.fgraph, inputs)


@rule(SolveSylvester, always=True)
def lower_solve_sylvester(scope: Scope, node: Apply, *inputs: Padded) -> Value:
    """Run at the exact shape, since the inner graph calls a LAPACK routine that JAX lacks.

    JAX has no derivative for the Schur decomposition that replaces it.
    """
    lower_node = lambda scope, inputs: run_at_exact_shape(scope, node, inputs)
    try:
        return lower_with_pullback(scope, node, inputs, lower_node) or NotImplemented
    except NotImplementedError:
        # There are too many exact shapes, so the interpreter selects a host callback.
        return NotImplemented
