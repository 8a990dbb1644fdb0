"""Standalone functions while `jax_enable_x64` is off, as it is under `floatX=float32`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import pytensor
import pytensor.tensor as pt
from pytensor import sparse
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.link.jax.primitives.x64_call import call_with_x64
from pytensor.typed_list import TypedListType
from pytensor.typed_list.basic import TypedListConstant
from tests.link.jax.helpers import (
    REFERENCE,
    assert_same,
    compile_function,
    compile_standalone,
    scan,
)


DAY = 86_400_000
DAYS = np.cumsum([1, 2, 40, 1, 60, 3])
TIMES = 1_700_000_000_000 + DAY * DAYS
RATE = np.float32(1.5)


@pytest.fixture(autouse=True)
def disable_x64():
    with jax.enable_x64(False):
        yield


def count_days(times):
    return ((times - TIMES[0]) // DAY).astype("float32")


def scan_over_times(rate, index):
    def advance_level(time, level, previous):
        return level + rate * ((time - previous) // DAY).astype("float32"), time

    initial = [pt.zeros((), "float32"), pt.constant(TIMES[0])]
    return scan(advance_level, pt.constant(TIMES), initial)[0]


def scan_growing_state(rate, index):
    times = scan(lambda time: time + DAY, None, index, n_steps=100)
    return rate * (times // DAY).astype("float32")


def read_list(rate, index):
    items = TypedListConstant(TypedListType(pt.lvector), [TIMES[:2], TIMES[2:]])
    return rate * count_days(items[index])


def multiply_sparse(rate, index):
    matrix = sparse.as_sparse_variable(scipy.sparse.csr_matrix(TIMES[:, None]))
    return rate * count_days(sparse.structured_dot(matrix, index[None, None]))


def read_constant(data, index, origin=0, scale=1):
    return ((pt.constant(data)[index] - origin) / scale).astype("float32")


WIDE_GRAPHS = {
    "constant": lambda rate, index: rate * count_days(pt.constant(TIMES)[index]),
    "uint64": lambda rate, index: (
        rate * (pt.constant(np.uint64([7, 2**63 + 5]))[index] % np.uint64(9))
    ),
    "uint32": lambda rate, index: rate * (pt.constant(np.uint32([7, 2**32 - 1]))[index] > index),
    "sequence": scan_over_times,
    "state": scan_growing_state,
    "product": lambda rate, index: rate * ((index + 99) * DAY // DAY).astype("float32"),
    "range": lambda rate, index: rate * (pt.arange(100) * DAY > index).sum(),
    "sum": lambda rate, index: rate * (pt.constant(np.int32([2**30] * 9)) * (index > 0)).sum(),
    "float_to_integer": lambda rate, index: rate * ((rate * 2**33).astype("int64") % 7),
    "list": read_list,
    "sparse": multiply_sparse,
    "int32_seconds": lambda rate, index: (
        rate * read_constant(np.int32([0, 1_700_000_001]), index, np.float64(1.7e9))
    ),
    "float64_seconds": lambda rate, index: rate * read_constant(1.7e9 + DAYS, index, 1.7e9),
    "float64_underflow": lambda rate, index: rate * pt.log(np.float64(1e-300) * rate),
}  # fmt: skip


@pytest.mark.parametrize("name", WIDE_GRAPHS)
def test_wide_values_are_not_narrowed(name):
    rate, index = pt.fscalar("rate"), pt.lscalar("index")
    cost = WIDE_GRAPHS[name](rate, index).sum()
    outputs = [cost, pt.grad(cost, rate)]
    with pytensor.config.change_flags(cxx=""):
        expected = compile_function([rate, index], outputs, REFERENCE)(RATE, 1)
    standalone = compile_standalone([rate, index], [cost])
    step = jax.jit(jax.value_and_grad(lambda *arguments: standalone(*arguments)[0]))
    assert_same(step(RATE, 1), [*map(np.float32, expected)], rtol=1e-6)


def test_narrow_values_are_traced_in_32_bits():
    weights, index = pt.fvector("weights"), pt.lscalar("index")
    design = np.linspace(0, 1, 12).reshape(6, 2)
    terms = scan(
        lambda day, row: day * pt.exp(row @ weights),
        [*map(pt.constant, (DAYS, design))],
    )
    cost = terms[:index].mean() + terms[terms.argmax()] + (terms > 1).sum()
    jaxpr = jax.make_jaxpr(compile_standalone([weights, index], [cost]))(
        np.float32([1, 2]), 3
    )
    assert "x64_call" not in str(jaxpr)
    assert jaxpr.out_avals[0].dtype == "float32"


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist])
def test_wide_argument_gives_wide_output(convert):
    times = pt.lvector("times")
    [actual] = compile_standalone([times], [times[::-1] + 1])(convert(TIMES))
    assert_same(actual, TIMES[::-1] + 1)


def test_wide_list_and_sparse_arguments():
    items, matrix = TypedListType(pt.lvector)("items"), sparse.csr_matrix(dtype="int64")
    assert_same(compile_standalone([items], [items[1]])([DAYS, TIMES]), [TIMES])
    argument = scipy.sparse.csr_matrix(TIMES[None])
    assert_same(
        compile_standalone([matrix], [matrix.toarray()])(argument), [TIMES[None]]
    )


def test_wide_shared_value_with_traced_argument():
    times, rate = pytensor.shared(TIMES), pt.fscalar("rate")
    times.set_value(TIMES + DAY)
    compiled = compile_function([rate], (rate * count_days(times)).sum())
    assert jax.grad(compiled)(RATE) == DAYS.sum()
    [total] = compiled.vm.jit_fn(RATE, TIMES + DAY)
    assert_same(total, np.float32(RATE * DAYS.sum()))
    # nutpie reads this attribute of `jax.jit`.
    assert compiled.vm.jit_fn._fun(RATE, TIMES + DAY) == (total,)


def test_single_node_keeps_wide_constant():
    node = pt.constant(TIMES)[pt.lscalar()].owner
    assert_same(jax_funcify(node.op, node=node)(TIMES, 2), TIMES[2])


def test_output_is_int32_if_it_fits_and_raises_otherwise():
    days = pt.lscalar("days")
    standalone = compile_standalone([days], [days * DAY])
    assert_same(jax.jit(standalone)(2), [np.int32(2 * DAY)])
    with pytest.raises(Exception, match=r"OverflowError.*does not fit int32"):
        np.asarray(jax.jit(standalone)(100)[0])


def test_symbolic_shapes_reject_wide_constant():
    x = pt.fvector("x")
    standalone = compile_standalone([x], [count_days(pt.constant(TIMES) + x.shape[0])])
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32")
    with pytest.raises(OverflowError, match="jax_enable_x64 is off"):
        jax.export.export(jax.jit(standalone))(shape)


def test_function_compiled_without_x64_keeps_declared_dtypes():
    base, real = pt.lvector("base"), pt.dvector("real")
    compiled = compile_function([base, real], [base**base, pt.complex(real, real)])
    expected = [np.array([15**15]), np.array([0.1 + 0.1j])]
    assert_same(compiled([15], [0.1]), expected, rtol=0, atol=0)


def test_array_that_jax_has_narrowed_is_not_narrowed_again():
    times = TIMES.copy()
    cached = jax.jit(lambda offset: offset + times)
    cached(1)
    offset, argument = pt.lscalar("offset"), pt.lvector("argument")
    constant = pt.TensorConstant(pt.lvector, times)
    assert constant.data is times
    inputs, outputs = [offset, argument], [constant + offset, argument + offset]
    standalone, compiled = (
        compile_standalone(inputs, outputs),
        compile_function(inputs, outputs),
    )
    expected = [TIMES + 1] * 2
    assert_same(jax.jit(lambda offset: standalone(offset, times))(1), expected)
    assert_same(compiled.vm.jit_fn(1, times), expected)
    assert_same(compiled(1, times), expected)


def run_recurrence(rate):
    """Its derivatives fail to trace if only `jax.enable_x64` surrounds it."""

    def advance_level(level, time):
        level = jnp.tanh(level * rate + (time % 7) / 7)
        return level, jax.lax.switch(time % 2, [jnp.sin, jnp.cos], level)

    levels = jax.lax.scan(advance_level, jnp.zeros((), "float64"), TIMES + DAYS)[1]
    return jax.checkpoint(jnp.prod)(levels).astype("float32")


TRANSFORMATIONS = {
    "eager_gradient": jax.grad,
    "gradient_of_jit": lambda f: jax.grad(jax.jit(f)),
    "second_derivative": lambda f: jax.jit(jax.grad(jax.grad(f))),
    "forward_over_reverse": lambda f: jax.jit(jax.jacfwd(jax.grad(f))),
    "gradient_of_checkpoint": lambda f: jax.jit(jax.grad(jax.checkpoint(f))),
    "vmap": lambda f: lambda x: jax.vmap(jax.jit(jax.grad(f)))(jnp.stack([x, x / 2])),
    "pmap": lambda f: lambda x: jax.pmap(jax.grad(f))(jnp.stack([x])),
    "gradient_of_map": lambda f: jax.grad(lambda x: jax.lax.map(f, x * jnp.ones(2, "f")).sum()),
    "gradient_of_cond": lambda f: jax.jit(jax.grad(lambda x: jax.lax.cond(x > 0, f, jnp.sin, x))),
    "export": lambda f: lambda x: jax.export.export(jax.jit(jax.grad(f)))(x).call(x),
}  # fmt: skip


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=() if name in ("vmap", "gradient_of_jit") else pytest.mark.slow
        )
        for name in TRANSFORMATIONS
    ],
)
def test_call_with_x64_supports_transformation(name):
    transform = TRANSFORMATIONS[name]
    with jax.enable_x64():
        expected = np.asarray(transform(run_recurrence)(RATE))
    actual = transform(lambda rate: call_with_x64(lambda: run_recurrence(rate)))(RATE)
    assert_same(actual, expected, rtol=1e-5)


def test_large_argument_that_jax_has_narrowed_is_not_narrowed_again():
    times = np.resize(TIMES, 10_000)
    cached = jax.jit(lambda offset: offset + times)
    cached(1)
    argument = pt.lvector("argument")
    compiled = compile_function([argument], argument + 1)
    for _ in range(3):
        assert_same(compiled(times), times + 1)
