"""The shapes of a kernel's outputs, determined while tracing."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np

from pytensor.bounds import Size, compute_range, maximum
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.link.jax.arrays import get_jax_dtype
from pytensor.link.jax.core.abstract_values import get_expr
from pytensor.link.jax.core.broadcasting import unify_shapes
from pytensor.link.jax.core.errors import make_unsupported_error
from pytensor.link.jax.core.padded import Padded, Value
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.lowering.host_callback.callback import Arrays
from pytensor.link.jax.lowering.host_callback.kernel import HostKernel, is_generator
from pytensor.tensor.basic import as_tensor_variable, constant
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.optimize import ScipyWrapperOp
from pytensor.tensor.shape import Shape_i


#: A shape with None for each unknown length.
type PartialShape = list[Size | None]

UNKNOWN_SHAPE_HINT = (
    "Give the Op an `infer_shape` or outputs of static shape, or compile with "
    '`pytensor.function(..., mode="JAX")`.'
)


def infer_output_shapes(
    scope: Scope, node: Apply, inputs: Sequence[Value]
) -> list[PartialShape]:
    """Return the shape of each output of `node`, as far as types and `infer_shape` give it."""
    if isinstance(node.op, Elemwise):
        patterns = [variable.type.broadcastable for variable in node.inputs]
        return [list(unify_shapes(scope, inputs, patterns)[0]) for _ in node.outputs]
    interpreter = scope.interpreter
    shapes = interpreter.get_or_compute((node, "shapes"), lambda: _build_shapes(node))
    sizes = [n for shape in shapes for n in shape if isinstance(n, Variable)]
    values = dict(zip(node.inputs, inputs, strict=True))
    sort_nodes = lambda: list(toposort(sizes, blockers=node.inputs))
    order = interpreter.get_or_compute((node, "shape graph"), sort_nodes)
    for _ in interpreter.walk_nodes(scope, order, values):
        pass
    exprs = {n: maximum(get_expr(interpreter.get_value(n, values)), 0) for n in sizes}
    return [[exprs[n] if isinstance(n, Variable) else n for n in s] for s in shapes]


def _build_shapes(node: Apply) -> list[list[int | Variable | None]]:
    """Return each output axis of `node` as an `int`, a function of its inputs, or None."""
    input_shapes = [
        tuple(
            Shape_i(axis)(v) if n is None else constant(n, dtype="int64")
            for axis, n in enumerate(v.type.shape)
        )
        if hasattr(v.type, "shape")
        else None
        for v in node.inputs
    ]
    inferred: list[Any] = [None] * len(node.outputs)
    if isinstance(node.op, ScipyWrapperOp):
        inferred[0] = input_shapes[0]
    elif hasattr(node.op, "infer_shape"):
        # Other back ends also run an Op whose `infer_shape` fails.
        with suppress(Exception):
            shapes = node.op.infer_shape(node, input_shapes) or ()
            inferred[: len(shapes)] = shapes

    def select_length(static_length: int | None, size: Any) -> int | Variable | None:
        if static_length is not None or size is None:
            return static_length
        size = as_tensor_variable(size).astype("int64")
        is_computable = all(
            v.owner is not node
            and (v.owner or isinstance(v, Constant) or v in node.inputs)
            for v in ancestors([size], blockers=node.inputs)
        )
        return size if is_computable else None

    static_shapes = [(2,) if is_generator(v) else v.type.shape for v in node.outputs]
    return [
        [*map(select_length, static, [None] * len(static) if shape is None else shape)]
        for static, shape in zip(static_shapes, inferred, strict=True)
    ]


def probe_output_shapes(
    scope: Scope, kernel: HostKernel, operands: Sequence[Padded]
) -> list[list[Size]]:
    """Return the shapes of the outputs of `kernel`, by running it while tracing.

    If `operands` are concrete, that run is the evaluation itself, and the callback reuses its
    result. Otherwise the kernel runs on three synthetic inputs, over which each length must
    be constant, or keep a constant offset from one of the operands' lengths.
    """
    if (inputs := _get_concrete_inputs(scope, operands)) is not None:
        return [list(y.shape) for y in kernel.prefetch_outputs(inputs)]

    capacities: dict[Size, int] = {
        n: capacity
        for x in operands
        for n, capacity in zip(x.lengths, x.capacities, strict=True)
        if not isinstance(n, int)
    }
    trials: list[tuple[dict[Size, int], list[tuple[int, ...]]]] = []
    last_error = None
    for trial in range(3):
        # Each length decreases at its own rate, which distinguishes them.
        sizes: dict[Size, int] = {
            n: max(capacity - trial * (k + 1), compute_range(n).low, 0)
            for k, (n, capacity) in enumerate(capacities.items())
        }
        arrays = [_make_trial_input(x, sizes, trial) for x in operands]
        try:
            shapes, is_deterministic = scope.interpreter.get_or_compute(
                (kernel, kernel.compute_digest(arrays)),
                partial(_run_trial, kernel, arrays, repeat=not trials),
            )
        except Exception as error:
            last_error = error
            continue
        if not is_deterministic:
            raise make_unsupported_error(
                scope.path,
                "It runs on the host and gives different outputs for equal inputs, so "
                "trial runs to find the shape of its output would change its state.",
                UNKNOWN_SHAPE_HINT,
            )
        trials.append(({0: 0} | sizes, shapes))

    problem = "It runs on the host, and the shape of its output cannot be inferred."

    def fit_length(output: int, axis: int) -> Size:
        for n in trials[0][0]:
            offsets = {shapes[output][axis] - sizes[n] for sizes, shapes in trials}
            if len(offsets) == 1:
                return maximum(n + offsets.pop(), 0)
        raise make_unsupported_error(scope.path, problem, UNKNOWN_SHAPE_HINT)

    if not trials:
        shape_error = make_unsupported_error(scope.path, problem, UNKNOWN_SHAPE_HINT)
        raise shape_error from last_error
    return [
        [fit_length(output, axis) for axis in range(len(shape))]
        for output, shape in enumerate(trials[0][1])
    ]


def _get_concrete_inputs(scope: Scope, operands: Sequence[Padded]) -> Arrays | None:
    """Return the values of `operands`, if they are concrete and the kernel will run on them."""
    skip_code = scope.status_builder.get_skip_code()
    values = [skip_code, *(x.data for x in operands)]
    is_traced = any(isinstance(x, jax.core.Tracer) for x in values)
    if is_traced or skip_code or any(x.padded_axes for x in operands):
        return None
    return [np.asarray(x.data, get_jax_dtype(x.dtype)) for x in operands]


def _run_trial(
    kernel: HostKernel, arrays: Arrays, *, repeat: bool
) -> tuple[list[tuple[int, ...]], bool]:
    """Return the shapes of ``kernel(arrays)``, and whether a second run agrees.

    The second run happens only if `repeat` is true and `kernel` may have side effects.
    """
    with np.errstate(all="ignore"):
        outputs = [y.copy() for y in kernel(arrays)]
        repeated = kernel(arrays) if repeat and kernel.has_side_effects else outputs
    # Threads may add in another order.
    is_deterministic = all(
        a.shape == b.shape and np.allclose(a, b, equal_nan=True)
        for a, b in zip(outputs, repeated, strict=True)
    )
    return [y.shape for y in outputs], is_deterministic


def _make_trial_input(x: Padded, sizes: dict[Size, int], trial: int) -> np.ndarray:
    """Return a value for `x` that most Ops accept, with the symbolic lengths set to `sizes`.

    Only the last `trial` has negative elements.
    """
    if x.is_known:
        return np.asarray(x.data)
    shape = [n if isinstance(n, int) else sizes[n] for n in x.lengths]
    if x.dtype.kind in "biu":
        return np.full(shape, trial, x.dtype)
    values = np.random.default_rng(trial).uniform(-1 if trial == 2 else 0.25, 1, shape)
    if trial == 2:
        values.flat[:1] = -0.5
    return values
