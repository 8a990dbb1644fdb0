"""Thresholds of constant folding, reductions, sparse products and host callbacks."""

#: The maximum size of a folded integer or boolean array, which becomes a program constant.
MAX_FOLDED_INTEGERS = 1 << 20
#: The maximum size of a folded floating-point array.
MAX_FOLDED_FLOATS = 64
#: The maximum number of branches, one for each shape, of an Op that runs at its exact shape.
MAX_SHAPE_BRANCHES = 64

#: Up to this size, XLA's CPU sum adds sequential runs of 32, and float64 takes no longer.
MAX_SMALL_SUM = 4095
#: The longest sum of products that XLA may contract: up to 3 times faster, but less accurate.
MAX_CONTRACTED_SUM = 1 << 15
#: XLA's sum of more floats than this runs on several threads.
MAX_SINGLE_THREAD_SUM = 1 << 16
#: The number of chunks into which a split reduction divides the last axis.
SPLIT_FACTOR = 8
#: The minimum length of the last axis for a split reduction.
MIN_SPLIT_LENGTH = 64
#: The minimum operand size for a split reduction.
MIN_SPLIT_SIZE = 256

#: The number of terms of a sparse product that a CPU widens and adds at once, in its cache.
SPARSE_CHUNK_SIZE = 1 << 14
#: The maximum dense size of a host Op's sparse output in a program that cannot rerun.
MAX_SPARSE_OUTPUT_SIZE = 1 << 24

#: Arrays up to this size share one buffer in a host callback.
MAX_PACKED_BYTES = 1 << 14
#: The total size of the host Op results that one call keeps in memory for a rerun.
MAX_RECORDED_BYTES = 1 << 26
#: The estimated size of one recorded result without its array data.
RECORD_OVERHEAD_BYTES = 1 << 9
#: The number of host exceptions kept until a caller retrieves them.
MAX_STORED_EXCEPTIONS = 1 << 10
