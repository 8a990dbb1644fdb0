"""The primitive that marks a loop as a candidate for a kernel.

It is a call of the jaxpr `call_jaxpr`, so each of JAX's transformations marks the transformed
loop again. A kernel is chosen only in lowering, and needs no derivative of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import (
    Jaxpr,
    JaxprEqn,
    Primitive,
    jaxprs_in_params,
    register_call_primitive_rules,
)
from jax.interpreters import batching, mlir, partial_eval

from pytensor.configdefaults import config
from pytensor.link.jax.cost_model import kernels as thresholds
from pytensor.link.jax.kernels.instances import BatchAxis, Instances
from pytensor.link.jax.kernels.program import MARKER_NAME


def call_loop[T](
    run_loop: Callable[[], T], max_trip_count: int, location: str = ""
) -> T:
    """Return ``run_loop()``, a pytree of arrays, and let its loop compile to a kernel.

    Parameters
    ----------
    run_loop
        Calls `lax.scan` or `lax.while_loop`. It may close over tracers.
    max_trip_count
        The most iterations that the loop runs.
    location
        The loop's source line, for `explain`.
    """
    if not config.jax__loop_kernels:  # type: ignore[attr-defined]
        return run_loop()
    closure, shapes = jax.make_jaxpr(run_loop, return_shape=True)()
    trip_count = min(max_trip_count, thresholds.MAX_ASSUMED_TRIP_COUNT)
    min_count = min(x.min_iteration_count for x in thresholds.PLATFORM_COSTS.values())
    jaxpr = partial_eval.convert_constvars_jaxpr(closure)
    if jaxpr.effects or _count_iterations(jaxpr, trip_count) < min_count:
        outputs = jax.core.eval_jaxpr(jaxpr, [], *closure.consts)
    else:
        params = {"trip_count": trip_count, "location": location, "instances": None}
        outputs = _loop_kernel.bind(*closure.consts, call_jaxpr=jaxpr, **params)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _count_iterations(jaxpr: Jaxpr, trip_count: int) -> int:
    """Return the iterations of the innermost loops, if a while loop runs `trip_count`."""
    total = 0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        inner_count = params["trip_count"] if name == MARKER_NAME else trip_count
        count = sum(_count_iterations(x, inner_count) for x in jaxprs_in_params(params))
        is_loop = name in ("scan", "while")
        total += max(count, 1) * params.get("length", trip_count) if is_loop else count
    return total


def _batch_loop(
    axis: Any,
    operands: Sequence[Any],
    dims: Sequence[int | None],
    *,
    call_jaxpr: Jaxpr,
    instances: Instances | None,
    **params: Any,
) -> Any:
    """Batch the jaxpr for XLA, and record the original for a kernel."""
    if not any(is_mapped := tuple(dim is not None for dim in dims)):
        outputs = _loop_kernel.bind(
            *operands, call_jaxpr=call_jaxpr, instances=instances, **params
        )
        return outputs, [None] * len(outputs)
    operands = [
        x if dim is None else batching.bdim_at_front(x, dim, axis.size)
        for x, dim in zip(operands, dims, strict=True)
    ]
    get_dims = lambda mask: tuple(0 if flag else None for flag in mask)
    destinations = (batching.zero_if_mapped,) * len(call_jaxpr.outvars)
    batched, mask = batching.batch_jaxpr_axes(
        call_jaxpr, axis, get_dims(is_mapped), destinations
    )
    inner = Instances.from_marker(call_jaxpr, instances)
    axes = BatchAxis(axis.size, is_mapped, tuple(mask)), *inner.axes
    instances = Instances(batched, inner.jaxpr, axes)
    outputs = _loop_kernel.bind(
        *operands, call_jaxpr=batched, instances=instances, **params
    )
    return outputs, get_dims(mask)


def _prune_loop(
    used_outputs: list[bool], *arguments: Any
) -> tuple[list[bool], JaxprEqn | None]:
    """Remove dead code as from any call, and from the record of the instances too."""
    used_inputs, pruned = _prune_call(used_outputs, *arguments)
    params = arguments[-1].params
    instances = Instances.from_marker(params["call_jaxpr"], params["instances"])
    if pruned is not None and instances.axes:
        remaining = instances.remove_dead_code(
            pruned.params["call_jaxpr"], used_inputs, used_outputs
        )
        pruned = pruned.replace(params={**pruned.params, "instances": remaining})
    return used_inputs, pruned


def _lower_loop(context: Any, *operands: Any, call_jaxpr: Jaxpr, **params: Any) -> Any:
    # Importing LLVM takes time that a program without a marked loop need not spend.
    from pytensor.link.jax.kernels.lowering import lower_loop

    return lower_loop(
        context, operands, call_jaxpr, params["instances"], params["trip_count"]
    )


_loop_kernel = Primitive(MARKER_NAME)
register_call_primitive_rules(_loop_kernel, name=MARKER_NAME)
_prune_call = partial_eval.dce_rules[_loop_kernel]
partial_eval.dce_rules[_loop_kernel] = _prune_loop
batching.fancy_primitive_batchers[_loop_kernel] = _batch_loop
# Not cacheable, as each program must keep its kernels alive.
mlir.register_lowering(_loop_kernel, _lower_loop, cacheable=False)
