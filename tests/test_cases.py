"""Every case agrees with the Python linker in values, shapes and dtypes."""

import jax
import numpy as np
import pytest
from pymc.sampling.jax import get_jaxified_graph

import pytensor
from pytensor.link.jax.cost_model import costs
from pytensor.link.jax.runtime import dispatcher
from tests.cases import (
    loops,
    no_upstream_lowering,
    operations,
    samplers,
    slices,
    stress,
    wrong_upstream,
)
from tests.cases.common import ModelCase
from tests.link.jax.every_axis import EveryAxis
from tests.link.jax.helpers import get_program, lower_for_cuda
from tests.reference import REFERENCE, assert_same


SLOW = (
    no_upstream_lowering.build_censored_student_t_unknown_dof,
    no_upstream_lowering.build_periodic_hsgp,
    no_upstream_lowering.build_truncated_gamma_unknown_shape,
    stress.build_long_chain_of_integer_steps,
    stress.build_running_offsets,
    stress.build_two_hundred_chained_slices,
)
CASES = [
    pytest.param(
        case,
        id=f"{module.__name__.rpartition('.')[2]}-{name.removeprefix('build_')}",
        marks=[pytest.mark.slow] * (case in SLOW),
    )
    for module in (
        slices,
        operations,
        loops,
        wrong_upstream,
        stress,
        no_upstream_lowering,
        samplers,
    )
    for name, case in vars(module).items()
    if name.startswith("build_")
]


def check_standalone_lowering(inputs, logp, calls, expected):
    """PyMC's JAX samplers bypass the linker and differentiate with JAX."""
    fn = get_jaxified_graph(inputs, [logp])
    float_indices = [k for k, v in enumerate(inputs) if v.dtype.startswith("float")]
    value_and_grad = jax.jit(
        jax.value_and_grad(lambda *args: fn(*args)[0], float_indices)
    )
    for args, expected_outputs in zip(calls, expected, strict=True):
        value, grads = value_and_grad(*args)
        assert_same([value, *grads], expected_outputs, rtol=1e-6)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize(
    "shape_history",
    [dispatcher.ShapeHistory, pytest.param(EveryAxis, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("case", CASES)
def test_case_matches_reference(case, shape_history, monkeypatch):
    monkeypatch.setattr(dispatcher, "ShapeHistory", shape_history)
    inputs, outputs, calls = graph = case()
    mode = getattr(case, "reference", REFERENCE)
    # Inner graphs would be compiled to C even under the Python linker.
    with pytensor.config.change_flags(cxx=""):
        reference = pytensor.function(inputs, outputs, mode=mode)
        expected = [[np.array(o) for o in reference(*args)] for args in calls]

    fn = pytensor.function(inputs, outputs, mode="JAX")
    for args, expected_outputs in zip(calls, expected, strict=True):
        assert_same(fn(*args), expected_outputs, rtol=1e-6)

    if isinstance(graph, ModelCase) and shape_history is not EveryAxis:
        check_standalone_lowering(inputs, outputs[0], calls, expected)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("case", CASES)
def test_case_lowers_for_cuda(case, monkeypatch):
    monkeypatch.setattr(costs, "get_device_costs", lambda: costs.ACCELERATOR)
    inputs, outputs, calls = case()
    fn = pytensor.function(inputs, outputs, mode="JAX")
    if get_program(fn, *calls[0]).trace_info.host_paths:
        pytest.skip("JAX lowers a callback only for a platform that is present")
    assert "func.func public @main" in lower_for_cuda(fn, *calls[0])
