"""Differentiate a random Scan as PyMC's samplers do: data frozen, and with `jax.grad`."""

import jax
import numpy as np

import pytensor
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from tests.fuzz.random_graph import RandomGraph
from tests.fuzz.scans import add_random_scan
from tests.link.jax.helpers import REFERENCE, compile_standalone


def generate_differentiable_scan(seed):
    """Return a graph of a cost with no truncated gradient and no list input."""
    graph = RandomGraph(seed)
    graph.outputs.append(
        graph.add_value(f"pt.tanh({add_random_scan(graph)} / 4).sum()")
    )
    if "truncate_gradient" in str(graph) or "length(" in str(graph):
        return generate_differentiable_scan(seed + (1 << 32))
    return graph


def make_gradient_functions(graph):
    """Return functions for the cost and its gradients: by `jax.grad`, and in Python."""
    input_values = {
        v.variable: x[0] for v, x in (graph.arguments | graph.shared).items()
    }
    point = {
        v: input_values[v]
        for v in (value.variable for value in graph.parameters)
        if v in input_values
    }
    free = {v: v.type() for v in point}
    frozen = {
        v: v.type.filter_variable(pt.constant(x)) for v, x in input_values.items()
    }
    cost = graph_replace(graph.outputs[0].variable, frozen | free, strict=False)
    inputs, values = list(free.values()), list(point.values())

    def compute_actual_values():
        fn = compile_standalone(inputs, [cost])
        value, gradients = jax.jit(jax.value_and_grad(lambda x: fn(*x)[0]))(values)
        return [np.asarray(x) for x in (value, *gradients)]

    def compute_expected():
        gradients = pt.grad(cost, inputs, disconnected_inputs="ignore")
        outputs = [cost, *gradients]
        return pytensor.function(inputs, outputs, REFERENCE, on_unused_input="ignore")(
            *values
        )

    return compute_actual_values, compute_expected
