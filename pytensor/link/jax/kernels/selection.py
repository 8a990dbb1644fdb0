"""Choosing between XLA's loop and a kernel."""

from collections.abc import Iterator
from math import ceil, prod
from typing import NamedTuple

from jax.extend.backend import backends
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from pytensor.link.jax.cost_model import kernels as thresholds
from pytensor.link.jax.cost_model.costs import get_default_platform
from pytensor.link.jax.kernels.emitter import Kernel, check_primitives, emit_kernel
from pytensor.link.jax.kernels.instances import Instances
from pytensor.link.jax.kernels.probe import is_cuda_usable
from pytensor.link.jax.kernels.program import (
    MARKER_NAME,
    UnsupportedError,
    convert_jaxpr,
)
from pytensor.link.jax.kernels.xla_estimate import XLAEstimator


class Decision(NamedTuple):
    """The `kernel` that replaces `jaxpr`, or None, with the `reason`."""

    jaxpr: Jaxpr
    kernel: Kernel | None
    reason: str


def select_kernel(instances: Instances, platform: str, trip_count: int) -> Decision:
    """Emit a kernel for `instances`, and keep it if it is estimated to beat XLA's loop."""
    try:
        return Decision(
            instances.batched, *_emit_if_faster(instances, platform, trip_count)
        )
    except UnsupportedError as error:
        return Decision(instances.batched, None, str(error))


def _emit_if_faster(
    instances: Instances, platform: str, trip_count: int
) -> tuple[Kernel | None, str]:
    if (costs := thresholds.PLATFORM_COSTS.get(platform)) is None:
        return None, f"kernels do not support the platform {platform}"
    block = convert_jaxpr(instances.jaxpr, platform, trip_count)
    check_primitives(block)
    if (node_count := sum(1 for _ in block.walk_nodes())) > costs.max_node_count:
        return None, f"its {node_count} operations exceed {costs.max_node_count}"
    if not (instance_count := prod(axis.size for axis in instances.axes)):
        return None, "the batch is empty"
    xla_time = XLAEstimator(costs, instance_count).estimate_time(block)
    if xla_time < costs.min_saved_time:
        return None, f"estimated only {_format_time(xla_time)} in XLA"

    kernel = emit_kernel(block, instances.axes, platform)
    if kernel.buffer_count > costs.max_buffer_count:
        return (
            None,
            f"its {kernel.buffer_count} buffers exceed {costs.max_buffer_count}",
        )
    if kernel.scratch_bytes * kernel.instance_count > costs.max_scratch_bytes:
        return None, f"its temporaries exceed {costs.max_scratch_bytes} bytes"
    round_count = ceil(kernel.instance_count / costs.thread_count)
    time = kernel.operation_count * costs.instruction_time * round_count
    is_wide = round_count >= thresholds.MIN_WIDE_BATCH_SIZE
    margin = thresholds.WIDE_BATCH_MARGIN if is_wide else 1
    is_faster = time * costs.min_speedup * margin <= xla_time
    is_faster = is_faster and xla_time - time >= costs.min_saved_time
    reason = (
        f"estimated {_format_time(time)} in a kernel, {_format_time(xla_time)} in XLA"
    )
    if is_faster and platform == "cuda" and not is_cuda_usable():
        return None, "CUDA kernels do not work in this process"
    return kernel if is_faster else None, reason


def _format_time(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms"


def select_kernels(
    instances: Instances, platform: str, trip_count: int
) -> Iterator[tuple[JaxprEqn | None, Decision]]:
    """Yield a decision for each loop equation of a marked jaxpr, or with None for all of it.

    Differentiation moves invariant work out of a loop, and that work stays with XLA.
    """
    if instances.axes and instances.are_independent():
        yield None, select_kernel(instances, platform, trip_count)
        return
    for equation in instances.batched.eqns:
        if equation.primitive.name in ("scan", "while"):
            inputs = [*dict.fromkeys(v for v in equation.invars if isinstance(v, Var))]
            loop = Jaxpr(
                [],
                inputs,
                equation.outvars,
                [equation],
                debug_info=instances.jaxpr.debug_info.with_unknown_names(),
            )
            yield equation, select_kernel(Instances(loop, loop), platform, trip_count)


def describe_kernels(jaxpr: Jaxpr) -> Iterator[list[str]]:
    """Yield the source line of each marked loop in `jaxpr`, and what runs it by default."""
    platform = get_default_platform()
    if platform == "gpu":
        platform = "cuda" if "cuda" in backends() else "rocm"
    live, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    for location, decisions in _walk_decisions(live, platform):
        lines = (
            f"{'kernel' if x.kernel else 'XLA loop'}: {x.reason}" for x in decisions
        )
        yield [location, *lines]


def _walk_decisions(
    jaxpr: Jaxpr, platform: str
) -> Iterator[tuple[str, list[Decision]]]:
    for equation in jaxpr.eqns:
        params, decisions = equation.params, []
        if equation.primitive.name == MARKER_NAME:
            instances = Instances.from_marker(params["call_jaxpr"], params["instances"])
            decisions = [
                x for _, x in select_kernels(instances, platform, params["trip_count"])
            ]
        if decisions:
            yield params["location"], decisions
        if not (decisions and all(x.kernel for x in decisions)):
            for inner in jaxprs_in_params(params):
                yield from _walk_decisions(inner, platform)
