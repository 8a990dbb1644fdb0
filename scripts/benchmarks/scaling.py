"""How compiling and the first call grow with the size of a graph.

Run this suite under upstream PyTensor too, and compare.
"""

import time
from collections.abc import Callable

import jax
import numpy as np

import pytensor
import pytensor.tensor as pt
from benchmarks.compilation import run_in_new_process
from benchmarks.harness import Result, Tensor, index_builders
from benchmarks.static import Graph, draw_normal


SMALL_SIZE = 20
MAX_GROWTH = 15


def make_vectors(n: int) -> dict[Tensor, np.ndarray]:
    return {pt.dvector(): draw_normal(3) + k for k in range(n)}


def build_wide_sum(n: int) -> Graph:
    xs = make_vectors(n)
    return xs, [pt.add(*(x.max() for x in xs))]


def build_added_counts(n: int) -> Graph:
    xs = make_vectors(n)
    return xs, [sum(pt.neq(x, 0).sum() for x in xs)]


def build_joined_mean(n: int) -> Graph:
    xs = make_vectors(n)
    return xs, [pt.concatenate(list(xs)).mean()]


def apply_repeatedly(
    start: Tensor, step: Callable[[Tensor, int], Tensor], n: int
) -> Tensor:
    for k in range(n):
        start = step(start, k)
    return start


def build_collatz(n: int) -> Graph:
    h = pt.lvector()
    last = apply_repeatedly(
        h, lambda h, _: pt.switch(pt.eq(h % 2, 0), h // 2, 3 * h + 1), n
    )
    return {h: np.arange(1, 101)}, [last, last[26]]


def build_hash_of_a_short_vector(n: int) -> Graph:
    h = pt.lvector()
    return {h: np.arange(16)}, [apply_repeatedly(h, lambda h, k: (h * 31 + k) % 997, n)]


def build_clipped_scalar(n: int) -> Graph:
    a, b, x = pt.lscalar(), pt.lscalar(), pt.dvector()
    last = apply_repeatedly(
        a, lambda h, k: pt.maximum(pt.minimum(h + b, 90 + k), h - k), n
    )
    return {a: np.array(1), b: np.array(2), x: draw_normal(7)}, [x[last % 7]]


def build_chased_pointers(n: int) -> Graph:
    table, i = pt.lvector(), pt.lscalar()
    arguments = {table: np.roll(np.arange(50), 1), i: np.array(0)}
    return arguments, [apply_repeatedly(i, lambda i, _: table[i], n)]


def build_static_slices(n: int) -> Graph:
    x = pt.dvector()
    return {x: draw_normal(1000)}, [apply_repeatedly(x, lambda x, _: x[1:] * x[0], n)]


def build_runtime_slices(n: int) -> Graph:
    x, a = pt.dvector(), pt.lscalar()
    return {x: draw_normal(1000), a: np.array(2)}, [
        apply_repeatedly(x, lambda x, _: x[a:], n).sum()
    ]


def build_running_offsets(n: int) -> Graph:
    x, sizes = pt.dvector(), pt.lvector()
    offset, total = 0, 0
    for k in range(n):
        total, offset = total + x[offset : offset + sizes[k]].max(), offset + sizes[k]
    return {x: draw_normal(9 * n), sizes: np.arange(n) % 8 + 1}, [total]


GRAPHS = index_builders(
    build_wide_sum,
    build_added_counts,
    build_joined_mean,
    build_collatz,
    build_hash_of_a_short_vector,
    build_clipped_scalar,
    build_chased_pointers,
    build_static_slices,
    build_runtime_slices,
    build_running_offsets,
)


def time_first_result(name: str, mode: str, n: int) -> tuple[float, float]:
    """Return the seconds of `pytensor.function` and of the first call, at size `n`."""
    # Keeps the back end's imports and start-up out of the time.
    pytensor.function([], pytensor.shared(np.ones(2))[1:].sum(), mode=mode)()
    arguments, outputs = GRAPHS[name](n)
    start = time.perf_counter()
    fn = pytensor.function(list(arguments), outputs, mode=mode)
    compiled = time.perf_counter()
    jax.block_until_ready(fn(*arguments.values()))
    return compiled - start, time.perf_counter() - compiled


def run_benchmark(name: str, mode: str, scale: float) -> Result:
    n = int(SMALL_SIZE * scale)
    small, large = (
        run_in_new_process(time_first_result, name, mode, k) for k in (n, 10 * n)
    )
    return {
        "seconds": {"n": small, "10n": large},
        "summary": (
            f"first call {small[1]:.2f} s at {n}, and {large[1]:.2f} s at {10 * n} (at most "
            f"{MAX_GROWTH}x); pytensor.function {small[0]:.2f} s and {large[0]:.2f} s"
        ),
        "met": large[1] <= MAX_GROWTH * small[1],
    }
