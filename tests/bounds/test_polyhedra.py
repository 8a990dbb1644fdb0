import itertools
import random

from pytensor.bounds import Interval, Symbol
from pytensor.bounds.expr import combine_linear
from pytensor.bounds.polyhedra import (
    compute_lower_bound,
    is_feasible,
    is_implied,
    project_constraints,
    substitute_atoms,
)


SYMBOLS = [Symbol(name, Interval(-99, 99)) for name in "xyz"]
X, Y, Z = (symbol.as_expr() for symbol in SYMBOLS)
CUBE = [bound for v in (X, Y, Z) for bound in (v + 3, 3 - v)]


def test_elimination_keeps_every_integer_solution():
    rng, refuted_count = random.Random(0), 0

    def draw_affine():
        return combine_linear(
            [(rng.randint(-2, 2), v) for v in (X, Y, Z)]
        ) + rng.randint(-3, 3)

    for _ in range(150):
        system, value = (
            [*CUBE, *(draw_affine() for _ in range(rng.randint(1, 5)))],
            draw_affine(),
        )
        system += [-system[-1]] * (rng.random() < 0.3)
        grid = (
            dict(zip(SYMBOLS, p)) for p in itertools.product(range(-3, 4), repeat=3)
        )
        points = [p for p in grid if all(substitute_atoms(c, p) >= 0 for c in system)]
        refuted_count += not is_feasible(system)
        if points:
            assert compute_lower_bound(system, value) <= min(
                substitute_atoms(value, p) for p in points
            )
            rows = project_constraints(system, SYMBOLS[:2])
            assert all(substitute_atoms(row, p) >= 0 for row in rows for p in points)
    assert refuted_count > 10


def test_elimination_is_exact_on_triangle():
    triangle = [X, Y - X - 1, 9 - Y]
    assert (compute_lower_bound(triangle, Y), -compute_lower_bound(triangle, -X)) == (
        1,
        8,
    )
    assert is_implied(triangle, 8 - X) and not is_implied(triangle, 7 - X)
    assert not is_feasible([X + X - 1, 1 - X - X])
