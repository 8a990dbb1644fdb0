"""The thresholds that choose between XLA's loop and a loop kernel."""

from dataclasses import dataclass


#: Costs in a kernel, where an arithmetic instruction costs 1.
MEMORY_ACCESS_COST = 0.5
DIVISION_COST = 8
MATH_CALL_COST = 40
#: The math library is this much slower for these, which XLA composes from vectorized functions.
MATH_CALL_FACTORS = dict.fromkeys(("asinh", "acosh", "atanh", "sinh", "cosh"), 3)
#: A floating-point maximum or minimum, which must propagate NaN.
EXTREMUM_COST = 5
#: The cost per element of a multiply-add in vector registers.
VECTOR_ELEMENT_COST = 0.4

#: On a CPU, an innermost loop of this length with consecutive accesses is this much faster.
MIN_VECTORIZED_LENGTH, VECTORIZATION_GAIN = 16, 3

#: A CPU computes `exp` and `log` of at least this many elements in vectors, of this width.
MIN_VECTOR_MATH_SIZE, VECTOR_MATH_WIDTH = 3, 8
#: A product whose rows have at most this many elements keeps each in vector registers.
MAX_VECTOR_WIDTH = 32
#: A larger carry is updated in the buffer of its output, and a smaller one on the stack.
MAX_REGISTER_CARRY_SIZE = 64
#: A longer chain of elementwise operations is stored, which bounds the emitter's recursion.
MAX_FUSION_DEPTH = 12
#: One warp in each block spreads a few instances over many multiprocessors.
CUDA_BLOCK_SIZE = 32
#: A kernel that runs this many instances in turn must gain this many times more. Its
#: iterations wait for each other's results, while XLA overlaps those of different instances.
MIN_WIDE_BATCH_SIZE, WIDE_BATCH_MARGIN = 16, 4
#: The iterations assumed of a while loop that has no lower limit.
MAX_ASSUMED_TRIP_COUNT = 1000


@dataclass(frozen=True)
class KernelCosts:
    """The estimates for one platform. Times are in seconds."""

    #: In XLA's loop: the least time of an iteration.
    iteration_time: float
    #: In XLA's loop: the time to launch a fusion, a product and a library call.
    launch_time: float
    product_time: float
    library_call_time: float
    #: In XLA's loop: the time of a fusion that is inlined, and not launched.
    inlined_fusion_time: float
    #: In XLA's loop: the time of an arithmetic instruction, and the elements that it processes.
    vector_time: float
    vector_width: int
    #: In XLA's loop: the added time for each index of a gather, which a CPU does not vectorize.
    gather_index_time: float
    #: XLA compiles a loop whose body accesses no more bytes as one function.
    max_inlined_bytes: int
    #: In a kernel: the time of an arithmetic instruction.
    instruction_time: float
    #: The number of instances of a kernel that run at once.
    thread_count: int
    #: The arrays of an instance beyond this total are in a buffer that XLA allocates.
    max_stack_bytes: int
    #: The time that a kernel must save in each run, to repay compiling it.
    min_saved_time: float
    #: A loop of fewer iterations, with those of its inner loops, is not considered.
    min_iteration_count: int = 32
    #: The estimated speedup that a kernel must reach.
    min_speedup: float = 1.25
    #: A larger body would take too long to compile.
    max_node_count: int = 1500
    #: CUDA limits the parameters of a kernel to 4 KiB.
    max_buffer_count: int = 500
    #: The most memory for the temporaries of all instances.
    max_scratch_bytes: int = 1 << 28


CPU = KernelCosts(
    iteration_time=30e-9,
    launch_time=20e-9,
    product_time=100e-9,
    library_call_time=250e-9,
    inlined_fusion_time=2.5e-9,
    vector_time=0.2e-9,
    vector_width=4,
    gather_index_time=1.4e-9,
    max_inlined_bytes=1024,
    instruction_time=0.15e-9,
    thread_count=1,
    max_stack_bytes=1 << 15,
    min_saved_time=20e-6,
)

# Estimated from the cost of a launch, and not measured.
CUDA = KernelCosts(
    iteration_time=7e-6,
    launch_time=1.5e-6,
    product_time=2e-6,
    library_call_time=5e-6,
    inlined_fusion_time=0,
    vector_time=4e-9,
    vector_width=1 << 13,
    gather_index_time=0,
    max_inlined_bytes=0,
    instruction_time=4e-9,
    thread_count=1 << 13,
    # The driver reserves the stack for every thread that the GPU can hold.
    max_stack_bytes=1 << 10,
    min_saved_time=100e-6,
)

#: The costs of each platform that has kernels.
PLATFORM_COSTS = {"cpu": CPU, "cuda": CUDA}
