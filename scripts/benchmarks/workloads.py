"""Idiomatic PyTensor against hand-written JAX."""

from collections.abc import Callable

from benchmarks import (
    algorithms,
    gradients,
    krylov,
    lengths,
    loops,
    minibatch,
    nests,
    samplers,
)
from benchmarks.harness import (
    Benchmark,
    Result,
    index_builders,
    time_first_calls,
    time_later_calls,
)


#: The minimum of time(fastest baseline) / time(candidate) on a CPU.
TARGETS: dict[Callable[[str, float], Benchmark], float] = {
    minibatch.build_fetch: 0.85,
    minibatch.build_row_write: 0.85,
    minibatch.build_sgd_step: 0.9,
    minibatch.build_window: 50,
    lengths.build_sentences: 1,
    lengths.build_prefix_variance: 2,
    lengths.build_ragged_output: 0.5,
    loops.build_cholesky: 3,
    loops.build_leading_cholesky: 3,
    loops.build_interleave: 1.3,
    loops.build_chain: 1.0,
    loops.build_band: 0.95,
    loops.build_prefix_attention: 2,
    loops.build_ragged_groups: 30,
    algorithms.build_householder_qr: 0.9,
    algorithms.build_kalman_missing: 0.9,
    algorithms.build_kv_decoder: 0.9,
    algorithms.build_forward_substitution: 0.9,
    algorithms.build_lu: 0.9,
    algorithms.build_gram_schmidt: 0.9,
    algorithms.build_volterra: 0.9,
    krylov.build_lanczos: 0.84,
    krylov.build_gmres: 0.84,
    gradients.build_renewal: 0.9,
    gradients.build_group_model: 0.9,
    gradients.build_cholesky_gradient: 0.9,
    gradients.build_attention_gradient: 0.9,
    samplers.build_group_mask: 0.7,
    samplers.build_window_mask: 0.7,
    samplers.build_generous_step_limit: 0.2,
    samplers.build_hypergeometric: 0.9,
    gradients.build_chain_training: 1.0,
    **dict.fromkeys(nests.NESTS, 0.9),
}
WORKLOADS = index_builders(*TARGETS)


def run_benchmark(name: str, mode: str, scale: float) -> Result:
    return measure_speedup(WORKLOADS[name](mode, scale), TARGETS[WORKLOADS[name]])


def measure_speedup(benchmark: Benchmark, target: float) -> Result:
    first, later = time_first_calls(benchmark.calls), time_later_calls(benchmark.calls)
    fastest = min(benchmark.baselines, key=later.__getitem__)
    speedup = later[fastest] / later["ours"]
    loop_free = "".join(
        f", {later[variant] / later['ours']:.2f}x that of {variant}"
        for variant in benchmark.reformulations
    )
    return {
        "first": first,
        "later": later,
        "fastest_by_hand": fastest,
        "reformulated": list(benchmark.reformulations),
        "speed_up": speedup,
        "summary": f"{speedup:.2f}x the speed of {fastest} (target {target}x){loop_free}",
        "met": speedup >= target,
    }
