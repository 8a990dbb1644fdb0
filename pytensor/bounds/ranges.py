"""The back end of `IntegerProver` that bounds an expression from its symbols' ranges.

It uses interval arithmetic, case splits and enumeration. The constructors of `algebra` call it
directly, since they simplify without assumptions.
"""

from itertools import islice
from math import prod

import numpy as np

from pytensor.bounds.evaluation import evaluate_expr, get_array_operators
from pytensor.bounds.expr import (
    Call,
    Expr,
    Size,
    Symbol,
    combine_linear,
    compute_termwise_range,
    get_counters,
    walk_atoms,
)
from pytensor.bounds.interval import INT64, Interval


MAX_CASE_SPLITS = 4
MAX_ENUMERATED_CASES = 1 << 18
#: The maximum number of atoms to evaluate by enumeration. It is lower for many cases.
MAX_ENUMERATED_ATOMS = 256


def compute_range(value: Size) -> Interval:
    """Return an interval that contains every possible value of `value`."""
    if isinstance(value, int):
        return Interval(value, value)
    if value.range is None:
        interval = compute_termwise_range(value)
        if _find_split_call(value) is not None:
            interval = Interval(
                -_compute_upper_bound(-value, MAX_CASE_SPLITS),
                _compute_upper_bound(value, MAX_CASE_SPLITS),
            )
        if _is_cheap_to_enumerate(value) and interval.is_within(INT64):
            values = enumerate_values(value)
            interval = Interval(int(values.min()), int(values.max()))
        value.range = interval
    return value.range


def _count_cases(*values: Size) -> float:
    counters = get_counters(*values)
    return np.inf if counters is None else prod(c.range.size for c in counters)


def is_enumerable(*values: Size) -> bool:
    """Return whether `values` depend only on constant tables and few counter values."""
    return _count_cases(*values) <= MAX_ENUMERATED_CASES


def _is_cheap_to_enumerate(value: Expr) -> bool:
    is_affine = all(isinstance(atom, Symbol) for atom in value.terms)
    if is_affine or not is_enumerable(value):
        return False
    max_atoms = int(
        min(MAX_ENUMERATED_ATOMS, 64 * MAX_ENUMERATED_CASES // _count_cases(value))
    )
    is_shallow = all(atom.height <= max_atoms for atom in value.terms)
    return is_shallow and not list(islice(walk_atoms(value), max_atoms, max_atoms + 1))


def enumerate_values(value: Size) -> np.ndarray:
    """Evaluate the enumerable `value`, with one axis for each of its counters."""
    counters = sorted(get_counters(value) or (), key=hash)
    grids = np.ix_(*(np.arange(c.range.low, c.range.high + 1) for c in counters))
    counter_grids = dict(zip(counters, grids, strict=True))
    with np.errstate(over="ignore"):
        return np.asarray(
            evaluate_expr(
                value,
                lambda symbol: counter_grids.get(symbol, symbol.table),
                get_array_operators(np, np.dtype("int64")),
            )
        )


def _find_split_call(value: Expr) -> Call | None:
    """Return the term of `value` on which a case split could tighten its range."""
    calls = [
        atom
        for atom in value.terms
        if isinstance(atom, Call) and atom.operator in ("min", "max", "select")
    ]
    is_useful = calls and len(value.terms) > 1
    return max(calls, key=lambda atom: atom.height) if is_useful else None


def _compute_upper_bound(value: Size, max_splits: int) -> int:
    """Bound `value` above, with case splits that bound ``min(a, b) - a`` by 0."""
    if isinstance(value, int):
        return value
    bound = compute_termwise_range(value).high
    if not max_splits or (call := _find_split_call(value)) is None:
        return bound

    coefficient = value.terms[call]
    rest = value - Expr({call: coefficient}, 0)
    case_bounds = [
        _compute_upper_bound(
            combine_linear([(1, rest), (coefficient, arg)]), max_splits - 1
        )
        for arg in call.args[-2:]
    ]
    is_below_both = call.operator == ("min" if coefficient > 0 else "max")
    return min(bound, min(case_bounds) if is_below_both else max(case_bounds))
