"""The back end of `IntegerProver` for affine constraints, each ``expression >= 0``.

Fourier-Motzkin elimination can keep points that only rational solutions reach. An infeasible
system may therefore be reported as feasible, but never the reverse. The ranges of the atoms
are ignored.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from math import gcd
from operator import neg
from typing import Any

from pytensor.bounds.expr import Atom, Expr, Size, combine_linear, get_term_atoms


#: Further constraints are dropped, which only enlarges the solution set.
MAX_ROWS = 300

type Coefficients = tuple[int, ...]
type Row = tuple[Coefficients, int]
#: The tightest (smallest) constant of the constraints with each tuple of coefficients.
type Rows = dict[Coefficients, int]


def substitute_atoms(value: Size, replacements: Mapping[Any, Size]) -> Size:
    """Return `value` with `replacements` applied to the atoms of its top-level terms."""
    if isinstance(value, int) or replacements.keys().isdisjoint(value.terms):
        return value
    terms = [(c, replacements.get(a, Expr({a: 1}, 0))) for a, c in value.terms.items()]
    return combine_linear([*terms, (1, value.constant)])


def get_coefficient(value: Size, atom: Atom) -> int:
    return value.terms.get(atom, 0) if isinstance(value, Expr) else 0


def make_equality(a: Size, b: Size) -> tuple[Size, Size]:
    """Return the two constraints that state ``a == b``."""
    return a - b, b - a


def is_feasible(constraints: Sequence[Size]) -> bool:
    """Return False only if `constraints` have no integer solution."""
    return project_constraints(constraints, ()) is not None


def is_implied(constraints: Sequence[Size], *conclusions: Size) -> bool:
    """Return whether `constraints` prove that each of `conclusions` is ``>= 0``."""
    return not any(
        is_feasible([*constraints, -1 - c])
        for c in conclusions
        if not (isinstance(c, int) and c >= 0) and c not in constraints
    )


def compute_lower_bound(constraints: Sequence[Size], expression: Size) -> float:
    """Return a lower bound of `expression` subject to `constraints`.

    Return ``-inf`` if it is unbounded below, and ``+inf`` if `constraints` are infeasible. A
    constant is its own bound in either case.
    """
    if isinstance(expression, int):
        return expression
    result = Atom()
    rows = project_constraints(
        [*constraints, Expr({result: 1}, 0) - expression], [result]
    )
    if rows is None:
        return float("inf")
    return max((-row.constant for row in rows), default=-float("inf"))


def project_constraints(
    constraints: Sequence[Size], kept_atoms: Container[Atom]
) -> list[Expr] | None:
    """Project `constraints` onto `kept_atoms`. Return None if they are infeasible."""
    atoms = list(dict.fromkeys(get_term_atoms(*constraints)))
    rows = _normalize_rows(
        (
            tuple([get_coefficient(row, atom) for atom in atoms]),
            row if isinstance(row, int) else row.constant,
        )
        for row in constraints
    )
    remaining = [k for k, atom in enumerate(atoms) if atom not in kept_atoms]
    while remaining and rows:
        column, pivot = _choose_column(rows, remaining)
        remaining.remove(column)
        rows = _normalize_rows(_eliminate_column(rows, column, pivot))
    if rows is None:
        return None
    return [
        Expr(
            {atom: c for atom, c in zip(atoms, coefficients, strict=True) if c},
            constant,
        )
        for coefficients, constant in rows.items()
    ]


def _normalize_rows(raw_rows: Iterable[Row]) -> Rows | None:
    """Divide each row by its GCD and merge duplicates. Return None for a false row."""
    rows: Rows = {}
    for coefficients, constant in raw_rows:
        divisor = gcd(*coefficients)
        if divisor == 0:
            if constant < 0:
                return None
            continue
        if divisor > 1:
            coefficients = tuple([c // divisor for c in coefficients])
            constant //= divisor
        if coefficients in rows or len(rows) < MAX_ROWS:
            rows[coefficients] = min(constant, rows.get(coefficients, constant))
    return rows


def _choose_column(
    rows: Rows, remaining: Sequence[int]
) -> tuple[int, Coefficients | None]:
    """Return the next column to eliminate, and an equality that defines it, if any."""
    for coefficients, constant in rows.items():
        if rows.get(tuple(map(neg, coefficients))) == -constant:
            for column in remaining:
                if coefficients[column] == 1:
                    return column, coefficients
    columns = list(zip(*rows, strict=True))

    def count_new_rows(k: int) -> int:
        return sum(c > 0 for c in columns[k]) * sum(c < 0 for c in columns[k])

    return min(remaining, key=count_new_rows), None


def _eliminate_column(
    rows: Rows, column: int, pivot: Coefficients | None
) -> Iterable[Row]:
    """Yield rows without `column`, by substituting `pivot` or by pairing opposite bounds."""

    def combine_rows(p: int, a: Coefficients, q: int, b: Coefficients) -> Row:
        coefficients = tuple([p * x + q * y for x, y in zip(a, b, strict=True)])
        return coefficients, p * rows[a] + q * rows[b]

    yield from (row for row in rows.items() if not row[0][column])
    if pivot is not None:
        yield from (combine_rows(1, a, -a[column], pivot) for a in rows if a[column])
        return
    upper_bounds = [b for b in rows if b[column] < 0]
    for a in (a for a in rows if a[column] > 0):
        yield from (combine_rows(-b[column], a, a[column], b) for b in upper_bounds)
