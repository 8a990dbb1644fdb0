"""Lowering a marked loop: each loop that gets a kernel becomes a custom call."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Jaxpr, jaxpr_as_fun
from jax.interpreters import mlir

from pytensor.link.jax.cost_model.loops import MIN_ORDERED_ARRAY_SIZE
from pytensor.link.jax.jaxpr_passes.access_ordering import order_accesses
from pytensor.link.jax.kernels.custom_call import kernel_call, lower_kernel
from pytensor.link.jax.kernels.instances import Instances
from pytensor.link.jax.kernels.selection import select_kernels


def lower_loop(
    context: Any,
    operands: Sequence[Any],
    jaxpr: Jaxpr,
    instances: Instances | None,
    trip_count: int,
) -> Any:
    """Lower the marked `jaxpr`, with a kernel for each loop that one makes faster."""
    if platform := _find_kernel_platform(context):
        replacements = {}
        resolved = Instances.from_marker(jaxpr, instances)
        for equation, decision in select_kernels(resolved, platform, trip_count):
            if decision.kernel is None:
                continue
            if equation is None:
                return lower_kernel(context, *operands, kernel=decision.kernel)
            replacements[id(equation)] = equation.replace(
                primitive=kernel_call,
                invars=[*decision.jaxpr.invars],
                params={
                    "kernel": decision.kernel,
                    "avals": (*decision.jaxpr.out_avals,),
                },
            )
        jaxpr = jaxpr.replace(eqns=[replacements.get(id(e), e) for e in jaxpr.eqns])
    jaxpr = order_accesses(jaxpr, MIN_ORDERED_ARRAY_SIZE)
    return mlir.lower_fun(jaxpr_as_fun(jaxpr))(context, *operands)


def _find_kernel_platform(context: Any) -> str | None:
    """Return the platform, unless the program is exported or XLA partitions it."""
    module = context.module_context
    platform, *others = context.platforms or module.platforms
    if others or module.lowering_parameters.for_export:
        return None
    axes = module.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        sizes = (
            n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes
        )
        return platform if all(n == 1 for n in sizes) else None
    return platform if axes.num_devices == 1 else None
