#!/usr/bin/env python
"""Time PyTensor against hand-written JAX, after checking that the results agree.

A NAME is a workload, a suite or the start of a path from --list. The suites:

    workloads    idiomatic PyTensor against hand-written JAX (the default)
    steps        their sequential iterations and conditionals, as planned for a GPU
    recurrences  filters and simulators, with and without loop kernels
    textbooks    ten programs from other fields, against hand-written JAX
    spellings    one kernel written in three ways
    families     each family of Ops at capacity, against static shapes
    forms        Ops on the host, and sparse minibatches
    models       PyMC models, by the standalone lowering and as functions
    compile      growth of the first call with size, and peak memory
    scaling      growth of the first call with a graph's width or depth
    static       graphs with no run-time length; runs under upstream PyTensor too
    npbench      NPBench's programs with loops, against its hand-written JAX
    npbench_gradients
                 their values, against `pt.grad` and `jax.grad`

The last two need `--npbench CHECKOUT`, a clone of spcl/npbench, whose code they run.

For example `cholesky band`, `families/sort` or `compile/growth`. The exit status is 1
if a benchmark fails or misses its target.
"""

import argparse
import json
import os
import platform
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import jax


# Last on the path, so that the checkout's partial `pytensor/` shadows nothing.
sys.path += map(str, Path(__file__).resolve().parents[:2])

from benchmarks import (
    compilation,
    families,
    forms,
    models,
    recurrences,
    scaling,
    spellings,
    static,
    steps,
    textbooks,
    workloads,
)
from benchmarks.harness import Result
from benchmarks.npbench import suite as npbench

import pytensor


jax.config.update("jax_enable_x64", True)

SUITES: dict[str, tuple[Iterable[str], Callable[..., Result]]] = {
    "workloads": (workloads.WORKLOADS, workloads.run_benchmark),
    "steps": (workloads.WORKLOADS, steps.run_benchmark),
    "recurrences": (recurrences.NAMES, recurrences.run_benchmark),
    "textbooks": (textbooks.PROGRAMS, textbooks.run_benchmark),
    "spellings": (spellings.KERNELS, spellings.run_benchmark),
    "families": (families.NAMES, families.run_benchmark),
    "forms": (forms.BENCHMARKS, forms.run_benchmark),
    "models": (models.MODELS, models.run_benchmark),
    "compile": (compilation.NAMES, compilation.run_benchmark),
    "scaling": (scaling.GRAPHS, scaling.run_benchmark),
    "static": (static.GRAPHS, static.run_benchmark),
    "npbench": (npbench.PROGRAMS, npbench.run_benchmark),
    "npbench_gradients": (
        npbench.DIFFERENTIABLE,
        partial(npbench.run_benchmark, is_gradient=True),
    ),
}
PATHS = [f"{suite}/{name}" for suite, (names, _) in SUITES.items() for name in names]


def find_matching_paths(name: str) -> list[str]:
    """Return the benchmark paths that the command-line argument `name` selects."""
    prefix = f"workloads/{name}/" if name in workloads.WORKLOADS else f"{name}/"
    paths = [path for path in PATHS if f"{path}/".startswith(prefix)]
    if not paths:
        raise argparse.ArgumentTypeError(f"no benchmark is called {name!r}; see --list")
    return paths


def run_path(path: str, options: argparse.Namespace) -> Result:
    """Run the benchmark at `path`. An exception becomes a result that misses its target."""
    suite, name = path.split("/", 1)
    extra = (options.npbench, options.preset) if suite.startswith("npbench") else ()
    try:
        return SUITES[suite][1](name, options.mode, options.scale, *extra)
    except Exception as error:
        message = " ".join(str(error).split())[:200]
        return {
            "summary": f"fails with {type(error).__name__}: {message}",
            "met": False,
        }


def print_result(path: str, result: Result) -> None:
    print(f"{path}: {result['summary']}{'' if result['met'] else '  MISSED'}")
    for variant, seconds in result.get("later", {}).items():
        note = (
            "  (no loop; not counted)"
            if variant in result.get("reformulated", ())
            else ""
        )
        print(
            f"    {variant:20} first {result['first'][variant] * 1e3:9.1f} ms  later {seconds * 1e3:10.4f} ms{note}"
        )
    sys.stdout.flush()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", type=find_matching_paths, metavar="NAME")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies each size")
    parser.add_argument("--mode", default="JAX")
    parser.add_argument(
        "--list", action="store_true", help="print every benchmark's path"
    )
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument(
        "--chart", type=Path, help="draw the workloads' speed-ups here, as SVG"
    )
    parser.add_argument("--npbench", type=Path, metavar="CHECKOUT")
    parser.add_argument(
        "--preset",
        choices=["S", "M", "L", "paper"],
        help="NPBench's sizes, in place of each program's own preset",
    )
    options = parser.parse_args()
    if options.list:
        print("\n".join(PATHS))
        return 0
    if any(paths[0].startswith("npbench") for paths in options.names):
        if not (options.npbench and (options.npbench / "bench_info").is_dir()):
            message = "--npbench must be a checkout of spcl/npbench"
            parser.error(f"{message}, but is {options.npbench}")

    environment = {
        "pytensor": pytensor.__version__,
        "jax": jax.__version__,
        "device": jax.devices()[0].device_kind,
        "machine": f"{platform.machine()}, {os.cpu_count()} cores",
        "mode": options.mode,
        "scale": options.scale,
    }
    print(", ".join(f"{key} {value}" for key, value in environment.items()))
    results = {}
    for paths in options.names or [find_matching_paths("workloads")]:
        for path in paths:
            results[path] = run_path(path, options)
            print_result(path, results[path])

    speedups = {
        path.removeprefix("workloads/"): result["speed_up"]
        for path, result in results.items()
        if "speed_up" in result
    }
    if options.json:
        options.json.write_text(
            json.dumps({**environment, "results": results}, indent=1) + "\n"
        )
    if options.chart and speedups:
        from benchmarks.chart import write_chart

        write_chart(
            speedups,
            f"{options.mode} mode on {environment['device']}, scale {options.scale:g}",
            options.chart,
        )
    for line in npbench.summarize_results(results):
        print(line)
    missed = [path for path, result in results.items() if not result["met"]]
    print(f"Missed: {', '.join(missed)}" if missed else "Every target is met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
