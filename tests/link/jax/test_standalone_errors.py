"""A failed check raises under JAX's transformations, unless a sampler would reject the point."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytensor.tensor as pt
from tests.link.jax.helpers import compile_standalone, run_in_subprocess, scan
from tests.link.jax.test_errors import DATA, parametrize_failures


def expect_error(match="out of bounds"):
    return pytest.raises(Exception, match=match)


def compile_scalar_function(build):
    x, n = pt.dvector("x"), pt.lscalar("n")
    graph = compile_standalone([x, n], [build(x, n)])
    return lambda *args: graph(*args)[0]


def run_under_jit(function, *args):
    return jax.block_until_ready(jax.jit(function)(*args))


@parametrize_failures
def test_failed_check_raises_with_source_location(build, invalid_value, error):
    fn = jax.jit(compile_scalar_function(lambda x, n: build(x, n).sum()))
    assert np.isfinite(fn(DATA, 2))
    with expect_error(f"(?s){error.__name__}.*Raised by .*test_errors.py"):
        fn(DATA, invalid_value).block_until_ready()
    assert np.isfinite(fn(DATA, 2))


TRANSFORMATIONS = {
    "none": lambda f, n: f(DATA, jnp.array(n)),
    "grad": lambda f, n: jax.grad(f)(DATA, jnp.array(n)),
    "jit of grad": lambda f, n: run_under_jit(jax.grad(f), DATA, n),
    "hessian": lambda f, n: run_under_jit(jax.hessian(f), DATA, n),
    "vmap of grad": lambda f, n: run_under_jit(
        jax.vmap(jax.grad(f), (None, 0)), DATA, np.array([0, n])
    ),
    "vmap of the floats": lambda f, n: run_under_jit(
        jax.vmap(f, (0, None)), DATA[None], n
    ),
    "grad of a scan": lambda f, n: run_under_jit(
        jax.grad(lambda x, ns: jax.lax.map(lambda n: f(x, n), ns).sum()),
        DATA,
        np.array([0, n]),
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_failed_check_raises_under_transformation(transform):
    fn = compile_scalar_function(lambda x, n: x[n] ** 2)
    assert np.isfinite(transform(fn, 2)).all()
    with expect_error():
        transform(fn, 7)


@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool"])
def test_failed_check_raises_from_discrete_output(dtype):
    fn = compile_scalar_function(lambda x, n: x.astype(dtype)[n])
    assert run_under_jit(fn, DATA, 2) == DATA.astype(dtype)[2]
    with expect_error():
        run_under_jit(fn, DATA, 7)


def test_failed_check_in_loop_raises():
    def build_loop(x, n):
        return scan(lambda k, s, x: s * x[k + n], pt.arange(3), x[0], x)[-1]

    with expect_error():
        run_under_jit(jax.grad(compile_scalar_function(build_loop)), DATA, 3)


def test_unused_output_does_not_raise():
    x, n = pt.dvector("x"), pt.lscalar("n")
    graph = compile_standalone([x, n], [x[n], x.sum()])
    assert run_under_jit(lambda *args: graph(*args)[1], DATA, 7) == DATA.sum()


@pytest.mark.parametrize(
    "build",
    [
        lambda x, n: x[n] + pt.log(x[0] - 1),
        lambda x, n: x[n] / (x[0] - 1),
        lambda x, n: x[:n] @ x[:2] + pt.log(x - 1).sum(),
    ],
)
def test_nonfinite_density_suppresses_error(build):
    fn = compile_scalar_function(build)
    assert np.isnan(run_under_jit(jax.value_and_grad(fn), DATA, 7)[0])
    with expect_error("Raised by"):
        run_under_jit(fn, DATA + 1, 7)
    # Suppressing the error of one batch element does not suppress another's.
    with expect_error("Raised by"):
        run_under_jit(jax.vmap(fn, (0, None)), np.stack([DATA, DATA + 1]), 7)


def test_nonfinite_density_suppresses_error_of_gradient():
    x, n = pt.dvector("x"), pt.lscalar("n")
    logp = x[n] ** 2 + pt.log(x[0] - 1)
    value, gradient = run_under_jit(
        compile_standalone([x, n], [logp, pt.grad(logp, x)]), DATA, 7
    )
    assert np.isnan(value) and np.isnan(gradient).all()


def test_exported_function_returns_nan_on_failed_check():
    fn = jax.jit(jax.value_and_grad(compile_scalar_function(lambda x, n: x[n] ** 2)))
    assert fn(DATA, 2)[0] == 9
    exported = jax.export.export(fn)(DATA, 2)
    assert exported.call(DATA, 2)[0] == 9
    assert np.isnan(exported.call(DATA, 7)[0])
    with expect_error():
        fn(DATA, 7)[0].block_until_ready()


@pytest.mark.parametrize(
    "build", [lambda x, n: x[n % 5], lambda x, n: x[np.array([0, 4])].sum()]
)
def test_proven_check_emits_no_callback(build):
    text = jax.jit(compile_scalar_function(build)).lower(DATA, 2).as_text()
    assert "callback" not in text and "stablehlo.case" not in text


def check_chains_on_several_devices():
    fn = jax.grad(
        compile_scalar_function(lambda x, n: pt.switch(x[n] > 1, pt.log(x[n] - 1), 0))
    )
    mesh = jax.sharding.Mesh(jax.devices(), "chains")
    batch, spec = jax.vmap(fn), jax.P("chains")
    for run_chains in (
        jax.pmap(fn),
        jax.jit(batch, in_shardings=jax.NamedSharding(mesh, spec)),
        jax.jit(jax.shard_map(batch, mesh=mesh, in_specs=spec, out_specs=spec)),
    ):
        points = np.stack([DATA, DATA])
        assert np.asarray(run_chains(points, np.array([0, 2]))).sum(1).tolist() == [
            0,
            0.5,
        ]
    with expect_error():
        jax.pmap(fn)(points, np.array([0, 7])).block_until_ready()


@pytest.mark.slow
def test_failed_check_raises_on_several_devices():
    run_in_subprocess(
        check_chains_on_several_devices,
        XLA_FLAGS="--xla_force_host_platform_device_count=2",
    )
