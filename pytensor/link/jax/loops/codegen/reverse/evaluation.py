"""Evaluating a jaxpr so that each large array passes through its reads, one after another.

Control flow that reads an array returns it too, as its *alias*, and a scan carries that. So
the reverse pass holds one cotangent for the array, which `accesses` updates in place.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.jaxpr_passes import dataflow
from pytensor.link.jax.jaxpr_passes.access_ordering import schedule_reads_first
from pytensor.link.jax.jaxpr_passes.dataflow import JaxprAtom
from pytensor.link.jax.loops.codegen.reverse import (
    accesses,
    checkpoints,
    structure,
    undo,
)


#: The results of control flow, and the aliases of its inputs by index.
type ThreadedResults = tuple[list[Any], dict[int, Any]]


class ThreadedEvaluation:
    """One evaluation of `jaxpr` on `arguments`, which gives `outputs`.

    Parameters
    ----------
    mutable_inputs
        The inputs that depend on a loop's carry, and so may be written later.
    may_undo
        Whether a scan may keep an undo log.
    logged
        The results of the writes that get an entry in `log`.
    """

    def __init__(
        self,
        jaxpr: Jaxpr,
        arguments: Sequence[Any],
        mutable_inputs: set[Var],
        may_undo: bool,
        logged: Collection[Var] = (),
    ):
        variables = *jaxpr.constvars, *jaxpr.invars
        self._values = dict(zip(variables, (*jaxpr.consts, *arguments), strict=True))
        self._mutable = dataflow.find_dependents(jaxpr.eqns, mutable_inputs)
        self._may_undo, self._logged = may_undo, logged
        #: The arrays that `jaxpr` does not compute whole, and for a reshaped one its source.
        self._buffers = {variable: variable for variable in jaxpr.invars}
        self.log: dict[Var, accesses.LogEntry] = {}
        for equation in schedule_reads_first(jaxpr, structure.has_partial_write):
            with equation.ctx.manager:
                self._evaluate_equation(equation)
        self.outputs = list(map(self.get_value, jaxpr.outvars))

    def get_value(self, atom: JaxprAtom) -> Any:
        """Return the value of `atom`, as its last read returned it."""
        if isinstance(atom, Literal):
            return atom.val
        if (source := self._buffers.get(atom, atom)) is atom:
            return self._values[atom]
        return lax.reshape(self._values[source], dataflow.get_atom_shape(atom))

    def _replace_value(self, variable: Any, value: Any) -> None:
        source = self._buffers.get(variable, variable)
        shape = dataflow.get_atom_shape(source)
        self._values[source] = accesses.reshape_in_place(value, shape)

    def _get_accessed_array(self, access: JaxprEqn) -> Any:
        variable: Any = access.invars[0]
        value = self._values[self._buffers[variable]]
        return accesses.reshape_in_place(value, dataflow.get_atom_shape(variable))

    def _evaluate_equation(self, equation: JaxprEqn) -> None:
        primitive, first = equation.primitive, next(iter(equation.invars), None)
        is_buffer = isinstance(first, Var) and first in self._buffers
        if isinstance(first, Var) and is_buffer and structure.is_reshape(equation):
            self._buffers[equation.outvars[0]] = self._buffers[first]
            return
        operands = list(map(self.get_value, equation.invars))
        is_mutable = is_buffer and first in self._mutable
        yields_buffers = is_buffer and primitive.name == "optimization_barrier"
        if is_buffer and structure.is_partial_read(equation):
            x, indices = self._get_accessed_array(equation), operands[1:]
            x, *results = accesses.read_in_place(equation, x, indices, is_mutable)
            self._replace_value(first, x)
        elif is_mutable and structure.is_partial_write(equation):
            x, others = self._get_accessed_array(equation), operands[1:]
            if (result := equation.outvars[0]) in self._logged:
                x, self.log[result] = accesses.log_write(equation, x, others)
            results, yields_buffers = (
                [accesses.write_in_place(equation, x, others)],
                True,
            )
        elif needs_rewriting(equation):
            results, yields_buffers = self._run_control_flow(equation, operands), True
        else:
            params = primitive.get_bind_params(equation.params)
            result = primitive.bind(*operands, **params)
            results = result if primitive.multiple_results else [result]
        self._values |= zip(equation.outvars, results, strict=True)
        if yields_buffers:
            self._buffers |= zip(equation.outvars, equation.outvars)

    def _run_control_flow(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        """Return the results of `equation`, and pass the arrays that it reads through it."""
        name, bodies = equation.primitive.name, structure.get_bodies(equation)
        atoms = structure.get_operands(equation, bodies[0])
        arguments = operands[len(operands) - len(atoms) :]
        # For each threaded input, whether it is mutable.
        threaded = {
            k: atom in self._mutable
            for k in structure.find_read_inputs(equation)
            if isinstance(atom := atoms[k], Var)
            if atom in self._mutable or jnp.issubdtype(atom.aval.dtype, jnp.inexact)  # type: ignore[attr-defined]
        }
        inputs = [structure.map_to_inputs(equation, x, self._mutable) for x in bodies]

        def run_body(
            body: Jaxpr, mutable: set[Var], *arguments: Any
        ) -> ThreadedResults:
            evaluation = ThreadedEvaluation(body, arguments, mutable, self._may_undo)
            aliases = {k: evaluation.get_value(body.invars[k]) for k in threaded}
            return evaluation.outputs, aliases

        functions = [partial(run_body, *x) for x in zip(bodies, inputs, strict=True)]
        if name == "scan":
            results, aliases = _run_scan(
                equation, operands, inputs[0], threaded, self._may_undo
            )
        elif structure.is_checkpoint(equation):
            policy = checkpoints.extend_policy(
                equation.params["policy"], bodies[0], inputs[0]
            )
            function = jax.checkpoint(functions[0], prevent_cse=False, policy=policy)
            results, aliases = function(*arguments)
        elif name in ("jit", "custom_jvp_call"):
            results, aliases = functions[0](*arguments)
        else:
            results, aliases = _replace_bodies(equation, functions, operands, arguments)
        for k, alias in aliases.items():
            self._replace_value(
                atoms[k], _resolve_alias(arguments[k], alias, threaded[k])
            )
        return list(results)


def needs_rewriting(equation: JaxprEqn) -> bool:
    """Return whether `equation` is control flow with a partial access, or a loop to checkpoint."""
    return bool(structure.get_bodies(equation)) and any(
        structure.is_partial_read(inner)
        or structure.is_partial_write(inner)
        or (
            inner.primitive.name == "scan"
            and checkpoints.plan_checkpoints(inner).chunk_sizes
        )
        for inner in structure.walk_control_flow([equation])
    )


def _resolve_alias(value: Any, alias: Any, is_mutable: bool) -> Any:
    """Return the array to use after `value` has passed through control flow as `alias`."""
    return alias if is_mutable else accesses.attach_tangent(value, alias)


def _run_scan(
    scan: JaxprEqn,
    operands: list[Any],
    mutable_inputs: set[Var],
    threaded: Mapping[int, bool],
    may_undo: bool,
) -> ThreadedResults:
    """Run `scan`, with the aliases of the `threaded` constants at the end of its carry."""
    constant_count, state_count = structure.count_scan_operands(scan)
    first_row, length = constant_count + state_count, scan.params["length"]
    mutable = mutable_inputs | set(structure.get_carries(scan))
    plan = undo.plan_undo(scan) if may_undo else None
    body, writes = (plan.body, plan.writes) if plan else (scan.params["jaxpr"], {})
    last_reads = plan.find_last_reads() if plan else {}
    logged = {write.outvars[0] for chain in writes.values() for write in chain}
    alias_indices = dict(enumerate(threaded, state_count))

    def run_iteration(
        constants: Sequence[Any], carry: Sequence[Any], rows: Sequence[Any]
    ) -> undo.Iteration:
        arguments = [*constants, *carry[:state_count], *rows]
        for index, k in alias_indices.items():
            arguments[k] = _resolve_alias(constants[k], carry[index], threaded[k])
        evaluation = ThreadedEvaluation(body, arguments, mutable, may_undo, logged)
        aliases = (evaluation.get_value(body.invars[k]) for k in threaded)
        return undo.Iteration(
            [*evaluation.outputs[:state_count], *aliases],
            evaluation.outputs[state_count:],
            {k: [evaluation.log[w.outvars[0]] for w in ws] for k, ws in writes.items()},
            {k: evaluation.get_value(version) for k, version in last_reads.items()},
        )

    constants, rows = operands[:constant_count], operands[first_row:]
    carry = [*operands[constant_count:first_row], *(operands[k] for k in threaded)]
    if plan:
        groups = constants, carry, rows
        results = undo.scan_with_undo_log(plan, run_iteration, groups, length, threaded)
        carry, stacks = results[: len(carry)], results[len(carry) :]
    else:
        arguments = lambda *x: run_iteration(constants, *x)[:2], carry, rows, length
        if sizes := checkpoints.plan_checkpoints(scan).chunk_sizes:
            carry, stacks = checkpoints.scan_in_chunks(*arguments, sizes)
        else:
            options = {name: scan.params[name] for name in ("reverse", "unroll")}
            carry, stacks = lax.scan(*arguments, **options)
    aliases = {k: carry[index] for index, k in alias_indices.items()}
    return [*carry[:state_count], *stacks], aliases


def _replace_bodies(
    equation: JaxprEqn,
    functions: Sequence[Callable[..., PyTree]],
    operands: Sequence[Any],
    arguments: Sequence[Any],
) -> PyTree:
    """Apply a conditional or a call to `operands`, with `functions` of `arguments` as its bodies."""
    traces = [jax.make_jaxpr(f, return_shape=True)(*arguments) for f in functions]
    bodies, shapes = zip(*traces, strict=True)
    is_conditional = equation.primitive.name == "cond"
    params = {"branches": bodies} if is_conditional else {"call_jaxpr": bodies[0]}
    results = equation.primitive.bind(*operands, **equation.params | params)
    return jax.tree.unflatten(jax.tree.structure(shapes[0]), results)
