"""The reverse pass of a loop: partial accesses transposed in place, and bounded residuals.

The loop runs as it was emitted unless JAX differentiates it. Its derivative is that of an
equivalent loop, in which `evaluation` threads each large array through its `accesses`. That
loop saves an `undo` log instead of large reads, and has `checkpoints` if it is long.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Jaxpr, jaxpr_as_fun
from jax.interpreters.partial_eval import JaxprTracer

from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.subtraces import replay_jaxpr, trace_jaxpr
from pytensor.link.jax.loops.codegen.reverse import checkpoints, structure, undo
from pytensor.link.jax.loops.codegen.reverse.derivatives import Derivative, define_jvp
from pytensor.link.jax.loops.codegen.reverse.evaluation import (
    ThreadedEvaluation,
    needs_rewriting,
)


def run_reversibly(scope: Scope, run_loop: Callable[[Scope], PyTree]) -> PyTree:
    """Return the arrays that `run_loop` computes in a child of `scope`."""
    child = scope.make_child()
    trace_loop = lambda: (run_loop(child), child.status_builder.build_status())
    closure, shapes = trace_jaxpr(trace_loop)
    if any(map(needs_rewriting, closure.eqns)):
        jaxpr = closure.replace(constvars=[], invars=closure.constvars)
        evaluate_loop = lambda *operands: jaxpr_as_fun(jaxpr)(*operands)
        evaluate_loop.__qualname__ = structure.LOOP_FUNCTION_NAME
        evaluate_loop.__name__ = structure.LOOP_FUNCTION_NAME
        loop = define_jvp(evaluate_loop, partial(_differentiate_loop, jaxpr))
        outputs = loop(*closure.consts)
        results, status = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
        _record_recomputation(scope, jaxpr)
    else:
        results, status = replay_jaxpr(closure, shapes)
    scope.merge_children(status, child)
    return results


def _differentiate_loop(
    jaxpr: Jaxpr, primals: Sequence[Any], tangents: Mapping[int, Any]
) -> tuple[list[Any], dict[int, Any]]:
    # JAX stages the tangents that it will transpose. An undo log would slow forward mode.
    may_undo = any(isinstance(t, JaxprTracer) for t in tangents.values())
    evaluate = lambda *x: ThreadedEvaluation(jaxpr, x, set(), may_undo).outputs
    return Derivative(evaluate, primals, tangents)(primals, tangents.values())


def _record_recomputation(scope: Scope, jaxpr: Jaxpr) -> None:
    """Record for `explain` what the gradient of each outermost scan of `jaxpr` recomputes."""
    for equation in jaxpr.eqns:
        if equation.primitive.name != "scan":
            for body in structure.get_bodies(equation):
                _record_recomputation(scope, body)
        elif log := undo.plan_undo(equation):
            scope.trace_info.recomputations.append((scope.path, str(log)))
        elif (chunks := checkpoints.plan_checkpoints(equation)).chunk_sizes:
            scope.trace_info.recomputations.append((scope.path, str(chunks)))
