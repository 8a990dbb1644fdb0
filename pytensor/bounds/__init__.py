"""Symbolic integer expressions and their value ranges, for run-time lengths.

An expression denotes a mathematical integer, and `wrap` models fixed-width overflow. A constant
is a plain `int`, so static sizes pass through every function unchanged. To reason under
assumptions, use `prover.IntegerProver`.
"""

from pytensor.bounds.algebra import (
    all_of,
    any_of,
    clip,
    equal,
    floor_divide,
    less,
    less_equal,
    lookup,
    maximum,
    minimum,
    modulo,
    multiply,
    product,
    select,
    unwrap,
    wrap,
)
from pytensor.bounds.evaluation import evaluate_expr, get_array_operators
from pytensor.bounds.expr import (
    Expr,
    Size,
    Symbol,
    get_scope_depth,
    get_symbols,
    is_host_computable,
)
from pytensor.bounds.interval import Interval
from pytensor.bounds.ranges import compute_range, is_enumerable
from pytensor.bounds.slices import Span, normalize_slice, range_length


__all__ = [
    "Expr",
    "Interval",
    "Size",
    "Span",
    "Symbol",
    "all_of",
    "any_of",
    "clip",
    "compute_range",
    "equal",
    "evaluate_expr",
    "floor_divide",
    "get_array_operators",
    "get_scope_depth",
    "get_symbols",
    "is_enumerable",
    "is_host_computable",
    "less",
    "less_equal",
    "lookup",
    "maximum",
    "minimum",
    "modulo",
    "multiply",
    "normalize_slice",
    "product",
    "range_length",
    "select",
    "unwrap",
    "wrap",
]
