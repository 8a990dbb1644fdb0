"""Dynamic programs, transforms, checksums and escape times."""

import numpy as np

import pytensor
import pytensor.tensor as pt
from benchmarks.harness import Tensor, run_loop, scan


def build_nussinov(N: int, seq: Tensor) -> Tensor:
    def fill_row(i: Tensor, best: Tensor) -> Tensor:
        def fill_cell(j: Tensor, best: Tensor) -> Tensor:
            paired = best[i + 1, j - 1] + (pt.eq(seq[i] + seq[j], 3) & (j - i > 1))
            split = (best[i, i:j] + best[i + 1 : j + 1, j]).max()
            return best[i, j].set(pt.maximum(paired, split))

        return run_loop(pt.arange(i + 1, N), fill_cell, best)

    return run_loop(pt.arange(N - 1, -1, -1), fill_row, pt.zeros((N, N), "int32"))


def build_floyd_warshall(path: Tensor) -> Tensor:
    return run_loop(
        pt.arange(path.shape[0]), lambda k, D: pt.minimum(D, D[:, k, None] + D[k]), path
    )


def build_stockham_fft(N: int, R: int, K: int, x: Tensor, y: Tensor) -> Tensor:
    """Radix-`R` FFT of `x` in `K` stages. `y` is NPBench's output buffer and is not read."""
    digits = np.arange(R)
    butterfly = pt.as_tensor(np.exp(-2j * np.pi * np.outer(digits, digits) / R))

    def apply_stage(stage: Tensor, signal: Tensor) -> Tensor:
        block_count, block_length = R**stage, R ** (K - stage - 1)
        blocks = signal.reshape((block_count, R, block_length)).transpose(1, 0, 2)
        twiddle = pt.exp(
            -2j
            * np.pi
            * pt.arange(R)[:, None]
            * pt.arange(block_count)
            / (R * block_count)
        )
        return (
            butterfly @ (blocks * twiddle[:, :, None]).reshape((R, N // R))
        ).reshape((N,))

    return run_loop(pt.arange(K), apply_stage, x)


def build_go_fast(a: Tensor) -> Tensor:
    return a + run_loop(
        pt.arange(a.shape[0]),
        lambda i, total: total + pt.tanh(a[i, i]),
        pt.zeros((), a.dtype),
    )


def build_crc16(data: Tensor, poly: int = 0x8408) -> Tensor:
    """Reflected CRC-16 of the bytes in `data`. PyTensor has no shift operators, hence `//` and `*`."""

    def process_bit(
        bit_index: Tensor, register: Tensor, byte: Tensor
    ) -> tuple[Tensor, ...]:
        return pt.where(
            (register ^ byte) & 1, (register // 2) ^ poly, register // 2
        ), byte // 2

    def process_byte(byte: Tensor, register: Tensor) -> Tensor:
        return run_loop(pt.arange(8), process_bit, register, byte.astype("int64"))[0]

    checksum = (
        ~run_loop(data, process_byte, pt.constant(0xFFFF, dtype="int64")) & 0xFFFF
    )
    return (checksum % 256) * 256 | checksum // 256


def build_mandelbrot1(
    xmin: float,
    xmax: float,
    ymin: float,
    ymax: float,
    XN: int,
    YN: int,
    maxiter: int,
    horizon: float,
) -> list[Tensor]:
    """Final iterates and escape times, updating the bounded points through a boolean mask."""
    c = pt.as_tensor(
        np.linspace(xmin, xmax, XN) + 1j * np.linspace(ymin, ymax, YN)[:, None]
    )

    def iterate_points(t: Tensor, z: Tensor, escape: Tensor) -> tuple[Tensor, ...]:
        bounded = abs(z) < horizon
        return z[bounded].set(z[bounded] ** 2 + c[bounded]), escape[bounded].set(t)

    # Shared initial values: with constants only, constant folding would run the loop at compile time.
    initial = [
        pytensor.shared(np.zeros((YN, XN), dtype)) for dtype in ("complex128", "int64")
    ]
    z, escape = run_loop(pt.arange(maxiter), iterate_points, *initial)
    return [z, escape[pt.eq(escape, maxiter - 1)].set(0)]


def build_mandelbrot2(
    xmin: float,
    xmax: float,
    ymin: float,
    ymax: float,
    XN: int,
    YN: int,
    maxiter: int,
    horizon: float,
) -> Tensor:
    """Escape times, iterating only the points that are active."""
    grid = np.linspace(xmin, xmax, XN)[:, None] + 1j * np.linspace(ymin, ymax, YN)
    c = pt.as_tensor(grid.ravel())

    def iterate_points(
        t: Tensor, z: Tensor, active: Tensor, escape: Tensor
    ) -> tuple[Tensor, ...]:
        z = z * z + c[active]
        escaped = abs(z) > horizon
        return z[~escaped], active[~escaped], escape[active[escaped]].set(t + 1)

    initial = [
        pytensor.shared(v)
        for v in (
            np.zeros(grid.size, complex),
            np.arange(grid.size),
            np.zeros(grid.size, int),
        )
    ]
    return (
        scan(iterate_points, pt.arange(maxiter), initial)[2][-1].reshape(grid.shape).T
    )
