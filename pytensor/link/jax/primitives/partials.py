"""Defining all partial derivatives of an elementwise function by one pass."""

from collections.abc import Callable, Sequence
from functools import reduce

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero


#: A function from operands to a list of results.
type Elementwise = Callable[..., list[jax.Array]]


def define_partials(
    function: Elementwise,
    append_partials: Callable[[Elementwise, Sequence[int]], Elementwise],
    multiply_tangent: Callable[[jax.Array, jax.Array], jax.Array] = jnp.multiply,
) -> Elementwise:
    """Return `function`, with derivatives of every order that `append_partials` computes.

    Parameters
    ----------
    append_partials
        Takes a function and the indices of its differentiated operands. Returns a function
        that gives its results, followed by their partial derivatives in each such operand.
    multiply_tangent
        Multiplies a tangent by a partial derivative.
    """

    def compute_jvp(
        operands: Sequence[jax.Array], tangents: Sequence[jax.Array]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        argnums = [k for k, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
        extended = append_partials(function, argnums)
        values = define_partials(extended, append_partials, multiply_tangent)(*operands)
        result_count = len(values) // (1 + len(argnums))

        def compute_tangent(k: int) -> jax.Array:
            pairs = zip(argnums, values[result_count + k :: result_count], strict=True)
            terms = (multiply_tangent(tangents[i], partial) for i, partial in pairs)
            return reduce(jnp.add, terms).astype(values[k].dtype)

        return values[:result_count], [*map(compute_tangent, range(result_count))]

    wrapped = jax.custom_jvp(lambda *operands: function(*operands))
    wrapped.defjvp(compute_jvp, symbolic_zeros=True)
    return wrapped
