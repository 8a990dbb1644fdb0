"""A batch of convolutions that is summed over channels."""

import jax
import numpy as np
import pytest

import pytensor.tensor as pt
from pytensor.tensor.signal import convolve1d, convolve2d
from tests.link.jax.helpers import compile_standalone
from tests.reference import (
    REFERENCE,
    assert_same,
    compare_with_reference,
    compile_function,
    scan,
)


def draw_arrays(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


def make_inputs(arrays):
    return [pt.tensor(dtype=x.dtype, shape=(None,) * x.ndim) for x in arrays]


def apply_layer(x, kernels, mode="valid"):
    convolve = convolve1d if x.ndim == 3 else convolve2d
    return convolve(x[:, None], kernels[None], mode=mode).sum(2)


def check_value_and_gradients(build, arrays):
    """Compare both routes with the reference."""
    inputs = make_inputs(arrays)
    output = build(*inputs)
    loss = pt.sin(output).sum()
    gradients = pt.grad(loss, inputs)
    fn = compare_with_reference(inputs, [output, *gradients], arrays)
    standalone = compile_standalone(inputs, [loss])
    actual = jax.jit(jax.grad(lambda xs: standalone(*xs)[0]))(arrays)
    assert_same(actual, [np.asarray(x) for x in fn(*arrays)[1:]])


@pytest.mark.parametrize(
    "shapes, mode",
    [
        ([(2, 3, 6, 5), (4, 3, 3, 2)], "valid"),
        pytest.param([(2, 3, 6, 5), (4, 3, 3, 2)], "same", marks=pytest.mark.slow),
        pytest.param([(2, 3, 6, 2), (4, 3, 2, 4)], "full", marks=pytest.mark.slow),
        pytest.param([(2, 3, 2, 2), (4, 3, 5, 3)], "valid", marks=pytest.mark.slow),
        ([(2, 3, 7), (4, 3, 3)], "full"),
        pytest.param([(2, 3, 7), (4, 3, 4)], "same", marks=pytest.mark.slow),
        pytest.param([(2, 3, 3), (4, 3, 7)], "valid", marks=pytest.mark.slow),
    ],
)
def test_layer_matches_reference(shapes, mode):
    check_value_and_gradients(
        lambda x, k: apply_layer(x, k, mode), draw_arrays(*shapes)
    )


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["valid", "full"])
@pytest.mark.parametrize(
    "build",
    [
        lambda f, x, k: f(x, k).sum(1),
        lambda f, x, k: f(x[:, None], k[None]).sum((0, 2)),
        lambda f, x, k: f(x[:, None], k[None]).transpose(3, 2, 1, 0).mean(1),
        lambda f, x, k: f(x[:, None], k[None]).sum((2, 3)),
        lambda f, x, k: f(x, k[0, 0]).sum(0),
        lambda f, x, k: scan(lambda a, b: f(a[None], k * b).sum(1), [x, k[:, 0, 0]]),
    ],
    ids=["groups", "one_sided", "transposed", "spatial", "shared_kernel", "loop"],
)
def test_other_axes_match_reference(build, mode):
    convolve = lambda x, k: convolve1d(x, k, mode)
    arrays = draw_arrays((2, 3, 6), (2, 3, 4))
    check_value_and_gradients(lambda x, k: build(convolve, x, k), arrays)


@pytest.mark.parametrize("is_static", [False, True])
def test_layer_and_gradients_are_three_convolutions(is_static):
    arrays = draw_arrays((8, 16, 6, 6), (16, 16, 3, 3))
    static_inputs = [pt.tensor(dtype=x.dtype, shape=x.shape) for x in arrays]
    inputs = static_inputs if is_static else make_inputs(arrays)
    gradients = pt.grad(pt.sin(apply_layer(*inputs)).sum(), inputs)
    lowered = jax.jit(compile_standalone(inputs, gradients)).lower(*arrays).as_text()
    assert lowered.count("stablehlo.convolution") == 3
    assert "8x16x16x4x4" not in lowered


def test_padded_batch_ignores_nan_in_padding():
    x, kernels = arrays = draw_arrays((8, 4, 6), (2, 4, 3))
    x[5:], x[:, 3], kernels[:, 3] = np.nan, np.nan, np.inf
    inputs, n = make_inputs(arrays), pt.lscalar("n")
    count = (pt.arange(8) < n).sum()
    output = apply_layer(inputs[0][:count, : count - 2], inputs[1][:, : count - 2])
    outputs = [output, pt.grad((output**2).sum(), inputs[1])]
    compare_with_reference([*inputs, n], outputs, (x, kernels, 5), (x, kernels, 4))


def test_infinity_in_kernel_does_not_spread():
    x, kernels = arrays = draw_arrays((2, 2, 5), (2, 2, 3))
    kernels[0, 0, 0] = np.inf
    inputs = make_inputs(arrays)
    outputs = [apply_layer(*inputs, "full"), convolve1d(*inputs, "valid").sum(1)]
    compare_with_reference(inputs, outputs, (x, kernels))


def test_run_time_width_matches_reference():
    arrays = draw_arrays((2, 2, 7), (2, 2, 3))
    inputs, n = make_inputs(arrays), pt.lscalar("n")
    output = apply_layer(inputs[0][..., :n], inputs[1])
    compare_with_reference([*inputs, n], output, (*arrays, 5))


@pytest.mark.parametrize(
    "shapes", [[(2, 3, 4, 2), (2, 3, 2, 4)], [(2, 3, 4, 4), (2, 2, 2, 2)]]
)
def test_incompatible_shapes_raise(shapes):
    arrays = draw_arrays(*shapes)
    inputs = make_inputs(arrays)
    for mode in REFERENCE, "JAX":
        with pytest.raises(ValueError):
            compile_function(inputs, apply_layer(*inputs), mode)(*arrays)
