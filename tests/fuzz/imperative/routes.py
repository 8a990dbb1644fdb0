"""The three ways in which a program is compiled. This module also runs under stock PyTensor."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import JAX
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.dispatch import jax_funcify
from tests.fuzz.imperative.oracle import compute_cost
from tests.fuzz.imperative.translation import build_graph


class Compiled(NamedTuple):
    """`run` returns the results, and `retrace` those of a new trace of the rewritten graph.

    `get_jitted` returns the JAX function and its arguments.
    """

    run: Callable
    retrace: Callable
    get_jitted: Callable


def _compile_function(program, graph, outputs):
    values = program.draw_inputs()
    arguments = [np.asarray(values[name]) for name in graph.arguments]
    function = pytensor.function(
        list(graph.arguments.values()), outputs, mode="JAX", on_unused_input="ignore"
    )

    def get_jitted():
        for container, value in zip(function.input_storage, arguments, strict=False):
            container.value = value
        if "dyn" not in pytensor.__version__:
            return function.vm.jit_fn, [x.storage[0] for x in function.input_storage]
        compiled, call, _ = function.vm.dry_run()
        return compiled.executable.compute, call.arguments

    return Compiled(
        lambda: function(*arguments), lambda: function.copy()(*arguments), get_jitted
    )


def compile_value(program):
    """Compile the outputs with `pytensor.function`."""
    graph = build_graph(program)
    return _compile_function(program, graph, graph.outputs)


def compile_pt_grad(program):
    """Compile the cost and its gradients by `pt.grad`."""
    graph = build_graph(program)
    cost, parameters = compute_cost(pt, graph.outputs), list(graph.parameters.values())
    gradients = pt.grad(cost, parameters, disconnected_inputs="ignore")
    return _compile_function(program, graph, [cost, *gradients])


def compile_jax_grad(program):
    """Compile the cost and its gradients as PyMC's samplers do."""
    graph, values = build_graph(program, is_frozen=True), program.draw_inputs()
    cost = compute_cost(pt, graph.outputs)
    fgraph = FunctionGraph(list(graph.parameters.values()), [cost])
    JAX.optimizer.rewrite(fgraph)
    function = jax_funcify(fgraph)
    build_jitted = lambda: jax.jit(jax.value_and_grad(lambda x: function(*x)[0]))
    jitted, point = build_jitted(), [values[name] for name in graph.parameters]
    return Compiled(
        lambda: jax.tree.leaves(jitted(point)),
        lambda: jax.tree.leaves(build_jitted()(point)),
        lambda: (jitted, [point]),
    )


ROUTES = {
    "value": compile_value,
    "jax.grad": compile_jax_grad,
    "pt.grad": compile_pt_grad,
}
