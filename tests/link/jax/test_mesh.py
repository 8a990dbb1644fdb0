"""Calls under `jax.set_mesh`, in a process with four devices."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import pytensor
import pytensor.tensor as pt
from tests.link.jax.helpers import run_in_subprocess
from tests.link.jax.test_settings import GRAPHS, ROWS, LoweringOnlyOp, count, rows, x
from tests.reference import assert_same, compile_function


def iter_meshes():
    """Enter a mesh with each type of axis in turn."""
    for axis_type in (AxisType.Explicit, AxisType.Auto):
        mesh = jax.make_mesh((4,), ("rows",), axis_types=(axis_type,))
        with jax.set_mesh(mesh):
            yield mesh


def shard_rows(value):
    return jax.device_put(value, jax.P("rows"))


def check_sharded_and_padded_inputs():
    double_fn = compile_function([x], 2 * x)
    for mesh in iter_meshes():
        sharded = shard_rows(np.ones(8))
        actual = double_fn(sharded)
        assert actual.sharding == sharded.sharding
        assert_same(actual + sharded, np.full(8, 3.0))
        for length in range(3, 23):
            actual = double_fn(np.ones(length))
            assert_same(actual, np.full(length, 2.0))
            assert actual.sharding.mesh == mesh
    assert len(double_fn(np.ones(3)).devices()) == 1
    # Without a mesh in the context, the result follows the argument.
    sharded = jax.device_put(
        np.ones(8), jax.NamedSharding(jax.make_mesh((4,), ("i",)), jax.P("i"))
    )
    assert double_fn(sharded).sharding == sharded.sharding


def check_graphs():
    for _ in iter_meshes():
        for output, compute_expected in GRAPHS.values():
            fn = compile_function([rows, count], output)
            for value in (ROWS, shard_rows(ROWS)):
                assert_same(fn(value, 3), compute_expected(ROWS, 3))


def check_updates():
    table, total = pytensor.shared(ROWS), pytensor.shared(0.0)
    updates = {table: table[:count].inc(1), total: total + table[0, 0]}
    fn = compile_function([count], [], updates=updates)
    for mesh in iter_meshes():
        table.set_value(shard_rows(ROWS))
        fn(2), fn(5)
        internal = table.get_value(return_internal_type=True)
        assert internal.sharding == jax.NamedSharding(mesh, jax.P("rows"))
        assert_same((internal - shard_rows(ROWS)).sum(), np.float64(28))
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"))):
        fn(0)
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), devices=jax.devices()[2:])):
        fn(0)
    fn(0)
    assert_same(total.get_value(), np.float64(2 * 1.2 + 3 * 2.1))


def check_draws():
    rng = pytensor.shared(np.random.default_rng(0))
    next_rng, draws = pt.random.normal(size=(count,), rng=rng, return_next_rng=True)
    fn = compile_function([count], draws, updates={rng: next_rng})
    expected = [np.asarray(fn(n)) for n in (3, 5)]
    for _ in iter_meshes():
        rng.set_value(np.random.default_rng(0))
        assert_same([fn(3), fn(5)], expected)


def check_user_lowerings():
    def add_shards(value):
        add_sum = lambda shard: shard + jax.lax.psum(shard, "rows")
        return jax.shard_map(add_sum, in_specs=jax.P("rows"), out_specs=jax.P("rows"))(
            value
        )

    for mesh in iter_meshes():
        is_explicit = bool(mesh.explicit_axes)
        reshard_value = (
            jax.sharding.reshard if is_explicit else jax.lax.with_sharding_constraint
        )
        output = LoweringOnlyOp(add_shards)(
            LoweringOnlyOp(lambda v: reshard_value(v, jax.P("rows")))(x)
        )
        assert_same(
            compile_function([x], output)(shard_rows(np.ones(8))), np.full(8, 5.0)
        )


def check_calls_from_traces():
    fn = compile_function([x], 2 * x)
    for _ in iter_meshes():
        add_result = lambda value: value + fn(np.ones(1))
        sharded = shard_rows(np.ones(8))
        assert_same(jax.jit(add_result)(sharded), np.full(8, 3.0))
        mapped = jax.shard_map(
            add_result, in_specs=jax.P("rows"), out_specs=jax.P("rows")
        )
        assert_same(jax.jit(mapped)(sharded), np.full(8, 3.0))


@pytest.mark.parametrize(
    "check",
    [
        check_sharded_and_padded_inputs,
        pytest.param(check_graphs, marks=pytest.mark.slow),
        pytest.param(check_updates, marks=pytest.mark.slow),
        pytest.param(check_draws, marks=pytest.mark.slow),
        pytest.param(check_user_lowerings, marks=pytest.mark.slow),
        pytest.param(check_calls_from_traces, marks=pytest.mark.slow),
    ],
)
def test_function_under_mesh_of_four_devices(check):
    run_in_subprocess(check, JAX_NUM_CPU_DEVICES="4")
