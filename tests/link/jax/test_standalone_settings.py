"""JAX's settings apply to the result of `jax_funcify` as they do to any JAX function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.link.jax.helpers import compile_standalone, run_in_subprocess
from tests.link.jax.test_mesh import iter_meshes, shard_rows
from tests.link.jax.test_settings import (
    GRAPHS,
    ROWS,
    SETTING_GRAPH_PAIRS,
    SETTINGS,
    count,
    rows,
)
from tests.reference import assert_same


@pytest.mark.parametrize("setting, graph", SETTING_GRAPH_PAIRS)
@pytest.mark.slow
def test_graph_runs_under_setting(setting, graph):
    output, compute_expected = GRAPHS[graph]
    fn = jax.jit(compile_standalone([rows, count], [output]))
    arguments = jnp.asarray(ROWS), jnp.asarray(3)
    with SETTINGS[setting]():
        [actual] = fn(*arguments)
    assert_same(actual, compute_expected(ROWS, 3))


def check_graphs():
    for _ in iter_meshes():
        for name, (output, compute_expected) in GRAPHS.items():
            fn, sharded = compile_standalone([rows, count], [output]), shard_rows(ROWS)
            assert_same(jax.jit(fn)(sharded, 3), [compute_expected(ROWS, 3)])
            if name == "slice":
                gradient = jax.jit(jax.grad(lambda r: fn(r, 3)[0].sum()))(sharded)
                assert_same(np.asarray(gradient)[:7, 0], np.r_[0, 0, 0, 1, 1, 1, 0] / 3)
        [doubled] = jax.jit(compile_standalone([rows], [2 * rows]))(sharded)
        assert jax.typeof(doubled) == jax.typeof(sharded)


@pytest.mark.slow
def test_graphs_run_under_mesh():
    run_in_subprocess(check_graphs, JAX_NUM_CPU_DEVICES="4")


def import_dispatch_with_old_jax():
    import importlib

    import pytensor.link.jax.dispatch

    jax.__version_info__ = (0, 10, 2)
    with pytest.raises(ImportError, match="needs JAX"):
        importlib.reload(pytensor.link.jax.dispatch)


@pytest.mark.slow
def test_dispatch_rejects_old_jax():
    run_in_subprocess(import_dispatch_with_old_jax)
