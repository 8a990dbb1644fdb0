"""Undo logs: a loop that reads much of an array, and writes little, saves what it overwrites.

The reverse pass restores the array one iteration at a time, and recomputes that iteration::

    for t in range(n):                  for t in reversed(range(n)):
        log[t] = x[t]                       x[t] = log[t]
        x[t] = f(x[:t])                     dx = vjp(iteration, x)(dx)
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.cost_model import reverse as thresholds
from pytensor.link.jax.jaxpr_passes import dataflow
from pytensor.link.jax.loops.codegen.reverse import accesses, checkpoints, structure
from pytensor.link.jax.loops.codegen.reverse.derivatives import Derivative, define_jvp
from pytensor.link.jax.loops.codegen.reverse.structure import count_bytes
from pytensor.link.jax.primitives.linear_map import apply_linear_map


class UndoPlan(NamedTuple):
    """The `body` of a scan, and the `writes` to log, in order, by the index of their carry."""

    body: Jaxpr
    writes: dict[int, list[JaxprEqn]]
    saved_bytes: int

    def __str__(self) -> str:
        return (
            "the gradient recomputes each iteration from an undo log of about "
            f"{self.saved_bytes >> 10} KiB"
        )

    def find_last_reads(self) -> dict[int, Any]:
        """Return the last version of each array that the body reads, other than to update it."""
        updates = {id(write) for writes in self.writes.values() for write in writes}
        read = dataflow.filter_variables(
            atom for e in self.body.eqns for atom in e.invars[id(e) in updates :]
        )
        return {
            k: [ws[0].invars[0], *(w.outvars[0] for w in ws if w.outvars[0] in read)][
                -1
            ]
            for k, ws in self.writes.items()
        }


class Iteration(NamedTuple):
    """The results of an iteration. `log` and `last_reads` have the keys of `UndoPlan.writes`."""

    carry: list[Any]
    outputs: list[Any]
    log: dict[int, list[accesses.LogEntry]]
    last_reads: dict[int, Any]


#: Takes the constants, the carry and a row of each sequence.
type Step = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], Iteration]


def plan_undo(scan: JaxprEqn) -> UndoPlan | None:
    """Return a plan for `scan`, if its log is much smaller than what it reads of the arrays."""
    body, length = scan.params["jaxpr"], scan.params["length"]
    if scan.params["reverse"] or body.effects or dataflow.has_callback(body):
        return None
    carries = structure.get_carries(scan)
    body = structure.inline_checkpoint(body)
    producers = {e.outvars[0]: e for e in body.eqns if structure.is_partial_write(e)}
    writes: dict[int, list[JaxprEqn]] = {}
    logged_bytes = read_bytes = 0
    for k, carry in enumerate(carries):
        version, chain = body.outvars[k], list[JaxprEqn]()
        while isinstance(version, Var) and version in producers:
            chain.insert(0, producers[version])
            version = chain[0].invars[0]
        if chain and version is carry:
            writes[k] = chain
            logged_bytes += count_bytes(x for write in chain for x in write.invars[1:])
            read_bytes += _count_read_bytes(body, chain)
        else:
            logged_bytes += count_bytes([carry])
    # The final arrays are saved too, which matters inside another loop.
    saved_bytes = length * logged_bytes + count_bytes(carries[k] for k in writes)
    residual_bytes = checkpoints.plan_checkpoints(scan).unchunked_bytes
    avoided_bytes = min(length * read_bytes, residual_bytes)
    is_profitable = avoided_bytes >= max(
        thresholds.MIN_UNDO_GAIN * saved_bytes, thresholds.MIN_UNDONE_BYTES
    )
    if writes and is_profitable and saved_bytes <= thresholds.MAX_RESIDUAL_BYTES:
        return UndoPlan(body, writes, saved_bytes)
    return None


def _count_read_bytes(body: Jaxpr, writes: Sequence[JaxprEqn]) -> int:
    """Return the bytes that `body` reads from the array that `writes` update."""
    versions = {writes[0].invars[0], *(write.outvars[0] for write in writes)}
    return sum(
        count_bytes(e.outvars if structure.is_partial_read(e) else writes[0].outvars)
        for e in body.eqns
        if not structure.is_partial_write(e)
        if not versions.isdisjoint(dataflow.filter_variables(e.invars))
    )


def scan_with_undo_log(
    plan: UndoPlan,
    step: Step,
    operands: tuple[list[Any], list[Any], list[Any]],
    length: int,
    threaded: Collection[int],
) -> list[Any]:
    """Return the final carry and the stacked outputs of `step`, given its `operands`.

    The carry ends with the aliases of the constants at the indices `threaded`.
    """
    leaves, tree = jax.tree.flatten(operands)

    def run_loop(*leaves: Any) -> list[Any]:
        constants, carry, rows = jax.tree.unflatten(tree, leaves)
        carry, stacks = lax.scan(
            lambda *x: step(constants, *x)[:2], carry, rows, length
        )
        return [*carry, *stacks]

    def run_logged(*leaves: Any) -> tuple[list[Any], PyTree]:
        constants, carry, rows = jax.tree.unflatten(tree, leaves)
        saved = [k for k in range(len(carry) - len(threaded)) if k not in plan.writes]

        def run_iteration(carry: list[Any], row: list[Any]) -> PyTree:
            results = step(constants, carry, row)
            return results.carry, (
                results.outputs,
                (_select(carry, saved), results.log),
            )

        carry, (stacks, tape) = lax.scan(run_iteration, carry, rows, length)
        return [*carry, *stacks], (_select(carry, plan.writes), tape)

    def compute_jvp(
        primals: Sequence[Any], tangents: Mapping[int, Any]
    ) -> tuple[list[Any], dict[int, Any]]:
        # The tangent of a threaded constant reaches the loop only through its alias.
        tangents = {k: t for k, t in tangents.items() if k not in threaded}
        derivative = Derivative(run_loop, primals, tangents)
        outputs, saved = run_logged(*primals)
        residuals, residual_tree = jax.tree.flatten((list(primals), saved))
        input_indices, output_indices = list(tangents), derivative.output_indices

        def push_forward(residuals: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
            primals, _ = jax.tree.unflatten(residual_tree, residuals)
            return list(derivative(primals, arrays)[1].values())

        def pull_back(residuals: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
            primals, saved = jax.tree.unflatten(residual_tree, residuals)
            operands = jax.tree.unflatten(tree, primals)
            cotangents = dict(zip(output_indices, arrays, strict=True))
            results = _run_reverse(
                plan, step, operands, saved, input_indices, cotangents
            )
            return [results[k] for k in input_indices]

        arrays = apply_linear_map(
            push_forward, pull_back, residuals, [*tangents.values()]
        )
        return outputs, dict(zip(output_indices, arrays, strict=True))

    return list(define_jvp(run_loop, compute_jvp)(*leaves))


def _run_reverse(
    plan: UndoPlan,
    step: Step,
    operands: PyTree,
    saved: PyTree,
    input_indices: Collection[int],
    cotangents: Mapping[int, Any],
) -> dict[int, Any]:
    """Return the cotangents of `operands` by flat index, given those of the loop's outputs."""
    (constants, initial, rows), (final_arrays, tape) = operands, saved
    first_carry, first_row = len(constants), len(constants) + len(initial)
    constant_indices = [k for k in input_indices if k < first_carry]
    row_indices = [k - first_row for k in input_indices if k >= first_row]
    d_carry = {k: x for k, x in cotangents.items() if k < len(initial)}
    d_stacks = {k - len(initial): x for k, x in cotangents.items() if k not in d_carry}

    def restore_arrays(arrays: dict[int, Any], log: PyTree) -> dict[int, Any]:
        return {
            k: accesses.undo_writes(x, plan.writes[k], log[k])
            for k, x in arrays.items()
        }

    def run_iteration(state: PyTree, item: PyTree) -> PyTree:
        (arrays, d_constants, d_carry), ((others, log), row, d_outputs) = state, item
        carry = _replace(initial, others | restore_arrays(arrays, log))

        def recompute_iteration(*varying: dict[int, Any]) -> PyTree:
            results = step(*map(_replace, (constants, carry, row), varying))
            outputs = (
                _select(results.carry, d_carry),
                _select(results.outputs, d_outputs),
            )
            return outputs, results.last_reads

        indices = constant_indices, d_carry, row_indices
        varying = map(_select, (constants, carry, row), indices)
        _, pullback, arrays = jax.vjp(recompute_iteration, *varying, has_aux=True)
        # The recomputation has repeated some writes. Undoing the others changes nothing.
        arrays, gradients = lax.optimization_barrier(
            (arrays, pullback((d_carry, d_outputs)))
        )
        increments, d_carry, d_row = gradients
        d_constants = jax.tree.map(jnp.add, d_constants, increments)
        return (restore_arrays(arrays, log), d_constants, d_carry), d_row

    zeros = jax.tree.map(jnp.zeros_like, _select(constants, constant_indices))
    state, items = (final_arrays, zeros, d_carry), (tape, rows, d_stacks)
    (_, d_constants, d_carry), d_rows = lax.scan(
        run_iteration, state, items, reverse=True
    )
    groups = (0, d_constants), (first_carry, d_carry), (first_row, d_rows)
    return {first + k: x for first, group in groups for k, x in group.items()}


def _select(items: Sequence[Any], indices: Collection[int]) -> dict[int, Any]:
    return {k: items[k] for k in indices}


def _replace(items: Sequence[Any], replacements: Mapping[int, Any]) -> list[Any]:
    return [replacements.get(k, item) for k, item in enumerate(items)]
