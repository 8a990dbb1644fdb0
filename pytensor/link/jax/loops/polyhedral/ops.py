"""Ops that occur only in the graph emitted for a schedule."""

from collections.abc import Sequence
from itertools import compress

import jax.numpy as jnp
from jax import lax

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.link.jax.arrays import Array
from pytensor.link.jax.core.broadcasting import unify_axes
from pytensor.link.jax.core.padded import Padded, StaticSliceView, resize_array
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.speculation import Site
from pytensor.link.jax.cost_model.polyhedral import (
    MIN_TRANSPOSE_COLUMNS,
    MIN_WIDENED_OPERAND_FRACTION,
)
from pytensor.link.jax.lowering.finite_speculation import speculate_finite
from pytensor.scan.op import Scan
from pytensor.tensor.type import TensorType


class ScheduledScan(Scan):
    """A loop of a schedule, which is not scheduled again."""

    is_internal = True


class TracedOp(Op):
    """An Op that has only a rule. By default its result has the type of its first input."""

    is_internal = True

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [inputs[0].type()])

    def perform(self, *args: object) -> None:
        raise NotImplementedError(f"{self} has only a JAX lowering")


class Contract(TracedOp):
    """`numpy.einsum` of two operands. `labels` numbers their axes, and then the result's."""

    __props__ = ("labels",)

    def __init__(self, *labels: tuple[int, ...]):
        self.labels = labels

    def make_node(self, *operands: Variable) -> Apply:
        result = TensorType(operands[0].type.dtype, (None,) * len(self.labels[-1]))
        return Apply(self, operands, [result()])


@rule(Contract, always=True)
def lower_contract(scope: Scope, node: Apply, x: Padded, y: Padded) -> Padded:
    """Contract `x` and `y`, with zeros in the padding of the summed axes."""
    x_labels, y_labels, out_labels = node.op.labels
    operands, lengths, capacities = [(x, x_labels), (y, y_labels)], {}, {}
    shapes = f"the shapes {x.lengths} and {y.lengths}"
    for label in sorted({*x_labels, *y_labels}):
        axes = [(z, labels.index(label)) for z, labels in operands if label in labels]
        error = ValueError(f"Contract: label {label} has different lengths in {shapes}")
        lengths[label], capacities[label] = unify_axes(scope, axes, error)

    starts = dict.fromkeys(out_labels, 0)

    def fill_operand(z: Padded, labels: tuple[int, ...]) -> Array:
        shape = tuple(capacities[label] for label in labels)
        is_free = [(k in x_labels) != (k in y_labels) and k in starts for k in labels]
        if z.capacities == shape and (view := _find_wider_source(scope, z, is_free)):
            source, source_starts = view
            starts.update(compress(zip(labels, source_starts), is_free))
            return source
        data = resize_array(z.data, shape)
        # In a gradient, the output axes are contracted too.
        kept = () if scope.target.may_differentiate else out_labels
        axes = [k for k, label in enumerate(labels) if label not in kept]
        return scope.fill(Padded(data, tuple(lengths[k] for k in labels)), 0, axes)

    left, right = fill_operand(x, x_labels), fill_operand(y, y_labels)
    rows, columns = ([k for k in ks if k in out_labels] for _, ks in operands)
    is_transposed = len(x_labels) == 2 and columns and [x_labels[1]] == rows != columns
    if is_transposed and scope.target.costs.is_cpu and left is not right:
        if capacities[columns[0]] >= MIN_TRANSPOSE_COLUMNS:
            # A CPU's product is fastest if its first operand is row-major.
            left, x_labels = lax.optimization_barrier(left.T), x_labels[::-1]
    # By default a GPU rounds the operands of a matrix product, unlike the original sums.
    data = jnp.einsum(left, x_labels, right, y_labels, out_labels, precision="highest")
    data = data[tuple(slice(starts[k], starts[k] + capacities[k]) for k in out_labels)]
    return Padded(data, tuple(lengths[label] for label in out_labels))


def _find_wider_source(
    scope: Scope, x: Padded, is_free: Sequence[bool]
) -> StaticSliceView | None:
    """Return the array that `x` was sliced from, if it is barely longer, and only where `is_free`.

    XLA would copy the slice for a product, but fuses a slice of the product's result.
    """
    view = x.view
    # In a gradient, the other elements of the source would be contracted too.
    if not isinstance(view, StaticSliceView) or scope.target.may_differentiate:
        return None
    source, _ = view
    axes = zip(x.capacities, source.shape, is_free, strict=True)
    if x.padded_axes or any(n != size and not free for n, size, free in axes):
        return None
    return view if x.data.size >= MIN_WIDENED_OPERAND_FRACTION * source.size else None


class ExpectFinite(TracedOp):
    """The identity. The speculation at `site` fails if an element is not finite."""

    __props__ = ("site",)

    def __init__(self, site: Site):
        self.site = site


@rule(ExpectFinite, always=True)
def lower_expect_finite(scope: Scope, node: Apply, x: Padded) -> Padded:
    speculate_finite(scope, node.op.site, scope.fill(x, 0))
    return x
