import gc

import jax
import pytest

import pytensor


# Tracing allocates many objects, and each full collection scans all of JAX's caches.
gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="session")
def raise_rewrite_errors():
    # By default a rewrite that crashes is only logged, and the test would pass.
    with pytensor.config.change_flags(on_opt_error="raise", on_shape_error="raise"):
        yield


@pytest.fixture(scope="module")
def quick_compilation():
    """Skip LLVM's optimizations, which take most of the time of a test on small arrays."""
    previous = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", previous)


@pytest.fixture
def xla_loops():
    """Turn loop kernels off, for a test that inspects the loops that XLA compiles."""
    with pytensor.config.change_flags(jax__loop_kernels=False):
        yield
