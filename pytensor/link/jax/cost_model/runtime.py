"""The thresholds of the runtime, which are the same on every device."""

# Transfers and donation

#: A NumPy argument up to this size is copied. For a larger one, waiting for the run is cheaper.
MAX_COPIED_BYTES = 1 << 14
#: A program that allocates at most this cannot run out of memory unless Python itself would.
MAX_INFALLIBLE_BYTES = 1 << 24
#: Below this size, copying an updated array is faster than launching a second program.
MIN_COMMITTED_BYTES = 1 << 18
#: A writer waits for readers about as long as a copy of their values takes at this rate.
COPIED_BYTES_PER_SECOND = 1e9
#: A slower padded program gets no fast path, since the dispatcher may have a tighter one.
MAX_PADDED_FAST_PATH_SECONDS = 2e-5

# Capacities

#: A length with at most this bound is padded to it, which is cheaper than speculation.
MAX_PADDED_BOUND = 128
#: A speculated capacity may start at a bound or an estimate up to this, to avoid an overflow.
MAX_INITIAL_CAPACITY = 1024
#: In a slow program it starts small instead, if that is at least this many times as fast.
MIN_SMALL_START_GAIN = 1.25
#: A length that follows a dynamic axis is padded to its bound, if that is within this factor.
MAX_BOUND_RATIO = 2
#: The run time of a large list or sparse matrix follows its capacity, so that is rounded to
#: this fraction of a power of two.
CAPACITY_SUBDIVISIONS = 8
#: A sparse matrix with up to this many stored elements gets a power of two as its capacity.
MAX_COARSE_SPARSE_ELEMENTS = 1 << 12
#: The finest granularity of a list's capacity, in elements.
MIN_LIST_GRANULARITY = 1 << 16

# Recompilation

#: This many combinations of input shapes get exact programs before any axis becomes dynamic.
INITIAL_EXACT_SHAPES = 2
#: The time to compile any program, and the additional time for each of its equations.
COMPILE_SECONDS, EQUATION_SECONDS = 0.04, 0.0005
#: The time that padding, passing lengths and trimming add to a call.
PADDING_SECONDS = 1e-5
#: The fraction of a padded program's work that its masks take.
MASK_FRACTION = 0.25
#: The weight of a call whose lengths equal those of the previous call, and so are likely to recur.
REPEAT_WEIGHT = 8
#: Lengths that occur in this many consecutive calls get an exact program.
MAX_PADDED_REPEATS = 512
#: A failed speculation repeats a call, so a capacity is tightened at most once in this many.
MIN_CALLS_BEFORE_RECOMPILE = 32
#: A padding's overhead is counted anew once its program is this many times as expensive.
MAX_COST_DRIFT = 2

# Caches

#: The limit on the total `CompiledProgram.footprint` of a function's programs.
MAX_CACHE_BYTES = 1 << 29
#: Overestimates of the memory of a compiled program on a CPU, and of each of its equations.
PROGRAM_BYTES, EQUATION_BYTES = 1 << 21, 1 << 14
#: A constant is held in the module's text, in XLA's form of that, and in the executable.
CONSTANT_COPIES = 3
#: A signature without programs is evicted once this many newer ones exist.
MAX_EMPTY_CACHES = 8
#: The number of shapes that keep their exact program. The oldest are evicted first.
MAX_EXACT_SHAPES = 256
#: A `RecompilationPolicy` clears its counters once it has this many.
MAX_OVERHEAD_COUNTERS = 1024
#: The sizes of the caches of abstract values, of meshes and of JAX's settings.
MAX_CACHED_AVALS, MAX_CACHED_MESHES, MAX_CACHED_SETTINGS = 4096, 64, 256
