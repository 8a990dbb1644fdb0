"""Materialization: optimization barriers around slices that XLA would recompute per element.

On a CPU, XLA fuses slices of a state into their consumers, which then cannot use vector
instructions::

    D = minimum(D, D[:, k, None] + D[k])   ->   column, row = barrier(D[:, k]), barrier(D[k])
                                                D = minimum(D, column[:, None] + row)

The same applies to a vector that is padded in order to be shifted.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from pytensor.link.jax.arrays import Array
from pytensor.link.jax.jaxpr_passes import dataflow
from pytensor.link.jax.jaxpr_passes.dataflow import Equations


def materialize_slices(
    jaxpr: Jaxpr,
    carry_count: int,
    min_pad_size: int,
    min_slice_size: int,
    min_reuse: int,
) -> Jaxpr:
    """Return the `jaxpr` of an iteration, with barriers around slices and pads of its states.

    The states are the last `carry_count` inputs. A pad needs a result of `min_pad_size`
    elements. A slice needs `min_slice_size`, and the largest result of `jaxpr` must be
    `min_reuse` times as large.
    """
    states = set(jaxpr.invars[len(jaxpr.invars) - carry_count :])
    varying = dataflow.find_dependents(jaxpr.eqns, states)
    max_slice_size = dataflow.find_largest_result_size(jaxpr.eqns) // min_reuse

    def rewrite_equation(equation: JaxprEqn) -> Equations:
        name, params = equation.primitive.name, equation.params
        source = dataflow.filter_variables(equation.invars[:1])
        is_varying_pad = name == "pad" and source <= varying
        if is_varying_pad and _is_vector_pad(equation, min_pad_size):
            return _inline_function(equation, partial(_pad_by_concatenation, **params))
        if name == "dynamic_slice" and source <= states:
            size = dataflow.count_atom_elements(equation.outvars[0])
            if min_slice_size <= size <= max_slice_size:
                bind = partial(equation.primitive.bind, **params)
                materialize = lambda *x: lax.optimization_barrier(bind(*x))
                return _inline_function(equation, materialize)
        return [equation]

    return jaxpr.replace(eqns=[e for old in jaxpr.eqns for e in rewrite_equation(old)])


def _is_vector_pad(pad: JaxprEqn, min_size: int) -> bool:
    """Return whether `pad` only extends the ends, to a vector, row or column of `min_size`."""
    [result], config = pad.outvars, pad.params["padding_config"]
    at_ends = all(min(low, high) >= 0 and not between for low, high, between in config)
    size = dataflow.count_atom_elements(result)
    return at_ends and size >= min_size and size in dataflow.get_atom_shape(result)


def _pad_by_concatenation(
    data: Array, value: Array, padding_config: Sequence[tuple[int, int, int]]
) -> Array:
    """Compute `lax.pad` as a concatenation, which does not test each element's index."""

    def make_margin(axis: int, width: int) -> list[Array]:
        shape = (*data.shape[:axis], width, *data.shape[axis + 1 :])
        return [lax.optimization_barrier(jnp.full(shape, value))] if width else []

    for axis, (low, high, _) in enumerate(padding_config):
        parts = [*make_margin(axis, low), data, *make_margin(axis, high)]
        data = jnp.concatenate(parts, axis)
    return lax.optimization_barrier(data)


def _inline_function(equation: JaxprEqn, function: Callable[..., Array]) -> Equations:
    """Return the equations of `function`, on the inputs and the output of `equation`."""
    jaxpr = jax.make_jaxpr(function)(*(atom.aval for atom in equation.invars))
    formals = [*jaxpr.invars, *jaxpr.outvars]
    actuals = dict(zip(formals, [*equation.invars, *equation.outvars], strict=True))

    def rename_atoms(atoms: Sequence[dataflow.JaxprAtom]) -> list[Any]:
        return [actuals.get(a, a) if isinstance(a, Var) else a for a in atoms]

    return [
        e.replace(invars=rename_atoms(e.invars), outvars=rename_atoms(e.outvars))
        for e in jaxpr.eqns
    ]
