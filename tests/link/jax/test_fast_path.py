"""A call takes the fast path only if it passes the guards of the previous program."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.compile.ops import wrap_py
from pytensor.link.jax.cost_model.runtime import MAX_PADDED_REPEATS
from tests.link.jax.helpers import get_program
from tests.reference import REFERENCE, assert_same, compile_function


def warm_up(f, *args):
    for _ in range(4):
        f(*args)
    assert f.vm.fast_path(args) is not None
    return f


def test_fast_path_handles_other_argument_types():
    x, i = pt.dvector("x"), pt.bscalar("i")
    f = warm_up(compile_function([x, i], x[i : i + 2]), np.arange(4.0), 1)
    value = np.arange(8.0)[::2]
    for variant in value, value.tolist(), value.astype("float32"), jnp.asarray(value):
        for start in 2, np.int8(2), np.array(2, "int8"):
            assert_same(f(variant, start), value[2:])
    assert_same(f(value, i=3), value[3:])
    for invalid_args in (value, 300), (value, 0.5), (value[None], 1):
        f(value, 1)
        with pytest.raises((TypeError, OverflowError)):
            f(*invalid_args)


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_scalar_keeps_dtype_for_every_argument_type(dtype):
    x, small = pt.scalar(dtype=dtype), np.ones(2, "int8")
    f, scalar_type = compile_function([x], [x, x * small]), np.dtype(dtype).type
    for variant in (
        300,
        scalar_type(300),
        np.array(300, dtype),
        jnp.asarray(300, dtype),
        300,
    ):
        for _ in range(4):
            assert_same(f(variant), [scalar_type(300), np.full(2, 300, dtype)])
            assert not f(variant)[0].weak_type


def test_update_rejects_overflowing_integer():
    total, n = pytensor.shared(np.int64(0)), pt.lscalar()
    add = warm_up(compile_function([n], [], updates={total: total + n}), 1)
    with pytest.raises((TypeError, OverflowError)):
        add(1 << 63)
    assert total.get_value() == 5


def test_fast_path_sees_changed_shared_value():
    table = pytensor.shared(np.zeros(3))
    read, add = (
        warm_up(compile_function([], 2 * table)),
        compile_function([], [], updates={table: table + 1}),
    )
    warm_up(add)
    assert_same(read(), np.full(3, 10.0))
    compile_function([], [], REFERENCE, updates={table: table + 1})()
    add()
    assert_same([read(), read()], np.full((2, 3), 14.0))
    table.get_value(borrow=True)[0] = 0
    assert_same(read(), np.array([0, 14, 14.0]))
    table.set_value(np.ones(2))
    add()
    assert_same(read(), np.full(2, 4.0))


def test_fast_path_follows_jax_settings():
    x = pt.dscalar()
    f = warm_up(compile_function([x], pt.log(x)), 1.0)
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        f(-1.0)
    f(1.0)
    with jax.enable_x64(False):
        assert_same(warm_up(f, 1.0)(1 + 1e-12), np.log(1 + 1e-12), atol=0)
    assert jax.grad(f)(2.0) == 0.5


def test_fast_path_raises_failed_device_check():
    x = pt.dvector()
    f = warm_up(compile_function([x], x[x.sum().astype(int)]), np.array([0.5, 1.0]))
    with pytest.raises(IndexError, match="out of bounds"):
        f(np.array([0.5, 2.0]))
    assert_same(f(np.array([0.5, 0.25])), np.float64(0.5))


def test_host_callback_runs_and_raises_once():
    x, inputs_seen = pt.dvector(), []

    @wrap_py([pt.dvector], [pt.dvector], infer_shape=lambda *args: args[-1])
    def compute_sqrt(v):
        inputs_seen.append(v)
        return np.array([math.sqrt(element) for element in v])

    f = warm_up(compile_function([x], compute_sqrt(x)), np.ones(2))
    inputs_seen.clear()
    with pytest.raises(ValueError):
        f(-np.ones(2))
    assert_same(f(np.full(2, 4.0)), np.full(2, 2.0))
    assert len(inputs_seen) == 2


def test_fast_path_trims_output_of_runtime_length():
    table, n = np.arange(200.0).reshape(2, 100), pt.lscalar()
    f = warm_up(compile_function([n], pytensor.shared(table)[:, n : 2 * n]), 9)
    for k in 16, 10, 0, 40, 60, *[11] * 2 * MAX_PADDED_REPEATS, 11, 11:
        assert_same(f(k), table[:, k : 2 * k])
    assert not get_program(f, 11).output_specs[0].size_indices
