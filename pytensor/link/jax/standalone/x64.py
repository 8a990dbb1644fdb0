"""Deciding whether a graph may be traced in 32 bits while ``jax_enable_x64`` is off.

Under ``floatX=float32``, JAX narrows int64 to int32 and float64 to float32. That is harmless
for shapes, indices and most data, and faster. `CheckedInterpreter` raises `X64Required` at
the first value for which it is not, and `trace_with_required_width` then traces the whole
graph in its declared dtypes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.stages import Wrapped

from pytensor.bounds import Interval
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.link.jax.arrays import Array, PyTree, get_jax_dtype
from pytensor.link.jax.core.abstract_values import get_value_range, is_discrete
from pytensor.link.jax.core.packed_list import PackedList
from pytensor.link.jax.core.padded import Padded, Value, cast_array
from pytensor.link.jax.core.padded_array import PaddedArray
from pytensor.link.jax.core.registry import has_foreign_lowering
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.sparse_matrix import SparseMatrix
from pytensor.link.jax.dispatch.basic import jax_funcify, jax_typify, jax_typify_ndarray
from pytensor.link.jax.interpreter.graph_walk import Interpreter
from pytensor.link.jax.lowering.host_callback import iter_traced_graphs
from pytensor.link.jax.primitives.x64_call import call_with_x64
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import basic as ps
from pytensor.sparse import basic as sparse
from pytensor.tensor import basic as ptb
from pytensor.tensor.accumulator import AccumulatorCast
from pytensor.tensor.dynamic_subtensor import DynamicSubtensor, SliceLength
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import Repeat, SearchsortedOp, Unique
from pytensor.tensor.math import Argmax
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.sort import ArgSortOp, SortOp
from pytensor.tensor.specify import SpecifyRange
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor
from pytensor.typed_list.basic import GetItem, Length


WIDE_DTYPES = "int64", "uint64", "float64", "complex128"
INT32 = Interval.from_dtype(np.dtype("int32"))
#: The integers that float32 represents exactly.
FLOAT32_INTEGERS = Interval(-(1 << 24), 1 << 24)

# Each element of an integer output is an index, a length or an element of an input, or is
# no larger than one. An Op that is not listed needs a proven range.
_NON_OVERFLOWING_OPS = (
    *(ps.Switch, ps.Second, ps.Identity, ps.Maximum, ps.Minimum, ps.Clip),
    *(ps.IntDiv, ps.Mod, ps.Sign, ps.AND, ps.OR, ps.XOR),
    *(DeepCopyOp, TypeCastingOp, ptb.ScalarFromTensor, ptb.TensorFromScalar),
    *(CheckAndRaise, SpecifyShape, SpecifyRange, IfElse, GetItem, Length),
    *(Subtensor, AdvancedSubtensor, DynamicSubtensor, DimShuffle, Reshape, Repeat),
    *(ptb.Alloc, ptb.AllocEmpty, ptb.MakeVector, ptb.Join, ptb.Split, ptb.Nonzero),
    *(Shape, Shape_i, SliceLength, Argmax, SortOp, ArgSortOp, SearchsortedOp, Unique),
    *(sparse.CSM, sparse.CSMProperties, sparse.Transpose),
)


class X64Required(NotImplementedError):
    """A value needs 64 bits. `Scope.try_trace` propagates a `NotImplementedError`."""


class CheckedInterpreter(Interpreter):
    """An interpreter that raises `X64Required` instead of narrowing a value harmfully."""

    def get_lowering(self, node: Apply) -> Callable[..., PyTree]:
        # A lowering may fix its dtypes when it is created, and not when it is called.
        return self.get_or_compute(
            (node, jax.enable_x64.value),
            lambda: jax_funcify(node.op, node=node, **self.options),
        )

    def _convert_constant(self, constant: Constant) -> Value:
        alias = self.get_or_compute(
            (constant, jax.enable_x64.value),
            lambda: type(constant)(constant.type, make_views(constant.data)),
        )
        return super()._convert_constant(alias)

    def apply_node(
        self, scope: Scope, node: Apply, inputs: Sequence[Value]
    ) -> list[Value]:
        if jax.enable_x64.value:
            return super().apply_node(scope, node, inputs)
        if _inputs_require_x64(node, inputs):
            raise X64Required(f"An input of {node.op} needs 64 bits")
        outputs = super().apply_node(scope, node, inputs)
        if _may_overflow(node, outputs):
            raise X64Required(f"An output of {node.op} may need 64 bits")
        return outputs


def make_views(data: PyTree) -> PyTree:
    """Return `data`, or a tuple of such, with each NumPy array replaced by a new view of it.

    JAX caches its conversion of an array by identity, whatever ``jax_enable_x64`` is by then.
    So an array that it has narrowed once stays narrowed, and a view of it does not.
    """
    if isinstance(data, PaddedArray):
        return PaddedArray(*map(make_views, data))
    if isinstance(data, tuple):
        return tuple(map(make_views, data))
    return data.view() if type(data) is np.ndarray else data


def trace_with_required_width[T](
    trace: Callable[..., T], variables: Sequence[Variable], arguments: Sequence[PyTree]
) -> T:
    """Return ``trace()``, in 32 bits if ``jax_enable_x64`` is off and no value needs more.

    Otherwise `trace` runs under `call_with_x64` with ``narrows_outputs=True``, and its
    floating-point results are rounded to the dtypes that the caller's JAX works with.
    """
    if jax.enable_x64.value:
        return trace()
    if not any(map(is_wide_argument, variables, arguments)):
        try:
            return trace()
        except X64Required:
            pass
    narrow_dtypes = {np.dtype(d): get_jax_dtype(d) for d in ("float64", "complex128")}

    def round_floats(x: PyTree) -> PyTree:
        dtype = narrow_dtypes.get(x.dtype) if isinstance(x, jax.Array) else None
        return x if dtype is None else x.astype(dtype)

    return call_with_x64(
        lambda: jax.tree.map(round_floats, trace(narrows_outputs=True))
    )


class WideArgumentJit:
    """Wraps the `jax.jit` of a graph, which alone would truncate a wide NumPy argument."""

    def __init__(self, jitted: Wrapped, variables: Sequence[Variable]):
        self._jitted, self._variables = jitted, variables
        # `jax.export` looks for these without `__getattr__`.
        self.lower, self.trace = jitted.lower, jitted.trace

    def __call__(self, *arguments: PyTree) -> PyTree:
        return trace_with_required_width(
            lambda **_: self._jitted(*make_views(arguments)), self._variables, arguments
        )

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_jitted"), name)


def protect_wide_arguments(
    jitted: Wrapped, variables: Sequence[Variable]
) -> Callable[..., PyTree]:
    """Return `jitted`, wrapped if JAX now narrows the dtype of any of the input `variables`."""
    dtypes = map(_get_dtype, variables)
    is_narrowed = not jax.enable_x64.value and any(d in WIDE_DTYPES for d in dtypes)
    return WideArgumentJit(jitted, variables) if is_narrowed else jitted


def narrow_integers(scope: Scope, x: Value) -> Value:
    """Return a tensor `x` of 64-bit integers in 32 bits, checking that they fit."""
    if not is_discrete(x) or x.dtype.itemsize < 8:
        return x
    dtype = np.dtype(f"{x.dtype.kind}4")
    narrowed = cast_array(x.data, dtype)
    if not get_value_range(x).is_within(Interval.from_dtype(dtype)):
        xp = np if x.is_known else jnp
        error = OverflowError(
            f"An output of dtype {x.dtype} has a value that does not fit {dtype}, and "
            'jax_enable_x64 is off. Call `jax.config.update("jax_enable_x64", True)`.'
        )
        is_preserved = Padded(narrowed == x.data, x.lengths)
        scope.require(xp.all(scope.fill(is_preserved, True)), error)
    return Padded(narrowed, x.lengths)


@jax_typify.register(np.ndarray)
def typify_array(data: np.ndarray, *arguments: Any, **options: Any) -> Array:
    """Convert `data` as upstream does, but in 64 bits if narrowing would change it."""
    with jax.enable_x64(jax.enable_x64.value or is_wide_array(data)):
        return jax_typify_ndarray(data.view(), *arguments, **options)


def typify_constant(data: object, **options: Any) -> PyTree:
    """Like `jax_typify`, for upstream's lowerings, which would truncate wide integers."""
    if not isinstance(data, np.ndarray) or jax.enable_x64.value:
        return jax_typify(data, **options)
    is_int64 = data.dtype.name.endswith("int64")
    if is_int64 and not np.array_equal(data.astype(get_jax_dtype(data.dtype)), data):
        raise OverflowError(
            f"A constant of dtype {data.dtype} has values in {data.min()}..{data.max()}, "
            'and jax_enable_x64 is off. Call `jax.config.update("jax_enable_x64", True)`.'
        )
    return jax_typify_ndarray(data, **options)


def is_wide_argument(variable: Variable, argument: PyTree) -> bool:
    """Like `is_wide_array`, for what a caller passes for `variable`."""
    if _get_dtype(variable) not in WIDE_DTYPES:
        return False
    if scipy.sparse.issparse(argument):
        argument = argument.tocoo().data
    return any(
        leaf.dtype.name in WIDE_DTYPES
        if isinstance(leaf, jax.Array)
        else is_wide_array(np.asarray(leaf))
        for leaf in jax.tree.leaves(argument)
    )


def is_wide_array(data: object) -> bool:
    """Return whether narrowing would change the NumPy array `data` by more than a rounding error.

    That includes floats that would lose digits before the point, such as timestamps, and
    floats that would all underflow.
    """
    if not isinstance(data, np.ndarray):
        return False
    if data.dtype.kind in "iu":
        low, high = int(data.min(initial=0)), int(data.max(initial=0))
        return not Interval(low, high).is_within(INT32)
    if data.dtype.name not in ("float64", "complex128"):
        return False
    magnitudes = np.abs(data)
    maximum = magnitudes.max(initial=0, where=np.isfinite(data))
    if maximum <= FLOAT32_INTEGERS.high:
        return bool(0 < maximum < np.finfo("float32").tiny)
    large = magnitudes[magnitudes > FLOAT32_INTEGERS.high]
    with np.errstate(over="ignore"):
        return bool((large.astype("float32") != large).any())


def is_wide_value(value: Value) -> bool:
    """Like `is_wide_array`, for a tensor, a list or a sparse matrix in the interpreter."""
    return any(map(is_wide_array, _get_arrays(value)))


def _get_dtype(variable: Variable) -> str:
    return str(getattr(variable.type, "dtype", ""))


def _get_arrays(value: Value) -> list[Array]:
    if isinstance(value, PackedList):
        return [value.flat]
    if isinstance(value, SparseMatrix):
        return value.arrays
    return [value.data] if isinstance(value, Padded) else []


def _inputs_require_x64(node: Apply, inputs: Sequence[Value]) -> bool:
    """Return whether `node` would lose more than rounding if `inputs` were narrowed."""
    if isinstance(getattr(node.op, "scalar_op", node.op), AccumulatorCast):
        return True
    if any(map(is_wide_value, inputs)):
        return True
    ranges = [get_value_range(x) for x in inputs if is_discrete(x)]
    if any(interval.high > INT32.high for interval in ranges):
        return True
    # Seconds since 1970 fit int32, but not the float32 that would replace float64.
    return "float64" in map(_get_dtype, node.outputs) and any(
        _is_proven(r) and not r.is_within(FLOAT32_INTEGERS) for r in ranges
    )


def _is_proven(interval: Interval) -> bool:
    """Return whether `interval` is narrower than the range that a wrapped int32 would have."""
    return INT32.low < interval.low and interval.high < INT32.high


def _may_overflow(node: Apply, outputs: Sequence[Value]) -> bool:
    """Return whether an output that is declared as a 64-bit integer may not fit int32."""
    op = getattr(node.op, "core_op", node.op)
    op = getattr(op, "scalar_op", op)
    is_safe = (
        isinstance(op, _NON_OVERFLOWING_OPS)
        # The nodes of an inner graph are checked one by one.
        or any(iter_traced_graphs(node))
        or getattr(op, "set_instead_of_inc", False)
        or (isinstance(op, ps.Cast) and "int" in node.inputs[0].type.dtype)
    )
    if is_safe and not has_foreign_lowering(op):
        return False
    return any(
        _get_dtype(variable).endswith("int64")
        and not isinstance(x, PackedList)
        and not (is_discrete(x) and (x.is_known or _is_proven(get_value_range(x))))
        for variable, x in zip(node.outputs, outputs, strict=True)
    )
