"""Ways of using and extending upstream's JAX mode."""

import functools
from contextlib import contextmanager

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pytensor
import pytensor.tensor as pt
from pytensor.compile.executor import Function
from pytensor.compile.maker import FunctionMaker
from pytensor.compile.mode import JAX, Mode
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.link.jax.linker import JAXLinker
from pytensor.scalar.basic import Add
from pytensor.scan.op import Scan
from pytensor.tensor.math import Dot
from pytensor.tensor.subtensor import Subtensor
from tests.link.jax.helpers import compile_function, compile_standalone, scan


def test_function_subclass_receives_calls():
    calls, x = [], pt.dvector()

    class LoggedFunction(Function):
        def __call__(self, *args):
            calls.append(args)
            return super().__call__(*args)

    maker = FunctionMaker(
        [pytensor.In(x)], pytensor.Out(x.sum()), mode=JAX, function_class=LoggedFunction
    )
    fn = maker.create([None])
    assert (fn(np.ones(2)), len(calls), type(fn)) == (2, 1, LoggedFunction)


@contextmanager
def wrap_dispatch(op_type, transform):
    original = jax_funcify.dispatch(op_type)

    @jax_funcify.register(op_type)
    @functools.wraps(original)
    def funcify_wrapped(op, **kwargs):
        lowering = original(op, **kwargs)
        return lambda *inputs: transform(lowering(*inputs))

    try:
        yield
    finally:
        jax_funcify.register(op_type, original)


@pytest.mark.parametrize(
    "op_type, build, expected",
    [
        (Dot, lambda m: m @ m, 2),
        (Subtensor, lambda m: m[1:], 1),
        (Add, lambda m: m.shape[0] + m.shape[1], 4),
        (Scan, lambda m: scan(lambda row: row.sum(), m), 2),
    ],
)
def test_wrapped_dispatch_function_is_used(op_type, build, expected):
    m = pt.dmatrix()
    with wrap_dispatch(op_type, lambda result: -result):
        assert np.all(compile_function([m], build(m))(np.ones((2, 2))) == -expected)


def test_jit_compile_override_runs_on_each_call():
    used, x, calls = [], pt.dvector(), pytensor.shared(0)

    class JitCompileLinker(JAXLinker):
        def jit_compile(self, fn):
            jitted = super().jit_compile(fn)
            return lambda *args: used.append(1) or [*map(np.asarray, jitted(*args))]

    mode = Mode(JitCompileLinker(), JAX.provided_optimizer)
    fn = compile_function([x], x[x.argmax() + 1], mode, updates={calls: calls + 1})
    assert (fn([2.0, 1]), fn([2.0, 0]), len(used)) == (1, 0, 2)
    with pytest.raises(IndexError):
        fn([1.0, 2])
    assert calls.get_value() == 2


def test_fgraph_convert_override_is_used():
    x, total = pt.dvector(), pytensor.shared(0.0)

    class FgraphConvertLinker(JAXLinker):
        def fgraph_convert(self, fgraph, input_storage, storage_map, **kwargs):
            fn = super().fgraph_convert(fgraph, input_storage, storage_map, **kwargs)
            return functools.wraps(fn)(lambda *args: [2 * out for out in fn(*args)])

    mode = Mode(FgraphConvertLinker(), JAX.provided_optimizer)
    fn = compile_function([x], x[1:].sum(), mode, updates={total: total + 1})
    assert (fn(np.ones(3)), fn(np.ones(3)), total.get_value()) == (4, 4, 6)


@pytest.mark.parametrize(
    "build",
    [
        lambda m: pt.tanh(m).sum(1),
        lambda m: m[:, 1:].mean(0) + m[0, :2],
        lambda m: m[:, 0].inc(1.0)[:, [2, 0]],
        lambda m: pt.concatenate([m, m * 2]).reshape((-1,)),
        lambda m: pt.special.softmax(m @ np.eye(3), axis=-1) + pt.zeros_like(m),
        lambda m: scan(lambda column, total: total + column, m.T, m[:, 0])[-1],
        lambda m: pt.grad(pt.sin(m[:, 1]).sum(), m),
    ],
)
def test_export_supports_symbolic_batch_size(build):
    m, (b,) = pt.tensor(shape=(None, 3)), jax.export.symbolic_shape("b")
    fn = jax.jit(compile_standalone([m], [build(m)]))
    exported = jax.export.export(fn)(jax.ShapeDtypeStruct((b, 3), "float64"))
    for rows in (2, 5):
        value = np.random.default_rng(rows).normal(size=(rows, 3))
        assert_allclose(exported.call(value)[0], fn(value)[0])


def test_tracing_leaks_no_tracer():
    x, i = pt.dvector(), pt.lscalar()
    loop = scan(lambda k, s: s + x[:k].sum(), pt.arange(4), pt.zeros(()))[-1]
    out = x[i] + loop + x[x > 0].std() + pytensor.ifelse(x[0] > 0, x[i + 1], x[0])
    with jax.checking_leaks():
        fn = compile_standalone([x, i], [out])
        assert compile_function([x, i], out)(np.ones(4), 2) == 8
        assert jax.jit(fn)(np.ones(4), 2)[0] == 8
        assert jax.grad(lambda x: fn(x, 2)[0])(np.arange(4.0)).shape == (4,)


def test_function_can_be_called_inside_jit():
    weights, x = pytensor.shared(np.ones(20)), pt.dvector()
    total = compile_function([], weights[weights > 0].sum())
    assert jax.jit(lambda y: y + total())(1.0) == 21
    assert total() == 20

    for trust_input in (True, False):
        fn = compile_function([x], (x * weights).sum(), trust_input=trust_input)
        assert_allclose(jax.jit(jax.grad(fn))(np.zeros(20)), np.ones(20))
    step = compile_function([x], [], updates={weights: x})
    with pytest.raises(TypeError, match="traced arguments"):
        jax.jit(step)(np.zeros(20))
    assert weights.get_value().sum() == 20


def test_keyword_arguments_are_validated_on_every_call():
    x, y = pt.tensor("x", shape=(2,)), pt.dvector("y")
    fn, a, b = compile_function([x, y], x - y[:2]), np.array([5.0, 7]), np.ones(3)
    for actual in (fn(y=b, x=a), fn(a, y=b), fn(a, b), fn(x=[5, 7], y=b[:2])):
        np.testing.assert_array_equal(actual, [4, 6])
    for args, kwargs, message in [
        ((), dict(x=b, y=b), "shape"),
        ((a,), dict(x=a), "Multiple values"),
        ((a,), dict(z=b), "Unknown input"),
        ((a,), dict(y=np.ones((3, 1))), "dimensions"),
    ]:
        with pytest.raises(TypeError, match=message):
            fn(*args, **kwargs)
