"""JAX functions that cover the table of primitives, with their arguments."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pytensor.link.jax.primitives.multiply_no_nan import _multiply_p


FLOATS = "float32", "float64"
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = [*FLOATS, *INTEGERS, "bool"]

_ANY = "eq ne lt le gt ge max min"
_NUMBERS = "add sub mul div rem neg sign square"
_BITS = "bitwise_and bitwise_or bitwise_xor bitwise_not"
_SHIFTS = "shift_left shift_right_logical shift_right_arithmetic population_count clz"
_EXACT = "abs floor ceil round is_finite sqrt"
_MATH = """
    exp exp2 expm1 log log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
    cbrt erf erfc lgamma log2 one_minus_square rsqrt logistic pow
"""


def make_edge_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOATS:
        magnitudes = [
            0,
            1e-20,
            0.3,
            0.5,
            1,
            1.5,
            2.5,
            3,
            20.25,
            80,
            300,
            3e9,
            1e19,
            np.inf,
        ]
        return np.array([np.nan, *magnitudes, *np.negative(magnitudes)], dtype)
    info = np.iinfo(dtype)
    small = np.array([0, 1, 2, 7, -1, -7, info.bits - 1, info.bits]).astype(dtype)
    return np.append(small, np.array([info.min, info.max, info.max // 2 + 1], dtype))


def make_edge_pairs(dtype):
    return [x.ravel() for x in np.meshgrid(*[make_edge_values(dtype)] * 2)]


def apply_functions(names, x, y):
    functions = [getattr(lax, name) for name in names.split()]
    return [f(*[x, y][: count_operands(f)]) for f in functions]


def count_operands(function):
    function = getattr(function, "__wrapped__", function)
    return min(function.__code__.co_argcount, 1 if function.__name__ == "round" else 2)


def apply_exact_functions(x, y):
    kind = x.dtype.kind
    names = {"f": [_NUMBERS, _EXACT], "b": [_BITS]}.get(
        kind, [_NUMBERS, _BITS, _SHIFTS]
    )
    results = apply_functions(" ".join([_ANY, *names, "abs" * (kind == "i")]), x, y)
    results += [lax.select(x < y, x, y), lax.clamp(y, x, y[::-1])]
    results += [p.bind(x, y) for p in (lax.eq_to_p, lax.lt_to_p, lax.le_to_p)]
    results += [lax.convert_element_type(x, dtype) for dtype in DTYPES]
    if kind != "b":
        results += [x**0, x**5, lax.bitcast_convert_type(x, f"uint{8 * x.itemsize}")]
    if kind == "f":
        results += [x**-3, jnp.round(x), _multiply_p.bind(x, y), x ** jnp.int32(3)]
    if kind in "iu":
        results.append(lax.select_n(x, y, ~y, y + 1))
    return results


def apply_math_functions(x, y):
    # JAX 0.11 and 0.12 differ on digamma(-0.0).
    digamma = lax.digamma(jnp.where(x == 0, 0, x))
    scalars = lax.map(lambda v: apply_functions("exp log tanh logistic", v, v), x)
    return [
        *apply_functions(_MATH, x, y),
        *scalars,
        digamma,
        jax.vjp(lambda x: x * x, x)[1](y),
    ]


def apply_reductions(x, y):
    x = jnp.stack([x, y, y[::-1]], 1)
    names = ["reduce_max", "reduce_min"]
    names += ["reduce_and", "reduce_or", "reduce_xor"] * (x.dtype.kind != "f")
    names += ["reduce_prod"] * (x.dtype.kind in "iu") + ["reduce_sum"] * (
        x.dtype.kind != "b"
    )
    results = [getattr(lax, name)(x[:, :2], (1,)) for name in names]
    results += [getattr(lax, name)(x[:, :0], (1,)) for name in names]
    results += [x.max(), x.argmax(1), x.argmin(1), x.argmax(0)]
    # Long rows take another code path.
    results += [f(jnp.tile(x[:, :2], 9), 1) for f in (jnp.max, jnp.min)]
    if x.dtype.kind != "b":
        functions = lax.cumsum, lax.cumprod, lax.cummax, lax.cummin
        results += [
            f(x[:, :2], 1, reverse) for f in functions for reverse in (False, True)
        ]
    return results


def rearrange_elements(x):
    configs = [(1, 2, 1), (-1, 0, 0), (-2, -1, 2)], [(0, 0, 0), (4, -5, 0), (-4, 5, 0)]
    return [
        *(lax.pad(x, x[0, 0, 1], config) for config in configs),
        *(x.transpose(2, 0, 1).reshape(6, 4), lax.reshape(x, (24,), (1, 2, 0))),
        *(x[::-1, 1:, ::3], lax.slice(x, (1, 0, 1), (2, 3, 4), (1, 2, 2)), x[:, :0]),
        *(
            *jnp.split(x, [1, 1], 1),
            *jnp.unstack(x, axis=2),
            jnp.stack([x, x[::-1]], 2),
        ),
        *(jnp.concatenate([x, x[:, :0], x[:, 1:]], 1), jnp.tile(x[0], (2, 3))),
        jnp.broadcast_to(x[:, :1], (5, 2, 3, 4)),
        lax.broadcasted_iota("float32", (2, 3), 1),
        jnp.where(np.arange(4) % 2 == 0, x, x[1]),
    ]


def index_elements(x, indices):
    """Read and write at `indices`, most of which are out of range."""
    results, pairs = [], jnp.stack([indices, indices[::-1]], 1)
    read = lambda i: lax.dynamic_slice(x, [*i], (2, 1), allow_negative_indices=False)
    write = lambda i: lax.dynamic_update_slice(
        x, -x[:2, :2], [*i], allow_negative_indices=False
    )
    results += [
        f(pairs) for g in (read, write) for f in (partial(lax.map, g), jax.vmap(g))
    ]
    updates = jnp.arange(len(pairs) * 2.0).reshape(-1, 2).astype(x.dtype)
    for mode in ("clip", "fill", "promise_in_bounds"):
        numbers = lax.GatherDimensionNumbers((0,), (1,), (1, 0))
        results.append(lax.gather(x, pairs, numbers, (2, 1), mode=mode))
        numbers = lax.ScatterDimensionNumbers((1,), (0,), (0, 1))
        scatters = lax.scatter_add, lax.scatter_sub, lax.scatter_min, lax.scatter_max
        results += [f(x, pairs, updates, numbers, mode=mode) for f in scatters]
        results.append(lax.scatter_mul(x, pairs, updates % 2 + 1, numbers, mode=mode))
        results.append(lax.scatter(x, pairs, updates * 0, numbers, mode=mode))
    return results


def multiply_arrays(x, y):
    return [
        *(
            x[0] @ y[0].T,
            x[0, 0] @ y[0, 0],
            x[0] @ y[0, 0],
            x[0, :, :0] @ y[0, :, :0].T,
        ),
        *(
            jnp.einsum(s, x, y)
            for s in ("bij,bkj->bik", "bij,cij->bc", "aij,bik->ajbk")
        ),
        jnp.einsum("a,bij->abij", x[0, 0], jnp.tile(y, (2, 1, 1))),
        lax.dot_general(x[0, 0], jnp.tile(y, (2, 1, 1)), (((), ()), ((), ()))),
    ]


def factor_matrices(a, b):
    gram = a @ a.mT + jnp.eye(3, dtype=a.dtype)
    results = [jnp.linalg.cholesky(gram), jnp.linalg.cholesky(gram.at[0, 2, 2].set(-1))]
    results.append(lax.linalg.cholesky(jnp.tril(gram), symmetrize_input=False))
    names = "left_side", "lower", "transpose_a", "unit_diagonal"
    for flags in itertools.product([False, True], repeat=4):
        options = dict(zip(names, flags, strict=True))
        results.append(
            lax.linalg.triangular_solve(gram + a, b if flags[0] else b.mT, **options)
        )
    results += [
        *lax.linalg.lu(b),
        *lax.linalg.lu(b.mT),
        *lax.linalg.lu(a.at[:, :, 0].set(0)),
    ]
    return [*results, jnp.linalg.solve(gram + a, b), jnp.linalg.slogdet(a)[1]]


def factor_nonfinite_matrices(a):
    cases = itertools.product([(0, 0), (1, 1), (2, 0), (0, 2)], [np.nan, np.inf, 0])
    matrices = jnp.stack([(a @ a.T + np.eye(3)).at[index].set(x) for index, x in cases])
    return lax.linalg.cholesky(matrices, symmetrize_input=False)


def swap_carries(x, y):
    def step(carry, row):
        a, b, c = carry
        return (b[::-1], a.at[row % 5].add(c[0]), a), (b.sum(), a[:2])

    return [lax.scan(step, (x, y, x), jnp.arange(7), reverse=r) for r in (False, True)]


def read_after_update(x, y):
    def step(table, k):
        old_row, view = lax.dynamic_slice_in_dim(table, k, 3), table.reshape(10, 10)
        updated = lax.dynamic_update_slice_in_dim(table, old_row[::-1] * 2, k + 1, 0)
        branch = lax.dynamic_update_slice_in_dim(table, old_row, k + 2, 0)
        return updated, (old_row + updated[k], view.sum(0) * updated[k], branch.sum())

    return lax.scan(step, x, jnp.arange(6)), x + y


def update_in_branches(x, y):
    def step(tables, k):
        branches = [
            lambda a, b: (a.at[k].set(b[k + 1]), b),
            lambda a, b: (b, a),
            lambda a, b: (a[::-1], b.at[k].mul(a[k])),
        ]
        return lax.switch(k % 4, branches, *tables), tables[0][k]

    return lax.scan(step, (x, y), jnp.arange(9)), y


def fill_table(x, y):
    def fill_row(i, table):
        fill_cell = lambda j, t: t.at[i, j].set(
            jnp.maximum(t[i - 1, j], t[i, j - 1]) + y[j]
        )
        return lax.fori_loop(1, i + 1, fill_cell, table)

    return lax.fori_loop(1, 10, fill_row, x.reshape(10, 10))


def iterate_batch(x, y):
    def halve_until_small(value, limit):
        is_large = lambda state: abs(state[0]).sum() > abs(limit)
        return lax.while_loop(is_large, lambda s: (s[0] / 2, s[1] + 1), (value, 0))

    empty = lax.scan(lambda c, row: (c + row, c), x[0], y[:0])
    return jax.vmap(halve_until_small)(x.reshape(20, 5), y[:20]), empty


def draw_array(dtype, *shape):
    values = np.random.default_rng(sum(shape)).normal(size=shape)
    return (values if dtype in FLOATS else (values * 50).astype(int)).astype(dtype)


def list_programs():
    """Yield the name, the function and the arguments of each program."""
    for dtype in DTYPES:
        yield f"exact-{dtype}", apply_exact_functions, make_edge_pairs(dtype)
        yield f"reductions-{dtype}", apply_reductions, make_edge_pairs(dtype)
        yield f"layout-{dtype}", rearrange_elements, [draw_array(dtype, 2, 3, 4)]
    for dtype in FLOATS:
        yield f"math-{dtype}", apply_math_functions, make_edge_pairs(dtype)
        matrices = draw_array(dtype, 2, 3, 3), draw_array(dtype, 2, 3, 2)
        yield f"linalg-{dtype}", factor_matrices, matrices
    yield "nonfinite", factor_nonfinite_matrices, [draw_array("float64", 3, 3)]
    for dtype in [*FLOATS, "int8", "uint64"]:
        x = draw_array(dtype, 2, 3, 4)
        yield f"products-{dtype}", multiply_arrays, [x, x[::-1, ::-1]]
    for dtype in INTEGERS:
        indices = np.append(make_edge_values(dtype), np.array([1, 0, 2, 3], dtype))
        yield (
            f"indexing-{dtype}",
            index_elements,
            [draw_array("float64", 9, 8), indices],
        )
    loops = (
        swap_carries,
        read_after_update,
        update_in_branches,
        fill_table,
        iterate_batch,
    )
    for function in loops:
        yield function.__name__, function, [*draw_array("float64", 2, 100)]


PROGRAMS = {
    name: (function, arguments) for name, function, arguments in list_programs()
}
