"""Let a constant slice overrun an updated array in JAX mode."""

from pytensor.graph.basic import Apply, Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.rewriting.jax_mode import is_jax_mode
from pytensor.tensor.subtensor import indices_from_subtensor


def may_overrun(fgraph: FunctionGraph, node: Apply) -> bool:
    """Return whether, in JAX mode, a constant slice of `node` may stop beyond its array.

    A rewrite that assumes that ``x[i].set(y)[:12]`` has 12 elements is then wrong.
    """
    if not is_jax_mode(fgraph):
        return False
    x, *bounds = node.inputs
    indices = indices_from_subtensor(bounds, node.op.idx_list)
    return any(
        isinstance(index, slice)
        and isinstance(index.stop, Constant)
        and (size is None or index.stop.data > size)
        for index, size in zip(indices, x.type.shape, strict=False)
    )
