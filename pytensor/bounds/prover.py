"""The entry point for integer reasoning under assumptions.

An `IntegerProver` never adds a guard. Its answers are conservative: a condition that it does
not prove may still hold. It has three back ends:

- `polyhedra` eliminates variables from the affine constraints, and ignores ranges.
- `ranges` bounds an expression from the ranges of its atoms, and ignores constraints.
- `narrowing` propagates ranges through non-linear conditions to refute them.
"""

from collections.abc import Iterable, Sequence

from pytensor.bounds import narrowing, polyhedra, ranges
from pytensor.bounds.expr import Atom, Call, Expr, Size, combine_linear
from pytensor.bounds.interval import Interval


class NotAffineError(Exception):
    """The constraints do not reduce the non-linear `atom` to an affine expression."""

    def __init__(self, atom: Call):
        super().__init__(atom)
        self.atom = atom

    def __str__(self) -> str:
        return f"{self.atom} is not affine"


class IntegerProver:
    """Decides properties that hold at every integer solution of `constraints`.

    Parameters
    ----------
    constraints
        Affine expressions, each assumed to be ``>= 0``. Only `compute_range` also assumes
        the ranges of their atoms.
    """

    def __init__(self, constraints: Iterable[Size] = ()):
        self.constraints = tuple(constraints)

    def add_constraints(self, *constraints: Size) -> "IntegerProver":
        """Return a new prover that also assumes each of `constraints` to be ``>= 0``."""
        return IntegerProver((*self.constraints, *constraints))

    def is_feasible(self) -> bool:
        """Return False only if the constraints have no integer solution."""
        return polyhedra.is_feasible(self.constraints)

    def is_nonnegative(self, *expressions: Size) -> bool:
        """Return whether the constraints imply that each of `expressions` is ``>= 0``."""
        return polyhedra.is_implied(self.constraints, *expressions)

    def is_equal(self, a: Size, b: Size) -> bool:
        """Return whether the constraints imply ``a == b``."""
        return self.is_nonnegative(*polyhedra.make_equality(a, b))

    def compute_lower_bound(self, expression: Size) -> float:
        """Return a lower bound of `expression`.

        It is ``-inf`` if `expression` is unbounded below, and ``+inf`` if the constraints
        are infeasible. A constant is its own bound in either case.
        """
        return polyhedra.compute_lower_bound(self.constraints, expression)

    def compute_upper_bound(self, expression: Size) -> float:
        """Return an upper bound of `expression`. See `compute_lower_bound`."""
        return -self.compute_lower_bound(-expression)

    def compute_range(self, expression: Size) -> Interval:
        """Return the range of `expression`, narrowed by the constraints where they bound it."""
        interval = ranges.compute_range(expression)
        low = max(interval.low, self.compute_lower_bound(expression))
        high = min(interval.high, self.compute_upper_bound(expression))
        # Without a solution, any interval is correct.
        return Interval(int(low), int(high)) if low <= high else interval

    def simplify_to_affine(self, expression: Size) -> Size:
        """Return `expression` with each non-linear call replaced by its proven result.

        Raises
        ------
        NotAffineError
            If the constraints do not decide a minimum, maximum, comparison or select, do
            not exclude an overflow, or `expression` has another non-linear operator.
        """
        if isinstance(expression, int):
            return expression
        terms = [
            (coefficient, self._simplify_atom(atom))
            for atom, coefficient in expression.terms.items()
        ]
        return combine_linear(terms) + expression.constant

    def _simplify_atom(self, atom: Atom) -> Size:
        if not isinstance(atom, Call):
            return Expr({atom: 1}, 0)
        first = self.simplify_to_affine(atom.args[0])
        if atom.operator == "select" and isinstance(first, int):
            return self.simplify_to_affine(atom.args[1 if first else 2])
        for conditions, result in self._list_cases(atom, first):
            if self.is_nonnegative(*conditions):
                return result
        raise NotAffineError(atom)

    def _list_cases(self, call: Call, first: Size) -> list[tuple[list[Size], Size]]:
        """Return the ``(constraints, result)`` pairs under which `call` is affine.

        `first` is the affine form of the first argument of `call`.
        """
        match call.operator, call.args:
            case "wrap", (_, int(low), int(bits)):
                return [([first - low, low + (1 << bits) - 1 - first], first)]
        second = self.simplify_to_affine(call.args[-1])
        difference = second - first
        match call.operator:
            case "min":
                return [([difference], first), ([-difference], second)]
            case "max":
                return [([difference], second), ([-difference], first)]
            case "less":
                return [([difference - 1], 1), ([-difference], 0)]
            case "equal":
                return [
                    ([difference - 1], 0),
                    ([-difference - 1], 0),
                    ([difference, -difference], 1),
                ]
        return []

    @staticmethod
    def is_contradictory(conditions: Sequence[Size]) -> bool:
        """Return whether the truth values `conditions` are proven never to all be true.

        This uses the ranges of the atoms and accepts non-linear expressions. It assumes that
        no signed integer of 32 bits or more overflows.
        """
        return narrowing.is_contradictory(conditions)
