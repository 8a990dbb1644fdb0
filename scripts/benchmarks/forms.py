"""The cost of an Op on the host, and of a minibatch of a sparse table."""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import cycle

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

import pytensor
import pytensor.sparse
import pytensor.tensor as pt
from benchmarks.harness import (
    Result,
    TimedCall,
    time_first_calls,
    time_later_calls,
)
from pytensor.compile.ops import wrap_py


BATCH_SIZE, COLUMN_COUNT, NONZEROS_PER_ROW = 256, 5000, 30


def build_host_op(n: int, mode: str) -> dict[str, TimedCall]:
    """Square a vector on the host, and for comparison on the device."""
    x, value = pt.dvector(), np.linspace(0, 1, n)
    wrap = wrap_py([pt.dvector], [pt.dvector], infer_shape=lambda *args: args[-1])
    variants = {
        "ours": pytensor.function([x], wrap(lambda v: v * v)(x).sum(), mode=mode),
        "pure_callback": jax.jit(lambda v: jax.pure_callback(np.square, v, v).sum()),
        "ours, on device": pytensor.function([x], (x * x).sum(), mode=mode),
        "JAX, on device": jax.jit(lambda v: (v * v).sum()),
    }
    return {name: partial(variant, value) for name, variant in variants.items()}


def make_table(row_count: int) -> scipy.sparse.csr_matrix:
    """Return a CSR matrix whose rows repeat after the 10,000th."""
    rng = np.random.default_rng(0)
    head = scipy.sparse.random(
        10_000, COLUMN_COUNT, NONZEROS_PER_ROW / COLUMN_COUNT, "csr", rng=rng
    )
    return scipy.sparse.vstack([head] * (row_count // 10_000), "csr")


def make_minibatch_gradient(row_count: int, mode: str) -> TimedCall:
    i, w = pt.lscalar(), pytensor.shared(np.full((COLUMN_COUNT, 8), 0.01))
    table = pytensor.shared(make_table(row_count))
    batch = table[i * BATCH_SIZE : (i + 1) * BATCH_SIZE]
    cost = pt.tanh(pytensor.sparse.structured_dot(batch, w)).sum()
    fn, batch_indices = (
        pytensor.function([i], pt.grad(cost, w), mode=mode),
        cycle(range(32)),
    )
    return lambda: fn(next(batch_indices))


def make_minibatch_baseline(row_count: int) -> TimedCall:
    """Slice with SciPy, pad, and multiply with JAX's `BCOO`."""
    from jax.experimental.sparse import BCOO

    data, w, batch_indices = (
        make_table(row_count),
        jnp.full((COLUMN_COUNT, 8), 0.01),
        cycle(range(32)),
    )

    @jax.jit
    @jax.grad
    def compute_gradient(w: Array, arrays: tuple[Array, Array]) -> Array:
        return jnp.tanh(BCOO(arrays, shape=(BATCH_SIZE, COLUMN_COUNT)) @ w).sum()

    def run_batch() -> Array:
        batch = data[
            (start := next(batch_indices) * BATCH_SIZE) : start + BATCH_SIZE
        ].tocoo()
        values, indices = np.zeros(8192), np.zeros((8192, 2), "int32")
        values[: batch.nnz], indices[: batch.nnz].T[:] = batch.data, batch.coords
        return compute_gradient(w, (values, indices))

    return run_batch


def build_sparse_minibatch(mode: str) -> dict[str, TimedCall]:
    return {
        "a million rows": make_minibatch_gradient(1_000_000, mode),
        "ten thousand rows": make_minibatch_gradient(10_000, mode),
        "by hand": make_minibatch_baseline(1_000_000),
    }


#: Each returns calls, of which the first may take `MAX_SLOWDOWN` times as long as the second.
#: For a host Op, the time of the same graph on the device is first subtracted from both.
BENCHMARKS: dict[str, Callable[[str], dict[str, TimedCall]]] = {
    **{f"host_op/{n}": partial(build_host_op, n) for n in (10, 100_000)},
    "sparse_minibatch": build_sparse_minibatch,
}
MAX_SLOWDOWN = 1.5


def run_benchmark(name: str, mode: str, scale: float) -> Result:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "JAX will call back to the host")
        calls = BENCHMARKS[name](mode)
    first, later = time_first_calls(calls), time_later_calls(calls)
    candidate, baseline, *_ = calls
    ratio = (later[candidate] - later.get("ours, on device", 0)) / (
        later[baseline] - later.get("JAX, on device", 0)
    )
    return {
        "first": first,
        "later": later,
        "summary": f"{ratio:.2f} times as long as {baseline} (at most {MAX_SLOWDOWN})",
        "met": ratio <= MAX_SLOWDOWN,
    }
