"""Ordering the reads of a large array before its next update, which then stays in place.

XLA fuses a read into its consumers. If one of those follows an update of the array, XLA keeps
the old contents by copying the whole array. A barrier ends the fusion, and gives the order::

    a, b = x[i], x[j]               a = x[i];  x, a = barrier(x, a)
    x[i] = b                ->      x[i] = x[j]
    x[j] = a                        x[j] = a
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import inf
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from pytensor.link.jax.jaxpr_passes import dataflow
from pytensor.link.jax.jaxpr_passes.dataflow import Equations, JaxprAtom


#: The primitives whose bodies are ordered. A `loop_kernel` orders its own when it is lowered.
_CONTROL_FLOW = frozenset({"scan", "while", "cond", "jit", "custom_jvp_call", "remat2"})


def schedule_reads_first(
    jaxpr: Jaxpr, is_write: Callable[[JaxprEqn], bool]
) -> Equations:
    """Return the equations of `jaxpr`, with each write after all that need not follow it."""
    if jaxpr.effects:
        return jaxpr.eqns
    stages: dict[Var, int] = {}
    keys: list[tuple[int, bool, int]] = []
    for equation in jaxpr.eqns:
        operands = dataflow.filter_variables(equation.invars)
        stage = max((stages.get(variable, 0) for variable in operands), default=0)
        writes = is_write(equation)
        stages |= dict.fromkeys(equation.outvars, stage + writes)
        keys.append((stage, writes, len(keys)))
    return [jaxpr.eqns[index] for *_, index in sorted(keys)]


def order_accesses(jaxpr: Jaxpr, min_size: int, is_body: bool = False) -> Jaxpr:
    """Return `jaxpr`, with a barrier after each read that would make XLA copy an array.

    Only arrays of at least `min_size` elements are considered. `is_body` says whether `jaxpr`
    belongs to a loop, a conditional or a call.
    """
    if not any(
        _is_large_update(e, min_size) for e in dataflow.walk_equations(jaxpr.eqns)
    ):
        return jaxpr
    written = {id(e): _find_written_arrays(e, min_size) for e in jaxpr.eqns}
    equations = schedule_reads_first(jaxpr, lambda e: bool(written[id(e)]))
    writes = [written[id(e)] for e in equations]
    # XLA computes a program's output before an update by itself, but not before control flow.
    in_control_flow = is_body or any(
        written[id(e)] and e.primitive.multiple_results for e in equations
    )
    outputs = jaxpr.outvars if in_control_flow else []
    late_reads = _find_late_reads(equations, writes, outputs)
    ordered = [_order_bodies(equation, min_size) for equation in equations]
    if not any(late_reads.values()) and all(
        a is b for a, b in zip(ordered, equations, strict=True)
    ):
        return jaxpr

    renaming: dict[Var, Var] = {}
    rename_atoms = lambda atoms: [
        renaming.get(x, x) if isinstance(x, Var) else x for x in atoms
    ]
    results = []
    for equation in ordered:
        results.append(equation.replace(invars=rename_atoms(equation.invars)))
        for result in equation.outvars:
            if arrays := late_reads.get(result):
                results.append(_make_barrier(rename_atoms([*arrays, result])))
                renaming |= zip([*arrays, result], results[-1].outvars, strict=True)
    return jaxpr.replace(eqns=results, outvars=rename_atoms(jaxpr.outvars))


def _count_elements(variable: Var) -> float:
    """Return the size of `variable`, or infinity if `jax.export` has made it symbolic."""
    size = dataflow.count_atom_elements(variable)
    return size if isinstance(size, int) else inf


def _is_large_update(equation: JaxprEqn, min_size: int) -> bool:
    is_update = equation.primitive.name.startswith(("dynamic_update", "scatter"))
    return is_update and _count_elements(equation.outvars[0]) >= min_size


def _find_written_arrays(equation: JaxprEqn, min_size: int) -> set[Var]:
    """Return the operands that `equation` may update in place, at any depth."""
    if _is_large_update(equation, min_size):
        return dataflow.filter_variables(equation.invars[:1])
    inner = dataflow.walk_equations([equation])
    types = {e.outvars[0].aval for e in inner if _is_large_update(e, min_size)}
    types &= {result.aval for result in equation.outvars}
    return {x for x in dataflow.filter_variables(equation.invars) if x.aval in types}


def _order_bodies(equation: JaxprEqn, min_size: int) -> JaxprEqn:
    if equation.primitive.name not in _CONTROL_FLOW:
        return equation
    params: dict[str, Any] = {}
    for name, value in equation.params.items():
        bodies = value if name == "branches" else (value,)
        if isinstance(bodies[0], Jaxpr):
            ordered = tuple(order_accesses(body, min_size, True) for body in bodies)
            if any(a is not b for a, b in zip(ordered, bodies, strict=True)):
                params[name] = ordered if name == "branches" else ordered[0]
    return equation.replace(params=equation.params | params) if params else equation


def _find_late_reads(
    equations: Equations, writes: Sequence[set[Var]], outputs: Sequence[JaxprAtom]
) -> dict[Var, list[Var]]:
    """Return the small results that are read from arrays, and used after their next update.

    `writes` has the arrays that each of `equations` updates.
    """
    write_indices: dict[Var, int] = {}
    for index, arrays in enumerate(writes):
        write_indices |= dict.fromkeys(arrays - write_indices.keys(), index)
    # For each value, the index of the last equation into which XLA may fuse it.
    last_uses = dict.fromkeys(dataflow.filter_variables(outputs), len(equations))
    for index, equation in reversed([*enumerate(equations)]):
        uses = [] if writes[index] else [last_uses.get(x, 0) for x in equation.outvars]
        for operand in dataflow.filter_variables(equation.invars):
            last_uses[operand] = max(index, last_uses.get(operand, 0), *uses)

    # For each large value, the arrays from which it is computed.
    sources = defaultdict(list, {array: [array] for array in write_indices})
    reads: dict[Var, list[Var]] = defaultdict(list)
    copied: set[Var] = set()
    for index, equation in enumerate(equations):
        operands = [x for x in equation.invars if isinstance(x, Var)]
        upstream = dict.fromkeys(x for v in operands for x in sources.get(v, ()))
        for array in (x for x in upstream if index < write_indices[x]):
            for result in filter(last_uses.__contains__, equation.outvars):
                if 2 * _count_elements(result) <= _count_elements(array):
                    reads[result].append(array)
                    if last_uses[result] > write_indices[array]:
                        copied.add(array)
                elif not writes[index]:
                    sources[result].append(array)
    # Across a barrier, XLA would fuse an array's other reads into its update, and then copy it.
    return {x: [*filter(copied.__contains__, arrays)] for x, arrays in reads.items()}


def _make_barrier(operands: list[Var]) -> JaxprEqn:
    [barrier] = jax.make_jaxpr(lax.optimization_barrier)(0).eqns
    return barrier.replace(invars=[*operands], outvars=[Var(x.aval) for x in operands])
