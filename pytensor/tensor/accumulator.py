"""Casts that make an explicit ``acc_dtype`` visible in the graph.

`Sum` and `Prod` give float32 a float64 accumulator by default, so their nodes do not show
whether the user requested one. JAX mode and several rewrites narrow the default accumulator
for speed, but neither can drop a cast of the operand.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from pytensor.graph.basic import Variable
from pytensor.scalar import basic as ps
from pytensor.tensor.elemwise import Elemwise


if TYPE_CHECKING:
    from pytensor.tensor import TensorLike, TensorVariable


DEFAULT_WIDE_ACCUMULATORS = {"float32": "float64", "complex64": "complex128"}
#: The error of a float32 matrix-vector product on a CPU is about one ulp for each 100 terms.
#: A longer float32 sum of products is therefore not rewritten to such a product.
MAX_SEQUENTIAL_PRODUCT = 1024


class AccumulatorCast(ps.Cast):
    """A cast to the dtype of an accumulator. Its gradient has the dtype of its input."""

    def pullback(
        self, inputs: Sequence[Any], outputs: Sequence[Any], gout: Sequence[Any]
    ) -> list[Variable]:
        return [ps.cast(gout[0], inputs[0].type.dtype)]


def cast_to_accumulator(x: "TensorVariable", dtype: str) -> "TensorVariable":
    """Return the tensor `x` in `dtype`, by a cast that no back end narrows."""
    if x.type.dtype == dtype or x.type.numpy_dtype.kind not in "fc":
        return x.astype(dtype)
    return cast(
        "TensorVariable", Elemwise(AccumulatorCast(ps.get_scalar_type(dtype)))(x)
    )


def get_bin_accumulator(dtype: str) -> str:
    """Return the dtype in which `bincount` sequentially accumulates values of `dtype`."""
    if dtype in ("bool", "int8", "uint8", "int16", "uint16"):
        return "int64"
    return (DEFAULT_WIDE_ACCUMULATORS | {"float16": "float64"}).get(dtype, dtype)


def apply_reduction(op: Any, x: "TensorLike") -> "TensorVariable":
    """Return ``op(x)``, casting `x` if an explicit ``op.acc_dtype`` equals the default."""
    out = op(x)
    [x], resolved_op = out.owner.inputs, out.owner.op
    is_ambiguous = (
        op.acc_dtype is not None
        and resolved_op.acc_dtype == DEFAULT_WIDE_ACCUMULATORS.get(x.type.dtype)
        and resolved_op.acc_dtype != out.type.dtype
    )
    if not is_ambiguous:
        return out
    return resolved_op(cast_to_accumulator(x, resolved_op.acc_dtype))
