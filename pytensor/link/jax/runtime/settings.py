"""The configuration of JAX on which a call depends."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import find_top_trace
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pytensor.link.jax.cost_model.runtime import MAX_CACHED_SETTINGS
from pytensor.link.jax.primitives.x64_call import NOT_TRACING
from pytensor.link.jax.runtime.jax_internals import trace_context
from pytensor.link.jax.runtime.placement import Placement, make_auto_mesh


#: These change how a program is run, and are not part of JAX's trace context.
DEBUG_OPTIONS = jax.debug_nans, jax.debug_infs
GUARD_OPTIONS = jax.transfer_guard_host_to_device, jax.transfer_guard_device_to_host


@dataclass(frozen=True, eq=False, slots=True)
class Settings:
    """The caller's JAX settings.

    Attributes
    ----------
    context
        JAX's trace context: the value of every option that its own caches are keyed on.
    program_key
        The same object for all settings that can share a program.
    mesh
        The mesh of `jax.set_mesh`, if any.
    placement
        Where a call runs, unless it has committed arrays and there is no `mesh`.
    needs_overrides
        Whether a call must run under `override_settings`.
    """

    context: Hashable
    program_key: object
    mesh: Mesh | None
    placement: Placement
    debug_nans: bool
    debug_infs: bool
    enable_x64: bool
    disable_jit: bool
    has_transfer_guard: bool
    needs_overrides: bool

    @property
    def checks_values(self) -> bool:
        return self.debug_nans or self.debug_infs


def is_tracing() -> bool:
    return find_top_trace(()) is not NOT_TRACING


_last_lookup: tuple[Hashable, Settings | None] = None, None


def get_settings() -> Settings:
    """Return the current settings. The caller must not be inside a trace."""
    global _last_lookup
    key = (
        trace_context(),
        *(jax.debug_nans.value, jax.debug_infs.value),
        *(GUARD_OPTIONS[0].value, GUARD_OPTIONS[1].value),
    )
    last_key, settings = _last_lookup
    # The context has the axes of the mesh, but not its devices.
    if key != last_key or settings is None or settings.mesh is not None:
        settings = _build_settings(jax.sharding.get_mesh(), *key)
        _last_lookup = key, settings
    return settings


@lru_cache(MAX_CACHED_SETTINGS)
def _intern_key(*values: Hashable) -> object:
    return object()


@lru_cache(MAX_CACHED_SETTINGS)
def _build_settings(
    mesh: Mesh, context: Hashable, nans: bool, infs: bool, *guards: str | None
) -> Settings:
    placement = jax.default_device.value
    if not mesh.empty:
        placement = NamedSharding(make_auto_mesh(mesh), PartitionSpec())
    has_guard = any(level not in (None, "allow") for level in guards)
    enable_x64 = jax.enable_x64.value
    return Settings(
        context=context,
        program_key=_intern_key(context, mesh, nans or infs),
        mesh=None if mesh.empty else mesh,
        placement=placement,
        debug_nans=nans,
        debug_infs=infs,
        enable_x64=enable_x64,
        disable_jit=jax.config.jax_disable_jit,
        has_transfer_guard=has_guard,
        needs_overrides=nans or infs or has_guard or not (enable_x64 and mesh.empty),
    )


@contextmanager
def override_settings(settings: Settings) -> Iterator[None]:
    """Run the block with 64-bit types, and without the checks that do not apply to it."""
    with ExitStack() as stack:
        stack.enter_context(jax.enable_x64())
        if settings.checks_values:
            # JAX's own check would report a NaN in padding.
            for option in DEBUG_OPTIONS:
                stack.enter_context(option(False))
        if settings.has_transfer_guard:
            # Lengths and status vectors are not the user's data; see `apply_transfer_guard`.
            for guard in GUARD_OPTIONS:
                stack.enter_context(guard("allow"))
        if settings.mesh is not None and settings.mesh.explicit_axes:
            stack.enter_context(jax.set_mesh(make_auto_mesh(settings.mesh)))
        yield


def apply_transfer_guard(args: Sequence[object]) -> None:
    """Make JAX log or reject the transfer of the NumPy values in `args`, as it does for `jax.jit`."""
    for value in jax.tree.leaves(list(args)):
        if isinstance(value, np.ndarray | np.generic):
            jnp.asarray(np.asarray(value))
