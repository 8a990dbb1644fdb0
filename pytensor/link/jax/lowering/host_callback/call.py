"""Lowering of a node to a host callback."""

import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pytensor.bounds import Size
from pytensor.graph.basic import Apply, Variable
from pytensor.link.jax.arrays import get_jax_dtype
from pytensor.link.jax.core.abstract_values import materialize_exprs
from pytensor.link.jax.core.errors import format_location, make_unsupported_error
from pytensor.link.jax.core.padded import Padded, Value
from pytensor.link.jax.core.scope import InterpreterProtocol, Scope
from pytensor.link.jax.core.sparse_matrix import SparseMatrix
from pytensor.link.jax.cost_model.lowering import MAX_SPARSE_OUTPUT_SIZE
from pytensor.link.jax.cost_model.tracing import MIN_CAPACITY
from pytensor.link.jax.lowering.host_callback.eager import EagerLowering, is_eager
from pytensor.link.jax.lowering.host_callback.gradient import make_differentiable_call
from pytensor.link.jax.lowering.host_callback.header import HeaderBuilder, OutputAxis
from pytensor.link.jax.lowering.host_callback.kernel import (
    HostKernel,
    flatten_value,
    is_generator,
    is_print,
    is_sparse,
    require_perform,
)
from pytensor.link.jax.lowering.host_callback.layout import CallbackLayout
from pytensor.link.jax.lowering.host_callback.shapes import (
    UNKNOWN_SHAPE_HINT,
    PartialShape,
    infer_output_shapes,
    probe_output_shapes,
)


def warn_host_callback(
    interpreter: InterpreterProtocol,
    path: Sequence[Apply],
    lowering_error: Exception | None = None,
) -> None:
    """Warn that the last node of `path` runs on the host, once for each Op of a graph.

    If its lowering raised `lowering_error`, the warning ends with that error's last line.
    """
    require_perform(path)
    reason = str(lowering_error or "").rpartition("\n")[2]
    message = f"JAX will call back to the host to run {format_location(path)}\n{reason}"
    key = path[-1].op, "warned"
    interpreter.get_or_compute(key, lambda: warnings.warn(message.strip(), UserWarning))


def run_on_host(scope: Scope, node: Apply, inputs: Sequence[Value]) -> list[Value]:
    """Return the outputs of the `perform` of `node`, for `inputs` without their padding."""
    interpreter, runs_eagerly = scope.interpreter, is_eager(node)
    if not runs_eagerly:
        warn_host_callback(interpreter, (*scope.path[:-1], node))
    scope.trace_info.host_paths.append(scope.path)
    groups = [
        flatten_value(scope, v, x) for v, x in zip(node.inputs, inputs, strict=True)
    ]
    operands, counts = [x for group in groups for x in group], tuple(map(len, groups))
    op = EagerLowering(interpreter.get_lowering(node)) if runs_eagerly else None
    kernel = interpreter.get_or_compute(
        (node, counts, runs_eagerly), lambda: HostKernel(node, counts, op)
    )

    if kernel.has_side_effects:
        # A loop then runs its iterations in order, and hoists nothing.
        scope.trace_info.effectful_kernels.append(kernel)
    header = HeaderBuilder(scope, operands)
    input_shapes = [header.add_shape(x.lengths) for x in operands]
    is_standalone = not scope.target.can_rerun
    layout = CallbackLayout(kernel, scope.path, is_standalone, input_shapes)
    if is_print(kernel.node.op):
        arrays = [lax.stop_gradient(jnp.asarray(x.data)) for x in operands]
        vector = header.build_vector(kernel.has_side_effects)
        header.read_vector(*layout.call_kernel(vector, *arrays))
        # The input keeps its abstract value.
        return list(inputs)

    shapes = infer_output_shapes(scope, node, inputs)
    layout = _add_outputs(layout, header, shapes)
    call = layout.call_kernel
    if scope.target.may_differentiate:
        call = make_differentiable_call(layout, operands)
    vector = header.build_vector(kernel.has_side_effects)
    vector, *arrays = call(vector, *(jnp.asarray(x.data) for x in operands))
    header.read_vector(vector)
    results = map(Padded, arrays, map(header.get_lengths, layout.output_shapes))
    generator = next((x for x in inputs if isinstance(x, dict)), {})

    def unflatten_output(variable: Variable, known_shape: PartialShape) -> Value:
        if is_generator(variable):
            return {**generator, "jax_state": next(results).data}
        if not is_sparse(variable):
            return next(results)
        data, indices, indptr, shape = (next(results) for _ in range(4))
        lengths = [n for n in known_shape if n is not None]
        shape = materialize_exprs(scope, lengths) if len(lengths) == 2 else shape
        indices = Padded(indices.data, data.lengths)
        return SparseMatrix.from_csm_properties(
            scope, variable.type.format, data, indices, indptr, shape
        )

    return [*map(unflatten_output, node.outputs, shapes)]


def _add_outputs(
    layout: CallbackLayout, header: HeaderBuilder, shapes: Sequence[PartialShape]
) -> CallbackLayout:
    """Add the kernel's dense outputs to `header`, and return `layout` with their shapes.

    `shapes` has the inferred shape of each output of the node.
    """
    scope, operands, kernel = header.scope, header.operands, layout.kernel
    hint, probed = "Correct its `infer_shape` or the type of that output.", None
    if not scope.target.can_rerun and any(None in shape for shape in shapes):
        hint, probed = UNKNOWN_SHAPE_HINT, probe_output_shapes(scope, kernel, operands)

    def add_axis(length: Size | None, axis: int, ndim: int) -> OutputAxis:
        if length is None and probed is not None:
            length = probed[len(outputs)][axis]
        if length is not None:
            return header.add_known_axis(length)
        if candidates := [x for x in operands if x.ndim == ndim]:
            largest = max(candidates, key=lambda x: x.data.size)
            return header.add_speculated_axis(largest, axis)
        return header.add_unknown_axis(MIN_CAPACITY)

    outputs: list[list[OutputAxis]] = []
    for variable, shape in zip(kernel.node.outputs, shapes, strict=True):
        if is_sparse(variable):
            # The dense outputs are data, indices, indptr and shape.
            nnz_axis = header.add_unknown_axis(_estimate_nnz(scope, operands, shape))
            major = shape[variable.type.format == "csc"]
            outputs += [[nnz_axis], [nnz_axis]]
            indptr_length = None if major is None else major + 1
            outputs += [[add_axis(indptr_length, 0, 1)], [(2, 2)]]
        else:
            outputs.append([add_axis(n, k, len(shape)) for k, n in enumerate(shape)])

    dtypes = ["uint32" if is_generator(v) else v.type.dtype for v in kernel.outputs]
    types = [
        jax.ShapeDtypeStruct([capacity for _, capacity in axes], get_jax_dtype(dtype))
        for axes, dtype in zip(outputs, dtypes, strict=True)
    ]
    slot_shapes = [tuple(n for n, _ in axes) for axes in outputs]
    return layout._replace(
        output_shapes=slot_shapes, output_types=types, shape_hint=hint
    )


def _estimate_nnz(scope: Scope, operands: Sequence[Padded], shape: PartialShape) -> int:
    """Estimate the stored elements of a sparse output of `shape`.

    If the program cannot rerun, return an upper bound.
    """
    if scope.target.can_rerun:
        return max((x.data.size for x in operands), default=MIN_CAPACITY)
    rows, columns = (0 if n is None else scope.room(n).capacity for n in shape)
    if None in shape or rows * columns > MAX_SPARSE_OUTPUT_SIZE:
        raise make_unsupported_error(
            scope.path,
            f"It runs on the host, and its sparse output of shape {tuple(shape)} may "
            f"have over {MAX_SPARSE_OUTPUT_SIZE} stored elements.",
            'Compile with `pytensor.function(..., mode="JAX")`.',
        )
    return rows * columns
