"""Multiplying without masks, which is valid only while the operands are finite.

A zero replaces each masked element of one factor, but 0 times an infinity or a NaN is NaN.
So the masked computation replaces the unmasked one if a value is not finite, in one of two
ways: the runtime reruns the call (`speculate_finite`, `multiply_speculatively`), or the
program holds both computations and a conditional (the other functions).
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from pytensor.link.jax.arrays import Array
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.speculation import Site, Speculation
from pytensor.link.jax.lowering.split_reduction import is_finite


type Computation = Callable[..., Array]


def speculate_finite(scope: Scope, site: Site, data: Array) -> None:
    """Make the runtime rerun without the speculation at `site` unless `data` is finite."""
    scope.status_builder.report_speculation(site, is_finite(scope, data))


def multiply_speculatively(
    scope: Scope, operand: Array, unmasked: Computation, masked: Computation
) -> Array:
    """Return ``unmasked()``, and make the runtime rerun the call if that is not finite.

    The rerun returns ``masked()``. It reports whether `operand` and the product are finite,
    so that the runtime can resume the speculation.
    """
    if scope.planner.should_speculate(site := scope.make_site(Speculation)):
        is_valid = _has_finite_sum(product := unmasked())
    else:
        product = masked()
        is_valid = _has_finite_sum(operand) & _has_finite_sum(product)
    scope.status_builder.report_speculation(site, is_valid)
    return product


def recompute_if_nonfinite(product: Array, masked: Computation) -> Array:
    """Return the unmasked `product` if it is finite, and otherwise ``masked()``."""
    return lax.cond(_has_finite_sum(product), lambda: product, masked)


def branch_on_finite(
    unmasked: Computation, masked: Computation, x: Array, y: Array
) -> Array:
    """Return ``unmasked(x, y)`` if `x` and `y` are finite, and otherwise ``masked()``."""
    is_valid = jnp.isfinite(x).all() & jnp.isfinite(y).all()
    # Under `vmap`, both branches run for every batch element, finite or not.
    return lax.cond(is_valid, lambda: unmasked(*_zero_unless(is_valid, x, y)), masked)


def add_masked_fallback(
    unmasked: Computation, masked: Computation, x: Array, y: Array
) -> Array:
    """Return ``unmasked(x, y)`` if `x` is finite, and otherwise ``masked()``.

    A conditional would slow `unmasked`, so that always runs, on zeros if `x` is not finite.
    """
    is_valid = _has_finite_sum(x)
    product = unmasked(*_zero_unless(is_valid, x, y))
    return product + lax.cond(is_valid, lambda: jnp.zeros_like(product), masked)


def _has_finite_sum(data: Array) -> Array:
    # A sum is the cheapest pass, and one that overflows only selects the masked product.
    return jnp.isfinite(data.sum())


def _zero_unless(condition: Array, *arrays: Array) -> list[Array]:
    return [jnp.where(condition, array, 0) for array in arrays]
