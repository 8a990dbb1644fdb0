"""Keep the error for a negative run-time size in JAX mode."""

from pytensor.compile import optdb
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, graph_rewriter
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc
from pytensor.tensor.math import ge
from pytensor.tensor.rewriting.runtime_lengths import RuntimeLengths
from pytensor.tensor.shape import Shape, Shape_i


_check_size = CheckAndRaise(ValueError, "negative dimensions are not allowed")


def check_alloc_sizes(fgraph: FunctionGraph) -> None:
    """``alloc(x, n) -> alloc(x, check(n, n >= 0))``, for a size that the user computes.

    Later rewrites remove the `Alloc`, and its check with it: ``ones(n).sum()`` becomes
    ``n``. Sizes that come from shapes are not checked, since those rewrites match them.
    """
    order = fgraph.toposort()
    allocs = [node for node in order if isinstance(node.op, Alloc)]
    if not allocs:
        return
    runtime_values = RuntimeLengths(fgraph, fgraph.inputs).values
    shape_derived: set[Variable] = set()
    for node in order:
        if isinstance(node.op, Shape | Shape_i) or not shape_derived.isdisjoint(
            node.inputs
        ):
            shape_derived.update(node.outputs)
    for node in allocs:
        for k, size in enumerate(node.inputs[1:], 1):
            if size in runtime_values and size not in shape_derived:
                checked = copy_stack_trace(
                    node.outputs[0], _check_size(size, ge(size, 0))
                )
                runtime_values.add(checked)
                fgraph.change_node_input(node, k, checked, reason="check_alloc_sizes")


optdb.register(
    "jax_check_alloc_sizes", graph_rewriter(check_alloc_sizes), "jax", position=-0.004
)
