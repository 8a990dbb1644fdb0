"""JAX's settings apply to a function as they do to `jax.jit`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.compile.ops import wrap_py
from pytensor.graph import Op
from pytensor.link.jax.dispatch import jax_funcify
from tests.link.jax.helpers import record_compilations
from tests.reference import assert_same, compile_function, scan


rows, count, x = pt.dmatrix("rows"), pt.lscalar("count"), pt.dvector("x")
ROWS = np.linspace(0.1, 1, 64).reshape(16, 4)

#: Each graph of `rows` and `count`, with its NumPy counterpart.
GRAPHS = {
    "slice": (rows[count : 2 * count].mean(0), lambda r, n: r[n : 2 * n].mean(0)),
    "mask": (rows[rows > 0.5].sum() * count, lambda r, n: r[r > 0.5].sum() * n),
    "scan": (
        scan(lambda row, total: total + row, rows, pt.zeros(4)),
        lambda r, n: r.cumsum(0),
    ),
    "ragged_scan": (
        scan(lambda k: rows[: k + 1].sum(), pt.arange(16)),
        lambda r, n: r.sum(1).cumsum(),
    ),
    "gather": (rows[rows.argmax(0)] * 2, lambda r, n: r[r.argmax(0)] * 2),
    "host": (
        wrap_py([pt.dmatrix], [pt.dmatrix], lambda *args: args[-1])(np.sin)(rows),
        lambda r, n: np.sin(r),
    ),
}
SETTINGS = {
    "rank_promotion": partial(jax.numpy_rank_promotion, "raise"),
    "dtype_promotion": partial(jax.numpy_dtype_promotion, "strict"),
    "disable_jit": jax.disable_jit,
    "checking_leaks": jax.checking_leaks,
    "enable_checks": partial(jax.enable_checks, True),
    "transfer_guard": partial(jax.transfer_guard, "disallow"),
}
SETTING_GRAPH_PAIRS = [
    pytest.param(setting, graph, marks=[pytest.mark.slow] * (graph != "slice"))
    for setting in SETTINGS
    for graph in GRAPHS
]


class LoweringOnlyOp(Op):
    """An Op on vectors, of which `lowering` is the only implementation."""

    itypes, otypes = [pt.dvector], [pt.dvector]

    def __init__(self, lowering):
        self.lowering = lowering

    def perform(self, node, inputs, outputs):
        raise NotImplementedError


@jax_funcify.register(LoweringOnlyOp)
def jax_funcify_LoweringOnlyOp(op, **kwargs):
    return op.lowering


@pytest.mark.parametrize("setting, graph", SETTING_GRAPH_PAIRS)
def test_graph_runs_under_setting(setting, graph):
    output, compute_expected = GRAPHS[graph]
    fn, value = compile_function([rows, count], output), jnp.asarray(ROWS)
    for n in (3, 3, 5):
        argument = jnp.asarray(n)
        with SETTINGS[setting]():
            actual = fn(value, argument)
        assert_same(actual, compute_expected(ROWS, n))


@pytest.mark.parametrize(
    "setting, lowering",
    [
        ("rank_promotion", lambda v: (v + v[None])[0]),
        ("dtype_promotion", lambda v: v + jnp.ones(2, "int32")),
    ],
)
def test_promotion_setting_applies_to_user_lowering(setting, lowering):
    fn = compile_function([x], LoweringOnlyOp(lowering)(x))
    assert [fn(np.ones(2))[0] for _ in range(2)] == [2, 2]
    with SETTINGS[setting](), pytest.raises(ValueError, match="promotion"):
        fn(np.ones(2))
    assert fn(np.ones(2))[0] == 2


def test_change_of_trace_context_traces_once_per_value():
    factor = jax.make_user_context(1)
    fn = compile_function([x], LoweringOnlyOp(lambda v: v * factor.value)(x))
    with record_compilations() as compilations:
        for value in (2, 2, 3, 3, 2, 3):
            with factor(value):
                assert fn(np.ones(2)).tolist() == [value, value]
    assert len(compilations) == 2


@pytest.mark.slow
def test_random_option_changes_draws():
    def draw_from_seed():
        rng.set_value(np.random.default_rng(0))
        return fn().tolist()

    rng = pytensor.shared(np.random.default_rng(0))
    fn = compile_function(
        [], pt.random.uniform(size=3, rng=rng, return_next_rng=True)[1]
    )
    expected = draw_from_seed()
    with jax.threefry_partitionable(False):
        assert draw_from_seed() != expected
    assert draw_from_seed() == expected


def test_disable_jit_gives_user_lowering_concrete_values():
    seen = []

    def double_if_small(value):
        seen.append(float(value[0]))
        return 2 * value if value[0] < 3 else value

    fn = compile_function(
        [x], scan(LoweringOnlyOp(double_if_small), None, x, n_steps=3)[-1]
    )
    with jax.disable_jit():
        assert [fn([start])[0] for start in (1.0, 1.5)] == [4, 3]
    assert seen == [1, 2, 4, 1.5, 3, 3]


def test_transfer_guard_rejects_only_host_arguments():
    total = pytensor.shared(0.0)
    fn = compile_function([x], x[1:] * 2, updates={total: total + x[x.argmax()]})
    for length in range(2, 6):
        value = jax.device_put(np.ones(length))
        with jax.transfer_guard("disallow"):
            assert len(fn(value)) == length - 1
            with pytest.raises(jax.errors.JaxRuntimeError, match="host-to-device"):
                fn(np.ones(length))
    assert total.get_value() == 4
