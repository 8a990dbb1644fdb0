"""Fuse a batch of convolutions with its sum over channels, in JAX mode."""

from collections.abc import Sequence
from typing import Any

from pytensor.compile.builders import FinalizedOpFromGraph
from pytensor.compile.mode import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, dfs_rewriter, node_rewriter
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum
from pytensor.tensor.signal.conv import Convolve1d, Convolve2d


class SummedConvolution(FinalizedOpFromGraph):
    """The `Sum` over some batch axes of a `Blockwise` convolution, which is its inner graph."""

    is_internal = True

    @property
    def summed_axes(self) -> Sequence[int]:
        return self.inner_outputs[0].owner.op.axis

    @property
    def core_op(self) -> Any:
        return self.inner_outputs[0].owner.inputs[0].owner.op.core_op


def _is_convolution(x: Variable) -> bool:
    core_op = x.owner_op.core_op if isinstance(x.owner_op, Blockwise) else None
    is_direct = isinstance(core_op, Convolve2d) and core_op.method != "fft"
    return is_direct or isinstance(core_op, Convolve1d)


@node_rewriter([Sum])
def local_fuse_summed_convolution(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """``convolve(x, kernel).sum(channel_axes) -> SummedConvolution(x, kernel)``

    The terms may be transposed before the sum, which may also cover other axes.
    """
    [operand], [output] = node.inputs, node.outputs
    is_transposed = isinstance(operand.owner_op, DimShuffle)
    terms = operand.owner.inputs[0] if is_transposed else operand
    if not _is_convolution(terms) or terms.type.dtype not in ("float32", "float64"):
        return None
    is_shared = any(len(fgraph.clients[x]) > 1 for x in (operand, terms))
    if is_shared or output.type.dtype != terms.type.dtype:
        return None
    order = operand.owner.op.new_order if is_transposed else range(terms.type.ndim)
    reduced = range(len(order)) if node.op.axis is None else node.op.axis
    batch_axes = range(terms.owner.op.batch_ndim(terms.owner))
    axes = sorted(order[k] for k in reduced if order[k] in batch_axes)
    if not axes:
        return None

    inputs = [x.type() for x in terms.owner.inputs]
    fused = SummedConvolution(inputs, [terms.owner.op(*inputs).sum(axes)])
    total = copy_stack_trace(terms, fused(*terms.owner.inputs))
    # Each summed axis returns with length 1, so the original Ops apply unchanged.
    kept = iter(range(total.type.ndim))
    total = total.dimshuffle(
        ["x" if k in axes else next(kept) for k in range(terms.type.ndim)]
    )
    total = node.op(operand.owner.op(total) if is_transposed else total)
    return [copy_stack_trace(output, total)]


# Before `Blockwise` is wrapped for JAX, at position 100.
optdb.register(
    "jax_fuse_summed_convolution",
    dfs_rewriter(local_fuse_summed_convolution, ignore_newtrees=True),
    "jax",
    position=99,
)
