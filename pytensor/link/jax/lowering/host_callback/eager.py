"""Under `jax.disable_jit`, a user's lowering runs on the host, so that it sees concrete values."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.core.settings import caller_settings, has_user_lowering
from pytensor.scalar.basic import ScalarType
from pytensor.tensor.type import DenseTensorType


def is_eager(node: Apply) -> bool:
    """Return whether the current trace must defer the lowering of `node` to run time."""
    is_jit_disabled = caller_settings.get().runs_lowerings_eagerly
    if not (is_jit_disabled and has_user_lowering(node.op)):
        return False
    variables = *node.inputs, *node.outputs
    return all(isinstance(v.type, DenseTensorType | ScalarType) for v in variables)


class EagerLowering(Op):
    """An Op whose `perform` calls `lowering` with JAX arrays."""

    def __init__(self, lowering: Callable[..., PyTree]):
        self.lowering = lowering

    def make_node(self, *inputs: Variable) -> Apply:
        raise NotImplementedError("`HostKernel` builds the node of an EagerLowering")

    def perform(
        self, node: Apply, inputs: Sequence[Any], output_storage: list[list[Any]]
    ) -> None:
        # A callback may run on an XLA thread, which lacks the caller's settings.
        with jax.enable_x64(), jax.disable_jit():
            arguments = [
                x.item() if isinstance(v, Constant) and not x.ndim else jnp.asarray(x)
                for v, x in zip(node.inputs, inputs, strict=True)
            ]
            result = self.lowering(*arguments)
        results = result if len(node.outputs) > 1 else [result]
        for cell, value in zip(output_storage, results, strict=True):
            cell[0] = np.asarray(value)
