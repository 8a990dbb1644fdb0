"""`explain`, the debug log and errors describe what runs, at the user's line."""

import logging
import re

import jax
import numpy as np
import pymc as pm
import pytest
from pymc.sampling.jax import get_jaxified_logp

import pytensor
import pytensor.tensor as pt
from pytensor.compile.ops import wrap_py
from pytensor.link.jax import explain
from pytensor.link.jax.cost_model import costs
from pytensor.scan.utils import until
from tests.link.jax.helpers import compile_standalone
from tests.reference import compile_function, scan


@pytest.fixture
def run_explain(capsys):
    def capture_text(*args):
        explain(*args)
        return " ".join(capsys.readouterr().out.split())

    return capture_text


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        z, y = pm.Normal("z", shape=12), pm.Data("y", np.arange(12.0))
        pm.Normal("unused")
        terms = scan(lambda k, z: pt.tanh(z[:k] @ y[:k]), pt.arange(12), None, z)
        pm.Potential("fit", -terms.sum())
    return model


FUNCTIONS = {
    "logp": get_jaxified_logp,
    "jit of grad": lambda model: jax.jit(jax.grad(get_jaxified_logp(model))),
    "dlogp": lambda model: model.compile_dlogp(mode="JAX"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_explain_names_model_line(name, model, run_explain):
    fn, point = FUNCTIONS[name](model), [np.zeros(12), np.zeros(())]
    if name == "jit of grad":
        fn(point)
    text = run_explain(fn, point)
    assert "z[:k]" in text and "pymc/" not in text
    assert "FUNCTIONS" not in text and "lambda model" not in text
    if name != "jit of grad":
        assert run_explain(fn, {"unused": point[1], "z": point[0]}) == text


def test_explain_omits_trial_trace(run_explain):
    k, y = pt.lscalar("k"), pt.tensor("y", shape=(9,))
    level = pt.concatenate([pt.ones(k), pt.zeros(9 - k)])
    text = run_explain(compile_standalone([k, y], [level @ y]), 4, np.ones(9))
    assert "capacity: 9 (bounded by its use)" in text and "capacity: 2" not in text


@pytest.mark.parametrize("fn", [jax.numpy.sin, None])
def test_explain_rejects_function_without_graph(fn):
    with pytest.raises(TypeError, match="explain takes"):
        explain(fn, 1.0)


ROWS = np.ones((40, 3))


def build_recurrence(x):
    level = pytensor.shared(np.zeros(3), "level")
    return scan(lambda row, level: pt.tanh(level + row), x, level)[-1]


def build_short_loop(x):
    return scan(lambda t, x: x[:t].max(), pt.arange(1, 5), None, x)


def build_while_loop(x):
    def run_step(row):
        is_negative = row.sum() < 0
        return pt.exp(row), until(is_negative)

    return scan(run_step, x)


@wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])
def double_on_host(row):
    return 2 * row


def build_host_loop(x):
    return scan(lambda row: double_on_host(row), x)


def build_large_iterations(x):
    grid = pt.arange(20_000.0)
    run_step = lambda t, x: pt.cumsum(pt.sin(x[t, :, None] + grid), 1).max()
    return scan(run_step, pt.arange(40), None, x)


@pytest.mark.filterwarnings("ignore:JAX will call back")
@pytest.mark.parametrize(
    "build, reason",
    [
        (
            build_recurrence,
            r"vectorization: state 0 \(level\) carries a dependence",
        ),
        (
            build_short_loop,
            r"single-loop transformations: the trip count 4 is below 32, and the work \d+ is below 65536",
        ),
        (
            build_while_loop,
            r"vectorization: the loop has an until condition: .* is_negative =",
        ),
        (
            build_host_loop,
            r"single-loop transformations: the host Op \S*double_on_host\S* may have side effects",
        ),
        (
            build_large_iterations,
            "vectorization: an iteration computes 60000 elements, more than 32768",
        ),
    ],
)
def test_explain_gives_reason_for_sequential_loop(
    build, reason, run_explain, monkeypatch
):
    monkeypatch.setattr(costs, "get_device_costs", lambda: costs.CPU)
    x = pt.dmatrix("x")
    text = run_explain(compile_function([x], build(x)), ROWS)
    loops = text.partition(" Loops ")[2].partition(" Checks left")[0]
    assert re.search(f"one loop .*rejected {reason}", loops), loops
    assert ", line " in loops and "rejected resizing" not in loops


def test_debug_log_has_summary_rejections_and_plan(run_explain, caplog):
    x, logger = pt.dmatrix("x"), logging.getLogger("pytensor.link.jax")
    # PyTensor's logger does not propagate to the root logger, which `caplog` observes.
    logger.addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.DEBUG, logger.name):
            run_explain(compile_function([x], build_recurrence(x)), ROWS)
    finally:
        logger.removeHandler(caplog.handler)
    for text in "trip count 40", "is CARRIED", "rejected vectorization", "one loop":
        assert text in caplog.text


def build_bad_index():
    effect = pm.Normal("effect", shape=3)
    picked = effect[pm.Data("group", np.array([0, 3, 1]))]
    pm.Normal("y", picked * 2, observed=np.zeros(3))
    return "picked = effect"


def build_bad_index_in_loop():
    x, table = pm.Normal("x"), pm.Data("table", np.ones(3))

    def run_step(k, total):
        return pt.tanh(total) + table[k]

    pm.Potential("fit", scan(run_step, pt.arange(5), x)[-1])
    return r"table\[k\]"


@pytest.mark.parametrize("build", [build_bad_index, build_bad_index_in_loop])
@pytest.mark.parametrize("mode", ["sampler", "function"])
def test_error_names_model_line(build, mode):
    with pm.Model() as model:
        line = build()
    point = model.initial_point()
    with pytest.raises(Exception, match=f"Raised by .*{__file__}.*{line}"):
        if mode == "sampler":
            gradient = jax.jit(jax.grad(get_jaxified_logp(model)))
            jax.block_until_ready(gradient(list(point.values())))
        else:
            model.compile_dlogp(mode="JAX")(point)
