"""The kinds of random graph."""

from tests.fuzz.branches import generate_guarded_cost
from tests.fuzz.invalid_steps import INVALID_STEPS, NARROW_STEPS
from tests.fuzz.large import generate_large_graph
from tests.fuzz.random_graph import RandomGraph
from tests.fuzz.scans import add_random_scan
from tests.fuzz.sources import SOURCES
from tests.fuzz.standalone import generate_differentiable_scan
from tests.fuzz.steps import STEPS
from tests.fuzz.threads import generate_scenario


def apply_steps(graph, steps):
    """Apply `steps` to a source; the last value and some earlier ones are outputs."""
    x = graph.draw_choice(*SOURCES)(graph)
    for step in steps:
        if graph.draw_bool(0.15):
            graph.outputs.append(x)
        x = step(graph, x)
    graph.outputs.append(x)


def generate_graph(seed):
    graph = RandomGraph(seed)
    differentiate = graph.draw_bool(0.4)
    apply_steps(
        graph,
        graph.random.choices(STEPS, k=graph.draw_int(2, 3 if differentiate else 6)),
    )
    if differentiate:
        graph.add_gradients()
    return graph


def generate_scan(seed):
    graph = RandomGraph(seed)
    graph.outputs.append(add_random_scan(graph))
    if graph.draw_bool(0.5):
        graph.add_gradients()
    return graph


def generate_invalid_graph(seed):
    """Include at most one invalid step, so that the expected exception is unambiguous."""
    graph = RandomGraph(seed, prefers_narrow=True)
    steps = graph.random.choices(STEPS, k=graph.draw_int(1, 2))
    steps += graph.random.choices(NARROW_STEPS, k=graph.draw_int(0, 1))
    steps.append(
        graph.draw_choice(*INVALID_STEPS)
        if graph.draw_bool(0.85)
        else graph.draw_choice(*NARROW_STEPS)
    )
    graph.random.shuffle(steps)
    apply_steps(graph, steps)
    return graph


KINDS = {
    "graphs": generate_graph,
    "scans": generate_scan,
    "invalid": generate_invalid_graph,
    "standalone": generate_differentiable_scan,
    "branches": generate_guarded_cost,
    "large": generate_large_graph,
    "threads": generate_scenario,
}
