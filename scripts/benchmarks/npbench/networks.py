"""Convolutional networks, with a loop over the rows and the columns of each layer."""

from collections.abc import Callable

import pytensor.tensor as pt
from benchmarks.harness import Tensor, run_loop


def build_conv2d_bias(input: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    k = weights.shape[0]
    rows, columns = input.shape[1] - k + 1, input.shape[2] - k + 1

    def fill_row(i: Tensor, out: Tensor) -> Tensor:
        compute_pixel = lambda j: (
            input[:, i : i + k, j : j + k, :, None] * weights
        ).sum(axis=(1, 2, 3))
        return run_loop(
            pt.arange(columns), lambda j, out: out[:, i, j].set(compute_pixel(j)), out
        )

    return (
        run_loop(
            pt.arange(rows),
            fill_row,
            pt.zeros((input.shape[0], rows, columns, weights.shape[3]), input.dtype),
        )
        + bias
    )


def fill_pixels(output: Tensor, compute_pixel: Callable[..., Tensor]) -> Tensor:
    """Set `output[:, i, j] = compute_pixel(i, j)` in a loop over rows and a loop over columns."""

    def fill_row(i: Tensor, image: Tensor) -> Tensor:
        return run_loop(
            pt.arange(output.shape[2]),
            lambda j, image: image[:, i, j].set(compute_pixel(i, j)),
            image,
        )

    return run_loop(pt.arange(output.shape[1]), fill_row, output)


def convolve_images(images: Tensor, weights: Tensor) -> Tensor:
    """Valid cross-correlation of NHWC `images` with square HWIO `weights`, stored as float32."""
    k = weights.shape[0]
    shape = (
        images.shape[0],
        images.shape[1] - k + 1,
        images.shape[2] - k + 1,
        weights.shape[3],
    )

    def compute_pixel(i: Tensor, j: Tensor) -> Tensor:
        return (
            (images[:, i : i + k, j : j + k, :, None] * weights)
            .sum(axis=(1, 2, 3))
            .astype("float32")
        )

    return fill_pixels(pt.zeros(shape, "float32"), compute_pixel)


def pool_images(images: Tensor) -> Tensor:
    """The maximum of each 2 x 2 block of NHWC `images`."""
    batch_size, height, width, channel_count = images.shape

    def compute_pixel(i: Tensor, j: Tensor) -> Tensor:
        return images[:, 2 * i : 2 * i + 2, 2 * j : 2 * j + 2].max(axis=(1, 2))

    return fill_pixels(
        pt.zeros((batch_size, height // 2, width // 2, channel_count), images.dtype),
        compute_pixel,
    )


def apply_relu(x: Tensor) -> Tensor:
    return pt.maximum(x, 0)


def normalize_batch(x: Tensor) -> Tensor:
    """NPBench's batch normalization, which takes the root of the standard deviation, not of the variance."""
    return (x - x.mean(axis=0, keepdims=True)) / pt.sqrt(
        x.std(axis=0, keepdims=True) + 1e-5
    )


def build_resnet(input: Tensor, conv1: Tensor, conv2: Tensor, conv3: Tensor) -> Tensor:
    batch_size, height, width, _ = input.shape
    features = pt.zeros((batch_size, height + 2, width + 2, conv1.shape[3]))
    features = apply_relu(
        normalize_batch(features[:, 1:-1, 1:-1].set(convolve_images(input, conv1)))
    )
    features = apply_relu(normalize_batch(convolve_images(features, conv2)))
    return apply_relu(normalize_batch(convolve_images(features, conv3)) + input)


def build_lenet(
    input: Tensor,
    conv1: Tensor,
    conv1bias: Tensor,
    conv2: Tensor,
    conv2bias: Tensor,
    fc1w: Tensor,
    fc1b: Tensor,
    fc2w: Tensor,
    fc2b: Tensor,
    fc3w: Tensor,
    fc3b: Tensor,
    N: int,
    C_before_fc1: int,
) -> Tensor:
    features = input
    for weights, bias in (conv1, conv1bias), (conv2, conv2bias):
        features = pool_images(apply_relu(convolve_images(features, weights) + bias))
    features = features.reshape((N, C_before_fc1))
    for weights, bias in (fc1w, fc1b), (fc2w, fc2b):
        features = apply_relu(features @ weights + bias)
    return features @ fc3w + fc3b
