"""Thresholds of the lowering rules and of indexing. Sizes are counted in elements."""

#: In a loop, a slice whose capacity is this fraction of its axis takes the whole axis.
MIN_WIDENED_FRACTION = 0.75

#: The smallest gather that amortizes a kernel for its flattened indices.
MIN_FLATTENED_GATHER_SIZE = 1 << 12
#: Indices are flattened only if each of them selects at least this many elements.
MIN_ELEMENTS_PER_INDEX = 4

#: A deferred increment is a scatter if its capacity is below this fraction of its region.
MIN_DENSE_INCREMENT_FRACTION = 0.5

#: A stencil that updates this fraction of its array is a select over the whole array.
MIN_STENCIL_FRACTION = 0.6
#: The smallest array for which that select is faster than an in-place update.
MIN_STENCIL_SIZE = 1024
#: The same for the length of its rows.
MIN_STENCIL_ROW_LENGTH = 48

#: A slice is summed without a copy only if it is at least this fraction of its array.
MIN_WINDOW_SUM_FRACTION = 0.5
#: The shortest axis that is summed in tiles; below it, the partial tiles dominate.
MIN_TILED_SUM_LENGTH = 256

#: A block is multiplied unmasked if it is at most this many times the contracted capacity.
MAX_BLOCK_DEPTH_RATIO = 2
#: A block is multiplied unmasked if it is at least this many times the other operand.
MIN_BLOCK_SIZE_RATIO = 8
#: The multiplier of `Costs.min_unmasked_operand` for a product outside any loop.
UNMASKED_OUTSIDE_LOOP_FACTOR = 16
#: The shortest inner product for which a split reduction is faster than XLA's own.
MIN_SPLIT_DOT_LENGTH = 1 << 12

#: The largest constant `Alloc`: enough for sizes or repeats; more is cheaper to broadcast.
MAX_CONSTANT_ALLOC_SIZE = 1024

#: The largest kernel for which one convolution with channels beats an FFT for each channel.
MAX_DIRECT_CONVOLUTION_TAPS = 256
