"""Comparisons with zero that are false for NaN.

XLA folds ``exp(x) >= 0``, ``abs(x) >= 0`` and ``x * x >= 0`` to true.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from pytensor.graph.basic import Apply, Constant
from pytensor.link.jax.arrays import Array
from pytensor.link.jax.dispatch.basic import jax_funcify
from pytensor.link.jax.dispatch.scalar import jax_funcify_ScalarOp
from pytensor.scalar.basic import GE, LE


@jax_funcify.register(GE | LE)
def jax_funcify_inclusive_comparison(
    op: GE | LE, node: Apply, **kwargs: Any
) -> Callable[..., Array]:
    compare = jax_funcify_ScalarOp(op, node, **kwargs)
    index = 0 if isinstance(op, GE) else 1
    value, bound = node.inputs[index], node.inputs[1 - index]
    is_zero = isinstance(bound, Constant) and not np.any(bound.data)
    if not (is_zero and value.type.dtype.startswith("float")):
        return compare
    return lambda *operands: compare(*operands) & (operands[index] == operands[index])
