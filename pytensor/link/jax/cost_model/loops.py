"""Thresholds of the single-loop transformations that are the same on every device."""

# Segmentation and blocking

#: `jax.grad` adds a loop of twice the size, so a body's nodes count this many times.
GRADIENT_NODE_FACTOR = 3
#: Segments start at multiples of this, since XLA's kernels are fastest on whole vectors.
SEGMENT_ALIGNMENT = 16
#: The largest ratio of a length's mean capacity over the segments to its full capacity.
MAX_SEGMENT_CAPACITY_SHARE = 3 / 4
#: The largest ratio of a length's mean capacity over the segments to its mean value.
MAX_SEGMENT_PADDING_RATIO = 2
#: A region is extracted only if it is at most this many times its largest single access.
MAX_REGION_SPARSITY = 2
#: Blocking needs at least one element in this many of a region to be read-only.
MAX_REGION_TO_READ_ONLY_RATIO = 3

# Vectorization

#: The smallest ratio of an inner loop's mean trip count to its capacity that counts as full.
MIN_ACTIVE_SHARE = 1 / 4
#: The tile count of a state must be within this factor of the trip count.
MAX_TILE_COUNT_RATIO = 2
#: Where scatters are serial, an iteration's largest array must be this many times its scatter.
MIN_WORK_PER_SCATTERED_ELEMENT = 8
#: A batch may always be this many times the tiled state or the matrix that it shares.
MAX_BATCH_TO_OPERAND_RATIO = 2

# Size classes

#: Each size class has this many times the capacity of the previous one.
CLASS_RATIO = 4
#: The full capacity is at least this many times that of the last class below it.
MIN_TOP_CLASS_RATIO = 2
#: Batches whose work is quadratic in the length get finer classes, if at most this many.
MAX_FINE_CLASS_COUNT = 4
#: A switch repays compiling only above this multiple of the smallest class's capacity.
MIN_SWITCHED_CAPACITY_RATIO = 8

# Resizing

#: Resizing needs at least this ratio of the largest capacity to the smallest.
MIN_RESIZING_RATIO = 2
#: The largest ratio of the largest capacity to the smallest.
MAX_RESIZING_RATIO = 256
#: Moving the states in and out of a loop takes as long to compile as this many nodes.
RESIZING_NODE_COUNT = 32
#: Above 1, capacities lie closest together at the top, where most time is spent.
RESIZING_SPACING_EXPONENT = 1.5

# Hoisting and materialization

#: A shorter padded vector does not repay a kernel of its own.
MIN_MATERIALIZED_PAD_SIZE = 1 << 8
#: A smaller slice of a state does not repay a kernel of its own.
MIN_MATERIALIZED_SLICE_SIZE = 16
#: A slice is materialized only if the iteration's largest result is this many times its size.
MIN_MATERIALIZED_SLICE_REUSE = 64
#: A smaller array is copied as fast as a read of it is materialized before an update.
MIN_ORDERED_ARRAY_SIZE = 1 << 9

# Sequential loops

#: Under `jax.grad`, residuals are saved if the carry is at least this many times the largest.
MIN_CARRY_TO_RESIDUAL_RATIO = 2
#: The iterations that still run after a capacity overflow, to measure the required capacity.
MAX_LOOK_AHEAD = 1 << 16
#: Under `jax.grad`, the most iterations or subgroups in a group that is skipped as a whole.
MAX_GROUP_SIZE = 12

# Speculated capacities

#: A state that still grows after this many traces is assumed to grow in every iteration.
MAX_FIXPOINT_ROUNDS = 3
#: A run that overflows requests this many times the capacity that it had.
OVERFLOW_GROWTH_FACTOR = 4
#: Trip counts are speculated in multiples of this, so that the first suits most loops.
TRIP_COUNT_GRANULARITY = 8
#: Stacked outputs with fewer elements than this have capacity for every iteration.
MIN_SPECULATED_STACK_SIZE = 1 << 16
