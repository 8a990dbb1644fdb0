"""Thresholds under which even the smallest loop gets a given plan, if that is legal."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from jax.extend.core import jaxprs_in_params

from pytensor.link.jax.cost_model.costs import ACCELERATOR, CPU
from pytensor.link.jax.loops.codegen import emission
from pytensor.link.jax.loops.polyhedral.emission import Emitter
from tests.link.jax.helpers import get_program


NEVER = float("inf")
_LOW_THRESHOLDS = {
    "min_reordering_gain": NEVER,
    "min_trip_count": 2,
    "max_segments": 3,
    "min_unmasked_operand": 0,
    "min_shared_operand": 0,
    "min_flipped_length": 1,
}

_SEGMENTED = replace(
    CPU,
    **_LOW_THRESHOLDS,
    min_segmented_work=0,
    min_switched_work=NEVER,
    max_batched_iteration=0,
)

LOWERINGS = {
    "plain": replace(
        CPU,
        min_reordering_gain=NEVER,
        min_trip_count=NEVER,
        min_loop_work=NEVER,
        min_unmasked_operand=0,
        min_flipped_length=1,
    ),
    "segmented": _SEGMENTED,
    "fixed": replace(
        _SEGMENTED, work_per_second=1, max_segments=4, max_saved_residual=0
    ),
    "resized": replace(_SEGMENTED, kernel_launch_work=1, max_segments=4),
    "vectorized": replace(
        ACCELERATOR,
        **_LOW_THRESHOLDS,
        min_segmented_work=0,
        max_batch_work=100,
        min_class_capacity=1,
    ),
    "reordered": replace(CPU, min_reordering_gain=0, min_loop_work=0),
    "tiled": replace(
        ACCELERATOR,
        min_reordering_gain=0,
        min_loop_work=0,
        max_batch_work=1,
        max_expansion=0.4,
    ),
    "size_classes": replace(
        CPU,
        **_LOW_THRESHOLDS,
        min_segmented_work=NEVER,
        min_switched_work=0,
        min_class_capacity=1,
    ),
}


def get_loop_plan(fn, *args):
    """Return the plan of the first loop in the program that `fn` runs for `args`."""
    return get_program(fn, *args).trace_info.loops[0].plan


@contextmanager
def count_transformations():
    """Yield a counter of the emitted nests' transformations, and of the loops' plan types."""
    counts, build_graph, run_loop = Counter(), Emitter.build_graph, emission.run_loop

    def record_nest(self, nest, schedule):
        graph = build_graph(self, nest, schedule)
        counts.update(schedule.transformations)
        return graph

    def record_loop(scope, full_body, emitted, trip_count):
        counts[type(emitted.plan).__name__] += 1
        return run_loop(scope, full_body, emitted, trip_count)

    with (
        patch.object(Emitter, "build_graph", record_nest),
        patch.object(emission, "run_loop", record_loop),
    ):
        yield counts


class ControlFlow(NamedTuple):
    """How many loop iterations, conditionals and while loops a program runs."""

    iterations: int
    conditionals: int
    while_loops: int

    @classmethod
    def from_jaxpr(cls, jaxpr):
        """Count the most expensive branch of a conditional, and one iteration of a while loop."""
        total = np.zeros(3, int)
        for equation in jaxpr.eqns:
            name, params = equation.primitive.name, equation.params
            inner = [(0, 0, 0), *map(cls.from_jaxpr, jaxprs_in_params(params))]
            counts = np.max(inner, 0) + np.array([0, name == "cond", name == "while"])
            if name in ("scan", "while"):
                counts[0] = max(counts[0], 1)
            total += counts * params.get("length", 1)
        return cls(*total.tolist())
