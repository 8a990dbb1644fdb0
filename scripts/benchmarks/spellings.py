"""Kernels in three idiomatic variants each, of which none should be much slower."""

from collections.abc import Callable

import numpy as np

import pytensor
import pytensor.tensor as pt
from benchmarks.harness import (
    Result,
    Tensor,
    index_builders,
    make_positive_definite,
    scan,
    time_first_calls,
    time_later_calls,
)
from benchmarks.nests import draw_normal, run_loop


#: The maximum of time(slowest) / time(fastest).
MAX_SPREAD = 1.5

type Variants = dict[str, Tensor]
type TensorFunction = Callable[..., Tensor]


def run_joined_loop(counter: Tensor, body: TensorFunction, state: Tensor) -> Tensor:
    """Like `run_loop`, but prepends `state` to the trace to allow zero iterations."""
    return pt.concatenate([state[None], scan(body, counter, state)])[-1]


def run_counted_loop(stop: Tensor, body: TensorFunction, state: Tensor) -> Tensor:
    """Like `run_loop` over ``arange(stop)``, with the counter as a state."""
    step = lambda i, x: (i + 1, body(i, x))
    return scan(step, None, [pt.constant(0, dtype="int64"), state], n_steps=stop)[1][-1]


def build_cholesky(scale: float) -> Variants:
    n = int(400 * scale)
    A = pytensor.shared(make_positive_definite(n))

    def factor_by_element(inner: TensorFunction) -> Tensor:
        def factor_row(i: Tensor, L: Tensor) -> Tensor:
            compute_element = lambda j, L: L[i, j].set(
                (L[i, j] - L[i, :j] @ L[j, :j]) / L[j, j]
            )
            L = inner(pt.arange(i), compute_element, L)
            return L[i, i].set(pt.sqrt(L[i, i] - L[i, :i] @ L[i, :i]))

        return pt.tril(run_loop(pt.arange(n), factor_row, A))

    def factor_column(j: Tensor, L: Tensor) -> Tensor:
        rest = L[j:, j] - L[j:, :j] @ L[j, :j]
        return L[j:, j].set(rest / pt.sqrt(rest[0]))

    return {
        "elements": factor_by_element(run_loop),
        "start joined on": factor_by_element(run_joined_loop),
        "columns": pt.tril(run_loop(pt.arange(n), factor_column, A)),
    }


def build_substitution(scale: float) -> Variants:
    n = int(2000 * scale)
    L, b = map(
        pytensor.shared, (np.tril(draw_normal(n, n)) / n + np.eye(n), draw_normal(n))
    )
    by_dot = lambda i, x: x[i].set((b[i] - L[i, :i] @ x[:i]) / L[i, i])
    by_sum = lambda i, x: x[i].set((b[i] - (L[i][:i] * x[:i]).sum()) / L[i][i])
    return {
        "dot": run_loop(pt.arange(n), by_dot, pt.zeros(n)),
        "sum of a row": run_loop(pt.arange(n), by_sum, pt.zeros(n)),
        "carried counter": run_counted_loop(n, by_dot, pt.zeros(n)),
    }


def build_rolling_range(scale: float) -> Variants:
    n, width = int(50_000 * scale), 32
    x = pytensor.shared(draw_normal(n))

    def make_variant(window: TensorFunction) -> Tensor:
        return scan(lambda i: window(i).max() - window(i).mean(), pt.arange(n - width))

    return {
        "slice": make_variant(lambda i: x[i : i + width]),
        "two slices": make_variant(lambda i: x[i:][:width]),
        "indices": make_variant(lambda i: x[i + pt.arange(width)]),
    }


def build_pair_sum(scale: float) -> Variants:
    n = int(800 * scale)
    x, rows = pytensor.shared(draw_normal(n, 3)), pt.arange(1, n)
    energy = lambda a, b: pt.exp(-((a - b) ** 2).sum(-1))
    row = lambda i, s: run_loop(pt.arange(i), lambda j, s: s + energy(x[i], x[j]), s)
    each = lambda i: scan(lambda j: energy(x[i], x[j]), pt.arange(i)).sum()
    return {
        "two totals": run_loop(rows, row, pt.zeros(())),
        "slices": scan(lambda i: energy(x[i], x[:i]).sum(), rows).sum(),
        "two maps": scan(each, rows).sum(),
    }


def build_triangle_of_products(scale: float) -> Variants:
    n = int(300 * scale)
    A, rows = pytensor.shared(draw_normal(n, n + 20)), pt.arange(n)

    def set_elements(i: Tensor, C: Tensor) -> Tensor:
        return run_loop(pt.arange(i + 1), lambda j, C: C[i, j].set(A[i] @ A[j]), C)

    def add_terms(i: Tensor, C: Tensor) -> Tensor:
        add = lambda k, C: C[i, : i + 1].inc(A[i, k] * A[: i + 1, k])
        return run_counted_loop(n + 20, add, C)

    set_row = lambda i, C: C[i, : i + 1].set(A[: i + 1] @ A[i])
    bodies = {"elements": set_elements, "terms": add_terms, "rows": set_row}
    return {
        name: run_loop(rows, body, pt.zeros((n, n))) for name, body in bodies.items()
    }


def build_renewal(scale: float) -> Variants:
    n = int(3000 * scale)
    w, steps = pytensor.shared(np.full(n, 1 / n)), pt.arange(1, n)

    def make_variant(total: TensorFunction) -> Tensor:
        return run_loop(steps, lambda t, y: y[t].set(1 + total(t, y)), pt.ones(n))

    return {
        "reversed past": make_variant(lambda t, y: w[:t] @ y[:t][::-1]),
        "reversed weights": make_variant(lambda t, y: (w[t - 1 :: -1] * y[:t]).sum()),
        "indices": make_variant(lambda t, y: w[t - 1 - pt.arange(t)] @ y[:t]),
    }


def build_group_scores(scale: float) -> Variants:
    groups = int(500 * scale)
    labels = np.sort(np.random.default_rng(0).integers(groups, size=40 * groups))
    offsets = pt.as_tensor(np.searchsorted(labels, np.arange(groups + 1)))
    y, group_ids = pytensor.shared(draw_normal(len(labels))), pt.arange(groups)
    score = lambda rows: pt.log1p(pt.exp(y[rows]).sum())
    return {
        "edges": scan(lambda a, b: score(slice(a, b)), [offsets[:-1], offsets[1:]]),
        "mask": scan(lambda k: score(pt.eq(labels, k)), group_ids),
        "nonzero": scan(lambda k: score(pt.eq(labels, k).nonzero()[0]), group_ids),
    }


def build_time_warping(scale: float) -> Variants:
    n = int(400 * scale)
    start = np.full((n + 1, n + 1), 1e9)
    start[0, 0] = 0
    a, b, D = map(pytensor.shared, (draw_normal(n), draw_normal(n + 1)[:n], start))

    def make_variant(minimum: TensorFunction, inner: TensorFunction) -> Tensor:
        def update_row(i: Tensor, D: Tensor) -> Tensor:
            def update_cell(j: Tensor, D: Tensor) -> Tensor:
                best = minimum(D[i, j + 1], D[i + 1, j], D[i, j])
                return D[i + 1, j + 1].set(abs(a[i] - b[j]) + best)

            return inner(update_cell, D)

        return run_loop(pt.arange(n), update_row, D)

    nested = lambda x, y, z: pt.minimum(pt.minimum(x, y), z)
    over_range = lambda cell, D: run_loop(pt.arange(n), cell, D)
    return {
        "minima": make_variant(nested, over_range),
        "stack": make_variant(lambda *operands: pt.stack(operands).min(), over_range),
        "carried counter": make_variant(
            nested, lambda cell, D: run_counted_loop(n, cell, D)
        ),
    }


def build_orthogonalization(scale: float) -> Variants:
    n = int(200 * scale)
    A = pytensor.shared(draw_normal(n + 50, n))

    def make_variant(project: TensorFunction) -> Tensor:
        def normalize_column(k: Tensor, V: Tensor) -> Tensor:
            q = V[:, k] / pt.sqrt(V[:, k] @ V[:, k])
            return project(k, q, V[:, k].set(q))

        return run_loop(pt.arange(n), normalize_column, A)

    def make_column_projector(inner: TensorFunction) -> TensorFunction:
        return lambda k, q, V: inner(
            pt.arange(k + 1, n), lambda j, V: V[:, j].inc(-(q @ V[:, j]) * q), V
        )

    return {
        "columns": make_variant(make_column_projector(run_loop)),
        "start joined on": make_variant(make_column_projector(run_joined_loop)),
        "block": make_variant(
            lambda k, q, V: V[:, k + 1 :].inc(-pt.outer(q, q @ V[:, k + 1 :]))
        ),
    }


def build_subject_filters(scale: float) -> Variants:
    subjects, steps = int(1000 * scale), 300
    Y = pytensor.shared(draw_normal(subjects, steps))
    step = lambda y, level: 0.9 * level + 0.1 * pt.tanh(y - level)

    def filter_subject(i: Tensor, X: Tensor) -> Tensor:
        compute_element = lambda t, X: X[i, t + 1].set(step(Y[i, t], X[i, t]))
        return run_loop(pt.arange(steps), compute_element, X)

    return {
        "a loop for each": scan(lambda y: scan(step, y, pt.zeros(())), Y),
        "all at once": scan(step, Y.T, pt.zeros(subjects)).T,
        "elements": run_loop(
            pt.arange(subjects), filter_subject, pt.zeros((subjects, steps + 1))
        )[:, 1:],
    }


KERNELS = index_builders(
    build_cholesky,
    build_substitution,
    build_rolling_range,
    build_pair_sum,
    build_triangle_of_products,
    build_renewal,
    build_group_scores,
    build_time_warping,
    build_orthogonalization,
    build_subject_filters,
)


def run_benchmark(name: str, mode: str, scale: float) -> Result:
    calls = {
        variant: pytensor.function([], out, mode=mode)
        for variant, out in KERNELS[name](scale).items()
    }
    first, later = time_first_calls(calls), time_later_calls(calls)
    spread = max(later.values()) / min(later.values())
    return {
        "first": first,
        "later": later,
        "summary": f"the slowest takes {spread:.2f} times the fastest (target {MAX_SPREAD})",
        "met": spread <= MAX_SPREAD,
    }
