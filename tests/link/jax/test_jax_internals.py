"""The supported versions of JAX, and the private functions that the runtime relies on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytensor.tensor as pt
from pytensor.link.jax.runtime.jax_internals import trace_context
from pytensor.link.jax.runtime.placement import device_put_like
from pytensor.link.jax.version import MIN_JAX_VERSION
from tests.reference import assert_same, compile_function


def test_old_jax_error_names_required_version(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    x = pt.dvector("x")
    with pytest.raises(ImportError, match=f"needs JAX {MIN_JAX_VERSION} or later"):
        compile_function([x], 2 * x)


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2)])
def test_batched_device_put_matches_device_put(shape):
    array = np.arange(np.prod(shape) * 2, dtype="float32")[::2].reshape(shape)
    actual, expected = device_put_like(array, jnp.ones(1)), jax.device_put(array)
    assert_same(actual, array)
    assert (actual.aval, actual.sharding) == (expected.aval, expected.sharding)
    assert not actual.committed


def test_trace_context_follows_options():
    context = trace_context()
    with jax.default_matmul_precision("highest"):
        assert trace_context() != context
    assert {context: True}[trace_context()]
