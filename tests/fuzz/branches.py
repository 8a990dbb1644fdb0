"""Random costs in which a `switch` discards values or derivatives that are not finite."""

import jax
import jax.numpy as jnp
import numpy as np

import pytensor
import pytensor.tensor as pt
from tests.fuzz.random_graph import CALL_COUNT, RandomGraph
from tests.link.jax.helpers import compile_standalone


SIZE = 5

# Each formula in `x` and a smooth `y`, with the condition under which it is finite.
PARTIAL_FUNCTIONS = [
    ("pt.sqrt({x})", "{x} > 0"),
    ("pt.log({x})", "{x} > 0"),
    ("{x} * pt.log({x})", "{x} > 0"),
    ("pt.log1p({x})", "{x} > -1"),
    ("{y} / {x}", "pt.neq({x}, 0)"),
    ("pt.sin({x}) / {x}", "pt.neq({x}, 0)"),
    ("{x} ** pt.sigmoid({y})", "{x} > 0"),
    ("abs({x}) ** 0.5", "pt.neq({x}, 0)"),
    ("{x} ** -2", "pt.neq({x}, 0)"),
    ("pt.arcsin({x})", "abs({x}) < 1"),
    ("pt.arctanh({x})", "abs({x}) < 1"),
    ("pt.arccosh({x})", "{x} > 1"),
    ("pt.gammaln({x})", "{x} > 0"),
    ("pt.log1mexp({x})", "{x} < 0"),
    ("pt.erfinv({x})", "abs({x}) < 1"),
    ("pt.arctan2({x}, {x} * {x} * pt.exp({y}))", "pt.neq({x}, 0)"),
    ("pt.exp(2000 * {x} + {y})", "{x} < 0"),
    ("pt.log(pt.sigmoid(40 * {x}) - pt.sigmoid(40 * {x} - 1))", "abs({x}) < 0.2"),
    ("np.array([np.nan, 1, np.inf, 2, 0]) * {x}", "np.array([0, 1, 0, 1, 1], bool)"),
]
SMOOTH_FUNCTIONS = [
    *("pt.tanh({x})", "{x} * {y}", "{x} + {y}", "{x} / (1 + {y} ** 2)", "-{x}"),
    *("pt.softplus({x})", "{x} ** 2", "pt.logaddexp({x}, {y})", "pt.cos({x})"),
    *("pt.maximum({x}, {y} + 0.1)", "pt.clip({x}, -0.9, 0.9)", "abs({x} + 0.1)"),
    "({x}[:, None] * [1.0, 0.5]).sum(1)",
    "pt.logsumexp(pt.stack([{x}, {y}]), axis=0)",
    "pt.stack([{x}, {y}]).prod(0)",
    "pt.stack([{x}, {y} + 0.1]).max(0)",
    "pt.stack([{x}, {y}], axis=1) @ [0.5, -1.0]",
]
# Each moves or combines elements, and is paired with its effect on the condition.
REARRANGEMENTS = [
    ("{}[::-1]", "{}[::-1]"),
    ("{}[[3, 0, 0, 4, 1]]", "{}[[3, 0, 0, 4, 1]]"),
    ("pt.roll({}, 2)", "pt.roll({}, 2)"),
    ("{}.cumsum()", "pt.eq((~{}).astype(int).cumsum(), 0)"),
    (f"pt.full({SIZE}, {{}}[:2].mean())", f"pt.full({SIZE}, {{}}[:2].all())"),
]


def add_grid_parameter(graph, *shape):
    """Add multiples of 1/4, so that some elements lie on the boundary of a domain."""
    values = graph.draw_per_call(
        lambda: np.asarray(graph.rng.integers(-6, 7, shape) / 4, graph.floatX)
    )
    return graph.add_parameter(values, "argument")


def add_operand(graph):
    x, y = (
        graph.draw_choice(*graph.parameters[:2]),
        graph.draw_choice(*graph.parameters),
    )
    return graph.add_value(
        graph.draw_choice(f"{x}", f"{x}", f"{x} - {y}", f"{x} * {y}", f"{x} + 0.5")
    )


def add_guarded_value(graph, depth):
    x = add_operand(graph)
    y = (
        add_guarded_value(graph, depth - 1)
        if depth and graph.draw_bool(0.4)
        else add_operand(graph)
    )
    partial_value, domain = (
        text.format(x=x, y=y) for text in graph.draw_choice(*PARTIAL_FUNCTIONS)
    )
    value, in_domain = (
        graph.add_value(partial_value),
        graph.add_value(f"pt.as_tensor({domain})"),
    )
    for _ in range(graph.draw_int(0, 2)):
        if graph.draw_bool(0.25):
            rearrange_value, rearrange_condition = graph.draw_choice(*REARRANGEMENTS)
            value, in_domain = (
                graph.add_value(rearrange_value.format(value)),
                graph.add_value(rearrange_condition.format(in_domain)),
            )
        else:
            value = graph.add_value(
                graph.draw_choice(*SMOOTH_FUNCTIONS).format(
                    x=value, y=add_operand(graph)
                )
            )
    other = (
        add_guarded_value(graph, depth - 1)
        if depth and graph.draw_bool(0.3)
        else add_operand(graph)
    )
    other = graph.draw_choice(other, other, f"pt.zeros_like({x})")
    if graph.draw_bool(0.04):
        return graph.add_value(
            f"ifelse({in_domain}[0], {value}[0], {other}[0]) + {add_operand(graph)}"
        )
    if graph.draw_bool(0.06):
        step = "lambda c, v, o: pt.switch(c, pt.sin(v), o)"
        return graph.add_value(f"scan({step}, [{in_domain}, {value}, {other}])")
    return graph.add_value(
        graph.draw_choice(
            f"pt.switch({in_domain}, {value}, {other})",
            f"pt.switch({in_domain}, {value}, 0)",
            f"pt.switch(~{in_domain}, {other}, {value})",
            f"pt.switch({in_domain} & ({add_operand(graph)} < 0.6), {value}, {other})",
            f"pt.switch({in_domain}, pt.switch({x} < 0.6, {value}, 2 * {value}), 1)",
            f"pt.switch({in_domain}, {value}, 0) * pt.switch({in_domain}, {value}, {other})",
            f"pt.switch({in_domain}[:, None], {value}[:, None] * [1.0, 2.0], 0).sum(1)",
        )
    )


def generate_guarded_cost(seed):
    graph = RandomGraph(seed)
    (
        add_grid_parameter(graph, SIZE),
        add_grid_parameter(graph, SIZE),
        add_grid_parameter(graph),
    )
    value = add_guarded_value(graph, 1)
    if graph.draw_bool(0.12):
        partial_value, in_domain = (
            text.format(x="(x - k / 2)", y="s")
            for text in graph.draw_choice(*PARTIAL_FUNCTIONS)
        )
        step = (
            f"lambda k, s, x: pt.tanh(s + pt.switch({in_domain}, {partial_value}, 0))"
        )
        value = graph.add_value(
            f"scan({step}, pt.arange(3), {value}, {add_operand(graph)})[-1]"
        )
    if graph.draw_bool(0.2):
        value = graph.add_value(f"{value}[: ({add_operand(graph)} < 1).sum()]")
    graph.outputs.append(graph.add_value(f"pt.tanh({value} / 4).sum()"))
    graph.is_second_order = graph.draw_bool(0.25)
    return graph


def make_derivative_functions(graph, mode):
    """Return functions for the cost and its derivatives, stacked over the calls.

    One applies `jax.grad` and `jax.vmap`, and the other compiles `pt.grad` in `mode`.
    """
    inputs = [value.variable for value in graph.arguments]
    points = [np.stack(values) for values in graph.arguments.values()]
    cost = graph.outputs[0].variable

    def compute_actual_values():
        standalone_function = compile_standalone(inputs, [cost])
        first = jax.value_and_grad(lambda point: standalone_function(*point)[0])
        second = jax.grad(lambda point: jnp.sum(first(point)[1][0]))

        def compute_derivatives(point):
            value, gradients = first(point)
            return [
                value,
                *gradients,
                *(second(point) if graph.is_second_order else ()),
            ]

        return [np.asarray(x) for x in jax.jit(jax.vmap(compute_derivatives))(points)]

    def compute_expected():
        outputs = [cost, *pt.grad(cost, inputs, disconnected_inputs="ignore")]
        if graph.is_second_order:
            outputs += pt.grad(outputs[1].sum(), inputs, disconnected_inputs="ignore")
        fn = pytensor.function(inputs, outputs, mode, on_unused_input="ignore")
        rows = [fn(*(x[call] for x in points)) for call in range(CALL_COUNT)]
        return [np.stack(column) for column in zip(*rows, strict=True)]

    return compute_actual_values, compute_expected
