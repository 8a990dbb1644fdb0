import itertools
import operator
import random

import numpy as np
import pytest

from pytensor import bounds as b
from pytensor.bounds import Interval, Symbol


DTYPES = ["int8", "uint8", "int16", "int32", "uint32", "int64"]
OPERATORS = [
    (operator.add, np.add),
    (operator.sub, np.subtract),
    (b.multiply, np.multiply),
    (b.floor_divide, np.floor_divide),
    (b.modulo, np.mod),
    (b.minimum, np.minimum),
    (b.maximum, np.maximum),
    (b.less, np.less),
    (b.equal, np.equal),
    (lambda x, y: b.select(b.less(x, y), x, 7), lambda x, y: np.where(x < y, x, 7)),
]
POINT_COUNT = 40


def make_symbol(low, high, **kwargs):
    return Symbol("s", Interval(low, high), **kwargs).as_expr()


def draw_leaf(rng, env):
    dtype = rng.choice(DTYPES)
    limits = Interval.from_dtype(dtype)
    if rng.random() < 0.3:
        value = rng.choice([0, 1, 2, 3, 100, limits.low, limits.high])
        return value, np.full(POINT_COUNT, value, dtype)
    if rng.random() < 0.5:
        limits = Interval(max(limits.low, rng.randint(-9, 3)), rng.randint(4, 120))
    leaf = Symbol("s", limits, is_counter=limits.size < 30)
    edge_values = [
        v for v in (limits.low, limits.high, -3, -1, 0, 1, 2, 5) if v in limits
    ]
    env[leaf] = [
        rng.choice(
            [*edge_values, limits.high - 1, rng.randint(limits.low, limits.high)]
        )
        for _ in range(POINT_COUNT)
    ]
    return leaf.as_expr(), np.array(env[leaf], dtype)


def draw_expressions(seed):
    """Return pairs of an expression and its NumPy values, and the values of the symbols."""
    rng, env = random.Random(seed), {}
    pool = [draw_leaf(rng, env) for _ in range(4)]
    for _ in range(8):
        (x, x_values), (y, y_values) = rng.choice(pool), rng.choice(pool)
        symbolic, numeric = rng.choice(OPERATORS)
        dtype = np.result_type(x_values, y_values)
        with np.errstate(all="ignore"):
            values = numeric(x_values, y_values).astype(dtype)
        pool.append((b.wrap(symbolic(x, y), dtype), values))
    return pool, env


def evaluate_at_points(expr, env):
    return [b.evaluate_expr(expr, lambda s, k=k: env[s][k]) for k in range(POINT_COUNT)]


def test_compute_range_contains_numpy_values():
    for seed in range(300):
        pool, env = draw_expressions(seed)
        for expr, values in pool:
            assert evaluate_at_points(expr, env) == values.tolist(), seed
            assert all(v in b.compute_range(expr) for v in values.tolist()), seed
            with np.errstate(all="ignore"):
                on_arrays = b.evaluate_expr(
                    expr,
                    lambda s, env=env: np.array(env[s], "int64"),
                    b.get_array_operators(np, np.dtype("int64")),
                )
            assert (on_arrays == values).all(), seed


def test_normalize_slice_matches_python():
    for seed in range(200):
        pool, env = draw_expressions(seed)
        rng = random.Random(seed)
        size = rng.choice([0, 1, 5, 300])
        parts = [rng.choice([*pool, (None, None)]) for _ in range(3)]
        if seed % 2 and parts[0][0] is not None:
            start, values = parts[0]
            parts[1:] = (b.wrap(start + 3, values.dtype), values + 3), (None, None)
        span = b.normalize_slice(size, *(expr for expr, _ in parts))
        for k, (start, step, length) in enumerate(
            zip(*(evaluate_at_points(part, env) for part in span))
        ):
            bounds = [None if v is None else int(v[k]) for _, v in parts]
            if bounds[2] != 0:
                indices = [start + step * j for j in range(length)]
                assert indices == list(range(size)[slice(*bounds)]), seed
                assert length in b.compute_range(span.length), seed


@pytest.mark.parametrize("name", ["__mul__", "__floordiv__", "__mod__"])
def test_interval_operators_contain_all_results(name):
    intervals = [
        Interval(*pair)
        for pair in itertools.combinations_with_replacement(range(-4, 5), 2)
    ]
    for x, y in itertools.product(intervals, repeat=2):
        result = getattr(x, name)(y)
        for i, j in itertools.product(*(range(v.low, v.high + 1) for v in (x, y))):
            assert (getattr(i, name)(j) if j else 0) in result


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_minibatch_length_is_bounded_by_batch_size(dtype):
    i = Symbol("i", Interval.from_dtype(dtype)).as_expr()
    for batch, max_length in [(128, 128), (make_symbol(1, 50), 50)]:
        start = b.wrap(b.multiply(i, batch), dtype)
        stop = b.wrap(b.multiply(b.wrap(i + 1, dtype), batch), dtype)
        length = b.normalize_slice(60_000, start, stop, None).length
        assert b.compute_range(length) == Interval(0, max_length)


def test_slice_at_counter_has_constant_length():
    t = make_symbol(3, 11, is_counter=True)
    assert b.normalize_slice(12, t - 3, t, None) == (t - 3, 1, 3)
    assert b.normalize_slice(33, b.modulo(t, 3), None, 3).length == 11


def test_constant_table_bounds_slice_length():
    offsets = Symbol("offsets", Interval(0, 12), table=np.array([0, 3, 3, 8, 12]))
    g = make_symbol(0, 3, is_counter=True)
    span = b.normalize_slice(12, b.lookup(offsets, g), b.lookup(offsets, g + 1), None)
    assert b.compute_range(span.length) == Interval(0, 5)
