from functools import partial

import jax

from pytensor.compile.mode import JAX
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.dispatch import jax_funcify
from tests import reference as common


# One Op accumulates less rounding error than a whole graph.
assert_same = partial(common.assert_same, rtol=1e-8, atol=1e-10)
compile_reference = partial(common.compile_function, mode=common.REFERENCE)
compile_jax = common.compile_function


def rewrite_graph(inputs, outputs):
    fgraph = FunctionGraph(inputs, outputs, clone=True)
    JAX.optimizer.rewrite(fgraph)
    return fgraph


def lower_standalone(inputs, outputs):
    """Return the standalone lowering of the graph, which PyMC's samplers use."""
    return jax_funcify(rewrite_graph(inputs, outputs))


def jit_unoptimized(function):
    # These programs run a few times on small arrays, so compile time dominates.
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})
