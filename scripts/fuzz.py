#!/usr/bin/env python
"""Compare random graphs with the Python linker, and print a line per mismatch.

Examples::

    python scripts/fuzz.py --kind scans --start 0 --count 1000
    python scripts/fuzz.py --kind scans --start 417 --count 1 -v
"""

import argparse
import gc
import signal
import sys
import traceback
from collections import Counter
from pathlib import Path

import jax

from pytensor.link.jax.cost_model import costs
from pytensor.link.jax.runtime import dispatcher


# Last on the path, so that the checkout's partial `pytensor/` shadows nothing.
sys.path.append(str(Path(__file__).resolve().parents[1]))

from tests.fuzz.compare import CheckResult, check_seed
from tests.fuzz.generate import KINDS
from tests.link.jax.every_axis import SHAPE_HISTORIES
from tests.link.jax.lowerings import LOWERINGS, count_transformations


GRAPHS_BETWEEN_CLEARS = 25


class CheckTimeout(BaseException):
    """Not an `Exception`, which would be recorded as the outcome of a call."""


def raise_timeout(*_: object) -> None:
    raise CheckTimeout


def check_with_timeout(seed: int, options: argparse.Namespace) -> CheckResult:
    signal.signal(signal.SIGALRM, raise_timeout)
    signal.alarm(options.timeout)
    try:
        return check_seed(options.kind, seed, options.mode, options.floatX)
    except CheckTimeout as error:
        cause = f"no result in {options.timeout} s"
        return CheckResult("mismatch", KINDS[options.kind](seed), cause, error)
    finally:
        signal.alarm(0)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kind", choices=KINDS, default="graphs")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--floatX", choices=["float64", "float32"], default="float64")
    parser.add_argument("--mode", default="JAX")
    parser.add_argument(
        "--lowering",
        choices=LOWERINGS,
        help="force this lowering on every loop where it is legal",
    )
    parser.add_argument(
        "--axes", choices=SHAPE_HISTORIES, help="make every axis of every input dynamic"
    )
    parser.add_argument("--timeout", type=int, default=60, help="seconds per graph")
    parser.add_argument(
        "-v",
        "--verbose",
        action="store_true",
        help="print each graph, its inputs and any traceback",
    )
    options = parser.parse_args()
    # As the JAX back end does on import, which has happened by now.
    jax.config.update("jax_enable_x64", options.floatX == "float64")
    if options.lowering:
        costs.CPU = costs.ACCELERATOR = LOWERINGS[options.lowering]
    if options.axes:
        vars(dispatcher)["ShapeHistory"] = SHAPE_HISTORIES[options.axes]

    totals: Counter[str] = Counter()
    transformations: Counter[str] = Counter()
    for seed in range(options.start, options.start + options.count):
        with count_transformations() as applied:
            result = check_with_timeout(seed, options)
        transformations.update(list(+applied))
        totals[result.category] += 1
        if options.verbose:
            print(result.graph, *+applied, sep="\n# ")
            if result.error is not None:
                traceback.print_exception(result.error, file=sys.stdout)
        if result.category != "agrees":
            print(
                f"{options.kind} {seed} {result.category}: {result.cause}", flush=True
            )
        if totals.total() % GRAPHS_BETWEEN_CLEARS == 0:
            jax.clear_caches()
            gc.collect()
    for counts in transformations, totals:
        print(", ".join(f"{name} {count}" for name, count in counts.items()))
    return int(totals["mismatch"] > 0)


if __name__ == "__main__":
    sys.exit(main())
