"""Thresholds of the regions that `pt.grad` differentiates by `jax.vjp`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.cost_model.costs import Costs
from pytensor.link.jax.jaxpr_passes.dataflow import count_atom_elements, walk_equations


#: A gradient Scan stores each state twice: its trace, and the cotangent of that.
MAX_RESIDUAL_TO_CARRY_RATIO = 2
#: Storing and loading an array in each iteration costs as much as this many elements.
MIN_RESIDUAL_SIZE = 64
#: Up to this many elements, saving residuals is cheaper than running inner loops again.
MAX_SAVED_NEST_SIZE = 1 << 21
#: Differentiation slows a loop over single elements this many times more than a wavefront.
SCALAR_REVERSE_FACTOR = 4
#: The diagonals of a wavefront with less work are too short to gain from that.
MIN_FAVORED_WAVEFRONT_WORK = 1 << 19
#: On a CPU, XLA fuses no transposed product. One of up to this many terms becomes a sum.
MAX_EXPANDED_DOT_SIZE = 512
#: Up to this size, copying a state in each iteration costs less than a conditional.
MAX_COPIED_STATE_SIZE = 1024
#: A gradient Scan with an undo log is faster if it reads this share of a state's length.
MIN_UNDO_LOG_READ_SHARE = 0.5

#: The primitives whose derivatives need no residual.
_LINEAR_PRIMITIVES = frozenset(
    """add add_any sub neg reduce_sum cumsum convert_element_type copy copy_p stop_gradient
    broadcast_in_dim reshape squeeze transpose rev pad concatenate split slice iota
    dynamic_slice dynamic_update_slice gather scatter scatter-add select_n""".split()
)


def favor_wavefront(costs: Costs, work: float) -> Costs:
    """Return the `costs` by which to judge a skewed schedule of `work` under differentiation."""
    if work < MIN_FAVORED_WAVEFRONT_WORK:
        return costs
    min_gain = costs.min_reordering_gain / SCALAR_REVERSE_FACTOR
    return replace(costs, min_reordering_gain=min_gain)


def should_recompute_iteration(body: Jaxpr, carry: PyTree, trip_count: int) -> bool:
    """Return whether the residuals of `body` cost much more to store than its `carry`."""
    residual_sizes, leaves = list(_iter_residual_sizes(body)), jax.tree.leaves(carry)
    carry_sizes = [x.size for x in leaves if jnp.issubdtype(x.dtype, jnp.inexact)]
    is_nest = any(e.primitive.name == "scan" for e in walk_equations(body.eqns))
    if is_nest and trip_count * sum(residual_sizes) <= MAX_SAVED_NEST_SIZE:
        return False
    limit = MAX_RESIDUAL_TO_CARRY_RATIO * _estimate_storage_cost(carry_sizes)
    # The reverse pass carries an array that `body` indexes, and would save each copy of it.
    indexes_large_array = any(
        count_atom_elements(equation.invars[0]) > limit
        for equation in walk_equations(body.eqns)
        if equation.primitive.name in ("dynamic_slice", "gather")
    )
    return _estimate_storage_cost(residual_sizes) > limit and not indexes_large_array


def _iter_residual_sizes(jaxpr: Jaxpr) -> Iterator[int]:
    """Yield the size of each result of a nonlinear equation, over all inner iterations."""
    for equation in jaxpr.eqns:
        name, bodies = equation.primitive.name, [*jaxprs_in_params(equation.params)]
        count = equation.params["length"] if name == "scan" else 1
        for body in bodies:
            yield from (count * size for size in _iter_residual_sizes(body))
        is_scaling = any(isinstance(x, Literal) for x in equation.invars)
        if not (bodies or is_scaling or name in _LINEAR_PRIMITIVES):
            for result in equation.outvars:
                if jnp.issubdtype(result.aval.dtype, jnp.inexact):  # type: ignore[attr-defined]
                    yield count_atom_elements(result)


def _estimate_storage_cost(sizes: Iterable[int]) -> int:
    return sum(max(size, MIN_RESIDUAL_SIZE) for size in sizes)
