"""A callback primitive for the programs of a `pytensor.function`.

`jax.pure_callback` makes a `jax.Array` of each argument, which takes most of its time, and
allows XLA to drop or repeat the call. This primitive passes NumPy arrays, and is
lowered as having a side effect.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from pytensor.link.jax.arrays import Array, PyTree


type OutputTypes = Sequence[jax.ShapeDtypeStruct]
type HostFunction = Callable[..., Sequence[Array]]


def call_pure(*arrays: Array, function: HostFunction, types: OutputTypes) -> PyTree:
    """Return ``function(*arrays)``. Under `jax.vmap`, each array gains a leading axis."""
    return jax.pure_callback(function, list(types), *arrays, vmap_method="expand_dims")


def call_direct(*arrays: Array, function: HostFunction, types: OutputTypes) -> PyTree:
    """Like `call_pure`. The arrays that `function` receives are valid only until it returns."""
    return _host_callback.bind(*arrays, function=function, types=tuple(types))


def _lower_callback(
    context: Any, *operands: Any, function: HostFunction, types: OutputTypes
) -> Any:
    if getattr(context.module_context.axis_context, "num_devices", None) != 1:
        # Only `pure_callback` confines the call to one of several devices.
        call = partial(call_pure, function=function, types=types)
        return mlir.lower_fun(call)(context, *operands)

    def run_on_cpu(*arrays: Array) -> Sequence[Array]:
        # An Op may itself use JAX, and the accelerator is waiting for it.
        with jax.default_device("cpu"):
            return function(*arrays)

    return mlir.emit_python_callback(
        context,
        run_on_cpu,
        None,
        operands,
        context.avals_in,
        context.avals_out,
        has_side_effect=True,
        returns_token=False,
    )[0]


def _batch_callback(arrays: Any, axes: Any, **params: Any) -> Any:
    results = jax.vmap(partial(call_pure, **params), tuple(axes))(*arrays)
    return results, [0] * len(results)


_host_callback = Primitive("host_callback")
_host_callback.multiple_results = True
_host_callback.def_impl(call_pure)
_host_callback.def_abstract_eval(
    lambda *_, function, types: [jax.core.ShapedArray(x.shape, x.dtype) for x in types]
)
# Not cacheable, as each program must keep its callback alive.
mlir.register_lowering(_host_callback, _lower_callback, cacheable=False)
batching.primitive_batchers[_host_callback] = _batch_callback
