"""Thresholds for lengths that are often far below their bounds."""

# Unrolling

#: A length that doubles in each of more iterations would fit no device.
MAX_UNROLLED_TRIP_COUNT = 40
#: The most nodes in all the copies of an unrolled body.
MAX_UNROLLED_NODE_COUNT = 1 << 12
#: A loop with less work at full capacity does not repay compiling each iteration.
MIN_UNROLLED_WORK = 1 << 15
#: The iterations that are traced to find a geometric length.
PROBED_ITERATION_COUNT = 3
#: A length is geometric if consecutive iterations change it by at least this factor.
MIN_GEOMETRIC_RATIO = 1.5

# Size classes of a length that the body computes

#: Each class has at least this many times the capacity of the previous one.
MIN_CLASS_RATIO = 2
#: The capacity of a class is a multiple of this.
CLASS_ALIGNMENT = 8
#: The work that takes as long as the switch in an iteration.
SWITCH_WORK = 1 << 12
#: The smallest class must divide the work of an iteration by at least this.
MIN_SWITCH_GAIN = 2

# Speculated capacities

#: When one capacity of a loop overflows, each that is filled to more than this grows too.
MIN_FULL_SHARE = 1 / 2

# Compaction

#: On a CPU, a mask is packed into words if it has at least this many elements, and this many
#: times the capacity of its indices.
MIN_PACKED_MASK_SIZE, MIN_PACKED_MASK_SPARSITY = 1 << 9, 4
