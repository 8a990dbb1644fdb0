"""Computing in 64 bits inside a caller's trace that has ``jax_enable_x64`` off.

`jax.enable_x64` alone is not enough. JAX differentiates, batches and lowers a jaxpr after the
context has ended, and its rules then mix 32-bit values into it. So the computation becomes one
primitive, each of whose rules enters the context again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.extend.core import ClosedJaxpr, Primitive, find_top_trace, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir


with jax.core.eval_context():
    #: The current trace outside any JAX transformation.
    NOT_TRACING = find_top_trace(())


def call_with_x64[T](function: Callable[[], T]) -> T:
    """Return ``function()``, a pytree of arrays, computed with 64-bit types enabled.

    `function` may close over tracers. The result supports JAX's transformations.
    """
    if jax.enable_x64.value:
        return function()
    return _bind_call(function)


def _bind_call[T](function: Callable[[], T]) -> T:
    with jax.enable_x64():
        if find_top_trace(()) is NOT_TRACING:
            return function()
        closure, shapes = jax.make_jaxpr(function, return_shape=True)()
        # The tracers among the constants become the operands.
        constants = closure.consts
        tracers = {k: x for k, x in enumerate(constants) if isinstance(x, Tracer)}
        jaxpr = jax.make_jaxpr(
            lambda operands: jax.core.eval_jaxpr(
                closure.jaxpr, _replace_items(constants, operands)
            )
        )(tracers)
        outputs = _x64_call.bind(*tracers.values(), jaxpr=jaxpr)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _replace_items[T](items: Sequence[T], replacements: dict[int, T]) -> list[T]:
    return [replacements.get(index, item) for index, item in enumerate(items)]


def _evaluate_call(*operands: Any, jaxpr: ClosedJaxpr) -> Any:
    with jax.enable_x64():
        return jaxpr_as_fun(jaxpr)(*operands)


def _lower_call(
    context: mlir.LoweringRuleContext, *operands: Any, jaxpr: ClosedJaxpr
) -> Any:
    with jax.enable_x64():
        return mlir.lower_fun(jaxpr_as_fun(jaxpr))(context, *operands)


def _batch_call(
    operands: Sequence[Any], axes: Sequence[Any], *, jaxpr: ClosedJaxpr
) -> Any:
    outputs = _bind_call(lambda: jax.vmap(jaxpr_as_fun(jaxpr), tuple(axes))(*operands))
    return outputs, [0] * len(outputs)


def _differentiate_call(
    primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr
) -> Any:
    """Make one call for the outputs and residuals, and one that is linear in `tangents`."""
    nonzero = {k: t for k, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def compute_outputs(operands: dict[int, Any]) -> tuple[dict[int, Any], list[Any]]:
        outputs = jaxpr_as_fun(jaxpr)(*_replace_items(primals, operands))
        floats = {
            k: x for k, x in enumerate(outputs) if jnp.issubdtype(x.dtype, jnp.inexact)
        }
        return floats, outputs

    varying_primals = {k: primals[k] for k in nonzero}
    _, pushforward, outputs = _bind_call(
        lambda: jax.linearize(compute_outputs, varying_primals, has_aux=True)
    )
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals]
    return outputs, _replace_items(zeros, _bind_call(lambda: pushforward(nonzero)))


def _transpose_call(
    cotangents: Sequence[Any], *operands: Any, jaxpr: ClosedJaxpr
) -> list[Any]:
    avals = {k: x.aval for k, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def pull_back() -> dict[int, Any]:
        transposed = jax.linear_transpose(
            lambda linear: jaxpr_as_fun(jaxpr)(*_replace_items(operands, linear)), avals
        )
        return transposed([*map(ad.instantiate_zeros, cotangents)])[0]

    return _replace_items([None] * len(operands), _bind_call(pull_back))


_x64_call = Primitive("x64_call")
_x64_call.multiple_results = True
# JAX would expand high-level primitives in `jaxpr` outside the context. `_lower_call` does that.
_x64_call.is_high = lambda *avals, jaxpr: False  # type: ignore[method-assign]
_x64_call.def_impl(_evaluate_call)
_x64_call.def_effectful_abstract_eval(
    lambda *avals, jaxpr: (jaxpr.out_avals, jaxpr.effects)
)
# Not cacheable, as each program must keep its callbacks alive.
mlir.register_lowering(_x64_call, _lower_call, cacheable=False)
batching.primitive_batchers[_x64_call] = _batch_call
ad.primitive_jvps[_x64_call] = _differentiate_call
ad.primitive_transposes[_x64_call] = _transpose_call
