"""Helpers that apply JAX mode's rewrites without JAX, and inspect the result."""

import pytensor
from pytensor.compile.mode import JAX
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasMultipleInnerGraph
from tests.reference import REFERENCE, assert_same, compile_function


#: Runs each Op's own `perform`.
PERFORM = REFERENCE.excluding("lower_dynamic_ops")
#: `JAXShapeTuple` and `Linearize` run only under JAX.
JAX_REWRITES = JAX.excluding(
    "jax_shape_parameter_as_tuple", "jax_size_parameter_as_tuple", "jax_linearize_scans"
)


def rewrite_for_jax(inputs, outputs, mode=JAX_REWRITES):
    fgraph = FunctionGraph(inputs, outputs, clone=True)
    with pytensor.config.change_flags(on_opt_error="raise", on_shape_error="raise"):
        mode.optimizer.rewrite(fgraph)
    return fgraph


def compile_fgraph(fgraph):
    return compile_function(fgraph.inputs, fgraph.outputs, PERFORM)


def rewrite_and_compare(inputs, outputs, *calls):
    """Rewrite for JAX, check the results of `calls`, and return the new graph."""
    fgraph = rewrite_for_jax(inputs, outputs)
    expected = compile_function(inputs, outputs, REFERENCE)
    actual = compile_fgraph(fgraph)
    for args in calls:
        assert_same(actual(*args), expected(*args), atol=1e-12)
    return fgraph


def find_nodes(fgraph, op_type):
    """Return the nodes of `op_type`, those of inner graphs included."""
    nodes = []
    for node in fgraph.toposort():
        if isinstance(node.op, op_type):
            nodes.append(node)
        if isinstance(node.op, HasMultipleInnerGraph):
            for inner in node.op.inner_graphs.values():
                nodes.extend(find_nodes(inner, op_type))
    return nodes
