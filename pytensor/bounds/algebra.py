"""Constructors of non-linear expressions, which simplify eagerly. Booleans are 0 and 1."""

from collections.abc import Iterable
from functools import reduce

import numpy as np
from numpy.typing import DTypeLike

from pytensor.bounds.evaluation import INT_OPERATORS
from pytensor.bounds.expr import (
    MAX_TERMS,
    Atom,
    Call,
    Expr,
    Size,
    Symbol,
    combine_linear,
    get_sort_key,
)
from pytensor.bounds.interval import Interval
from pytensor.bounds.ranges import compute_range


BOOLEAN_RANGE = Interval(0, 1)

#: `multiply` does not expand a product of a higher degree.
MAX_DEGREE = 4
#: `unwrap` does not descend further into nested calls.
MAX_UNWRAPPED_DEPTH = 4
#: `wrap` keeps the inner `wrap` calls if the value would exceed this range without them.
MAX_UNWRAPPED_RANGE = Interval(-1 << 512, 1 << 512)


def _make_call(operator: str, args: Iterable[Size], value_range: Interval) -> Size:
    """Return the interned call of `operator` on `args`, or its value if it is constant."""
    args = tuple(args)
    if all(isinstance(arg, int) for arg in args):
        return int(INT_OPERATORS[operator](*args))
    call = Call.interned.get((operator, args))
    if call is None:
        call = Call(operator, args, value_range)
        call.range = compute_range(call.as_expr())
    return call.as_expr()


def minimum(a: Size, b: Size) -> Size:
    difference = compute_range(a - b)
    if difference.high <= 0 or difference.low >= 0:
        return a if difference.high <= 0 else b
    return _make_call(
        "min",
        sorted((a, b), key=get_sort_key),
        compute_range(a).minimum(compute_range(b)),
    )


def maximum(a: Size, b: Size) -> Size:
    difference = compute_range(a - b)
    if difference.high <= 0 or difference.low >= 0:
        return b if difference.high <= 0 else a
    return _make_call(
        "max",
        sorted((a, b), key=get_sort_key),
        compute_range(a).maximum(compute_range(b)),
    )


def clip(value: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(value, low), high)


def less(a: Size, b: Size) -> Size:
    difference = compute_range(a - b)
    if difference.high < 0 or difference.low >= 0:
        return int(difference.high < 0)
    return _make_call("less", (a, b), BOOLEAN_RANGE)


def less_equal(a: Size, b: Size) -> Size:
    return 1 - less(b, a)


def equal(a: Size, b: Size) -> Size:
    difference = compute_range(a - b)
    if difference.size == 1 or 0 not in difference:
        return int(0 in difference)
    return _make_call("equal", sorted((a, b), key=get_sort_key), BOOLEAN_RANGE)


def all_of(*conditions: Size) -> Size:
    """Return the conjunction of the Boolean `conditions`."""
    return reduce(minimum, [1, *conditions])


def any_of(*conditions: Size) -> Size:
    """Return the disjunction of the Boolean `conditions`."""
    return reduce(maximum, [0, *conditions])


def select(condition: Size, a: Size, b: Size) -> Size:
    """Return `a` where `condition` is not zero, else `b`."""
    if a == b or 0 not in compute_range(condition):
        return a
    if compute_range(condition).size == 1:
        return b
    match match_call(condition, "less"):
        # Upstream's rewrites express a minimum or a maximum as a switch.
        case Call(args=args) if args == (a, b):
            return minimum(a, b)
        case Call(args=args) if args == (b, a):
            return maximum(a, b)
    return _make_call("select", (condition, a, b), compute_range(a) | compute_range(b))


def match_call(value: Size, operator: str | None = None) -> Call | None:
    """Return the call if `value` is exactly one call, of `operator` if that is given."""
    if isinstance(value, Expr) and not value.constant and len(value.terms) == 1:
        [(atom, coefficient)] = value.terms.items()
        if (
            coefficient == 1
            and isinstance(atom, Call)
            and operator in (None, atom.operator)
        ):
            return atom
    return None


def multiply(a: Size, b: Size) -> Size:
    """Return ``a * b``, expanded so that ``(i + 1) * b - i * b`` simplifies to ``b``."""
    if isinstance(a, int):
        return combine_linear([(a, b)])
    if isinstance(b, int):
        return combine_linear([(b, a)])
    if (
        len(a.terms) * len(b.terms) > MAX_TERMS
        or _get_degree(a) + _get_degree(b) > MAX_DEGREE
    ):
        return _make_call(
            "product",
            sorted((a, b), key=get_sort_key),
            compute_range(a) * compute_range(b),
        )
    cross_terms = [
        (coefficient * other_coefficient, _multiply_atoms(atom, other))
        for atom, coefficient in a.terms.items()
        for other, other_coefficient in b.terms.items()
    ]
    return combine_linear([*cross_terms, (a.constant, b), (b.constant, a - a.constant)])


def _get_degree(value: Expr) -> int:
    return max(
        len(atom.args) if isinstance(atom, Call) and atom.operator == "product" else 1
        for atom in value.terms
    )


def _multiply_atoms(a: Atom, b: Atom) -> Size:
    """Return the monomial ``a * b``, with nested products flattened."""
    factors: list[Size] = []
    for factor in (a.as_expr(), b.as_expr()):
        nested = match_call(factor, "product")
        factors += nested.args if nested else [factor]
    return _make_call("product", sorted(factors, key=get_sort_key), a.range * b.range)


def product(factors: Iterable[Size]) -> Size:
    return reduce(multiply, [1, *factors])


def floor_divide(a: Size, b: Size) -> Size:
    """Return ``a // b``, which is 0 where `b` is 0."""
    if isinstance(a, Expr) and isinstance(b, int) and b > 0:
        # (b * q + r) // b == q + r // b, if b divides every term of q.
        if all(coefficient % b == 0 for coefficient in a.terms.values()):
            terms = {atom: coefficient // b for atom, coefficient in a.terms.items()}
            return Expr(terms, a.constant // b)
    return _make_call("floor_divide", (a, b), compute_range(a) // compute_range(b))


def modulo(a: Size, b: Size) -> Size:
    """Return ``a % b``, which is 0 where `b` is 0."""
    if compute_range(a).low >= 0 and less(a, b) == 1:
        return a
    return _make_call("modulo", (a, b), compute_range(a) % compute_range(b))


def lookup(table: Symbol, index: Size) -> Size:
    """Return ``table[index]``, with `index` clipped to the non-empty `table`."""
    if table.table is not None and isinstance(index, int):
        return int(INT_OPERATORS["lookup"](table.table, index))
    return _make_call("lookup", (Expr({table: 1}, 0), index), table.range)


def wrap(value: Size, dtype: DTypeLike) -> Size:
    """Return `value` after wraparound to the integer `dtype`."""
    limits, bits = Interval.from_dtype(np.dtype(dtype)), 8 * np.dtype(dtype).itemsize
    if compute_range(value).is_within(limits):
        return value
    unwrapped = unwrap(value, bits)
    if compute_range(unwrapped).is_within(limits):
        return unwrapped
    value = (
        unwrapped if compute_range(unwrapped).is_within(MAX_UNWRAPPED_RANGE) else value
    )
    return _make_call("wrap", (value, limits.low, bits), limits)


def unwrap(value: Size, bits: int, depth: int = MAX_UNWRAPPED_DEPTH) -> Size:
    """Return `value` without the `wrap` calls that have no effect modulo ``2**bits``."""
    if isinstance(value, int) or not depth:
        return value

    def unwrap_atom(atom: Atom) -> Size:
        match atom:
            case Call(operator="wrap", args=(inner, _, int(width))) if width >= bits:
                return unwrap(inner, bits, depth - 1)
            case Call(operator="product", args=factors):
                return product(unwrap(factor, bits, depth - 1) for factor in factors)
        return atom.as_expr()

    terms = [
        (coefficient, unwrap_atom(atom)) for atom, coefficient in value.terms.items()
    ]
    return combine_linear(terms) + value.constant
