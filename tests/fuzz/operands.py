"""Operands and indices that are compatible with a value of unknown shape."""

from tests.fuzz.random_graph import INTEGER_DTYPES, format_subscript


def to_float(graph, x):
    return x if x.is_float else graph.add_value(f"{x}.astype('{graph.floatX}') / 64")


def to_numeric(graph, x):
    return graph.add_value(f"{x}.astype('int32')") if x.dtype == "bool" else x


def to_vector(graph, x):
    return x if x.ndim == 1 else graph.add_value(f"{x}.ravel()", x.is_exact)


def to_matrix(graph, x):
    if x.ndim == 1:
        return graph.add_value(
            f"pt.stack([{x}, {x}[::-1]], axis={graph.draw_int(0, 1)})", x.is_exact
        )
    if x.ndim == 2:
        return x
    return graph.add_value(
        f"{x}.reshape(({x}.shape[0] * {x}.shape[1], {x}.shape[2]))", x.is_exact
    )


def truncate_axes(graph, x):
    """Return `x` with at most 12 elements per axis, for steps of quadratic cost."""
    return graph.add_value(f"{x}[{', '.join([':12'] * x.ndim)}]", x.is_exact)


def append_element(graph, x, axis):
    """Return `x` with one more element along `axis`, which is then not empty."""
    shape = "".join("1, " if k == axis else f"{x}.shape[{k}], " for k in range(x.ndim))
    return graph.add_value(
        f"pt.join({axis}, {x}, pt.ones(({shape}), '{x.dtype}'))", x.is_exact
    )


def add_matching_vector(graph, x, axis, dtype=None):
    """Add a vector of length ``x.shape[axis]``, with a different capacity."""
    table, n = graph.add_array(7, dtype=dtype), f"{x}.shape[{axis}]"
    tiled = f"pt.tile({table}, {n} // 7 + 1)[:{n}]"
    return graph.add_value(
        graph.draw_choice(*[f"{table}[pt.arange({n}) % 7]"] * 3, tiled), is_exact=True
    )


def format_broadcast(x, axis):
    """Return the subscript that aligns a vector with `axis` of `x`."""
    return f"[{', '.join(':' if k == axis else 'None' for k in range(x.ndim))}]"


def add_matching_mask(graph, x, axis):
    if x.is_exact and x.ndim == 1:
        return graph.add_value(f"{x} > {graph.draw_threshold()}")
    return graph.add_value(
        f"{add_matching_vector(graph, x, axis)} > {graph.draw_threshold()}"
    )


def add_slice_bound(graph, low, high):
    if graph.draw_bool(0.05):
        extremes = (-(2**62), -(2**31) - 1, -128, 127, 2**31, 2**63 - 1)
        return graph.add_int_from(
            graph.draw_per_call(lambda: graph.draw_choice(*extremes))
        )
    return graph.add_int(low, high, INTEGER_DTYPES)


def draw_slice(graph, n=8):
    """Return a slice with run-time bounds, for an axis of about `n` elements."""
    half = n // 2

    def draw_window():
        return "{0}:{0} + {1}".format(
            graph.add_int(-2, min(n, 100)), graph.draw_int(1, 5)
        )

    def draw_batch():
        return "{0} * {1}:({0} + 1) * {1}".format(
            graph.add_int(0, n // 4), graph.draw_int(2, 4)
        )

    def draw_strided_index():
        steps = graph.draw_per_call(lambda: graph.draw_choice(-3, -2, -1, 1, 2, 3))
        step = graph.draw_choice(
            lambda: graph.add_int_from(steps, INTEGER_DTYPES), lambda: steps[0]
        )()
        ends = [
            add_slice_bound(graph, -n - 2, n + 2) if graph.draw_bool(0.5) else ""
            for _ in range(2)
        ]
        return f"{ends[0]}:{ends[1]}:{step}"

    return graph.draw_choice(
        lambda: f":{add_slice_bound(graph, 0, n + 2)}",
        lambda: f":{add_slice_bound(graph, -half, n)}",
        lambda: f"{add_slice_bound(graph, -n - 2, half)}:",
        lambda: (
            f"{add_slice_bound(graph, 0, half)}:{add_slice_bound(graph, half, n + 2)}"
        ),
        lambda: f"{add_slice_bound(graph, 0, half)}::{graph.draw_int(2, 3)}",
        lambda: f"{add_slice_bound(graph, 0, n)}::-1",
        draw_window,
        draw_batch,
        draw_strided_index,
        draw_strided_index,
    )()


def draw_index(graph, x, n=8):
    """Return a subscript with run-time slices on one or more axes of `x`."""
    if x.ndim == 1 or graph.draw_bool(0.5):
        return format_subscript(graph.draw_axis(x), draw_slice(graph, n))
    return (
        f"[{', '.join(draw_slice(graph, n) for _ in range(graph.draw_int(2, x.ndim)))}]"
    )
