"""NumPy's indexing on padded values."""

from pytensor.link.jax.lowering.indexing.axes import (
    ArrayIndex,
    AxisIndex,
    ScalarIndex,
    SliceIndex,
    make_axis_index,
    resolve_indices,
    resolve_slice,
)
from pytensor.link.jax.lowering.indexing.masks import count_true, find_nonzero
from pytensor.link.jax.lowering.indexing.read import read_axis, read_subtensor
from pytensor.link.jax.lowering.indexing.write import write_subtensor
