"""Runs each program in a process of its own, and summarizes the results."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Result
from benchmarks.npbench.programs import PROGRAMS


TIMEOUT_SECONDS = 600
DIFFERENTIABLE = [name for name, x in PROGRAMS.items() if x.is_differentiable]
#: NPBench's JAX `spmv` masks the whole matrix for each row, which inflates the mean.
OUTLIER = "spmv"


def run_benchmark(
    name: str,
    mode: str,
    scale: float,
    checkout: Path,
    preset: str | None,
    is_gradient: bool = False,
) -> Result:
    """Measure the program `name` at `preset`, or at its own if that is None."""
    preset = preset or PROGRAMS[name].preset
    request = json.dumps([is_gradient, str(checkout), name, preset, mode, scale])
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    process = subprocess.run(
        [sys.executable, "-P", "-m", "benchmarks.npbench.measurement", request],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))},
        stdout=subprocess.PIPE,
        timeout=TIMEOUT_SECONDS,
    )
    if process.returncode:
        raise RuntimeError(f"the process exited with status {process.returncode}")
    return {"preset": preset, **json.loads(process.stdout.splitlines()[-1])}


def summarize_results(results: dict[str, Result]) -> list[str]:
    """Return lines with the mean and worst ratios of the programs in `results` that ran."""

    def collect_values(key: str) -> dict[str, Result]:
        return {Path(path).name: x for path, x in results.items() if key in x}

    lines = []
    values = collect_values("npbench_ratio")
    ratios = {name: x["npbench_ratio"] for name, x in values.items()}
    if others := [x for name, x in ratios.items() if name != OUTLIER]:
        mean = statistics.geometric_mean(ratios.values())
        worst = min(ratios, key=ratios.__getitem__)
        lines.append(
            f"Speed-up over NPBench: geometric mean {mean:.2f}x of {len(ratios)} programs "
            f"({statistics.geometric_mean(others):.2f}x without {OUTLIER}); "
            f"worst {worst}, {ratios[worst]:.2f}x"
        )
    gradients = collect_values("gradient_ratios")
    for route in ("pt.grad", "jax.grad") if gradients else ():
        ratios = {name: x["gradient_ratios"][route] for name, x in gradients.items()}
        worst = max(ratios, key=ratios.__getitem__)
        lines.append(
            f"{route} over the value: median {statistics.median(ratios.values()):.2f}x "
            f"of {len(ratios)} programs; worst {worst}, {ratios[worst]:.2f}x"
        )
    return lines
