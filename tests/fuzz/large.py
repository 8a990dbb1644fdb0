"""Wide and deep graphs with no run-time length, which stress the integer analysis."""

from tests.fuzz.random_graph import RandomGraph


INTEGER_STEPS = (
    "{a} + {b}",
    "{a} - {b} + {k}",
    "{a} * {k} + {b}",
    "{a} * {b}",
    "({a} * {a} + {k}) % 997",
    "{a} // {k}",
    "abs({a}) % {k}",
    "pt.minimum({a}, {b} + {k})",
    "pt.maximum({a} - {k}, {b})",
    "pt.clip({a}, -{k}, {k})",
    "pt.switch(pt.eq({a} % 2, 0), {a} // 2, 3 * {a} + 1)",
    "pt.switch({a} < {b}, {a} + {k}, {b})",
    "{a}.astype('int32').astype('int64') + ({b} > {k})",
    "pt.floor({a} % 9999 / {k}).astype('int64')",
)


def add_integer_chain(graph):
    """Add a long chain of integer steps, on which an index depends."""
    shape = graph.draw_choice((), (), (3,), (40,))
    values = [
        graph.add_value(f"{graph.add_int_array(-9, 9, *shape)}.astype('int64')")
        for _ in range(2)
    ]
    for _ in range(graph.draw_int(20, 120)):
        step = graph.draw_choice(*INTEGER_STEPS).format(
            a=values[-1], b=graph.draw_choice(*values[-6:]), k=graph.draw_int(2, 60)
        )
        values.append(graph.add_value(step))
    index = f"{values[-1]}{'[2]' * len(shape)} % 5"
    graph.outputs += [values[-1], graph.add_value(f"{graph.add_array(5)}[{index}]")]


def add_many_vectors(graph):
    """Add many vectors, and outputs that combine their lengths, counts and elements."""
    vectors = [
        graph.add_array(graph.draw_int(1, 4)) for _ in range(graph.draw_int(25, 90))
    ]
    names = f"[{', '.join(map(str, vectors))}]"
    for combination in graph.random.sample(
        [
            f"pt.concatenate({names}).{graph.draw_choice('mean', 'var', 'argmax')}()",
            f"sum((x > 0).sum() for x in {names})",
            f"sum(x.shape[0] * x.argmax() for x in {names})",
            f"np.prod(np.array([x.shape[0] for x in {names}], object))",
            f"pt.stack([x.argmax() for x in {names}]).cumsum()[-1] % 7",
            f"pt.all([x.shape[0] > x.argmin() for x in {names}])",
            f"sum(x.max() for x in {names})",
        ],
        2,
    ):
        graph.outputs.append(graph.add_value(combination))


def add_slice_chain(graph):
    """Add a long chain of slices, updates and joins."""
    x = graph.add_array(300)
    for _ in range(graph.draw_int(20, 70)):
        step = graph.draw_choice(
            "{x}[1:]",
            "{x}[:-1] * 0.5 + {x}[1:] * 0.25",
            "{x}[::-1]",
            "{x}[: {x}.shape[0] - 2]",
            "{x}[{x}.shape[0] // 2].inc(1.0)",
            "pt.concatenate([{x}[3:], {x}[:2]])",
        )
        x = graph.add_value(step.format(x=x))
    graph.outputs.append(x)


def generate_large_graph(seed):
    graph = RandomGraph(seed)
    graph.draw_choice(
        add_integer_chain, add_integer_chain, add_many_vectors, add_slice_chain
    )(graph)
    return graph
