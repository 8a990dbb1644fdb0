"""What a GPU would run, read from the code that is lowered for CUDA."""

import re

import jax
import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.link.jax.cost_model import costs
from pytensor.link.jax.loops.plans import Blocked
from pytensor.scan import until
from tests.link.jax.helpers import (
    compare_with_reference,
    compile_function,
    compile_standalone,
    get_program,
    lower_for_cuda,
    scan,
)
from tests.link.jax.kernels.helpers import count_calls
from tests.link.jax.lowerings import LOWERINGS, get_loop_plan


@pytest.fixture
def accelerator_costs(monkeypatch):
    monkeypatch.setattr(costs, "get_device_costs", lambda: costs.ACCELERATOR)


def find_products(text):
    return [line for line in text.splitlines() if "stablehlo.dot_general" in line]


def build_outer_products(X):
    def add_outer_product(t, S):
        v = X[t, : 128 - t % 8]
        return S[: v.shape[0], : v.shape[0]].inc(v[:, None] * v)

    return scan(add_outer_product, pt.arange(256), pt.zeros((128, 128), "float32"))[-1]


def build_batched_products(X):
    return scan(
        lambda t: pt.tanh(X[:128] @ X[t]).cumsum()[: t % 8].sum(), pt.arange(256)
    )


def build_sum_as_product(X):
    i = X[0, 0].astype("int64")
    return (X[i : i + 64] * X[1]).sum(1)


@pytest.mark.parametrize(
    "build", [build_outer_products, build_batched_products, build_sum_as_product]
)
def test_generated_products_use_highest_precision(build, accelerator_costs):
    X = pt.tensor(shape=(256, 128), dtype="float32")
    lines = find_products(
        lower_for_cuda(compile_function([X], build(X)), np.ones((256, 128), "float32"))
    )
    assert lines and all("HIGHEST" in line for line in lines)


def test_hoisted_products_use_highest_precision(monkeypatch):
    monkeypatch.setattr(costs, "get_device_costs", lambda: LOWERINGS["segmented"])
    A = pt.fmatrix("A")

    def compute_column(j, L):
        c = A[j:, j] - L[j:, :j] @ L[j, :j]
        return L[j:, j].set(c / pt.sqrt(c[0]))

    fn = compile_function(
        [A], scan(compute_column, pt.arange(A.shape[0]), pt.zeros_like(A))[-1]
    )
    value = np.eye(96, dtype="float32")
    assert isinstance(get_loop_plan(fn, value), Blocked)
    lines = find_products(lower_for_cuda(fn, value))
    matrix_products = [
        line for line in lines if not re.search(r"-> tensor<(1x\d+|\d+(x1)?)xf32", line)
    ]
    assert matrix_products and all("HIGHEST" in line for line in matrix_products)


def test_precision_setting_applies_after_first_call():
    m, value = pt.fmatrix(), np.ones((8, 8), "float32")
    fn = compile_function([m], m @ m)
    fn(value)
    assert "HIGHEST" not in lower_for_cuda(fn, value)
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in lower_for_cuda(fn, value)


def lower_standalone(inputs, out, *args, platform="cuda"):
    traced = jax.jit(compile_standalone(inputs, [out])).trace(*args)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def test_export_keeps_last_of_repeated_writes(monkeypatch):
    monkeypatch.setattr(costs, "get_device_costs", lambda: costs.CPU)
    x, rows = pt.dvector("x"), pt.lvector("rows")
    graph = [x, rows], x[rows].set(rows * 1.0), np.ones(5), np.arange(3)
    assert "stablehlo.sort" in lower_standalone(*graph)
    assert "stablehlo.sort" not in lower_standalone(*graph, platform="cpu")


STATIC_GRAPHS = {
    "batched convolution": (pt.dmatrix, pt.signal.convolve1d, np.ones((64, 513))),
    "integer convolution": (pt.lvector, pt.signal.convolve1d, np.arange(513)),
    "integer power": (pt.lvector, pt.pow, np.arange(70)),
}


@pytest.mark.parametrize(
    "make_variable, op, value", STATIC_GRAPHS.values(), ids=STATIC_GRAPHS
)
def test_static_graph_has_no_loop(
    make_variable, op, value, accelerator_costs, monkeypatch
):
    x, y = make_variable(), make_variable()
    fn = compare_with_reference([x, y], [op(x, y)], (value, value))
    texts = [lower_for_cuda(fn, value, value)]
    monkeypatch.setattr(costs, "get_device_costs", lambda: costs.CPU)
    texts.append(lower_standalone([x, y], op(x, y), value, value))
    assert not any("stablehlo.while" in text for text in texts)


def test_table_updates_need_no_conditional(accelerator_costs):
    tables, t = [pytensor.shared(np.zeros((9000, 8))) for _ in range(5)], pt.dscalar()
    i = t.astype("int64")
    fn = compile_function([t], [], updates={table: table[i].inc(1) for table in tables})
    assert get_program(fn, 0.0).can_fail
    text = lower_for_cuda(fn, 0.0)
    assert "stablehlo.case" not in text and "stablehlo.if" not in text


def filter_series(y, lengths):
    step = lambda y, level: 0.9 * level + 0.1 * pt.tanh(y - level)
    return scan(lambda n: scan(step, y[:n], pt.zeros(()))[-1], lengths)


def find_roots(y, lengths):
    def find_root(a):
        step = lambda x: (z := (x + a / x) / 2, until(abs(z - x) < 1e-12))
        return scan(step, None, a, n_steps=50)[-1]

    return scan(find_root, y)


@pytest.mark.parametrize("build", [filter_series, find_roots])
def test_independent_loops_are_one_kernel_and_no_xla_loop(build, accelerator_costs):
    y, lengths = pt.dvector("y"), pt.lvector("lengths")
    fn = compile_function([y, lengths], build(y, lengths))
    text = lower_for_cuda(fn, np.linspace(1, 2, 2000), np.arange(2000) % 300 + 1)
    assert count_calls(text) == (1, 0)
