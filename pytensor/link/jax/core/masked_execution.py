"""Evaluating a jaxpr for one instance of a batch, under a mask of the active instances.

An inactive instance computes on arbitrary values, and the caller discards its results. The mask
keeps it from prolonging a loop, and from contributing NaN to a gradient::

    while test(x): x = f(x)     ->     while any(active &= test(x)): x = where(active, f(x), x)
    f(x) if p else g(x)         ->     where(p, f(x), g(x))  # masked by p and by ~p

`jax.vmap` alone would copy every shared operand of a conditional for each instance, and select
a loop's whole carry in each iteration.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from pytensor.link.jax.arrays import Array, PyTree
from pytensor.link.jax.core.batched_while import WhileLoop, run_masked_while
from pytensor.link.jax.core.target import Target
from pytensor.link.jax.jaxpr_passes import dataflow
from pytensor.link.jax.jaxpr_passes.control_flow import (
    find_varying_carries,
    has_control_flow,
    has_loop,
    is_conditional,
    split_scan_operands,
)
from pytensor.link.jax.kernels.primitive import call_loop


#: Their transposes only move, add or select, so that a cotangent of 0 stays 0.
_LINEAR_PRIMITIVES = {
    *("slice", "dynamic_slice", "gather", "dynamic_update_slice", "scatter", "pad"),
    *("scatter-add", "reshape", "squeeze", "transpose", "broadcast_in_dim", "rev"),
    *("concatenate", "split", "convert_element_type", "copy", "stop_gradient"),
    *("select_n", "add", "sub", "neg", "reduce_sum", "optimization_barrier"),
}


@jax.custom_batching.custom_vmap
def _is_any_active(active: Array) -> Array:
    """Return `active`, or under `jax.vmap` its disjunction over the innermost batch."""
    return active


@_is_any_active.def_vmap
def _reduce_batch(size: int, batched: PyTree, active: Array) -> tuple[Array, bool]:
    return jnp.any(active), False


@dataclass(frozen=True, eq=False)
class MaskedEvaluator:
    """Evaluates jaxprs for one instance, whose results are used only if it is `active`."""

    target: Target
    active: Array
    #: Whether `active` may be false.
    is_partial: bool = True
    #: Whether the caller applies `jax.vmap`, and maps over `active`.
    is_batched: bool = True
    #: The floats whose cotangents are masked before they reach an input, by their `id`.
    shielded: dict[int, Array] = field(default_factory=dict, init=False)
    #: The arrays that equal a carry of the enclosing while loop unless `active`, by their `id`.
    #: Each comes with the index of that carry.
    preserved: dict[int, tuple[Array, int]] = field(default_factory=dict, init=False)
    #: The results that become a carry of that loop, each with the carry's value before the step.
    previous: dict[Var, Array] = field(default_factory=dict, init=False)

    @property
    def needs_shields(self) -> bool:
        return self.is_partial and self.target.may_differentiate

    def evaluate_jaxpr(
        self, jaxpr: Jaxpr, is_varying: Sequence[bool], *arguments: Array
    ) -> list[Array]:
        """Return ``jaxpr(*arguments)``. `is_varying` says which differ between instances."""
        if not (self.needs_shields or self.preserved or has_control_flow(jaxpr.eqns)):
            return list(jaxpr_as_fun(jaxpr)(*arguments))
        inputs = (v for v, flag in zip(jaxpr.invars, is_varying, strict=True) if flag)
        varying = dataflow.find_dependents(jaxpr.eqns, inputs)
        values = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
        values |= zip(jaxpr.invars, arguments, strict=True)
        read = lambda v: v.val if isinstance(v, Literal) else values[v]
        for equation in jaxpr.eqns:
            flags = [isinstance(v, Var) and v in varying for v in equation.invars]
            operands = [*map(read, equation.invars)]
            results = self._evaluate_equation(equation, flags, operands)
            pairs = zip(equation.outvars, results, strict=True)
            values |= ((v, self._store_carry(v, x)) for v, x in pairs)
        return [*map(read, jaxpr.outvars)]

    def _store_carry(self, variable: Var, new: Array) -> Array:
        """Return the value `new` of `variable`, or its `previous` one unless `active`.

        The select is then in one kernel with the computation, which LLVM skips where it can.
        """
        if variable not in self.previous or id(new) in self.preserved:
            return new
        old = self.previous[variable]
        result = lax.optimization_barrier(lax.select(self.active, new, old))
        self.preserved[id(result)] = result, self.preserved[id(old)][1]
        return result

    def _make_child(self, condition: Array | None = None) -> "MaskedEvaluator":
        """Return an evaluator for a nested trace, which is active only where `condition` holds."""
        if condition is None:
            return replace(self)
        return replace(self, active=self.active & condition, is_partial=True)

    def _get_mask(self, is_varying: bool) -> Array:
        """Return `active`, or a mask that the batch shares for a value that it shares."""
        is_shared = self.is_batched and not is_varying
        return _is_any_active(self.active) if is_shared else self.active

    def _evaluate_equation(
        self, equation: JaxprEqn, flags: list[bool], operands: list[Array]
    ) -> Sequence[Array]:
        name, params = equation.primitive.name, equation.params
        if name == "jit":
            return self.evaluate_jaxpr(params["jaxpr"], flags, *operands)
        if self.needs_shields or has_control_flow([equation]):
            if name == "loop_kernel":
                evaluate = self._make_child().evaluate_jaxpr
                run_loop = partial(evaluate, params["call_jaxpr"], flags, *operands)
                return call_loop(run_loop, params["trip_count"], params["location"])
            if name == "while":
                return self._evaluate_while(equation, flags, operands)
            if name == "scan":
                return self._evaluate_scan(equation, flags, operands)
            if is_conditional(equation):
                return self._evaluate_cond(params["branches"], flags, operands)
            if name == "remat2":
                evaluate = self._make_child().evaluate_jaxpr
                function = partial(evaluate, params["jaxpr"], flags)
                policy = params["policy"]
                return jax.checkpoint(function, prevent_cse=False, policy=policy)(
                    *operands
                )
        if operands and id(operands[0]) in self.preserved:
            if (masked := self._mask_update(equation, operands)) is not None:
                [result] = _bind_equation(equation, masked)
                self.preserved[id(result)] = result, self.preserved[id(operands[0])][1]
                return [result]
        if self.needs_shields:
            return self._evaluate_shielded(equation, flags, operands)
        return _bind_equation(equation, operands)

    def _evaluate_shielded(
        self, equation: JaxprEqn, flags: list[bool], operands: list[Array]
    ) -> Sequence[Array]:
        """Evaluate `equation` so that an inactive instance sends only zeros to the inputs.

        A shield copies a shared array for each instance. So it stands as late as possible:
        after any indexing, before the first operation that is not linear.
        """
        name = equation.primitive.name
        exposed = [k for k, x in enumerate(operands) if self._is_exposed(x)]
        has_float_result = any(_is_float(v.aval) for v in equation.outvars)
        if not has_float_result or (exposed and name in _LINEAR_PRIMITIVES):
            return _bind_equation(equation, operands)
        mask = self._get_mask(any(flags) or not exposed)
        shield = lambda x: jnp.where(mask, x, lax.stop_gradient(x))
        results: list[Array]
        if name == "dot_general" and exposed:
            # The other operand, which may be shared, gets the product of two masked arrays.
            k = min((0, 1), key=lambda k: (not flags[k], jnp.size(operands[k])))
            operands[k] = jnp.where(mask, operands[k], jnp.zeros_like(operands[k]))
            results = [*map(shield, _bind_equation(equation, operands))]
        else:
            for k in exposed:
                operands[k] = shield(operands[k])
            results = _bind_equation(equation, operands)
        if mask is self.active:
            self.shielded.update((id(x), x) for x in results)
        return results

    def _is_exposed(self, x: Array) -> bool:
        is_traced = isinstance(x, jax.core.Tracer)
        return is_traced and _is_float(x) and id(x) not in self.shielded

    def _mask_update(
        self, equation: JaxprEqn, operands: list[Array]
    ) -> list[Array] | None:
        """Return operands with which the indexed update `equation` needs no select, if any."""
        name, mode = equation.primitive.name, equation.params.get("mode")
        if name == "dynamic_update_slice":
            array, new, *starts = operands
            shape = jnp.shape(new)
            old = lax.dynamic_slice(array, starts, shape, allow_negative_indices=False)
            return [array, jnp.where(self.active, new, old), *starts]
        if name.startswith("scatter") and mode is lax.GatherScatterMode.FILL_OR_DROP:
            array, indices, updates = operands
            if indices.size:
                return [array, jnp.where(self.active, indices, -1), updates]
        return None

    def _evaluate_cond(
        self, branches: Sequence[Jaxpr], flags: list[bool], operands: list[Array]
    ) -> Sequence[Array]:
        index, *operands = operands

        def evaluate_branch(k: int, is_selected: Array | None) -> list[Array]:
            evaluator = self._make_child(is_selected)
            return evaluator.evaluate_jaxpr(branches[k], flags[1:], *operands)

        indices = range(len(branches))
        if not flags[0]:
            functions = [partial(evaluate_branch, k, None) for k in indices]
            return lax.switch(index, functions)

        def evaluate_if_selected(k: int) -> list[Array]:
            is_selected = self.active & (index == k)
            evaluate = partial(evaluate_branch, k, is_selected)
            if not has_loop(branches[k].eqns):
                return evaluate()
            types: list[Any] = [v.aval for v in branches[k].outvars]
            skip = lambda: [jnp.zeros(x.shape, x.dtype) for x in types]
            return lax.cond(_is_any_active(is_selected), evaluate, skip)

        cases = zip(*map(evaluate_if_selected, indices), strict=True)
        return [lax.select_n(index, *values) for values in cases]

    def _evaluate_scan(
        self, equation: JaxprEqn, flags: list[bool], operands: list[Array]
    ) -> Sequence[Array]:
        params, (first, stop) = equation.params, split_scan_operands(equation)
        body = params["jaxpr"]
        flags = find_varying_carries(body, flags, first, stop)

        def run_step(carry: list[Array], rows: list[Array]) -> tuple[PyTree, PyTree]:
            evaluate = self._make_child().evaluate_jaxpr
            results = evaluate(body, flags, *operands[:first], *carry, *rows)
            return results[: len(carry)], results[len(carry) :]

        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        carry, stacks = lax.scan(
            run_step, operands[first:stop], operands[stop:], **options
        )
        return [*carry, *stacks]

    def _evaluate_while(
        self, equation: JaxprEqn, flags: list[bool], operands: list[Array]
    ) -> Sequence[Array]:
        params, is_varying = equation.params, any(flags)
        body, first = params["body_jaxpr"], params["cond_nconsts"]
        count = params["body_nconsts"]
        constants, carry = operands[: first + count], operands[first + count :]
        # Only a scalar is cheap enough to carry both shared and for each instance.
        is_array = [False] * count + [jnp.ndim(x) > 0 for x in carry]
        flags = [a or b for a, b in zip(flags[first:], is_array, strict=True)]
        flags = find_varying_carries(body, flags, count, len(flags))

        def run_masked_body(
            active: Array, constants: list[Array], carry: list[Array]
        ) -> tuple[list[Array], list[bool]]:
            # `jax.grad` does not differentiate a while loop.
            target = replace(self.target, may_differentiate=False)
            evaluator = MaskedEvaluator(target, active)
            preserved = evaluator.preserved
            preserved |= {
                id(x): (x, k) for k, x in enumerate(carry) if flags[count + k]
            }
            if target.costs.is_cpu:
                operands = (v for e in body.eqns for v in e.invars)
                reused = dataflow.filter_variables(operands)
                for k, (v, old) in enumerate(zip(body.outvars, carry, strict=True)):
                    if flags[count + k] and isinstance(v, Var) and v in reused:
                        evaluator.previous[v] = old
            results = evaluator.evaluate_jaxpr(body, flags, *constants[first:], *carry)
            sources = (preserved.get(id(x), (x, None))[1] for x in results)
            return results, [source == k for k, source in enumerate(sources)]

        loop = WhileLoop(
            params["cond_jaxpr"], body, first, flags[count:], run_masked_body
        )
        if not is_varying:
            return loop.run_instance(self._get_mask(False), constants, carry)
        return run_masked_while(loop, self.target.costs, self.active, constants, carry)


def _is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _bind_equation(equation: JaxprEqn, operands: Sequence[Array]) -> list[Array]:
    primitive = equation.primitive
    with equation.ctx.manager:
        results: Any = primitive.bind(
            *operands, **primitive.get_bind_params(equation.params)
        )
    return list(results) if primitive.multiple_results else [results]
