"""Lowering for the symbolic shapes of `jax.export`, to which rules do not apply."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.jax.arrays import PyTree, get_jax_dtype
from pytensor.link.jax.dispatch.basic import jax_funcify


def has_symbolic_shape(arguments: Sequence[PyTree]) -> bool:
    """Return whether `arguments` have a symbolic dimension. Rules need `int` capacities."""
    return any(
        jax.export.is_symbolic_dim(n)
        for leaf in jax.tree.leaves(arguments)
        for n in (leaf, *getattr(leaf, "shape", ()))
    )


def funcify_at_declared_precision(
    op: Op, node: Apply, **options: Any
) -> Callable[..., PyTree]:
    """Return the `jax_funcify` lowering, which promotes operands if its result is too narrow.

    JAX promotes less than NumPy: ``exp`` of int32 is float32, and not float64.
    """
    lowering = jax_funcify(op, node=node, **options)
    declared = np.dtype(getattr(node.outputs[0].type, "dtype", object))
    if declared.kind not in "fc":
        return lowering

    def run_lowering(*operands: PyTree) -> PyTree:
        results, dtype = lowering(*operands), get_jax_dtype(declared)
        if np.can_cast(dtype, jax.numpy.result_type(jax.tree.leaves(results)[0])):
            return results
        return lowering(
            *(x.astype(dtype) if isinstance(x, jax.Array) else x for x in operands)
        )

    return run_lowering
