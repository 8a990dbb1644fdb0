"""JAX's settings while a graph is traced.

The graph fixes every dtype and rank, and rules rely on NumPy's promotion to compute them. So
rules run under JAX's defaults, and the caller's settings apply to a user's own lowerings.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec

from pytensor.graph.op import Op
from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.core.registry import has_foreign_lowering
from pytensor.link.jax.ops import JAXOp


class CallerSettings(NamedTuple):
    """The values of the options that `use_rule_settings` overrides.

    Attributes
    ----------
    explicit_axes
        The axes of the mesh that are explicit for the caller, and automatic for rules.
    runs_lowerings_eagerly
        Whether a user's lowering must get concrete values, as under `jax.disable_jit`.
    """

    rank_promotion: str = "allow"
    dtype_promotion: str = "standard"
    explicit_axes: tuple[str, ...] = ()
    runs_lowerings_eagerly: bool = False


_DEFAULTS = CallerSettings()
caller_settings = ContextVar("caller_settings", default=_DEFAULTS)


@contextmanager
def use_rule_settings(
    explicit_axes: Sequence[str] = (), *, runs_lowerings_eagerly: bool = False
) -> Iterator[None]:
    """Trace the block under JAX's default settings, and store the caller's."""
    promotion = jax.numpy_rank_promotion.value, jax.numpy_dtype_promotion.value
    settings = CallerSettings(*promotion, tuple(explicit_axes), runs_lowerings_eagerly)
    token = caller_settings.set(settings)
    try:
        with (
            jax.numpy_rank_promotion(_DEFAULTS.rank_promotion),
            jax.numpy_dtype_promotion(_DEFAULTS.dtype_promotion),
            # Otherwise `lax.scan` would be unrolled.
            jax.disable_jit(False),
            # Rules compute small constants with NumPy.
            jax.transfer_guard("allow"),
        ):
            yield
    finally:
        caller_settings.reset(token)


def has_user_lowering(op: Op) -> bool:
    """Return whether the lowering of `op` is code from outside PyTensor."""
    return isinstance(op, JAXOp) or has_foreign_lowering(op)


def call_with_caller_settings[T](function: Callable[..., T], *arguments: PyTree) -> T:
    """Return ``function(*arguments)``, for a `function` from outside PyTensor."""
    settings = caller_settings.get()
    if settings.dtype_promotion != _DEFAULTS.dtype_promotion:
        # Upstream passes scalar constants with a weak type, which strict promotion accepts.
        arguments = tuple(
            x.item() if isinstance(x, np.generic) else x for x in arguments
        )
    with (
        jax.numpy_rank_promotion(settings.rank_promotion),
        jax.numpy_dtype_promotion(settings.dtype_promotion),
    ):
        try:
            return function(*arguments)
        except ValueError:
            # This is how JAX rejects a sharding that names an axis of the wrong type.
            if not settings.explicit_axes:
                raise
        return _call_with_explicit_axes(function, arguments, settings.explicit_axes)


def _call_with_explicit_axes[T](
    function: Callable[..., T], arguments: Sequence[PyTree], axes: tuple[str, ...]
) -> T:
    """Call `function` on replicated arrays, since automatic axes leave no sharding in a type."""
    arrays = {k: x for k, x in enumerate(arguments) if isinstance(x, jax.Array)}

    def call_function(arrays: dict[int, jax.Array]) -> T:
        return function(*(arrays.get(k, x) for k, x in enumerate(arguments)))

    decorator = jax.sharding.explicit_axes(axes=axes, in_sharding=PartitionSpec())
    return decorator(call_function)(arrays)
