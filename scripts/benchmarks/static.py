"""Graphs with no run-time length. Run this suite under upstream PyTensor too, and compare."""

import time

import numpy as np

import pytensor
import pytensor.tensor as pt
from benchmarks.harness import (
    Result,
    Tensor,
    index_builders,
    make_positive_definite,
    scan,
    time_call,
    time_later_calls,
)


#: The inputs with their values, and the outputs.
type Graph = tuple[dict[Tensor, np.ndarray], list[Tensor]]


def draw_normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=shape)


def build_scalar(scale: float) -> Graph:
    """A trivial graph, which measures the overhead of a call."""
    x = pt.dscalar("x")
    return {x: np.array(0.5)}, [pt.exp(x) + 1]


def build_network(scale: float) -> Graph:
    """The loss and gradient of a network with two hidden layers."""
    x, width = pt.dmatrix("x"), int(256 * scale)
    weights = [
        pytensor.shared(draw_normal(width, width) / width**0.5) for _ in range(3)
    ]
    cost = ((pt.tanh(pt.tanh(x @ weights[0]) @ weights[1]) @ weights[2]) ** 2).mean()
    return {x: draw_normal(128, width)}, [cost, *(pt.grad(cost, w) for w in weights)]


def build_group_effects(scale: float) -> Graph:
    """A likelihood indexed by labels that are an argument, and so are bounds-checked."""
    n, mu, group = int(100_000 * scale), pt.dvector("mu"), pt.lvector("group")
    cost = ((draw_normal(n) - mu[group]) ** 2).sum()
    labels = np.random.default_rng(1).integers(0, 100, n)
    return {mu: draw_normal(100), group: labels}, [cost, pt.grad(cost, mu)]


def build_gaussian_process(scale: float) -> Graph:
    n, noise = int(300 * scale), pt.dscalar("noise")
    L = pt.linalg.cholesky(make_positive_definite(n) + noise * np.eye(n))
    z = pt.linalg.solve_triangular(L, pt.as_tensor(draw_normal(n)), lower=True)
    cost = z @ z / 2 + pt.log(pt.diagonal(L)).sum()
    return {noise: np.array(0.1)}, [cost, pt.grad(cost, noise)]


def build_recurrent(scale: float) -> Graph:
    steps = int(1000 * scale)
    x, W = pt.tensor("x", shape=(steps, 32)), pt.tensor("W", shape=(32, 32))
    cost = scan(lambda u, h, W: pt.tanh(h @ W + u), x, pt.zeros(32), W).sum()
    return {x: draw_normal(steps, 32), W: draw_normal(32, 32) / 8}, [
        cost,
        pt.grad(cost, W),
    ]


GRAPHS = index_builders(
    build_scalar,
    build_network,
    build_group_effects,
    build_gaussian_process,
    build_recurrent,
)


def run_benchmark(name: str, mode: str, scale: float) -> Result:
    # Keeps the back end's imports and start-up out of the compile time.
    pytensor.function([], pytensor.shared(1.0) * 2, mode=mode)()
    arguments, outputs = GRAPHS[name](scale)
    start = time.perf_counter()
    fn = pytensor.function(list(arguments), outputs, mode=mode)
    compile_seconds = time.perf_counter() - start

    def call_function() -> object:
        return fn(*arguments.values())

    return {
        "function_seconds": compile_seconds,
        "first": {"ours": time_call(call_function)[0]},
        "later": time_later_calls({"ours": call_function}),
        "summary": f"pytensor.function took {compile_seconds * 1e3:.0f} ms",
        "met": True,
    }
