"""Thresholds of the reverse pass of a loop."""

#: A smaller array has its whole cotangent updated, which XLA fuses into one kernel.
MIN_THREADED_SIZE = 1 << 6
#: The transposes of larger static slices fuse into one pass over the array.
MIN_STATIC_SLICE_RATIO = 4
#: A loop whose residuals are estimated to exceed this many bytes is checkpointed.
MAX_RESIDUAL_BYTES = 1 << 28
#: The most levels of nested chunks. Each level computes the loop once more.
MAX_CHECKPOINT_LEVELS = 2
#: Checkpointing must divide the memory by at least this.
MIN_CHECKPOINT_GAIN = 2
#: A chunk size may differ from the best by this factor, to leave no remainder to compile.
MAX_CHUNK_SIZE_DEVIATION = 1.5
#: An undo log must be this many times smaller than the reads that it replaces.
MIN_UNDO_GAIN = 8
#: Fewer bytes of reads are faster to save than to recompute from an undo log.
MIN_UNDONE_BYTES = 1 << 20
