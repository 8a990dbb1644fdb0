"""The check that a cast to a declared dtype preserves an Op's result."""

import jax.numpy as jnp
import numpy as np

from pytensor.graph.basic import Apply, Variable
from pytensor.link.jax.core import abstract_values
from pytensor.link.jax.core.abstract_values import get_value_range, is_discrete
from pytensor.link.jax.core.padded import Padded, Value, get_jax_dtype
from pytensor.link.jax.core.scope import Scope
from pytensor.scalar.basic import ScalarOp
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.random.op import RandomVariable


def require_lossless_cast(
    scope: Scope, node: Apply, output: Variable, result: Padded
) -> None:
    """Make the call raise if the dtype of `output` cannot represent an element of `result`.

    Rounding to a narrower float is allowed. So is the cast of an elementwise Op, a
    reduction or a random variable, whose `perform` casts to the declared dtype too.
    """
    declared = get_jax_dtype(output.type.dtype)
    actual, is_inexact = get_jax_dtype(result.dtype), declared.kind in "fc"
    if np.can_cast(actual, declared, "same_kind" if is_inexact else "safe"):
        return
    if isinstance(node.op, Elemwise | ScalarOp | CAReduce | RandomVariable):
        return
    if is_discrete(result) and result.dtype != "uint64" and declared.kind in "iu":
        if get_value_range(result).is_within(abstract_values.get_dtype_range(declared)):
            return
    data: Value = scope.fill(result, 0)
    xp = np if isinstance(data, np.ndarray) else jnp
    if declared.kind == "f":
        is_preserved = ~(abs(data.imag) > 0)
    else:
        with np.errstate(invalid="ignore"):
            narrowed = data.real.astype(declared)
        # A round trip alone would miss a change of sign.
        is_equal = narrowed.astype(data.dtype) == data
        is_preserved = is_equal & ((narrowed < 0) == (data.real < 0))
    error = TypeError(
        f"{node.op} declares output {node.outputs.index(output)} as "
        f"{output.type.dtype}, which cannot represent its {result.dtype} result. "
        "Correct the dtype in `make_node`, or rebuild the graph if it was unpickled."
    )
    scope.require(xp.all(is_preserved), error)
