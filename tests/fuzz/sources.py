"""The first steps of a graph. Each adds an array with a run-time length."""

import numpy as np

from tests.fuzz.operands import add_matching_mask, draw_index, draw_slice
from tests.fuzz.random_graph import CALL_COUNT, format_subscript


NARROW_DTYPES = (
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "bool",
    "float32",
)


def add_data(graph, ndim=None):
    """Add an input of any dtype. Return it and the length of its first axis."""
    shape = [
        graph.draw_int(2, 12) for _ in range(ndim or graph.draw_choice(1, 1, 2, 2, 3))
    ]
    if graph.draw_bool(0.1):
        shape[0] = graph.draw_int(150, 300)
    is_narrow = graph.draw_bool(0.6 if graph.prefers_narrow else 0.2)
    dtype = (
        graph.draw_choice(*NARROW_DTYPES)
        if is_narrow
        else graph.draw_choice(*[graph.floatX] * 4, "float64", "int64")
    )
    growth = graph.draw_choice(0, 0, 0, 0, 1)
    shapes = [(shape[0] + growth * k, *shape[1:]) for k in range(CALL_COUNT)]
    return graph.add_parameter([graph.draw_array(s, dtype) for s in shapes]), shape[0]


def add_slice(graph):
    x, n = add_data(graph)
    return graph.add_value(f"{x}{draw_index(graph, x, n)}", is_exact=True)


def add_mixed_index(graph):
    x, n = add_data(graph, 3)
    other = graph.draw_choice(
        lambda: graph.add_int(-2, 1), lambda: graph.add_int_array(-2, 1, 3)
    )()
    parts = [draw_slice(graph, n), str(other), graph.draw_choice(":", "::-1", "1:")]
    graph.random.shuffle(parts)
    if other.ndim == 0 and graph.draw_bool(0.4):
        parts.insert(graph.draw_int(0, 3), "None")
    return graph.add_value(f"{x}[{', '.join(parts)}]", is_exact=True)


def add_slice_of_nonfinite(graph):
    """Add a slice of an array that is NaN or infinite outside the slice."""
    shape = [graph.draw_int(3, 12) for _ in range(graph.draw_int(1, 2))]
    axis = graph.draw_int(0, len(shape) - 1)
    ends = graph.draw_per_call(
        lambda: sorted(graph.draw_int(0, shape[axis]) for _ in range(2))
    )
    values = []
    for start, stop in ends:
        value = np.full(
            shape, graph.draw_choice(np.nan, np.nan, np.inf, -np.inf), graph.floatX
        )
        inside = (slice(None),) * axis + (slice(start, stop),)
        value[inside] = graph.draw_array(shape, graph.floatX)[inside]
        values.append(value)
    x = graph.add_parameter(values)
    start, stop = (graph.add_int_from(list(v)) for v in zip(*ends, strict=True))
    return graph.add_value(
        f"{x}{format_subscript(axis, f'{start}:{stop}')}", is_exact=True
    )


def add_masked(graph):
    x, _ = add_data(graph)
    axis = graph.draw_axis(x)
    return graph.add_value(
        f"{x}{format_subscript(axis, add_matching_mask(graph, x, axis))}", is_exact=True
    )


def add_matrix_masked(graph):
    x, _ = add_data(graph, 3)
    index = graph.draw_choice("[{}[:, :, 0] > {}]", "[:, {}[0] > {}]", "[{} > {}]")
    return graph.add_value(
        f"{x}{index.format(x, graph.draw_threshold())}", is_exact=True
    )


def add_shape_slice(graph):
    x, _ = add_data(graph)
    index = graph.draw_choice(":{} // 2", "{} // 3:", "1:{} - 1").format(
        f"{x}.shape[0]"
    )
    return graph.add_value(f"{x}[{index}]", is_exact=True)


def add_arange(graph):
    if graph.draw_bool(0.5):
        return graph.add_value(
            f"pt.arange({graph.add_int(0, graph.draw_choice(12, 12, 200))})"
        )
    step = graph.add_int_from(
        graph.draw_per_call(lambda: graph.draw_choice(-2, -1, 1, 1, 3))
    )
    return graph.add_value(
        f"pt.arange({graph.add_int(-6, 6)}, {graph.add_int(-6, 12)}, {step})"
    )


def add_linspace(graph):
    return graph.add_value(
        f"pt.linspace({graph.add_array()}, 3, {graph.add_int(2, 9)})"
    )


def add_alloc(graph):
    row, n = graph.add_array(3), graph.add_int(0, 9)
    return graph.add_value(
        graph.draw_choice(
            f"pt.alloc({row}[0], {n})",
            f"pt.alloc({row}, {n}, 3)",
            f"pt.full(({n}, {n}), {row}[1])",
            f"pt.broadcast_to({row}[:, None], (3, {n}))",
        ),
        is_exact=True,
    )


def add_eye_or_tri(graph):
    sizes = f"{graph.add_int(0, 7)}, {graph.add_int(0, 7)}, {graph.add_int(-2, 2)}"
    return graph.add_value(
        f"pt.{graph.draw_choice('eye', 'tri')}({sizes})", is_exact=True
    )


def add_reshape(graph):
    rows, columns = graph.add_int(0, 5), graph.add_int(1, 5)
    shape = f"{graph.draw_choice(rows, -1)}, {columns}"
    return graph.add_value(
        f"{graph.add_array(25)}[:{rows} * {columns}].reshape(({shape}))", is_exact=True
    )


def add_leading_block(graph):
    n = graph.add_int(0, 8)
    return graph.add_value(f"{graph.add_array(7, 7)}[:{n}, :{n}]", is_exact=True)


SOURCES = (
    *[add_slice] * 5,
    *[add_slice_of_nonfinite] * 3,
    *[add_masked] * 2,
    add_mixed_index,
    add_matrix_masked,
    add_shape_slice,
    add_arange,
    add_linspace,
    add_alloc,
    add_eye_or_tri,
    add_reshape,
    add_leading_block,
)
