"""Raising from inside `jax.jit`, `jax.grad` and `jax.vmap`, through a callback."""

from collections.abc import Callable
from functools import partial
from traceback import format_exception_only
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.backend import backends
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from pytensor.link.jax.core.padded import Array
from pytensor.link.jax.core.status import Status


#: Returns the exception for an error code.
type ErrorLookup = Callable[[int], BaseException]


def raise_unless_zero(code: Array, get_error: ErrorLookup) -> jax.Array:
    """Raise ``get_error(code)`` at run time if `code` is not 0, and otherwise return 0.

    Something must use the result, or the check is dropped as dead code. A program that is
    exported, or lowered for an unavailable platform, cannot hold a callback and never raises.
    """
    return _raise_p.bind(code, get_error=get_error)


def _raise_eagerly(code: Array, *, get_error: ErrorLookup) -> Array:
    if code:
        raise get_error(int(code))
    return code


def _raise_in_callback(code: Array, *, get_error: ErrorLookup) -> Array:
    # XLA passes on the text of an exception, without its notes.
    raise RuntimeError("".join(format_exception_only(get_error(int(code)))))


def _can_call_back(module: mlir.ModuleContext) -> bool:
    """Return whether `module` is being lowered to run in this process."""
    if module.lowering_parameters.for_export or len(module.platforms) > 1:
        return False
    if module.backend is None:
        return module.platforms[0] in backends()
    return module.get_backend(optional=True) is not None


def _lower_raise(
    context: mlir.LoweringRuleContext, code: Any, *, get_error: ErrorLookup
) -> Any:
    def call_host(code: Array) -> Array:
        shape = jax.ShapeDtypeStruct((), np.int32)
        callback = partial(_raise_in_callback, get_error=get_error)
        # The product has the type of `code` under `jax.shard_map` too.
        return code * jax.pure_callback(callback, shape, code)

    def check_code(code: Array) -> Array:
        if not _can_call_back(context.module_context):
            return jnp.zeros_like(code)
        return lax.cond(code != 0, call_host, jnp.zeros_like, code)

    return mlir.lower_fun(check_code, multiple_results=False)(context, code)


def _batch_raise(axis: Any, operands: Any, dims: Any, *, get_error: ErrorLookup) -> Any:
    # One condition for the whole batch: a batched `cond` would run both branches.
    code = Status(operands[0], {}).reduce_batch().code
    return (jnp.int32(0) if code is None else raise_unless_zero(code, get_error)), None


_raise_p = Primitive("raise_unless_zero")
_raise_p.def_impl(_raise_eagerly)
_raise_p.def_abstract_eval(lambda code, get_error: code)
# Not cacheable, as each program must keep its callback alive.
mlir.register_lowering(_raise_p, _lower_raise, cacheable=False)
batching.fancy_primitive_batchers[_raise_p] = _batch_raise
