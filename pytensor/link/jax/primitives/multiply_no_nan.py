"""Derivatives in which 0 times anything is 0.

For ``where(x > 0, sqrt(x), 0)`` at a negative `x`, `jax.grad` multiplies a cotangent of 0
by the derivative of `sqrt`, which is NaN. The other backends rewrite that product away.
Here the product is a primitive, `multiply_no_nan`, in which 0 times NaN is 0. It has the
derivative of any product, so a factor that happens to be 0 loses no second derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pytensor.link.jax.primitives.partials import Elementwise, define_partials


type ArrayFunction = Callable[..., jax.Array]


def wrap_no_nan(function: ArrayFunction) -> ArrayFunction:
    """Return the real elementwise `function`, with derivatives in which 0 times NaN is 0."""
    wrapped = define_partials(
        lambda *x: [function(*x)], _append_partials, scale_tangent
    )
    return lambda *operands: wrapped(*operands)[0]


def prod_no_nan(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Like `jnp.prod` over some `axes`, with derivatives in which 0 times NaN is 0."""
    factors = jnp.moveaxis(x, axes, range(len(axes)))
    factors = lax.collapse(factors, 0, len(axes))
    while (half := len(factors) // 2) > 0:
        pairs = wrap_no_nan(jnp.multiply)(factors[:half], factors[half : 2 * half])
        factors = jnp.concatenate([pairs, factors[2 * half :]])
    return factors.prod(0)


def _append_partials(function: Elementwise, argnums: Sequence[int]) -> Elementwise:
    """Implement `append_partials` of `define_partials`.

    It uses reverse mode, in which a NaN in one operand's partial does not reach another's.
    """

    def compute_partials(*operands: jax.Array) -> list[jax.Array]:
        arrays = jnp.broadcast_arrays(*operands)

        def call_function(varying: dict[int, jax.Array]) -> list[jax.Array]:
            return function(*(varying.get(k, x) for k, x in enumerate(arrays)))

        def compute_gradient(k: int) -> tuple[jax.Array, dict[int, jax.Array]]:
            primals = {i: arrays[i] for i in argnums}
            result, pullback = jax.vjp(lambda x: call_function(x)[k], primals)
            return result, pullback(jnp.ones_like(result))[0]

        count = len(jax.eval_shape(function, *arrays))
        results, gradients = zip(*map(compute_gradient, range(count)), strict=True)
        return [*results, *(gradient[i] for i in argnums for gradient in gradients)]

    return compute_partials


def scale_tangent(tangent: jax.Array, derivative: jax.Array) -> jax.Array:
    """Return ``tangent * derivative``, which is 0 wherever a tangent or cotangent is 0."""
    # The primitive takes operands of one type: shape, dtype and sharding. A sum gives that
    # without the extra residual that a product with ones would make `jax.grad` save.
    return _multiply_p.bind(tangent + jnp.zeros_like(derivative), derivative)


def _multiply_no_nan(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where((a == 0) | (b == 0), 0, a * b)


def _batch_multiply(
    axis: Any, operands: Sequence[Any], dims: Sequence[Any]
) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return _multiply_p.bind(*operands), None
    pairs = zip(operands, dims, strict=True)
    return _multiply_p.bind(*(batching.bdim_at_front(*p, axis.size) for p in pairs)), 0


_multiply_p = Primitive("multiply_no_nan")
_multiply_p.def_impl(_multiply_no_nan)
_multiply_p.def_abstract_eval(lambda a, b: a)
mlir.register_lowering(
    _multiply_p, mlir.lower_fun(_multiply_no_nan, multiple_results=False)
)
ad.defbilinear(
    _multiply_p,
    lambda ct, a, b: _multiply_p.bind(ct, b),
    lambda ct, a, b: _multiply_p.bind(a, ct),
)
batching.fancy_primitive_batchers[_multiply_p] = _batch_multiply
