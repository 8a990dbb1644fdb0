"""Support for a JAX array as the value of `shared`, without importing JAX."""

from collections.abc import Callable
from typing import Any

from pytensor.compile.sharedvalue import shared_constructor
from pytensor.link.residency import is_jax_array, make_placeholder
from pytensor.tensor.sharedvar import TensorSharedVariable, tensor_constructor


def jax_array_constructor(value: object, **kwargs: Any) -> TensorSharedVariable:
    variable = tensor_constructor(make_placeholder(value), **{**kwargs, "borrow": True})
    variable.set_value(value)
    return variable


@shared_constructor.register_lazy  # type: ignore[attr-defined]
def _find_constructor(value: object) -> Callable[..., TensorSharedVariable] | None:
    return jax_array_constructor if is_jax_array(value) else None
