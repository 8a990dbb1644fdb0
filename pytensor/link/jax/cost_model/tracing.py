"""Thresholds on padding, and on the analysis that is done while tracing."""

#: The smallest bucketed capacity.
MIN_CAPACITY = 8
#: Below this length, another size class costs more to compile than its padding to run.
MIN_MATRIX_SIDE = 16
#: `MIN_MATRIX_SIDE` applies to lists whose items differ along at most this many axes.
MAX_MATRIX_AXES = 2
#: The most elements of a tensor for which one expression each is tracked.
MAX_SYMBOLIC_VALUES = 16
#: The most operations in an `IndexFunction` or a `LazyElemwise`, counted as a tree.
MAX_LAZY_OPS = 48
#: The most elements of a float constant that are scanned for its value range.
MAX_SCANNED_ELEMENTS = 1 << 20
#: A shorter expression is evaluated again, as it may be simpler than the graph's.
MIN_REUSED_HEIGHT = 8
#: A length or an index is tracked back through this many Ops, sums and copies aside.
MAX_TRACKED_DEPTH = 48
