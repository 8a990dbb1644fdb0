"""Fix the dtypes of the random variables that JAX mode derives from simpler ones.

The formulas that replace these variables compute in the dtypes of the parameters, and
return the default dtype.
"""

import numpy as np

from pytensor.compile import optdb
from pytensor.configdefaults import config
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, dfs_rewriter, node_rewriter
from pytensor.tensor.basic import as_tensor_variable
from pytensor.tensor.math import floor, log, log1p, maximum
from pytensor.tensor.random.basic import (
    BetaBinomialRV,
    GeometricRV,
    InvGammaRV,
    LogNormalRV,
    NegBinomialRV,
    WaldRV,
    uniform,
)
from pytensor.tensor.type import discrete_dtypes
from pytensor.tensor.variable import TensorVariable


def _cast_to_float(param: Variable) -> TensorVariable:
    x = as_tensor_variable(param)
    return x.astype(config.floatX) if x.type.dtype in discrete_dtypes else x


@node_rewriter([BetaBinomialRV, InvGammaRV, LogNormalRV, NegBinomialRV])
def local_draw_in_default_dtype(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """``rv(dtype=d) -> rv().astype(d)``"""
    is_count = isinstance(node.op, BetaBinomialRV | NegBinomialRV)
    default_dtype = "int64" if is_count else config.floatX
    if node.op.dtype == default_dtype:
        return None
    op = type(node.op)(**{**node.op._props_dict(), "dtype": default_dtype})
    next_rng, draw = op.make_node(*node.inputs).outputs
    return copy_stack_trace(node.outputs, [next_rng, draw.astype(node.op.dtype)])


@node_rewriter([WaldRV])
def local_wald_with_float_parameters(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """Keep ``4 * scale`` and ``mean * mean`` from wrapping in a narrow integer dtype."""
    rng, size, *params = node.inputs
    if not any(param.type.dtype in discrete_dtypes for param in params):
        return None
    outputs = node.op.make_node(rng, size, *map(_cast_to_float, params)).outputs
    return copy_stack_trace(node.outputs, outputs)


@node_rewriter([GeometricRV])
def local_geometric_from_positive_uniform(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """Invert the distribution function at a uniform draw that is never zero."""
    rng, size, p = node.inputs
    p = _cast_to_float(p)
    next_rng, u = uniform.make_node(rng, size, p.zeros_like(), 1).outputs
    # Zero, whose logarithm is infinite, occurs once in 2**23 float32 draws.
    u = maximum(u, np.finfo(u.type.dtype).epsneg)
    trials = floor(log(u) / log1p(-p)) + 1
    return copy_stack_trace(node.outputs, [next_rng, trials.astype(node.op.dtype)])


# Just before "jax_random_vars_rewrites".
optdb.register(
    "jax_random_vars_dtypes",
    dfs_rewriter(
        local_draw_in_default_dtype,
        local_wald_with_float_parameters,
        local_geometric_from_positive_uniform,
    ),
    "jax",
    position=109,
)
