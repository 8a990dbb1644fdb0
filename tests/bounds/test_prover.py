import itertools
import math
import random

import numpy as np
import pytest

from pytensor import bounds
from pytensor.bounds import Interval, Symbol, evaluate_expr
from pytensor.bounds.algebra import match_call
from pytensor.bounds.prover import IntegerProver, NotAffineError


SYMBOLS = [Symbol(name, Interval(-999, 999)) for name in "ij"]
i, j = (symbol.as_expr() for symbol in SYMBOLS)
#: 0 <= i < j <= 9
TRIANGLE = IntegerProver([i, j - i - 1, 9 - j])


def test_prover_proves_only_implied_conditions():
    assert TRIANGLE.is_nonnegative(8 - i, j - 1)
    assert not TRIANGLE.is_nonnegative(8 - i, j - 2)
    assert not TRIANGLE.is_equal(j, i + 1)
    assert TRIANGLE.add_constraints(i + 1 - j).is_equal(j, i + 1)


def test_add_constraints_leaves_original_prover_unchanged():
    assert not TRIANGLE.add_constraints(i - j).is_feasible()
    assert TRIANGLE.is_feasible()


def test_bounds_are_infinite_if_unbounded_or_infeasible():
    assert (TRIANGLE.compute_lower_bound(j), TRIANGLE.compute_upper_bound(i)) == (1, 8)
    assert IntegerProver([i]).compute_upper_bound(i) == math.inf
    assert IntegerProver([i, -1 - i]).compute_lower_bound(j) == math.inf


def test_compute_range_combines_constraints_and_symbol_ranges():
    assert IntegerProver([i - 3]).compute_range(i) == Interval(3, 999)
    assert TRIANGLE.compute_range(j - i) == Interval(1, 9)
    assert IntegerProver([i, -1 - i]).compute_range(j) == Interval(-999, 999)


@pytest.mark.parametrize(
    "expression, expected",
    [
        (bounds.minimum(i, j) + 1, i + 1),
        (bounds.maximum(i, j), j),
        (bounds.less(i, j), 1),
        (bounds.equal(i, j), 0),
        (bounds.wrap(j - i, "int8"), j - i),
        # The unselected branch need not be affine.
        (bounds.select(bounds.less(j, i), bounds.multiply(i, j), j), j),
    ],
)
def test_simplify_to_affine_resolves_decided_calls(expression, expected):
    assert TRIANGLE.simplify_to_affine(expression) == expected


@pytest.mark.parametrize(
    "call", [bounds.minimum(i, 5), bounds.multiply(i, j), bounds.wrap(i + 125, "int8")]
)
def test_simplify_to_affine_names_undecided_call(call):
    with pytest.raises(NotAffineError, match="is not affine") as error:
        TRIANGLE.simplify_to_affine(bounds.maximum(call, j) + 1)
    assert error.value.atom is match_call(call)


def test_simplify_to_affine_preserves_values_of_random_expressions():
    rng, simplified_count = random.Random(0), 0
    operators = [bounds.minimum, bounds.maximum, bounds.less, bounds.equal]
    operators += [lambda a, b: a - b, lambda a, b: bounds.select(a, b, i)]
    points = [dict(zip(SYMBOLS, p)) for p in itertools.combinations(range(10), 2)]

    def draw_expr(depth):
        if depth:
            return rng.choice(operators)(draw_expr(depth - 1), draw_expr(depth - 1))
        return rng.choice([i, j, 0]) + rng.randint(-2, 2)

    for _ in range(200):
        expression = draw_expr(2)
        try:
            affine = TRIANGLE.simplify_to_affine(expression)
        except NotAffineError:
            continue
        simplified_count += affine != expression
        for point in points:
            expected = evaluate_expr(expression, point.get)
            assert evaluate_expr(affine, point.get) == expected
    assert simplified_count > 10


def test_is_contradictory_narrows_through_nonlinear_calls():
    is_small = bounds.less(bounds.maximum(i, j), 3)
    assert IntegerProver.is_contradictory([is_small, bounds.less(2, i)])
    assert not IntegerProver.is_contradictory([is_small, bounds.less(1, i)])


def test_is_contradictory_implies_no_solution():
    rng, contradiction_count = np.random.default_rng(0), 0
    symbols = [Symbol(name, Interval(-6, 6)) for name in "ab"]
    operators = [bounds.minimum, bounds.maximum, bounds.multiply, bounds.floor_divide]
    operators += [
        lambda a, b: a - b,
        lambda a, b: bounds.select(bounds.less(a, 1), a, b),
    ]

    def draw_expr(depth):
        if depth:
            return rng.choice(operators)(
                draw_expr(depth - 1), draw_expr(rng.integers(depth))
            )
        k = int(rng.integers(-3, 4))
        return symbols[k % 2].as_expr() + k if rng.random() < 0.7 else k

    for _ in range(300):
        comparisons = rng.choice([bounds.less, bounds.equal, bounds.less_equal], 3)
        conditions = [
            comparison(draw_expr(2), draw_expr(1)) for comparison in comparisons
        ]
        if IntegerProver.is_contradictory(conditions):
            contradiction_count += 1
            for point in itertools.product(range(-6, 7), repeat=2):
                read = dict(zip(symbols, point, strict=True)).get
                assert not all(evaluate_expr(c, read) for c in conditions)
    assert contradiction_count > 50
