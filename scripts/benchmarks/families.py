"""Each family of Ops with its length at capacity, against the static graph."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import numpy as np

import pytensor
import pytensor.tensor as pt
from benchmarks.harness import (
    Result,
    Tensor,
    TimedCall,
    make_positive_definite,
    time_call,
    time_first_calls,
    time_later_calls,
)
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import ifelse
from pytensor.tensor.signal import convolve1d


MAX_SLOWDOWN = 1.5
MAX_MASKED_SLOWDOWN = {"small": 3, "large": 1.5}
SIZES = ("small", "large")


@dataclass(frozen=True)
class Family:
    """A graph on a vector of `small` or `large` elements, or on such a square matrix."""

    graph: Callable[[Tensor], Tensor]
    ndim: int = 1
    small: int = 1000
    large: int = 1_000_000


def make_matrix_family(graph: Callable[[Tensor], Tensor], large: int = 1000) -> Family:
    return Family(graph, ndim=2, small=32, large=large)


def apply_op_from_graph(x: Tensor) -> Tensor:
    inner = x.type()
    return OpFromGraph([inner], [pt.tanh(inner) * inner.sum()], inline=False)(x)


def draw_samples(x: Tensor) -> Tensor:
    rng = pytensor.shared(np.random.default_rng(0))
    return pt.random.normal(x, rng=rng, return_next_rng=True)[1]


def make_permutation(x: Tensor) -> Tensor:
    return pt.arange(x.shape[0]) * 7919 % x.shape[0]


FAMILIES = {
    "elementwise": Family(lambda x: pt.tanh(x) * x + 1),
    "sum": Family(pt.sum),
    "mean_and_variance": Family(lambda x: x.mean() + x.var()),
    "max_and_argmax": Family(lambda x: x.max() + x.argmax()),
    "softmax": Family(partial(pt.special.softmax, axis=0)),
    "cumsum": Family(pt.cumsum),
    "sort": Family(pt.sort, large=100_000),
    "argsort": Family(pt.argsort, large=100_000),
    "searchsorted": Family(
        lambda x: pt.searchsorted(pt.arange(x.shape[0]) / 100, x), large=100_000
    ),
    "diagonal": make_matrix_family(pt.diagonal),
    "reshape": make_matrix_family(lambda x: x.T.ravel()),
    "join": Family(lambda x: pt.concatenate([x, 2 * x])),
    "split": Family(lambda x: pt.split(x, [3, x.shape[0] - 3], n_splits=2)[1] * 2),
    "gather": Family(lambda x: x[make_permutation(x)]),
    "scatter": Family(lambda x: x[make_permutation(x)].inc(x)),
    "alloc": Family(lambda x: pt.tile(x, 2) + pt.ones(2 * x.shape[0])),
    "matrix_vector": make_matrix_family(lambda x: x @ x[0]),
    "dot": make_matrix_family(lambda x: x @ x, large=500),
    "batched_dot": make_matrix_family(
        lambda x: pt.stack([x, 2 * x]) @ pt.stack([x, x.T]), large=400
    ),
    "einsum": make_matrix_family(
        lambda x: pt.einsum("ij,kj,k->i", x, x, x[0]), large=500
    ),
    "convolution": Family(
        lambda x: convolve1d(x, np.hanning(16), mode="valid"), large=100_000
    ),
    "blockwise": make_matrix_family(
        pt.vectorize(lambda row: convolve1d(row, row[:4]), "(n)->(m)"), large=300
    ),
    "op_from_graph": Family(apply_op_from_graph),
    "ifelse": Family(lambda x: ifelse(x[0] > 0, pt.tanh(x), pt.exp(x))),
    "cholesky": make_matrix_family(pt.linalg.cholesky),
    "solve": make_matrix_family(lambda x: pt.linalg.solve(x, x[0] ** 2, b_ndim=1)),
    "solve_triangular": make_matrix_family(
        lambda x: pt.linalg.solve_triangular(x, x[0], b_ndim=1)
    ),
    "inverse": make_matrix_family(pt.linalg.inv, large=500),
    "determinant": make_matrix_family(lambda x: pt.linalg.slogdet(x)[1]),
    "random": Family(draw_samples),
}
NAMES = [f"{family}/{size}" for family in FAMILIES for size in SIZES]


def build_variants(family: Family, size: int, mode: str) -> dict[str, TimedCall]:
    """Return the graph of `family` with static shapes and with each kind of run-time length."""
    if family.ndim == 1:
        value = np.random.default_rng(0).normal(size=size)
    else:
        value = make_positive_definite(size)
    x, n = pytensor.shared(value, shape=value.shape), pt.lscalar("n")
    # Updated by the function, so that only the device knows the count. Its few
    # elements keep the cost of counting out of the comparison.
    signs = pytensor.shared(np.ones(4), shape=(4,))

    def apply_to_prefix(length: Tensor) -> Tensor:
        return family.graph(x[(slice(length),) * family.ndim])

    computed = apply_to_prefix(size - (pt.tanh(signs) < 0).sum())
    varying = pytensor.function([n], apply_to_prefix(n), mode=mode)
    lengths = cycle(range(size - 1, size - min(size // 8, 1000) - 2, -1))
    return {
        "static": pytensor.function([], family.graph(x), mode=mode),
        "argument": partial(
            pytensor.function([n], apply_to_prefix(n), mode=mode), size
        ),
        "computed": pytensor.function(
            [], computed, updates={signs: pt.sqrt(signs)}, mode=mode
        ),
        # Below capacity. The length repeats, so the runtime specializes on it.
        "masked": partial(
            pytensor.function([n], apply_to_prefix(n), mode=mode), size - 2
        ),
        # These lengths do not repeat, so they measure the cost of masks and trimming.
        "varying": lambda: varying(next(lengths)),
    }


def warm_up(call: TimedCall) -> None:
    """Repeat `call` until the runtime has specialized on its length."""
    # Imported late, because the static suite also runs under upstream PyTensor.
    from pytensor.link.jax.cost_model.runtime import (
        MAX_PADDED_REPEATS,
        MIN_CALLS_BEFORE_RECOMPILE,
    )

    seconds = 0.0
    for count in range(MAX_PADDED_REPEATS + 2):
        seconds += time_call(call)[0]
        if count > MIN_CALLS_BEFORE_RECOMPILE and seconds > 1:
            break


def run_benchmark(name: str, mode: str, scale: float) -> Result:
    family_name, size = name.split("/")
    family = FAMILIES[family_name]
    calls = build_variants(family, max(8, int(getattr(family, size) * scale)), mode)
    padded = {variant: calls.pop(variant) for variant in ("masked", "varying")}
    first = time_first_calls(calls) | {
        variant: time_call(call)[0] for variant, call in padded.items()
    }
    calls |= padded
    warm_up(calls["computed"])
    warm_up(calls["masked"])

    # The overhead of the same calls, measured with almost no computation.
    trivial = build_variants(FAMILIES["sum"], 8, mode)
    del trivial["masked"], trivial["varying"]
    time_first_calls(trivial)
    later = time_later_calls(
        calls | {f"empty {variant}": call for variant, call in trivial.items()}
    )
    overhead = {variant: later.pop(f"empty {variant}") for variant in trivial}

    dynamic = ("argument", "computed")
    max_seconds = MAX_SLOWDOWN * later["static"]
    ratios = ", ".join(
        f"{variant} {later[variant] / later['static']:.2f}x"
        for variant in (*dynamic, *padded)
    )
    return {
        "first": first,
        "later": later,
        "overhead": overhead,
        "summary": f"{ratios} the static time (at most {MAX_SLOWDOWN}x, plus the call overhead)",
        "met": all(
            later[variant] <= max_seconds + overhead[variant] for variant in dynamic
        )
        and later["masked"] <= MAX_MASKED_SLOWDOWN[size] * later["static"],
    }
