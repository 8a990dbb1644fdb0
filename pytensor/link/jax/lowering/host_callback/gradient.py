"""`jax.grad` of a host callback, through the Op's own symbolic gradient.

That gradient is an ordinary graph, so only its Ops without a JAX lowering run on the host.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from pytensor.compile.mode import JAX
from pytensor.gradient import NullTypeGradError, grad
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace
from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.core.errors import make_unsupported_error
from pytensor.link.jax.core.padded import Padded
from pytensor.link.jax.dispatch.basic import jax_funcify
from pytensor.link.jax.lowering.host_callback.kernel import is_generator
from pytensor.link.jax.lowering.host_callback.layout import CallbackLayout, HeaderSlot
from pytensor.scalar.basic import ScalarType
from pytensor.tensor.basic import as_tensor_variable, scalar_from_tensor
from pytensor.tensor.type import lvector, tensor


def make_differentiable_call(
    layout: CallbackLayout, operands: Sequence[Padded]
) -> Callable[..., list[jax.Array]]:
    """Return ``layout.call_kernel`` with a VJP rule, for a call on `operands`."""
    variables = [*layout.kernel.inputs, *layout.kernel.outputs]
    # These stay concrete, since the gradient may read a shape from them.
    constants = {k: x.data for k, x in enumerate(operands) if x.is_known}
    call = jax.custom_vjp(lambda *arguments: layout.call_kernel(*arguments))

    def run_forward(*arguments: CustomVJPPrimal) -> tuple[list[jax.Array], PyTree]:
        header, *inputs = (argument.value for argument in arguments)
        results = call(header, *inputs)
        # The keys of a dictionary are static, whereas its values would be traced.
        perturbed = {k: None for k, x in enumerate(arguments[1:]) if x.perturbed}
        return results, (perturbed, inputs, results)

    def run_backward(residuals: PyTree, cotangents: PyTree) -> PyTree:
        perturbed, inputs, (header, *outputs) = residuals
        nonzero = {
            k: x
            for k, x in enumerate(cotangents[1:])
            if not isinstance(x, SymbolicZero) and x.dtype != jax.dtypes.float0
        }
        gradients: list[jax.Array | None] = [None] * len(inputs)
        wrt = [k for k in perturbed if jnp.issubdtype(inputs[k].dtype, jnp.inexact)]
        if nonzero and wrt:
            arrays = [constants.get(k, x) for k, x in enumerate([*inputs, *outputs])]
            values = [
                {"jax_state": x} if is_generator(v) else x
                for v, x in zip(variables, arrays, strict=True)
            ]
            pullback = jax_funcify(_build_pullback(layout, wrt, list(nonzero)))
            results = pullback(header, *values, *nonzero.values())
            for k, gradient in zip(wrt, results, strict=True):
                gradients[k] = gradient.astype(inputs[k].dtype)
        return None, *gradients

    call.defvjp(run_forward, run_backward, symbolic_zeros=True)
    return call


def _build_pullback(
    layout: CallbackLayout, wrt: Sequence[int], output_indices: Sequence[int]
) -> FunctionGraph:
    """Return the graph of the padded gradients of the kernel's inputs at the indices `wrt`.

    It takes the header, the padded inputs and outputs, and the cotangents of the outputs at
    `output_indices`.
    """
    kernel, header = layout.kernel, lvector("header")
    variables = [*kernel.inputs, *kernel.outputs]
    shapes = [*layout.input_shapes, *layout.output_shapes]

    def make_unpadded_index(k: int) -> tuple[slice, ...]:
        stops = (
            header[n.position] if isinstance(n, HeaderSlot) else None for n in shapes[k]
        )
        return tuple(map(slice, stops))

    def make_input(k: int) -> tuple[Variable, Variable]:
        """Return a new padded input for ``variables[k]``, and its unpadded part."""
        var_type = variables[k].type
        if is_generator(variables[k]):
            return (generator := var_type()), generator
        # No narrower than `var_type`, which a Scan in the gradient would reject.
        padded = tensor(dtype=var_type.dtype, shape=var_type.shape)
        if isinstance(var_type, ScalarType):
            return padded, scalar_from_tensor(padded)
        return padded, var_type.filter_variable(padded[make_unpadded_index(k)])

    padded, unpadded = zip(*map(make_input, range(len(variables))), strict=True)
    cotangents = {k: make_input(len(kernel.inputs) + k) for k in output_indices}
    try:
        gradients: Any = grad(
            None,
            [kernel.inputs[k] for k in wrt],
            known_grads={kernel.outputs[k]: pair[1] for k, pair in cotangents.items()},
            disconnected_inputs="ignore",
        )
    except (NotImplementedError, NullTypeGradError) as error:
        problem = "It runs on the host, and has no gradient for `jax.grad` to use."
        hint = "Give the Op a `pullback`."
        raise make_unsupported_error(layout.path, problem, hint) from error
    outputs = [
        padded[k].zeros_like()[make_unpadded_index(k)].set(as_tensor_variable(gradient))
        for k, gradient in zip(wrt, gradients, strict=True)
    ]
    outputs = clone_replace(outputs, dict(zip(variables, unpadded, strict=True)))
    inputs = [header, *padded, *(pair[0] for pair in cotangents.values())]
    fgraph = FunctionGraph(inputs, outputs)
    JAX.optimizer.rewrite(fgraph)
    return fgraph
