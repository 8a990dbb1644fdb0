"""A loop that may exit early, lowered so that `jax.grad` can differentiate it.

`jax.grad` needs a static trip count, so the iterations after the exit are inactive. Skipping
them one by one would take time proportional to the limit, so they are skipped in nested groups::

    for _ in range(1000):             for _ in range(10):
        if active: step()     ->          if active:
                                              for _ in range(10):
                                                  if active: ...

A group is recomputed for the gradient, so that a skipped group saves no residuals.
"""

from collections.abc import Callable
from math import ceil, log

import jax
import jax.numpy as jnp
from jax import lax

from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.core.padded import Array, resize_array
from pytensor.link.jax.core.subtraces import make_zeros
from pytensor.link.jax.cost_model import costs
from pytensor.link.jax.cost_model.loops import MAX_GROUP_SIZE


#: The function that `lax.scan` takes.
type ScanFunction = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]


@jax.custom_batching.custom_vmap
def _reduce_over_batch(condition: Array) -> Array:
    """Return `condition`, or under `jax.vmap` its disjunction, so that only one branch runs."""
    return condition


@_reduce_over_batch.def_vmap
def _reduce_batch(size: int, batched: PyTree, condition: Array) -> tuple[Array, bool]:
    return _reduce_over_batch(condition.any()), False


def scan_while(
    is_active: Callable[[PyTree], Array],
    run_iteration: ScanFunction,
    carry: PyTree,
    rows: PyTree,
    shapes: PyTree,
    may_be_short: bool,
) -> tuple[PyTree, PyTree]:
    """Like `lax.scan`, but inactive iterations do not run, and return zeros of `shapes`.

    `is_active` must be false after the last of `rows`, and must stay false once it is.
    Iterations are grouped only if the loop `may_be_short` compared with `rows`.
    """
    length = len(jax.tree.leaves(rows)[-1])
    max_ungrouped = costs.get_device_costs().max_ungrouped_trip_count
    is_grouped = may_be_short and length > max_ungrouped
    depth = ceil(log(length, MAX_GROUP_SIZE)) if is_grouped else 1
    widths = range(int(length ** (1 / depth)), length + 1)
    width = next(n for n in widths if n**depth >= length)

    def guard_step(step: ScanFunction, level: int) -> ScanFunction:
        is_any_active = lambda carry: _reduce_over_batch(is_active(carry))
        test = is_any_active if level else is_active

        def skip_step(carry: PyTree, rows: PyTree) -> tuple[PyTree, PyTree]:
            stack_rows = lambda x: jnp.broadcast_to(x, (width,) * level + x.shape)
            return carry, jax.tree.map(stack_rows, make_zeros(shapes))

        return lambda carry, rows: lax.cond(test(carry), step, skip_step, carry, rows)

    def make_group(level: int) -> ScanFunction:
        if level == 1:
            step = guard_step(run_iteration, 0)
        else:
            step = guard_step(make_group(level - 1), level - 1)
            step = jax.checkpoint(step, prevent_cse=False)
        return lambda carry, rows: lax.scan(step, carry, rows, length=width)

    def group_rows(x: Array) -> Array:
        padded = resize_array(x, (width**depth, *x.shape[1:]))
        return padded.reshape((width,) * depth + x.shape[1:])

    carry, stacks = make_group(depth)(carry, jax.tree.map(group_rows, rows))
    ungroup_rows = lambda x: x.reshape(width**depth, *x.shape[depth:])[:length]
    return carry, jax.tree.map(ungroup_rows, stacks)
