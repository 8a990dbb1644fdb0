"""Steps that map an array of one to three axes and any shape to another array."""

from tests.fuzz.operands import (
    add_matching_mask,
    add_matching_vector,
    append_element,
    draw_index,
    format_broadcast,
    to_float,
    to_matrix,
    to_numeric,
    to_vector,
    truncate_axes,
)
from tests.fuzz.random_graph import format_subscript


def apply_elementwise(graph, x):
    template = graph.draw_choice(
        "pt.tanh({0})",
        "pt.log(1 + {0} ** 2)",
        "{1} * pt.sqrt(1 + {0} ** 2)",
        "pt.sigmoid({0}) / (2 + pt.cos({1}))",
        "pt.exp(-({0} ** 2)) + {1}",
    )
    return graph.add_value(template.format(to_float(graph, x), graph.add_array()))


def apply_arithmetic(graph, x):
    x, axis = to_numeric(graph, x), graph.draw_axis(x)
    other = graph.draw_choice(
        lambda: f"{x}{format_subscript(axis, '::-1')}",
        lambda: (
            f"{add_matching_vector(graph, x, axis, x.dtype)}{format_broadcast(x, axis)}"
        ),
        lambda: f"{x}.shape[{axis}] % 5",
    )()
    return graph.add_value(f"{x} {graph.draw_choice('+', '-', '*')} ({other})")


def apply_switch(graph, x):
    axis = graph.draw_axis(x)
    mask = f"{add_matching_mask(graph, x, axis)}{format_broadcast(x, axis)}"
    return graph.add_value(
        f"pt.where({mask}, {x}, {graph.add_array(dtype=x.dtype)})", x.is_exact
    )


def apply_cast(graph, x):
    dtype = (
        graph.draw_choice("int64", "int32", "int8", "bool")
        if x.is_exact
        else graph.floatX
    )
    return graph.add_value(f"{x}.astype('{dtype}')")


def apply_transpose(graph, x):
    return graph.add_value(
        f"{x}.transpose({graph.random.sample(range(x.ndim), x.ndim)})", x.is_exact
    )


def apply_slice(graph, x):
    return graph.add_value(f"{x}{draw_index(graph, x, 5)}", x.is_exact)


def apply_mask(graph, x):
    axis = graph.draw_axis(x)
    mask = add_matching_mask(graph, x, axis)
    compress = f"pt.compress({mask}, {x}, axis={axis})"
    return graph.add_value(
        graph.draw_choice(f"{x}{format_subscript(axis, mask)}", compress), x.is_exact
    )


def add_valid_indices(graph, x, axis):
    indices = f"{graph.add_int_array(0, 20, 6)}[:{graph.add_int(0, 6)}]"
    return graph.add_value(f"{indices} % {x}.shape[{axis}] - {graph.draw_int(0, 1)}")


def apply_gather(graph, x):
    axis = graph.draw_axis(x)
    x = append_element(graph, x, axis)
    return graph.add_value(
        f"{x}{format_subscript(axis, add_valid_indices(graph, x, axis))}", x.is_exact
    )


def apply_scatter_add(graph, x):
    axis = graph.draw_axis(x)
    x = append_element(graph, to_numeric(graph, x), axis)
    part = f"{x}{format_subscript(axis, add_valid_indices(graph, x, axis))}"
    return graph.add_value(
        f"{part}.inc({graph.draw_choice(part, graph.add_array(dtype=x.dtype))})"
    )


def apply_update(graph, x):
    x, axis = to_numeric(graph, x), graph.draw_axis(x)
    index = (
        draw_index(graph, x, 5)
        if graph.draw_bool(0.7)
        else format_subscript(axis, add_matching_mask(graph, x, axis))
    )
    part = graph.add_value(f"{x}{index}")
    update = graph.draw_choice(
        f"{part} * 2", f"{part}[::-1]", graph.add_array(dtype=x.dtype)
    )
    return graph.add_value(f"{part}.{graph.draw_choice('set', 'inc')}({update})")


def write_into_buffer(graph, x):
    x, start = (
        truncate_axes(graph, to_vector(graph, to_numeric(graph, x))),
        graph.add_int(0, 4),
    )
    part = f"{graph.add_array(16, dtype=x.dtype)}[{start}:{start} + {x}.shape[0]]"
    return graph.add_value(f"{part}.{graph.draw_choice('set', 'inc')}({x})", x.is_exact)


def apply_nonzero(graph, x):
    mask = (
        f"{x} > {graph.draw_threshold()}"
        if x.is_exact
        else add_matching_mask(graph, x, 0)
    )
    templates = ("pt.stack(pt.nonzero({}))", "pt.where({})[-1]", "pt.flatnonzero({})")
    return graph.add_value(graph.draw_choice(*templates).format(mask))


def apply_unique(graph, x):
    if not x.is_exact:
        return apply_mask(graph, x)
    # Unique has no gradient, so its input is made discrete.
    labels = graph.add_value(f"{x}.astype('int32') % 3")
    by_rows = x.ndim == 2 and graph.draw_bool(0.5)
    labels = append_element(graph, labels, 1) if by_rows else to_vector(graph, labels)
    parts = f"pt.unique({labels}, True, True, True, axis={0 if by_rows else None})"
    return graph.add_value(f"{parts}[{graph.draw_int(0, 3)}]")


def apply_bincount(graph, x):
    x = append_element(graph, to_vector(graph, to_numeric(graph, x)), 0)
    labels = graph.add_value(f"abs({add_matching_vector(graph, x, 0, 'int64')})")
    return graph.add_value(
        f"pt.bincount({labels}, weights={graph.draw_choice(x, None)})"
    )


def apply_repeat(graph, x):
    axis = graph.draw_axis(x)
    counts = graph.draw_choice(
        lambda: graph.add_int(0, 3, ["int64", "int32"]),
        lambda: f"{add_matching_vector(graph, x, axis, 'int64')} % 3",
    )()
    return graph.add_value(f"pt.repeat({x}, {counts}, axis={axis})", x.is_exact)


def apply_tile(graph, x):
    return graph.add_value(f"pt.tile({x}, ({graph.add_int(0, 3)},))", x.is_exact)


def apply_pad(graph, x):
    mode = graph.draw_choice("constant", "constant", "edge")
    if mode == "edge":
        x = append_element(graph, to_vector(graph, x), 0)
    widths = f"pt.stack([{graph.add_int(0, 3)}, {graph.draw_int(0, 2)}])"
    return graph.add_value(f"pt.pad({x}, {widths}, mode='{mode}')", x.is_exact)


def apply_reshape(graph, x):
    if x.ndim > 1:
        return graph.draw_choice(to_vector, to_matrix)(graph, x)
    width = graph.add_int(1, 3)
    rows = f"{x}.shape[0] // {width}"
    return graph.add_value(
        f"{x}[:{rows} * {width}].reshape(({rows}, {width}))", x.is_exact
    )


def apply_join(graph, x):
    axis = graph.draw_axis(x)
    parts = [f"{x}", f"{x}{format_subscript(axis, f'{graph.add_int(-4, 4)}:')}"]
    if x.ndim == 1:
        parts.append(f"{graph.add_array(3, dtype=x.dtype)}")
    graph.random.shuffle(parts)
    return graph.add_value(
        f"pt.concatenate([{', '.join(parts)}], axis={axis})", x.is_exact
    )


def apply_split(graph, x):
    axis = graph.draw_axis(x)
    n = f"{x}.shape[{axis}]"
    split_index = graph.add_value(f"pt.minimum({graph.add_int(0, 6)}, {n})")
    parts = (
        f"pt.split({x}, [{split_index}, {n} - {split_index}], n_splits=2, axis={axis})"
    )
    return graph.add_value(f"{parts}[{graph.draw_int(0, 1)}]", x.is_exact)


def apply_roll(graph, x):
    axis = graph.draw_axis(x)
    x = append_element(graph, x, axis)
    return graph.add_value(
        f"pt.roll({x}, {graph.add_int(-3, 3)}, axis={axis})", x.is_exact
    )


def apply_reduction(graph, x):
    axis = graph.draw_axis(x)
    names = ["sum", "sum", "prod", "mean", "var", "logsumexp"]
    name = graph.draw_choice(
        *names, *["max", "min", "argmax", "argmin", "any", "all"] * x.is_exact
    )
    if name not in ("sum", "prod", "any", "all"):
        x = append_element(graph, to_numeric(graph, x), axis)
    if name in ("mean", "var", "logsumexp"):
        x = to_float(graph, x)
    if name == "prod" and x.is_float:
        x = graph.add_value(f"1 + pt.tanh({x}) / 64")
    if name in ("sum", "any", "all") and graph.draw_bool(0.2):
        axis = None
    keepdims = x.ndim == 1 or axis is None or graph.draw_bool(0.3)
    return graph.add_value(
        f"pt.{name}({x}, axis={axis}, keepdims={keepdims})", name in ("max", "min")
    )


def apply_softmax(graph, x):
    axis = graph.draw_axis(x)
    x = append_element(graph, to_float(graph, x), axis)
    return graph.add_value(
        f"pt.special.{graph.draw_choice('softmax', 'log_softmax')}({x}, axis={axis})"
    )


def apply_cumulative(graph, x):
    if graph.draw_bool(0.6):
        return graph.add_value(
            f"pt.cumsum({to_numeric(graph, x)}, axis={graph.draw_axis(x)})"
        )
    return graph.add_value(
        f"pt.cumprod(1 + pt.tanh({to_float(graph, x)}) / 64, axis={graph.draw_axis(x)})"
    )


def apply_sort(graph, x):
    if not x.is_exact:
        return apply_cumulative(graph, x)
    name = graph.draw_choice("sort", "argsort")
    return graph.add_value(
        f"pt.{name}({to_numeric(graph, x)}, axis={graph.draw_axis(x)}, kind='stable')",
        True,
    )


def apply_searchsorted(graph, x):
    if not x.is_exact:
        return apply_gather(graph, x)
    x = to_vector(graph, to_numeric(graph, x))
    queries = graph.draw_choice(lambda: x, lambda: graph.add_array(4, dtype=x.dtype))()
    side = graph.draw_choice("left", "right")
    return graph.add_value(
        f"pt.searchsorted(pt.sort({x}, kind='stable'), {queries}, side='{side}')"
    )


def apply_diagonal(graph, x):
    if x.ndim == 1:
        return graph.add_value(
            f"pt.diag({truncate_axes(graph, x)}, {graph.draw_int(-1, 1)})", x.is_exact
        )
    name = graph.draw_choice("diagonal", "diagonal", "tril", "triu")
    return graph.add_value(
        f"pt.{name}({to_matrix(graph, x)}, {graph.draw_int(-1, 1)})", x.is_exact
    )


def apply_dot(graph, x):
    x = to_numeric(graph, x)
    if x.ndim == 1:
        return graph.add_value(
            f"pt.outer({truncate_axes(graph, x)}, {x}[:{graph.add_int(0, 5)}])"
        )
    if graph.draw_bool(0.5):
        return graph.add_value(
            f"{x} @ {add_matching_vector(graph, x, x.ndim - 1, x.dtype)}"
        )
    x = truncate_axes(graph, x)
    return graph.add_value(graph.draw_choice(f"{x} @ {x}.mT", f"{x}.mT @ {x}"))


def apply_einsum(graph, x):
    x = truncate_axes(graph, to_float(graph, x))
    specs = {
        1: ("i,j->ji", "i,i->i"),
        2: ("ij,kj->ik", "ij,ij->j"),
        3: ("bij,bkj->bik", "ijk,ijl->kl"),
    }
    return graph.add_value(
        f"pt.einsum('{graph.draw_choice(*specs[x.ndim])}', {x}, {x})"
    )


def apply_convolve(graph, x):
    x = append_element(graph, to_float(graph, x), x.ndim - 1)
    kernel = f"{graph.add_array(4, dtype=x.dtype)}[:{graph.add_int(1, 4)}]"
    return graph.add_value(
        f"convolve1d({x}, {kernel}, mode='{graph.draw_choice('full', 'valid')}')"
    )


def apply_blockwise(graph, x):
    x = to_matrix(graph, to_float(graph, x))
    core = graph.draw_choice(
        "r.cumsum()[::-1]", "r[1:] * r.sum()", "pt.concatenate([r, r[:2]])"
    )
    return graph.add_value(f"pt.vectorize(lambda r: {core}, '(n)->(m)')({x})")


def apply_op_from_graph(graph, x):
    n = graph.add_int(-3, 6)
    inner, stop = graph.add_value(f"{x}.type()"), graph.add_value(f"{n}.type()")
    body = f"pt.concatenate([{inner}[:{stop}], {inner}[::-1]])"
    op = f"OpFromGraph([{inner}, {stop}], [{body}], inline={graph.draw_bool(0.3)})"
    return graph.add_value(f"{op}({x}, {n})", x.is_exact)


def apply_ifelse(graph, x):
    """Cheap branches remain an `IfElse`, and those with exclusive work become lazy."""
    x, condition = to_float(graph, x), f"{graph.add_int(0, 1)} > 0"
    x = graph.add_value(f"{x}[{graph.add_int(0, 1)}:]")
    then = f"{x}[:{graph.add_int(0, 5)}]"
    if graph.draw_bool(0.5):
        return graph.add_value(f"ifelse({condition}, {x}, {then})")
    return graph.add_value(
        f"ifelse({condition}, pt.tanh({then}).cumsum(0), pt.join(0, {x}, {x} / 2))"
    )


def add_well_conditioned(graph, x):
    """Add a positive definite matrix with eigenvalues between 2 and 11."""
    x = truncate_axes(graph, to_matrix(graph, to_float(graph, x)))
    root = graph.add_value(f"pt.tanh({x}) / 4")
    return graph.add_value(
        f"{root} @ {root}.T + 2 * pt.eye({x}.shape[0], dtype='{x.dtype}')"
    )


def apply_linear_algebra(graph, x):
    a, n = add_well_conditioned(graph, x), graph.add_int(1, 8)
    a = graph.add_value(f"{a}[:{n}, :{n}]")
    template = graph.draw_choice(
        "pt.linalg.cholesky({0})",
        "pt.linalg.inv({0})",
        "pt.linalg.det({0} / 2)[None]",
        "pt.linalg.slogdet({0})[1][None]",
        "pt.linalg.solve({0}, {1}, b_ndim=1)",
        "pt.linalg.solve({0}, {1}, b_ndim=1, assume_a='pos')",
        "pt.linalg.solve_triangular(pt.tril({0}), {1}, b_ndim=1, lower=True)",
        "pt.linalg.cho_solve((pt.linalg.cholesky({0}), True), {1}, b_ndim=1)",
    )
    return graph.add_value(
        template.format(a, add_matching_vector(graph, a, 0, a.dtype))
    )


def apply_spectrum(graph, x):
    """Apply an Op that has no rule. Its gradient is undefined where eigenvalues repeat."""
    a = add_well_conditioned(graph, x)
    values = graph.draw_choice(
        f"pt.linalg.eigh({a})[0]", f"pt.linalg.svd({a}, compute_uv=False)"
    )
    return graph.add_value(f"disconnected_grad({values})")


STEPS = (
    *[apply_elementwise, apply_arithmetic, apply_slice, apply_update, apply_reduction]
    * 3,
    *[apply_mask, apply_join, apply_dot, apply_linear_algebra, apply_reshape] * 2,
    *(
        apply_switch,
        apply_cast,
        apply_transpose,
        apply_gather,
        apply_scatter_add,
        write_into_buffer,
    ),
    *(
        apply_nonzero,
        apply_unique,
        apply_bincount,
        apply_repeat,
        apply_tile,
        apply_pad,
        apply_split,
        apply_roll,
    ),
    *(
        apply_softmax,
        apply_cumulative,
        apply_sort,
        apply_searchsorted,
        apply_diagonal,
        apply_einsum,
        apply_convolve,
    ),
    *(apply_blockwise, apply_op_from_graph, apply_ifelse, apply_spectrum),
)
