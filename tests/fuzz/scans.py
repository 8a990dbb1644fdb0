"""Scans that `imperative` does not generate. They read windows of `y`, a table of `n` rows.

These have blocked products, strided tiles, typed lists, truncated gradients, padded
operands, and calls with no iteration.
"""

from itertools import pairwise

import numpy as np

from tests.fuzz.random_graph import CALL_COUNT


def draw_counter(graph, y, n):
    """Return a sequence of row indices, which is empty on some calls."""
    return graph.draw_choice(
        lambda: f"pt.arange({n})",
        lambda: f"pt.arange({y}.shape[0])",
        lambda: f"pt.arange(1, {y}.shape[0])",
        lambda: f"pt.arange({n - 1}, -1, -1)",
        lambda: f"pt.arange(0, {n}, 2)",
        lambda: f"pt.arange({graph.add_int(graph.draw_choice(0, 1, 1), n)})",
        lambda: f"pt.arange({graph.add_int(0, 2)}, {graph.add_int(3, n)})",
        lambda: (
            f"{graph.add_int_array(0, n - 1, graph.draw_int(2, n))}.astype('int64')"
        ),
    )()


def draw_window(graph, t="t"):
    k = graph.draw_int(1, 4)
    return graph.draw_choice(
        f":{t}",
        f":{t} + 1",
        f"{t}:",
        f"{t} + 1:",
        f"{t}:{t} + {k}",
        f"{t} - {k}:{t}",
        f"pt.maximum({t} - {k}, 0):{t}",
        f"{t} % {k}::{k}",
        f"{t}::-1",
        f"{t} // 2:{t} + 1",
        f"::{t} + 1",
    )


def draw_reduction(graph, part):
    """Return an expression that reduces `part`, of any shape, to a bounded scalar."""
    template = graph.draw_choice(
        "{0}.sum()",
        "pt.log1p({0} ** 2).sum()",
        "{0}.ravel() @ {0}.ravel()[::-1]",
        "{0}.cumsum(0).sum() / 8",
        "{0}.sum() / (1 + {0}.shape[0])",
        "({0} * {0}[::-1] * pt.cos({0}))[1:].sum()",
        "({0}.T * pt.arange({0}.shape[0]).astype({0}.dtype)).sum() / 8",
        "pt.logsumexp(pt.join(0, {0}.ravel(), pt.ones(1, {0}.dtype)))",
        "{0}[::-1][:2].sum()",
        "{0}[pt.arange({0}.shape[0]) % 3 > 0].sum()",
    )
    return f"pt.tanh(({template.format(part)}) / 4).astype('{graph.floatX}')"


def draw_window_reduction(graph, t="t"):
    return draw_reduction(graph, f"y[{draw_window(graph, t)}]")


def define_scan(graph, signature, *body, **arguments):
    """Define a step function and scan it."""
    name = graph.make_name("step")
    graph.execute_source("\n    ".join([f"def {name}({signature}):", *body]))
    if "sequences" in arguments and graph.draw_bool(0.15):
        arguments["go_backwards"] = True
    if graph.draw_bool(0.1):
        arguments["truncate_gradient"] = graph.draw_int(1, 4)
    return f"scan({name}, {', '.join(f'{k}={v}' for k, v in arguments.items())})"


def scan_rows(graph, y, n, state, *body):
    """Scan ``step(t, h, y)`` over a counter."""
    return define_scan(
        graph,
        "t, h, y",
        *body,
        sequences=draw_counter(graph, y, n),
        outputs_info=state,
        non_sequences=y,
    )


def keep_rows(graph, trace):
    return graph.add_value(trace + graph.draw_choice("", "[-1]", "[-1]", "[-2:]"))


def add_attention(graph, y, n):
    rows = graph.draw_choice(":t + 1", "t:", "pt.maximum(t - 2, 0):t + 1")
    scores = graph.draw_choice(f"K[{rows}] @ K[t]", f"(K[{rows}] * K[t]).sum(1)")
    body = f"return pt.special.softmax({scores} / 4, axis=-1) @ y[{rows}]"
    tables = f"[{y}, {graph.add_array(n, 3)}]"
    return graph.add_value(
        define_scan(
            graph,
            "t, y, K",
            body,
            sequences=draw_counter(graph, y, n),
            non_sequences=tables,
        )
    )


def add_window_bounds(graph, n):
    """Add two sequences: the starts and the stops of ragged windows."""
    if graph.draw_bool(0.3):
        # Constant, and with one window far longer than the rest.
        starts = graph.rng.integers(0, n, 3 * n)
        stops = starts + graph.rng.choice([0, 1, 1, 2], 3 * n)
        longest = graph.draw_int(0, n - 1)
        starts[longest], stops[longest] = 0, n
        return graph.add_input([starts], "constant"), graph.add_input(
            [stops], "constant"
        )
    count = graph.draw_int(2, n)
    starts = graph.add_value(f"{graph.add_int_array(0, n - 1, count)}.astype('int64')")
    return starts, graph.add_value(
        f"{starts} + {graph.add_int_array(0, graph.draw_choice(3, n), count)}"
    )


def add_ragged_windows(graph, y, n):
    starts, stops = add_window_bounds(graph, n)
    sequences = f"[{starts}, {stops}, {graph.add_array(n)}]"
    body = f"return {draw_reduction(graph, '(y[a:b] - m)')}"
    return graph.add_value(
        define_scan(graph, "a, b, m, y", body, sequences=sequences, non_sequences=y)
    )


def add_band(graph, y, n):
    starts, stops = add_window_bounds(graph, n)
    permutation = graph.add_input(graph.draw_per_call(lambda: graph.rng.permutation(n)))
    body = f"return h[at[a:b]].{graph.draw_choice('inc', 'set')}(y[a:b] * {draw_reduction(graph, 'y[a:b]')})"
    trace = define_scan(
        graph,
        "a, b, h, y, at",
        body,
        sequences=f"[{starts}, {stops}]",
        outputs_info=f"pt.zeros_like({y})",
        non_sequences=f"[{y}, {permutation}]",
    )
    return graph.add_value(f"{trace}[-1]")


def add_offset_state(graph, y, n):
    widths = graph.add_int_array(0, 3, graph.draw_int(2, n))
    state = f"[pt.zeros((), 'int64'), {graph.add_array()}]"
    body = f"return at + w, h / 2 + {draw_reduction(graph, 'y[at:at + w]')}"
    trace = define_scan(
        graph,
        "w, at, h, y",
        body,
        sequences=widths,
        outputs_info=state,
        non_sequences=y,
    )
    return keep_rows(graph, f"{trace}[1]")


def add_growing_block(graph, y, n):
    body = graph.draw_choice(
        f"return h[t:, t].set(pt.tanh(h[t:, t] - h[t:, :t] @ h[t, :t] / {n}))",
        f"return h[t + 1:, t + 1:].inc(pt.tanh(pt.outer(h[t + 1:, t], h[t, t + 1:])) / {n})",
        f"return h[t:t + 2, :t + 1].set({draw_window_reduction(graph)})",
        f"return h[t, :t].set(pt.tanh(h[:t, :t] @ h[:t, t] / {n}))",
    )
    return graph.add_value(scan_rows(graph, y, n, graph.add_array(n, n), body) + "[-1]")


def draw_triangular_window(graph):
    return graph.draw_choice(
        ":t", ":t", ":t + 1", "1:t + 1", "t:", "t + 1:", ":", "t // 2:t + 1"
    )


def add_factorization(graph, y, n):
    """Each iteration writes a row or column from products of the earlier ones."""
    inner, free = draw_triangular_window(graph), draw_triangular_window(graph)
    matrix = graph.draw_choice(
        "h[{0}, {1}]", "h[{1}, {0}].T", "h[{0}, {1}]", "A[{0}, {1}]"
    )
    vector = graph.draw_choice(
        "h[t, {1}]",
        "h[{1}, t]",
        "A[t, {1}]",
        "(h[t, {1}] * d[{1}])",
        "pt.sin(h[pt.maximum(t - 1, 0), {1}] - A[{1}, t] * d[t])",
        "(A[{0}, t] @ h[{0}, {1}] / 8)",
        "pt.special.softmax(A[t, {1}] + d[{1}], axis=0)",
    )
    line = graph.draw_choice(f"h[{free}, t]", f"h[t, {free}]")
    other = graph.draw_choice(
        "h[t, t]", "h[t - 1, t - 1]", f"h[t, {inner}] @ h[t, {inner}]", "v.sum()"
    )
    body = [
        f"v = A[{free}, t] - {matrix} @ {vector} / {n}".format(free, inner),
        graph.draw_choice("pass", "h = h[t, t].inc(d[t] / 4)", "v = v[:1].inc(d[0])"),
        f"v = pt.tanh(v + pt.tanh({other}))",
        f"return {line}.{graph.draw_choice('set', 'set', 'inc')}(v), d[t].set(pt.tanh(v.sum()))",
    ]
    traces = define_scan(
        graph,
        "t, h, d, A",
        *body,
        sequences=draw_counter(graph, y, n),
        outputs_info=f"[{graph.add_array(n, n)}, {graph.add_array(n)}]",
        non_sequences=graph.add_array(n, n),
    )
    return graph.add_value(f"{traces}[0][-1]")


def add_two_triangles(graph, y, n):
    """A loop fills each triangle of a row, as in an LU factorization, or nearly so."""

    def draw_offset_index(index):
        return f"{index} + 1" if graph.draw_bool(0.06) else index

    def fill_triangle(start, stop, end):
        product = (
            f"h[{draw_offset_index('i')}, :{end}] @ h[:{end}, {draw_offset_index('j')}]"
        )
        update = graph.draw_choice(
            f"set(pt.tanh(A[i, j] - {product}))", f"inc(-{product} / {n})"
        )
        step = f"lambda j, h: h[i, {draw_offset_index('j')}].{update}"
        return f"h = scan({step}, pt.arange({start}, {stop}), h)[-1]"

    n = min(n, 14)
    trace = define_scan(
        graph,
        "i, h, A",
        fill_triangle(0, draw_offset_index("i"), draw_offset_index("j")),
        fill_triangle("i", n - 1, draw_offset_index("i")),
        "return h",
        sequences=f"pt.arange(1, {n - 1})",
        outputs_info=f"{graph.add_array(n, n)} / 2",
        non_sequences=graph.add_array(n, n),
    )
    return graph.add_value(f"{trace}[-1]")


def add_outer_products(graph, y, n):
    """Each iteration adds a product of vectors to a window of a matrix."""
    rows, columns = draw_triangular_window(graph), draw_triangular_window(graph)
    u, v = f"A[{rows}, t][:, None]", f"pt.tanh(A[t, {columns}])[None]"
    update = graph.draw_choice(
        "{0} * {1}", "-{0} * {1} / (2 + {1})", "{0} * {1} - {0} ** 2 * {1}", "{0} - {1}"
    )
    trace = define_scan(
        graph,
        "t, h, A",
        f"h = h[{rows}, {columns}].inc({update.format(u, v)})",
        graph.draw_choice("return h", "return h[t, 0].inc(A[t, t])"),
        sequences=draw_counter(graph, y, n),
        outputs_info=graph.add_array(n, n),
        non_sequences=graph.add_array(n, n),
    )
    return graph.add_value(f"{trace}[-1]")


def add_strided_update(graph, y, n):
    k, side = graph.draw_int(2, 3), graph.draw_int(1, 3)
    body = (
        f"return h[z % {k}::{k}, z // {k}::{k}].{graph.draw_choice('inc', 'set')}(S[z])"
    )
    order = graph.draw_choice(
        lambda: f"pt.arange({k * k})", lambda: graph.add_int_array(0, k * k - 1, n)
    )()
    state, tiles = (
        graph.add_array(k * side, k * side),
        graph.add_array(k * k, side, side),
    )
    return keep_rows(
        graph,
        define_scan(
            graph,
            "z, h, S",
            body,
            sequences=order,
            outputs_info=state,
            non_sequences=tiles,
        ),
    )


def add_sliced_sequence(graph, y, n):
    rows = graph.draw_choice(
        lambda: f":{graph.add_int(0, n)}",
        lambda: f"{graph.add_int(0, n - 1)}::2",
        lambda: f"{graph.add_array(n)} > {graph.draw_threshold()}",
    )()
    sequences = f"[{y}[{rows}], {graph.add_array(n)}]"
    body = "return pt.tanh(h * u + row.sum())"
    return keep_rows(
        graph,
        define_scan(
            graph,
            "row, u, h",
            body,
            sequences=sequences,
            outputs_info=graph.add_array(),
        ),
    )


def add_sliced_state(graph, y, n):
    state = f"{graph.add_array(6)}[:{graph.add_int(1, 6)}]"
    return keep_rows(
        graph,
        scan_rows(
            graph,
            y,
            n,
            state,
            f"return pt.tanh(h[::-1] + {draw_window_reduction(graph)})",
        ),
    )


def add_matrix_list(graph):
    """Add a typed list, of any origin, whose matrices can be multiplied in sequence."""
    origin, count = (
        graph.draw_choice("make_list", "argument", "shared"),
        graph.draw_int(2, 5),
    )
    lists = []
    for _ in range(CALL_COUNT):
        sides = graph.rng.integers(1, 7, count + 1)
        lists.append(
            [graph.draw_array(shape, graph.floatX) for shape in pairwise(sides)]
        )
        count += origin != "make_list"
    if origin == "make_list":
        items = [
            graph.add_parameter(list(values), "shared")
            for values in zip(*lists, strict=True)
        ]
        return graph.add_value(f"make_list([{', '.join(map(str, items))}])")
    items = graph.add_value(f"TypedListType(pt.matrix(dtype='{graph.floatX}').type)()")
    if origin == "argument":
        graph.arguments[items] = lists
    else:
        shared_list = graph.add_value(
            f"SharedVariable(type={items}.type, value=[], strict=False)"
        )
        graph.lines[-1] += f"  # given for {items}"
        graph.shared[shared_list] = lists
        graph.givens[items.variable] = shared_list.variable
    return items


def add_list_chain(graph, y, n):
    items = add_matrix_list(graph)
    body = graph.draw_choice(
        "return pt.zeros_like(h)[:m.shape[1]].set(pt.tanh(h[:m.shape[0]] @ m))",
        f"return h / 2 + {draw_reduction(graph, 'm')}",
    )
    steps = f"pt.arange(length({items}))"
    return keep_rows(
        graph,
        define_scan(
            graph,
            "k, h, items",
            "m = items[k]",
            body,
            sequences=steps,
            outputs_info=graph.add_array(6),
            non_sequences=items,
        ),
    )


SCANS = (
    *[add_growing_block, add_factorization] * 2,
    *(
        add_outer_products,
        add_attention,
        add_ragged_windows,
        add_band,
        add_offset_state,
        add_strided_update,
    ),
    *(add_two_triangles, add_sliced_sequence, add_sliced_state, add_list_chain),
)


def add_random_scan(graph):
    n = graph.draw_int(150, 200) if graph.draw_bool(0.08) else graph.draw_int(4, 14)
    shape = (n, *graph.draw_choice((), (), (3,)))
    values = graph.draw_per_call(lambda: graph.draw_array(shape, graph.floatX))
    if graph.draw_bool(0.75):
        return graph.draw_choice(*SCANS)(graph, graph.add_parameter(values), n)
    # The table is itself a run-time slice, with NaN beyond it.
    tail = np.full((3, *shape[1:]), np.nan, graph.floatX)
    padded = graph.add_parameter([np.concatenate([v, tail]) for v in values])
    y = graph.add_value(f"{padded}[:{graph.add_int(n, n)}]")
    return graph.draw_choice(*SCANS)(graph, y, n)
