"""Nonsmooth scalar Ops, for which JAX chooses another subgradient than `pytensor.grad`.

Samplers often start at the nondifferentiable point, with every parameter at 0.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp

from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.dispatch.basic import jax_funcify
from pytensor.link.jax.dispatch.scalar import jax_funcify_ScalarOp
from pytensor.scalar.basic import Abs, Maximum, Minimum, ScalarOp


type Lowering = Callable[..., jax.Array]


def _make_extremum(extremum: Lowering, selects_first: Lowering) -> Lowering:
    """Return a variadic `extremum`, whose tangent at a tie is that of the first operand."""

    def compute_jvp(operands: PyTree, tangents: PyTree) -> PyTree:
        return binary(*operands), jnp.where(selects_first(*operands), *tangents)

    binary = jax.custom_jvp(lambda x, y: extremum(x, y))
    binary.defjvp(compute_jvp)
    return lambda *operands: reduce(binary, operands)


_abs = jax.custom_jvp(lambda x: jnp.abs(x))
_abs.defjvps(lambda tangent, _, x: tangent * jnp.sign(x))

_LOWERINGS: dict[type, Lowering] = {
    Abs: _abs,
    Maximum: _make_extremum(jnp.maximum, jnp.greater_equal),
    Minimum: _make_extremum(jnp.minimum, jnp.less_equal),
}


@jax_funcify.register(Abs | Maximum | Minimum)
def jax_funcify_nonsmooth(op: ScalarOp, node: Apply, **kwargs: Any) -> Lowering:
    kinds = {variable.type.dtype[0] for variable in node.inputs}
    if "f" in kinds and "c" not in kinds and type(op) in _LOWERINGS:
        return _LOWERINGS[type(op)]
    return jax_funcify_ScalarOp(op, node, **kwargs)
