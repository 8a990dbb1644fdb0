"""Decide whether JAX's derivative of a Scan equals the one that its Ops' pullbacks define."""

from collections.abc import Iterable

from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.compile.side_effects import is_built_in_op, may_have_side_effects
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import AbstractFunctionGraph
from pytensor.graph.op import io_connection_pattern
from pytensor.raise_op import Assert, CheckAndRaise
from pytensor.scalar import basic as ps
from pytensor.scalar.math import Erf, Erfc, GammaLn, Sigmoid, Softplus
from pytensor.scan.op import Scan
from pytensor.scan.state_lengths import find_changing_axes
from pytensor.scan.structure import ScanStructure
from pytensor.tensor import basic, math, special, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.dynamic_subtensor import DynamicIncSubtensor, DynamicSubtensor
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp, Repeat
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.rewriting.runtime_lengths import get_node_indices, is_mask
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.type import DenseTensorType


#: The exact types of the Ops whose lowerings have the same derivative as their pullbacks,
#: at ties too. `Max` is absent: its pullback counts each tied element fully.
MATCHING_OPS = frozenset(
    (
        *(ps.Add, ps.Sub, ps.Mul, ps.TrueDiv, ps.Neg, ps.Reciprocal, ps.Pow, ps.Mod),
        *(ps.Sqr, ps.Sqrt, ps.Exp, ps.Exp2, ps.Expm1),
        *(ps.Log, ps.Log2, ps.Log10, ps.Log1p),
        *(ps.Sin, ps.Cos, ps.Tan, ps.ArcSin, ps.ArcCos, ps.ArcTan, ps.ArcTan2),
        *(ps.Sinh, ps.Cosh, ps.Tanh, ps.ArcSinh, ps.ArcCosh, ps.ArcTanh),
        *(ps.Abs, ps.Sign, ps.Floor, ps.Ceil, ps.Maximum, ps.Minimum),
        *(ps.Switch, ps.Second, ps.Identity, ps.Cast),
        *(Sigmoid, Softplus, Erf, Erfc, GammaLn),
        *(special.Softmax, special.LogSoftmax, special.LogSumExp, special.LogAddExp),
        *(math.Sum, math.Prod, math.Dot),
        *(basic.Alloc, basic.Join, basic.Split, basic.MakeVector, basic.ExtractDiag),
        *(basic.ScalarFromTensor, basic.TensorFromScalar, DimShuffle, Repeat),
        *(Reshape, SpecifyShape, JoinDims, SplitDims),
        *(subtensor.Subtensor, subtensor.IncSubtensor, subtensor.AdvancedSubtensor),
        *(DynamicSubtensor, DynamicIncSubtensor),
        *(IfElse, ViewOp, DeepCopyOp, Assert, CheckAndRaise),
    )
)


def is_float(variable: Variable) -> bool:
    return str(getattr(variable.type, "dtype", "")).startswith("float")


def has_matching_derivative(node: Apply, active: set[Variable]) -> bool:
    """Return whether `jax.vjp` may differentiate `node`, whose `active` inputs have tangents."""
    op = node.op.core_op if isinstance(node.op, Blockwise) else node.op
    op = op.scalar_op if isinstance(op, Elemwise) else op
    if not is_built_in_op(op) or not all(map(_is_real, node.outputs)):
        return False
    if isinstance(node.op, Scan):
        return _has_matching_loop(node, active)
    if not (active.intersection(node.inputs) and any(map(is_float, node.outputs))):
        return not may_have_side_effects(node.op)
    if type(op) in MATCHING_OPS:
        return True
    if isinstance(op, subtensor.AdvancedIncSubtensor) and op is node.op:
        overwrites = op.set_instead_of_inc or op.ignore_duplicates
        return not overwrites or _has_distinct_indices(node)
    if isinstance(op, ps.Clip):
        # The derivatives with respect to the bounds differ where those are out of order.
        return active.isdisjoint(node.inputs[1:])
    if isinstance(op, CumOp):
        return bool(op.mode == "add")
    if isinstance(op, OpFromGraph) and _has_default_pullback(op):
        pairs = zip(op.fgraph.inputs, node.inputs, strict=True)
        return _has_matching_body(op.fgraph, (x for x, y in pairs if y in active))
    return False


def _is_real(variable: Variable) -> bool:
    """Return whether `variable` is dense and not complex. That also excludes random draws."""
    is_dense = isinstance(variable.type, DenseTensorType | ps.ScalarType)
    return is_dense and not variable.type.dtype.startswith("complex")


def _has_distinct_indices(update: Apply) -> bool:
    """Return whether `update` writes no element twice.

    Its pullback gives a gradient to an overwritten value too, and JAX does not.
    """
    indices = [x for x in get_node_indices(update) if not isinstance(x, slice)]
    arrays = [x for x in indices if x.type.ndim and not is_mask(x)]
    is_range = [isinstance(x.owner_op, basic.ARange) for x in arrays]
    return not arrays or (any(is_range) and all(x.type.ndim == 1 for x in arrays))


def _has_default_pullback(op: OpFromGraph) -> bool:
    if (
        op.pullback_overrides is not None
        or type(op).pullback is not OpFromGraph.pullback
    ):
        return False
    pattern = op._connection_pattern
    return pattern in (None, io_connection_pattern(op.inner_inputs, op.inner_outputs))


def is_linearizable(node: Apply) -> bool:
    """Return whether `jax.vjp` may differentiate `node`, given the pullbacks of its Ops."""
    op = node.op
    if not all(map(_is_real, node.outputs)):
        return False
    if not isinstance(op, Scan):
        return not may_have_side_effects(op)
    # Under `jax.vjp`, a growing state costs as much as its upper bound.
    return (
        op.truncate_gradient == -1
        and not op.info.n_mit_mot
        and all(map(_is_real, op.fgraph.inputs))
        and all(map(is_linearizable, op.fgraph.apply_nodes))
        and not find_changing_axes(op, node.inputs)
    )


def _has_matching_loop(node: Apply, active: set[Variable]) -> bool:
    op = node.op
    # Under `jax.vjp`, an early exit costs as much as its upper bound.
    if op.info.as_while or not is_linearizable(node):
        return False
    scan = ScanStructure.from_node(node)
    inputs = [x for state in scan.states for x in state.inner_inputs]
    operands = [*scan.sequences, *scan.non_sequences]
    inputs += [x.inner_input for x in operands if x.outer_input in active]
    return _has_matching_body(op.fgraph, inputs)


def _has_matching_body(body: AbstractFunctionGraph, inputs: Iterable[Variable]) -> bool:
    """Return whether `jax.vjp` may differentiate `body` with respect to `inputs`."""
    active = set(filter(is_float, inputs))
    for node in body.toposort():
        if not has_matching_derivative(node, active):
            return False
        if active.intersection(node.inputs):
            active.update(filter(is_float, node.outputs))
    return all(map(_is_real, body.inputs))
