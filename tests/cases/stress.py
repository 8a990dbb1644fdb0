"""Graphs that stress the analysis, or whose result an unsafe optimization would change."""

import numpy as np

import pytensor.tensor as pt
from pytensor.scan.utils import until
from tests.cases.common import make_int_scalar, make_rng, scan


def build_outer_products_that_cancel():
    """Every iteration adds exactly 0, which must leave the state as it was."""
    C, X, Y = pt.dmatrices("C", "X", "Y")
    square = lambda v: v[:, None] * v
    step = lambda i, C: C[:i, :i].inc(square(X[i, :i]) - square(Y[i, :i]))
    times = 1.7e9 + make_rng().normal(size=(200, 200))
    return (
        [C, X, Y],
        [scan(step, [pt.arange(200)], [C])[-1]],
        [(np.full((200, 200), 3.25), times, times)],
    )


def build_lengths_from_float_division():
    """98 / 49 is exactly 2, but 98 * (1 / 49) is not."""
    x, n = pt.dvector("x"), pt.lscalar("n")
    outputs = [
        x[: (n / 49).astype("int64")],
        pt.arange(pt.ceil(n / 75).astype("int64")),
    ]
    return [x, n], outputs, [(np.arange(12.0), make_int_scalar(k)) for k in (98, 525)]


def build_until_after_a_mask():
    """The length of a cycle in a padded table. A misspeculated mask count must not hang."""
    table = pt.lvector("table")
    successor, zero = table[table >= 0], pt.constant(0, dtype="int64")
    step = lambda i, count: ((successor[i], count + 1), until(pt.eq(successor[i], 0)))
    counts = scan(step, None, [zero, zero], n_steps=10**12)[1]
    return [table], [counts[-1]], [(np.r_[np.roll(np.arange(300), -1), -1, -1],)]


# Without rewrites, the Python linker would store every possible iteration.
build_until_after_a_mask.reference = None


def build_mean_of_forty_joined_vectors():
    xs = [pt.dvector() for _ in range(40)]
    return (
        xs,
        [pt.concatenate(xs).mean()],
        [[make_rng(k).normal(size=2) for k in range(40)]],
    )


def build_sum_of_seventy_counts():
    xs = [pt.dvector() for _ in range(70)]
    return xs, [sum(pt.neq(x, 0).sum() for x in xs)], [[np.arange(3.0)] * 70]


def build_running_offsets():
    x, sizes = pt.dvector("x"), pt.lvector("sizes")
    offset, total = 0, 0
    for k in range(100):
        total, offset = total + x[offset : offset + sizes[k]].max(), offset + sizes[k]
    return (
        [x, sizes],
        [total],
        [(make_rng().normal(size=900), make_rng().integers(1, 9, 100))],
    )


def build_one_element_of_an_iterated_integer_vector():
    h = start = pt.lvector("start")
    for _ in range(30):
        h = pt.switch(pt.eq(h % 2, 0), h // 2, 3 * h + 1)
    return [start], [h, h[26]], [(np.arange(1, 101),)]


def build_long_chain_of_integer_steps():
    h = start = pt.lvector("start")
    for k in range(300):
        h = (h * 31 + k) % 997
    return [start], [h, h[3]], [(np.arange(100),)]


def build_quotients_that_are_rounded():
    """Each divisor has a multiple that its reciprocal misses."""
    n, d, x = pt.lvector("n"), pt.lscalar("d"), pt.fvector("x")
    outputs = [
        *(f(n / 49) for f in (pt.floor, pt.ceil, pt.trunc)),
        pt.floor(n / d),
        pt.round(n / 98),
        (-(n / 49) + 1).astype("int32"),
        (n / 49) % 1,
        (n / 7 / 7 * 3) // 3,
        n / 49 >= 2,
        pt.eq(x.astype("float64") * 49 / 49.0, x),
        pt.eq(n * 1.0 / 49, n // 49),
        pt.floor(x / np.float32(41)),
        pt.arange(n[2] / 49),
        pt.arange(0.0, n[0] * 75.0 / 7, 75.0),
    ]
    multiples = np.arange(1, 200)
    return (
        [n, d, x],
        outputs,
        [(49 * multiples, make_int_scalar(49), (41 * multiples).astype("float32"))],
    )


def build_quotients_across_a_loop():
    n = pt.lvector("n")
    outputs = [
        scan(lambda k: pt.floor(k / 49), [n]),
        scan(lambda q, s: s + pt.floor(q), [n / 49], [pt.zeros(())]),
        pt.floor(scan(lambda k, s: pt.maximum(s, k / 49), [n], [pt.zeros(())])),
    ]
    return [n], outputs, [(49 * np.arange(1, 40),)]


def build_outer_products_over_a_tiny_divisor():
    """Its reciprocal is not finite, but the quotient is."""
    X, s = pt.dmatrix("X"), pt.dvector("s")
    step = lambda i, C: C[:i, :i].inc(X[i, :i, None] * X[i, :i] / s[i])
    total = scan(step, [pt.arange(100)], [pt.zeros((100, 100))])[-1]
    return (
        [X, s],
        [total],
        [(1e100 * make_rng().random((100, 100)), np.full(100, 1e300))],
    )


def build_repeated_squaring():
    h = start = pt.lscalar("start")
    for k in range(80):
        h = h * h + k
    return [start], [pt.arange(7)[h % 7]], [(make_int_scalar(3),)]


def build_two_hundred_chained_slices():
    y, n = pt.dvector("x"), pt.lscalar("n")
    x = y
    for _ in range(200):
        y = y[n:]
    return [x, n], [y.sum()], [(np.arange(500.0), make_int_scalar(2))]


def build_integer_powers_that_overflow():
    inputs = [pt.vector(dtype=dtype) for dtype in ("int64", "uint64", "int32", "int8")]
    rng, calls = make_rng(), []
    for x in inputs:
        maximum = np.iinfo(x.dtype).max
        edge_values = np.array([0, 1, 2, 3, 63, 64, 65, maximum], x.dtype)
        calls.append(np.r_[edge_values, rng.integers(0, maximum, 30, x.dtype)])
    return (
        inputs,
        [x[:, None] ** x for x in inputs] + [(~x[:, None]) ** x for x in inputs],
        [calls],
    )


def build_pseudo_inverse_from_one_triangle():
    a = pt.dmatrix("a")
    return [a], [pt.linalg.pinv(a, hermitian=True)], [(make_rng().normal(size=(4, 4)),)]
