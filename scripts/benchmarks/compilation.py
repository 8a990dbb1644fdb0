"""How compile time grows with the size of a loop, and how much memory a loop uses.

Each measurement runs in a new process, so that no cache or freed block is reused.
"""

import ctypes
import gc
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax

from benchmarks import workloads
from benchmarks.harness import Result, time_call
from benchmarks.loops import CHOLESKY_SIZE


MEMORY_MATRIX_SIZE = 2000
MAX_COPIES = 6
MAX_COMPILE_GROWTH = 2
MAX_MEMORY_RATIO = 1.5

LOOPS = ("cholesky", "interleave", "chain", "band", "prefix_attention", "ragged_groups")
NAMES = [
    "growth/cholesky",
    "growth/chain",
    "copies/cholesky",
    *(f"memory/{name}" for name in LOOPS),
]


def run_in_new_process[T](fn: Callable[..., T], *args: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def measure_compile_seconds(name: str, mode: str, scale: float) -> float:
    """Return the time of the first call of the workload `name`, minus its run time."""
    call = workloads.WORKLOADS[name](mode, scale).candidate
    return time_call(call)[0] - time_call(call)[0]


def read_status_bytes(field: str) -> int:
    (kilobytes,) = re.findall(
        rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text()
    )
    return int(kilobytes) * 1024


def measure_peak_bytes(name: str, variant: str, mode: str, scale: float) -> int:
    """Return the peak resident memory during a call, minus the memory before it.

    The compiler's memory is excluded by measuring the second call. Needs Linux with glibc.
    """
    call = workloads.WORKLOADS[name](mode, scale).calls[variant]
    jax.block_until_ready(call())
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = read_status_bytes("VmRSS")
    jax.block_until_ready(call())
    return read_status_bytes("VmHWM") - before


def measure_growth(name: str, mode: str, scale: float) -> Result:
    small, large = (
        run_in_new_process(measure_compile_seconds, name, mode, scale * k)
        for k in (0.2, 2)
    )
    return {
        "compile_seconds": {"n": small, "10n": large},
        "summary": f"compiles in {small:.2f} s, and {large:.2f} s at ten times the size (at most {MAX_COMPILE_GROWTH}x)",
        "met": large <= MAX_COMPILE_GROWTH * small,
    }


def measure_copies(name: str, mode: str, scale: float) -> Result:
    size = int(MEMORY_MATRIX_SIZE * scale)
    copy_count = run_in_new_process(
        measure_peak_bytes, name, "ours", mode, size / CHOLESKY_SIZE
    ) / (8 * size**2)
    return {
        "copies": copy_count,
        "summary": f"peak of {copy_count:.1f} copies of the matrix at n = {size} (under {MAX_COPIES})",
        "met": copy_count < MAX_COPIES,
    }


def measure_memory(name: str, mode: str, scale: float) -> Result:
    fastest = workloads.run_benchmark(name, mode, scale)["fastest_by_hand"]
    candidate_bytes, baseline_bytes = (
        run_in_new_process(measure_peak_bytes, name, variant, mode, scale)
        for variant in ("ours", fastest)
    )
    return {
        "peak_bytes": {"ours": candidate_bytes, fastest: baseline_bytes},
        "summary": f"peak of {candidate_bytes / 1e6:.1f} MB; {fastest} {baseline_bytes / 1e6:.1f} MB (at most {MAX_MEMORY_RATIO}x)",
        "met": candidate_bytes <= MAX_MEMORY_RATIO * baseline_bytes,
    }


def run_benchmark(name: str, mode: str, scale: float) -> Result:
    kind, workload = name.split("/")
    return {
        "growth": measure_growth,
        "copies": measure_copies,
        "memory": measure_memory,
    }[kind](workload, mode, scale)
