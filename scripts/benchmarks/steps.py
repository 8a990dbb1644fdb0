"""The sequential iterations and conditionals of each workload on an accelerator."""

from unittest import mock

import jax
from jax.extend.core import ClosedJaxpr

from benchmarks.harness import Result
from benchmarks.workloads import WORKLOADS


def trace_for_accelerator(name: str, scale: float) -> ClosedJaxpr:
    """Return the jaxpr that the first call of the workload `name` finally runs."""
    # Imported late, because other suites import this module under upstream PyTensor.
    from pytensor.link.jax.cost_model import costs
    from pytensor.link.jax.runtime.recompilation_policy import ProgramCost

    with (
        mock.patch.object(costs, "get_device_costs", lambda: costs.ACCELERATOR),
        mock.patch.object(
            ProgramCost, "from_jaxpr", wraps=ProgramCost.from_jaxpr
        ) as spy,
    ):
        call = WORKLOADS[name]("JAX", scale).candidate
        call()
        # The runtime costs each program that it traces. The standalone lowering does not.
        return spy.call_args.args[0] if spy.called else jax.make_jaxpr(call)()


def run_benchmark(name: str, mode: str, scale: float) -> Result:
    from tests.link.jax.lowerings import ControlFlow

    flow = ControlFlow.from_jaxpr(trace_for_accelerator(name, scale))
    summary = f"{flow.iterations} steps, {flow.conditionals} conditionals"
    if flow.while_loops:
        summary += (
            f", and {flow.while_loops} loops of run-time length, counted as one step"
        )
    return {**flow._asdict(), "summary": summary, "met": True}
