"""Elementwise Ops."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import starmap

import jax
import jax.numpy as jnp
import numpy as np

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.arrays import Array, PyTree
from pytensor.link.jax.core.abstract_values import get_value_range, is_discrete
from pytensor.link.jax.core.broadcasting import resize_for_broadcast, unify_shapes
from pytensor.link.jax.core.padded import (
    LazyConcat,
    LazyElemwise,
    Padded,
    cast_array,
    is_padded,
)
from pytensor.link.jax.core.registry import has_foreign_dispatch, rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.cost_model.tracing import MAX_LAZY_OPS
from pytensor.link.jax.dispatch.basic import jax_funcify
from pytensor.link.jax.jaxpr_passes.dataflow import has_callback, walk_equations
from pytensor.link.jax.lowering.indexing.offset_views import (
    align_operands,
    has_offset,
    make_block_mask,
    wrap_block,
)
from pytensor.link.jax.lowering.rules.float_ops import infer_float_interval
from pytensor.link.jax.lowering.rules.integer_ops import infer_abstract_value
from pytensor.link.jax.lowering.rules.lazy_concat import split_like
from pytensor.link.jax.lowering.switch_operands import is_switch_operand
from pytensor.link.jax.primitives.multiply_no_nan import wrap_no_nan
from pytensor.scalar import basic as ps
from pytensor.scalar.exact_division import ExactDiv
from pytensor.tensor.basic import constant
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.extra_ops import broadcast_arrays
from pytensor.tensor.totality import is_total
from pytensor.tensor.variable import TensorVariable


# Their derivatives only add or select.
_PIECEWISE_LINEAR_OPS = (
    *(ps.Add, ps.Sub, ps.Neg, ps.Cast, ps.Identity, ps.Second),
    *(ps.Switch, ps.Clip, ps.Maximum, ps.Minimum),
)


@rule(Elemwise, ps.ScalarOp, always=True)
def lower_elemwise(scope: Scope, node: Apply, *inputs: Padded) -> list[Padded]:
    """Apply the scalar Op to elements and padding alike, in the declared dtypes.

    The result keeps what later rules can use: a view (`OffsetView`, `LazyElemwise` or
    `LazyConcat`) and an abstract value.
    """
    op, interpreter = getattr(node.op, "scalar_op", node.op), scope.interpreter
    is_elemwise = isinstance(node.op, Elemwise)
    is_foreign = has_foreign_dispatch(type(op))
    if is_elemwise and isinstance(op, ps.Composite):
        # Each Op in a partial `Composite` must mask the padding by its own rule.
        if not is_foreign and not is_total(node):
            expand = partial(_expand_composite, node)
            fgraph = interpreter.get_or_compute((node, "expanded"), expand)
            return interpreter.run_graph(scope, fgraph, inputs)
    if is_elemwise and not any(map(is_padded, inputs)) and node.outputs[0].type.ndim:
        Elemwise._check_runtime_broadcast(node, [x.data for x in inputs])
    patterns = [getattr(v.type, "broadcastable", ()) for v in node.inputs]
    pairs = list(zip(inputs, patterns, strict=True))
    lengths, capacities = unify_shapes(scope, inputs, patterns)
    offsets, arrays = align_operands(scope, inputs, capacities) or (
        (0,) * len(lengths),
        [resize_for_broadcast(x, pattern, capacities) for x, pattern in pairs],
    )
    mask = make_block_mask(scope, offsets, lengths, capacities)

    dtypes = _get_compute_dtypes(op, node, [x.dtype for x in inputs])
    operands = [*map(cast_array, arrays, dtypes)]
    funcify = lambda: jax_funcify(op, node=node, **interpreter.options)
    function = interpreter.get_or_compute((node, "scalar"), funcify)
    if mask is not None and is_foreign and not _is_total_lowering(function, operands):
        return NotImplemented
    if scope.target.may_differentiate and _has_unbounded_derivative(op, inputs):
        # In a batch, `shield` would copy a shared operand for each batch element.
        is_shared = scope.is_batched and mask is not None
        if _is_real_function(node) and (is_shared or is_switch_operand(scope)):
            function = wrap_no_nan(function)
        else:
            operands = [scope.shield(x, mask) for x in operands]
    results = function(
        *(x if isinstance(x, jax.Array) else jnp.asarray(x) for x in operands)
    )
    if isinstance(op, ps.Pow) and dtypes[1].kind == "i":
        if get_value_range(inputs[1]).low < 0:
            is_valid = jnp.broadcast_to(operands[1] >= 0, capacities)
            error = ValueError("Integers to negative integer powers are not allowed.")
            scope.require(jnp.all(is_valid, where=mask), error)

    def wrap_output(variable: Variable, data: Array) -> Padded:
        if not (isinstance(data, jax.Array) and data.shape == capacities):
            data = jnp.broadcast_to(data, capacities)
        block = cast_array(data, variable.type.dtype)
        return wrap_block(scope, block, offsets, lengths)

    def recompute_output(*arrays: Array) -> Array:
        return function(*(x.astype(d) for x, d in zip(arrays, dtypes, strict=True)))

    results = results if len(node.outputs) > 1 else [results]
    output, *others = starmap(wrap_output, zip(node.outputs, results, strict=True))
    cost = 1 + sum(x.view.cost for x in inputs if isinstance(x.view, LazyElemwise))
    if not others and cost <= MAX_LAZY_OPS and not scope.target.may_differentiate:
        if mask is not None and not has_offset(output) and output.dtype.kind == "f":
            output = output.with_view(LazyElemwise(op, recompute_output, inputs, cost))
    if not others and (concat := _lower_concat_parts(scope, node, pairs)):
        output = output.with_view(concat)
    if node in interpreter.untracked_nodes or is_foreign:
        return [output, *others]
    output = infer_float_interval(node, inputs, output)
    return [infer_abstract_value(op, inputs, x) for x in (output, *others)]


def _lower_concat_parts(
    scope: Scope, node: Apply, pairs: Sequence[tuple[Padded, Sequence[bool]]]
) -> LazyConcat | None:
    """Apply `node` to each part of its first input that is a `LazyConcat`, if any.

    `pairs` has each input and its broadcast pattern.
    """
    for x, pattern in pairs:
        if isinstance(view := x.view, LazyConcat) and not pattern[view.axis]:
            split = [
                (y, y) if p[view.axis] else split_like(scope, y, view) for y, p in pairs
            ]
            parts = [
                lower_elemwise(scope, node, *xs) for xs in zip(*split, strict=True)
            ]
            return LazyConcat(view.axis, parts[0][0], parts[1][0])
    return None


def _expand_composite(node: Apply) -> FunctionGraph:
    """Return the graph of the `Elemwise` of a `Composite`, with a node for each scalar Op."""
    fgraph = node.op.scalar_op.fgraph
    inputs = [variable.type() for variable in node.inputs]
    tensors = dict(zip(fgraph.inputs, inputs, strict=True))

    def get_tensor(scalar: Variable) -> TensorVariable:
        if isinstance(scalar, Constant):
            return constant(scalar.data, dtype=scalar.type.dtype)
        return tensors[scalar]

    for inner in fgraph.toposort():
        outputs = Elemwise(inner.op).make_node(*map(get_tensor, inner.inputs)).outputs
        tensors.update(zip(inner.outputs, outputs, strict=True))
    # An output that depends on only some inputs still has the shape of all.
    outputs = [broadcast_arrays(get_tensor(x), *inputs)[0] for x in fgraph.outputs]
    return FunctionGraph(inputs, outputs, clone=False)


def _is_total_lowering(lowering: Callable[..., PyTree], operands: list[Array]) -> bool:
    """Return whether a third-party `lowering` may run on padding; see `tensor.totality`.

    It may if its trace on `operands` has no callback, foreign call, effect or while loop.
    """
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
    jaxpr = jax.make_jaxpr(lowering)(*specs)
    return not has_callback(jaxpr) and not any(
        equation.effects or equation.primitive.name in ("while", "ffi_call")
        for equation in walk_equations(jaxpr.eqns)
    )


def _is_real_function(node: Apply) -> bool:
    """Return whether `node` has one float output and no complex input."""
    kinds = [np.dtype(v.type.dtype).kind for v in (*node.outputs, *node.inputs)]
    return len(node.outputs) == 1 and kinds[0] == "f" and "c" not in kinds


def _has_unbounded_derivative(op: ps.ScalarOp, inputs: Sequence[Padded]) -> bool:
    """Return whether a derivative of `op` at `inputs` can be infinite or NaN."""
    float_count = sum(not (x.is_known or is_discrete(x)) for x in inputs)
    if isinstance(op, _PIECEWISE_LINEAR_OPS) or float_count == 0:
        return False
    if isinstance(op, ps.Mul) and float_count == 1:
        return not all(np.isfinite(x.data).all() for x in inputs if x.is_known)
    return True


def _get_compute_dtypes(
    op: ps.ScalarOp, node: Apply, dtypes: list[np.dtype]
) -> list[np.dtype]:
    """Return the dtypes to cast inputs of `dtypes` to: JAX promotes less than is declared."""
    result = np.dtype(node.outputs[0].type.dtype)
    if isinstance(op, ps.Switch | ps.Second):
        return [dtypes[0], *[result] * (len(dtypes) - 1)]
    if isinstance(op, ps.LogicalComparison):
        return [np.result_type(*dtypes)] * len(dtypes)
    if isinstance(op, ps.ScalarInnerGraphOp | ps.Cast | ExactDiv):
        return dtypes
    if len(node.outputs) > 1 or not type(op).__module__.startswith("pytensor."):
        return dtypes
    return [result if np.can_cast(d, result, "same_kind") else d for d in dtypes]
