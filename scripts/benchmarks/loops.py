"""Loops over blocks, strides, lists, bands, prefixes and ragged groups."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import pytensor
import pytensor.tensor as pt
from benchmarks.harness import (
    Benchmark,
    Tensor,
    TimedCall,
    bind_jitted_function,
    make_positive_definite,
    scan,
)
from pytensor.compile import SharedVariable
from pytensor.typed_list import TypedListType


CHOLESKY_SIZE = 1024


def make_cholesky_scan(A: Tensor) -> Tensor:
    def factor_column(j: Tensor, L: Tensor, A: Tensor) -> Tensor:
        v = A[j:, j] - L[j:, :j] @ L[j, :j]
        return L[j:, j].set(v / pt.sqrt(v[0]))

    return scan(factor_column, pt.arange(A.shape[0]), pt.zeros_like(A), A)[-1]


def compute_masked_cholesky(A: Array) -> Array:
    n = len(A)

    def factor_column(j: Array, L: Array) -> Array:
        v = A[:, j] - L @ jnp.where(jnp.arange(n) < j, L[j], 0)
        return L.at[:, j].set(jnp.where(jnp.arange(n) >= j, v / jnp.sqrt(v[j]), 0))

    return lax.fori_loop(0, n, factor_column, jnp.zeros_like(A))


def build_cholesky(mode: str, scale: float) -> Benchmark:
    """Column by column, on blocks that change shape at every iteration."""
    spd = make_positive_definite(int(CHOLESKY_SIZE * scale))
    out = make_cholesky_scan(pytensor.shared(spd))
    return Benchmark(
        pytensor.function([], out, mode=mode),
        {"masked loop": bind_jitted_function(compute_masked_cholesky, spd)},
        {"jnp.linalg.cholesky": bind_jitted_function(jnp.linalg.cholesky, spd)},
    )


def build_leading_cholesky(mode: str, scale: float) -> Benchmark:
    """The same for a leading block, whose size is an integer argument."""
    size, n = int(CHOLESKY_SIZE * scale / 2) - 12, pt.lscalar("n")
    spd = make_positive_definite(size + 100)

    def factor_column(j: Tensor, L: Tensor, A: Tensor) -> Tensor:
        v = A[j:n, j] - L[j:n, :j] @ L[j, :j]
        return L[j:n, j].set(v / pt.sqrt(v[0]))

    out = scan(factor_column, pt.arange(n), pt.zeros((n, n)), pytensor.shared(spd))[-1]
    return Benchmark(
        partial(pytensor.function([n], out, mode=mode), size),
        {
            "masked loop": bind_jitted_function(
                compute_masked_cholesky, spd[:size, :size]
            )
        },
    )


def build_interleave(mode: str, scale: float) -> Benchmark:
    """Q[:, i::k, j::k] += S[z] for the k*k offsets of a kernel."""
    k, side = 15, int(32 * scale)
    tiles, shape = (
        np.random.default_rng(4).normal(size=(k * k, 8, side, side)),
        (8, side * k, side * k),
    )

    def add_tile(z: Tensor, Q: Tensor, S: Tensor) -> Tensor:
        return Q[:, z % k :: k, z // k :: k].inc(S[z])

    out = scan(add_tile, pt.arange(k * k), pt.zeros(shape), pytensor.shared(tiles))[-1]

    def run_unrolled_loop(S: Array) -> Array:
        Q = jnp.zeros(shape)
        for z in range(k * k):
            Q = Q.at[:, z % k :: k, z // k :: k].add(S[z])
        return Q

    def run_scatter_loop(S: Array) -> Array:
        offsets = k * jnp.arange(side)

        def scatter_tile(z: Array, Q: Array) -> Array:
            return Q.at[:, (z % k + offsets)[:, None], z // k + offsets].add(S[z])

        return lax.fori_loop(0, k * k, scatter_tile, jnp.zeros(shape))

    def run_transpose(S: Array) -> Array:
        return S.reshape(k, k, 8, side, side).transpose(2, 3, 1, 4, 0).reshape(shape)

    baselines = {
        "unrolled": bind_jitted_function(run_unrolled_loop, tiles),
        "scatter loop": bind_jitted_function(run_scatter_loop, tiles),
    }
    return Benchmark(
        pytensor.function([], out, mode=mode),
        baselines,
        {"transpose": bind_jitted_function(run_transpose, tiles)},
    )


def make_ragged_matrices(n: int) -> list[np.ndarray]:
    """Return `n` matrices whose product is a number of moderate size."""
    rng = np.random.default_rng(5)
    dims = np.r_[
        1,
        rng.choice(
            [4, 8, 16, 32, 64, 256], n - 1, p=[0.25, 0.25, 0.2, 0.15, 0.1, 0.05]
        ),
        1,
    ]
    return [
        np.linalg.qr(rng.normal(size=(max(s),) * 2))[0][: s[0], : s[1]]
        * (max(s) / s[1]) ** 0.5
        for s in pairwise(dims)
    ]


def build_chain(mode: str, scale: float) -> Benchmark:
    """A vector times a long list of differently shaped matrices."""
    matrices = make_ragged_matrices(n := int(1000 * scale))
    dims = np.array([m.shape for m in matrices])
    items, first = TypedListType(pt.dmatrix)("items"), pytensor.shared(np.ones(1))
    out = scan(
        lambda k, vector, items: vector @ items[k], pt.arange(n), first, [items]
    )[-1]
    shared_matrices = SharedVariable(type=items.type, value=matrices, strict=False)

    def run_unrolled_loop(matrices: list[Array]) -> Array:
        vector = jnp.ones(1)
        for m in matrices:
            vector = vector @ m
        return vector

    padded = np.stack(
        [np.pad(m, [(0, dims.max() - d) for d in m.shape]) for m in matrices]
    )

    def run_padded_scan(P: Array) -> Array:
        return lax.scan(lambda e, m: (e @ m, None), jnp.eye(dims.max())[0], P)[0][:1]

    baselines = {
        "unrolled": bind_jitted_function(run_unrolled_loop, matrices),
        "padded scan": bind_jitted_function(run_padded_scan, padded),
    }
    return Benchmark(
        pytensor.function([], out, givens=[(items, shared_matrices)], mode=mode),
        baselines,
    )


def build_band(mode: str, scale: float) -> Benchmark:
    """Row j is incremented at index_map[lo[j]:hi[j]+1]; only a baseline knows the width."""
    rng, p, width = np.random.default_rng(6), int(4000 * scale), 32
    lo = rng.integers(0, p - width, p)
    data = (
        lo,
        lo + rng.integers(width // 2, width, p),
        rng.normal(size=p),
        rng.permutation(p),
    )
    *rows, index_map = map(pytensor.shared, data)

    def increment_row(
        j: Tensor, a: Tensor, b: Tensor, v: Tensor, F: Tensor, column_map: Tensor
    ) -> Tensor:
        return F[j, column_map[a : b + 1]].inc(pt.sin(v * pt.arange(a, b + 1)))

    out = scan(increment_row, [pt.arange(p), *rows], pt.zeros((p, p)), index_map)[-1]

    def bind_loop(capacity: int) -> TimedCall:
        def run_rows(lo: Array, hi: Array, vec: Array, column_map: Array) -> Array:
            def scatter_row(j: Array, F: Array) -> Array:
                k = lo[j] + jnp.arange(capacity)
                return F.at[j, jnp.where(k <= hi[j], column_map[k], p)].add(
                    jnp.sin(vec[j] * k), mode="drop"
                )

            return lax.fori_loop(0, p, scatter_row, jnp.zeros((p, p)))

        return bind_jitted_function(run_rows, *data)

    def run_one_scatter(lo: Array, hi: Array, vec: Array, column_map: Array) -> Array:
        k = lo[:, None] + jnp.arange(width)
        columns = jnp.where(k <= hi[:, None], column_map[k], p)
        return (
            jnp.zeros((p, p))
            .at[jnp.arange(p)[:, None], columns]
            .add(jnp.sin(vec[:, None] * k), mode="drop")
        )

    baselines = {"full width": bind_loop(p), "known width": bind_loop(width)}
    return Benchmark(
        pytensor.function([], out, mode=mode),
        baselines,
        {"one scatter": bind_jitted_function(run_one_scatter, *data)},
    )


def make_attention_scan(n: int, Q: Tensor, K: Tensor, V: Tensor) -> Tensor:
    def attend_to_prefix(t: Tensor, q: Tensor, K: Tensor, V: Tensor) -> Tensor:
        return pt.special.softmax(K[: t + 1] @ q, axis=-1) @ V[: t + 1]

    return scan(attend_to_prefix, [pt.arange(n), Q], None, [K, V])


def build_prefix_attention(mode: str, scale: float) -> Benchmark:
    """Iteration t attends to rows [:t+1]."""
    n = int(2048 * scale)
    data = np.random.default_rng(7).normal(size=(3, n, 64)) / 4
    Q, K, V = map(pytensor.shared, data)

    out = make_attention_scan(n, Q, K, V)

    def make_row_function(Q: Array, K: Array, V: Array) -> Callable[[Array], Array]:
        return lambda t: (
            jax.nn.softmax(jnp.where(jnp.arange(n) <= t, K @ Q[t], -jnp.inf)) @ V
        )

    return Benchmark(
        pytensor.function([], out, mode=mode),
        {
            "masked loop": bind_jitted_function(
                lambda *a: lax.map(make_row_function(*a), jnp.arange(n)), *data
            ),
            "masked vmap": bind_jitted_function(
                lambda *a: jax.vmap(make_row_function(*a))(jnp.arange(n)), *data
            ),
        },
    )


def build_ragged_groups(mode: str, scale: float) -> Benchmark:
    """Gradient of a Student-t likelihood over groups y[a:b] with heavy-tailed sizes."""
    rng, n = np.random.default_rng(8), int(2000 * scale)
    sizes = np.minimum(rng.pareto(1.2, n) * 15 + 1, 2000).astype("int64")
    ends = sizes.cumsum()
    data = rng.normal(size=n), ends - sizes, ends, rng.normal(size=ends[-1])
    mu, lo, hi, y = map(pytensor.shared, data)
    cost = scan(
        lambda m, a, b, y: pt.log1p((y[a:b] - m) ** 2).sum(), [mu, lo, hi], None, y
    ).sum()

    def compute_padded_cost(mu: Array, lo: Array, hi: Array, y: Array) -> Array:
        k = lo[:, None] + jnp.arange(sizes.max())
        return jnp.where(k < hi[:, None], jnp.log1p((y[k] - mu[:, None]) ** 2), 0).sum()

    def compute_indexed_cost(mu: Array, group: Array, y: Array) -> Array:
        return jnp.log1p((y - mu[group]) ** 2).sum()

    group = np.repeat(np.arange(n), sizes)
    return Benchmark(
        pytensor.function([], pt.grad(cost, mu), mode=mode),
        {"padded": bind_jitted_function(jax.grad(compute_padded_cost), *data)},
        {
            "group index": bind_jitted_function(
                jax.grad(compute_indexed_cost), data[0], group, data[3]
            )
        },
    )
