#!/usr/bin/env python
"""Check random imperative programs against NumPy, and their cost against stock PyTensor.

Examples::

    python scripts/fuzz_programs.py 0:3000
    python scripts/fuzz_programs.py 417 --shrink
"""

import argparse
import faulthandler
import gc
import sys
from collections import Counter
from pathlib import Path

import jax


# Last on the path, so that the checkout's partial `pytensor/` shadows nothing.
sys.path.append(str(Path(__file__).resolve().parents[1]))

from tests.fuzz.imperative.checks import check_route
from tests.fuzz.imperative.generator import generate_program
from tests.fuzz.imperative.routes import ROUTES
from tests.fuzz.imperative.shrinking import shrink_program
from tests.fuzz.imperative.translation import format_program
from tests.link.jax.lowerings import count_transformations


SEEDS_BETWEEN_CLEARS = 10
TIMEOUT_SECONDS = 900


def parse_seeds(text: str) -> range:
    bounds = [int(part) for part in text.split(":")]
    return range(*bounds) if len(bounds) > 1 else range(bounds[0], bounds[0] + 1)


def check_seed(seed: int, options: argparse.Namespace) -> bool:
    """Print the failures of `seed`, and return whether there are none."""
    program, expected = generate_program(seed)
    if options.verbose:
        print(f"# seed {seed}, thresholds {program.thresholds}", flush=True)
        print(format_program(program), flush=True)
    # XLA cannot be interrupted, so a hang ends the process with a traceback.
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
    failures = [
        failure
        for route in options.route or ROUTES
        for failure in check_route(
            program, expected, route, checks_kernels=options.kernels
        )
    ]
    faulthandler.cancel_dump_traceback_later()
    for failure in failures:
        print(seed, program.thresholds or "default", *failure, sep=" | ", flush=True)
    if failures and options.shrink:
        print(format_program(shrink_program(program, failures[0])), flush=True)
    return not failures


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("seeds", nargs="+", type=parse_seeds, help="N or START:STOP")
    parser.add_argument("--route", action="append", choices=ROUTES)
    parser.add_argument(
        "--kernels", action="store_true", help="also run with loop kernels forced"
    )
    parser.add_argument("--shrink", action="store_true", help="reduce each failure")
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="print each program"
    )
    options = parser.parse_args()

    outcomes: Counter[str] = Counter()
    transformations: Counter[str] = Counter()
    for seed in (seed for seeds in options.seeds for seed in seeds):
        with count_transformations() as taken:
            outcomes["agree" if check_seed(seed, options) else "fail"] += 1
        transformations.update(list(+taken))
        if outcomes.total() % SEEDS_BETWEEN_CLEARS == 0:
            jax.clear_caches()
            gc.collect()
    for counts in transformations, outcomes:
        print(", ".join(f"{name} {count}" for name, count in counts.items()))
    return int(outcomes["fail"] > 0)


if __name__ == "__main__":
    sys.exit(main())
