"""Reading the overlapping windows of consecutive iterations as shifted slices.

`jax.vmap` would gather the windows, and XLA would reduce each by a short loop on scalars.
Shifted slices are contiguous across the batch, so the reduction is vectorized::

    [x[t : t + 3].max() for t in range(n)]    ->    stack([x[:n], x[1 : n + 1], x[2 : n + 2]]).max(0)
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxpr_as_fun

from pytensor.link.jax.arrays import Array, PyTree, get_jax_dtype
from pytensor.link.jax.cost_model import batching as thresholds
from pytensor.link.jax.jaxpr_passes import dataflow
from pytensor.link.jax.jaxpr_passes.hoisting import hoist_results
from pytensor.link.jax.loops.codegen.traced_body import TracedBody


class SlidingWindows(NamedTuple):
    """Windows of the `widths`, which `traced` takes as its hoisted results."""

    traced: TracedBody
    #: Computes the array and the start of each window, from the inputs of an iteration.
    locate: Jaxpr
    widths: list[int]

    def read_batch(
        self, first: Array, rows: PyTree, carry: PyTree, size: int
    ) -> PyTree:
        """Return `rows` with the windows of the `size` iterations that start at `first`."""
        inputs = first, jax.tree.map(lambda x: x[0], rows), carry
        locations = jaxpr_as_fun(self.locate)(*jax.tree.leaves(inputs))

        def read_windows(array: Array, start: Array, width: int) -> Array:
            # An inactive iteration may be out of bounds, which must not shift the others.
            padded = jnp.pad(array, size)
            span = lax.dynamic_slice(
                padded, [start + size], [size + width - 1], allow_negative_indices=False
            )
            return jnp.stack([span[k : k + size] for k in range(width)]).T

        return rows[0], [
            *map(read_windows, locations[::2], locations[1::2], self.widths)
        ]


def extract_windows(traced: TracedBody) -> SlidingWindows | None:
    """Return the windows in `traced` that move by one element, if shifted slices are faster."""
    jaxpr, scope = traced.subtrace.jaxpr, traced.subtrace.scope
    target, counter = scope.target, jaxpr.invars[0]
    if not target.costs.is_cpu or target.may_differentiate or target.is_sharded:
        return None
    if not thresholds.has_only_reductions(jaxpr):
        return None
    varying = dataflow.find_dependents(jaxpr.eqns, jaxpr.invars)
    offsets = _find_counter_offsets(jaxpr, counter, varying)

    def is_window(equation: JaxprEqn) -> bool:
        if equation.primitive.name != "dynamic_slice" or len(equation.invars) != 2:
            return False
        [width], operands = equation.params["slice_sizes"], equation.invars
        if not 1 < width <= thresholds.MAX_SHIFTED_WINDOW_WIDTH:
            return False
        array, start = (dataflow.filter_variables([x]) for x in operands)
        return bool(array - varying) and bool(start & offsets)

    if not (reads := [*filter(is_window, jaxpr.eqns)]):
        return None
    locations = [x for read in reads for x in read.invars]
    equations = dataflow.find_required_equations(jaxpr.eqns, locations)
    locate = jaxpr.replace(eqns=equations, outvars=locations)
    input_count = len(jaxpr.invars) - len(jax.tree.leaves(traced.carry_shapes))
    _, remainder = hoist_results(jaxpr, [x.outvars[0] for x in reads], input_count)
    widths = [read.params["slice_sizes"][0] for read in reads]
    return SlidingWindows(traced.replace_jaxpr(remainder), locate, widths)


def _find_counter_offsets(jaxpr: Jaxpr, counter: Var, varying: set[Var]) -> set[Var]:
    """Return the variables of `jaxpr` that are `counter` plus a value outside `varying`."""
    offsets = {counter}
    for equation in jaxpr.eqns:
        operands = [v for v in equation.invars if isinstance(v, Var) and v in varying]
        if len(operands) != 1 or operands[0] not in offsets:
            continue
        name, result = equation.primitive.name, equation.outvars[0]
        is_cast = equation.params.get("new_dtype") == get_jax_dtype("int64")
        is_shift = name == "add" or (
            name == "sub" and equation.invars[0] is operands[0]
        )
        if is_cast or is_shift:
            offsets.add(result)
    return offsets
