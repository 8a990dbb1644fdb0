"""Values move once to where their program runs, and results stay there."""

import pickle

import jax
import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.link.jax.runtime.memory import get_memory_limit
from tests.link.jax.helpers import compile_function, run_in_subprocess


def make_row_sharding():
    return jax.NamedSharding(jax.make_mesh((4,), ("rows",)), jax.P("rows"))


def check_table_follows_weights():
    table, i = pytensor.shared(np.ones((4000, 8))), pt.lscalar("i")
    written = pytensor.shared(np.zeros(8))
    compile_function([], [], updates={written: written + 1})()
    for placement in (jax.devices()[1], make_row_sharding()):
        weights = pytensor.shared(jax.device_put(np.ones(8), placement))
        fn = compile_function(
            [i], (table[i * 4 : i * 4 + 4] @ (weights * written)).sum()
        )
        fn(0), fn(1), fn(2)
        with jax.transfer_guard_device_to_device("disallow"):
            assert fn(3) == 32


def check_checkpoint_keeps_sharding():
    table, i = (
        pytensor.shared(jax.device_put(np.ones((400, 6)), make_row_sharding())),
        pt.lscalar(),
    )
    fn = compile_function([i], [], updates={table: table[i : i + 4].inc(1)})
    for checkpoint in (fn.copy, lambda: pickle.dumps(fn), lambda: pickle.dumps(table)):
        fn(1), checkpoint(), fn(1)
        assert len(table.get_value(return_internal_type=True).addressable_shards) == 4


def check_results_stay_on_argument_device():
    x, n, device = pt.dmatrix("x"), pt.lscalar("n"), jax.devices()[2]
    fn = compile_function([x, n], [x @ x, x[:n], x[x > 0]])
    for dtype in ("float64", "float32", "int32"):
        value = jax.device_put(np.eye(300, dtype=dtype), device)
        for results in (fn(fn(value, 3)[0], 5), fn(x=value, n=5)):
            assert [r.devices() for r in results] == [{device}] * 3
            assert [r.shape for r in results] == [(300, 300), (5, 300), (300,)]
    sharded = jax.device_put(np.eye(300), make_row_sharding())
    assert [len(r.devices()) for r in fn(sharded, 5)] == [4] * 3


def check_values_on_different_devices():
    a, b = (
        pytensor.shared(jax.device_put(np.ones(n), d))
        for n, d in zip((9, 1), jax.devices()[1:])
    )
    rng = pytensor.shared(np.random.default_rng(0))
    next_rng, noise = pt.random.normal(rng=rng, return_next_rng=True)
    x = pt.dvector("x")
    fn = compile_function(
        [x], a.sum() + x.sum() + 0 * noise, updates={b: b + a[0], rng: next_rng}
    )
    for size, device, expected_device in ((1, 0, 1), (99, 3, 3), (1, 2, 1)):
        result = fn(jax.device_put(np.zeros(size), jax.devices()[device]))
        assert (result, result.devices()) == (9, {jax.devices()[expected_device]})
    assert b.get_value() == 4


def check_default_device():
    table = pytensor.shared(np.ones(5000))
    fn = compile_function([], table.sum())
    for device in jax.devices()[1:3]:
        with jax.default_device(device):
            fn()
            with jax.transfer_guard("disallow"):
                assert fn().devices() == {device}
    assert fn().devices() == {jax.devices()[0]}


def check_all_placements():
    check_table_follows_weights()
    check_checkpoint_keeps_sharding()
    check_results_stay_on_argument_device()
    check_values_on_different_devices()
    check_default_device()


def test_placement_on_four_devices():
    run_in_subprocess(check_all_placements, JAX_NUM_CPU_DEVICES="4")


def test_jax_argument_is_validated():
    x, rows = pt.tensor("x", shape=(3,), dtype="float32"), pt.lvector("rows")
    fn, ones = compile_function([x, rows], x[rows]), jax.numpy.ones(3, "float32")
    assert fn(ones, jax.numpy.array([0, -1], "int8")).tolist() == [1, 1]
    with pytest.raises(IndexError):
        fn(ones, jax.numpy.array([0, 3]))
    for invalid in (ones[:2], ones[None], jax.numpy.full(3, 0.1, "float64")):
        with pytest.raises(TypeError):
            fn(invalid, [0])


@pytest.mark.parametrize(
    "stats, expected",
    [
        (None, np.inf),
        ({}, np.inf),
        ({"bytes_limit": 0}, np.inf),
        ({"bytes_limit": 9}, 9),
    ],
)
def test_memory_limit_is_infinite_without_device_stats(stats, expected):
    class Device:
        platform = "gpu"
        memory_stats = staticmethod(lambda: stats)

    assert get_memory_limit(Device) == expected
