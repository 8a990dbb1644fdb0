"""`jax.grad` through an Op's own `pullback`, where JAX cannot differentiate its lowering."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from pytensor.compile.mode import JAX
from pytensor.gradient import grad
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace
from pytensor.link.jax.arrays import Array, PyTree
from pytensor.link.jax.core.padded import Padded, Value, is_padded, resize_array
from pytensor.link.jax.core.padded_array import PaddedArray, make_padded_array
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.dispatch.basic import jax_funcify


type NodeLowering = Callable[[Scope, Sequence[Value]], list[Value]]
#: Arrays by the index of the input or output that they belong to.
type Arrays = dict[int, Array]


def lower_with_pullback(
    scope: Scope, node: Apply, inputs: Sequence[Value], lower: NodeLowering
) -> list[Value] | None:
    """Return ``lower(scope, inputs)`` with the pullback of `node` as its VJP rule.

    Return None if JAX can differentiate `lower`, which also keeps forward mode.
    """
    traced = _select_traced_floats(inputs)
    if not (scope.target.may_differentiate and traced):
        return None
    # A dictionary is a generator.
    if not all(isinstance(x, Padded | dict) for x in inputs):
        return None
    if _is_differentiable(scope, inputs, lower):
        return None
    outputs = lower(scope, _replace_data(inputs, lax.stop_gradient(traced)))
    if not all(isinstance(x, Padded | dict) for x in outputs):
        raise NotImplementedError(f"{node.op} has an output that is not a tensor")
    return attach_pullback(scope, node, inputs, outputs)


def attach_pullback(
    scope: Scope, node: Apply, inputs: Sequence[Value], outputs: Sequence[Value]
) -> list[Value]:
    """Return `outputs`, which `node` has computed from `inputs`, with its pullback as VJP rule."""
    values = [*inputs, *outputs]
    # These stay concrete, since the pullback may read a shape from them.
    constants = {k: x.data for k, x in enumerate(values) if getattr(x, "is_known", 0)}
    operands = {
        k: make_padded_array(scope, x) if is_padded(x) else getattr(x, "data", x)
        for k, x in enumerate(values)
        if k not in constants
    }
    indices = [k for k, x in enumerate(outputs) if _is_float(x)]
    indices = [k for k in indices if len(inputs) + k in operands]
    return _replace_data(outputs, _make_identity(node, constants, indices)(operands))


def _is_float(x: Value) -> bool:
    return isinstance(x, Padded) and x.dtype.kind in "fc"


def _select_traced_floats(values: Sequence[Value]) -> Arrays:
    return {
        k: x.data
        for k, x in enumerate(values)
        if _is_float(x) and isinstance(x.data, jax.core.Tracer)
    }


def _replace_data(values: Sequence[Value], arrays: Arrays) -> list[Value]:
    return [x.with_data(arrays[k]) if k in arrays else x for k, x in enumerate(values)]


def _is_differentiable(
    scope: Scope, inputs: Sequence[Value], lower: NodeLowering
) -> bool:
    def compute_sum(arrays: Arrays) -> Array:
        outputs = lower(scope.make_child(), _replace_data(inputs, arrays))
        sums = (x.real.sum() for x in _select_traced_floats(outputs).values())
        return sum(sums, jnp.zeros(()))

    try:
        jax.eval_shape(jax.grad(compute_sum), _select_traced_floats(inputs))
    except Exception:
        # JAX has no one type for these errors. The caller raises any of `lower` itself.
        return False
    return True


def _get_data(x: PyTree) -> PyTree:
    return x.data if isinstance(x, PaddedArray) else x


def _set_data(x: PyTree, data: Array) -> PyTree:
    return x._replace(data=data) if isinstance(x, PaddedArray) else data


def _make_identity(
    node: Apply, constants: Arrays, output_indices: Sequence[int]
) -> Callable[[dict[int, PyTree]], Arrays]:
    """Return a function that selects the outputs at `output_indices`, with the VJP of `node`.

    Its operands and `constants` together are the inputs of `node`, followed by its outputs.
    """
    input_count = len(node.inputs)

    @jax.custom_vjp
    def select_outputs(operands: dict[int, PyTree]) -> Arrays:
        return {k: _get_data(operands[input_count + k]) for k in output_indices}

    def run_forward(primals: PyTree) -> tuple[Arrays, PyTree]:
        operands = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
        # The keys of a dictionary are static, whereas its values would be traced.
        perturbed = {
            k: None
            for k, x in primals.items()
            if k < input_count and not isinstance(x, dict) and _get_data(x).perturbed
            if jnp.issubdtype(_get_data(x).value.dtype, jnp.inexact)
        }
        outputs = select_outputs(operands)
        # The results replace their operands, so that the pullback is differentiable too.
        for k, data in outputs.items():
            operands[input_count + k] = _set_data(operands[input_count + k], data)
        return outputs, (perturbed, operands)

    def run_backward(residuals: PyTree, cotangents: Arrays) -> PyTree:
        perturbed, operands = residuals
        nonzero = {
            k: _set_data(operands[input_count + k], x)
            for k, x in cotangents.items()
            if not isinstance(x, SymbolicZero)
        }
        gradients: dict[int, PyTree] = dict.fromkeys(operands)
        if nonzero and perturbed:
            fgraph, connected = _build_pullback(node, list(perturbed), list(nonzero))
            values = [x for _, x in sorted((constants | operands).items())]
            results = jax_funcify(fgraph, pads_outputs=True)(*values, *nonzero.values())
            for k, result in zip(connected, results, strict=True):
                primal = _get_data(operands[k])
                data = resize_array(_get_data(result), primal.shape).astype(
                    primal.dtype
                )
                # None is the gradient of the lengths.
                gradients[k] = _set_data(
                    jax.tree.map(lambda _: None, operands[k]), data
                )
        return (gradients,)

    select_outputs.defvjp(run_forward, run_backward, symbolic_zeros=True)
    return select_outputs


def _build_pullback(
    node: Apply, wrt: Sequence[int], output_indices: Sequence[int]
) -> tuple[FunctionGraph, list[int]]:
    """Return the graph of the gradients of `node`, and the indices in `wrt` that have one.

    The graph takes the inputs, the outputs, and the cotangents of the outputs at `output_indices`.
    """
    node = Apply(
        node.op, *([v.type() for v in vs] for vs in (node.inputs, node.outputs))
    )
    cotangents = {node.outputs[k]: node.outputs[k].type() for k in output_indices}
    gradients: Any = grad(
        None,
        [node.inputs[k] for k in wrt],
        known_grads=cotangents,
        disconnected_inputs="ignore",
        return_disconnected="none",
    )
    connected = [k for k, x in zip(wrt, gradients, strict=True) if x is not None]
    gradients = [x for x in gradients if x is not None]
    outputs = [v.type() for v in node.outputs]
    gradients = clone_replace(gradients, dict(zip(node.outputs, outputs, strict=True)))
    fgraph = FunctionGraph([*node.inputs, *outputs, *cotangents.values()], gradients)
    JAX.optimizer.rewrite(fgraph)
    return fgraph, connected
