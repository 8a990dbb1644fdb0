"""Steps that are invalid on some calls, and steps in which narrow integers wrap."""

from tests.fuzz.operands import to_float, to_numeric, to_vector
from tests.fuzz.random_graph import format_subscript


def add_perturbed_length(graph, x, axis=0):
    """Add ``x.shape[axis]``, plus a small error on some calls."""
    error = graph.add_int_from(
        graph.draw_per_call(lambda: graph.draw_choice(0, 0, 0, 1, -1, 2))
    )
    return graph.add_value(f"abs({x}.shape[{axis}] + {error})")


def read_scalar_index(graph, x):
    axis = graph.draw_axis(x)
    return graph.add_value(
        f"{x}{format_subscript(axis, graph.add_int(-7, 7))}[None]", x.is_exact
    )


def read_array_index(graph, x):
    index = f"{graph.add_int_array(-4, 4, 4)}[:{graph.add_int(0, 4)}]"
    return graph.add_value(
        f"{x}{format_subscript(graph.draw_axis(x), index)}", x.is_exact
    )


def write_at_index(graph, x):
    x = to_numeric(graph, x)
    index = graph.draw_choice(
        lambda: graph.add_int(-7, 7), lambda: graph.add_int_array(-4, 4, 2)
    )()
    return graph.add_value(
        f"{x}[{index}].{graph.draw_choice('set', 'inc')}({graph.add_array(dtype=x.dtype)})"
    )


def read_invalid_index_in_padding(graph, x):
    """Only the elements that the slice keeps may raise."""
    index = f"pt.as_tensor([0, -1, 0, 500, -500])[:{graph.add_int(0, 4)}]"
    return graph.add_value(f"{x}[{index}]", x.is_exact)


def perturb_operand_length(graph, x):
    x = to_vector(graph, to_float(graph, x))
    return graph.add_value(
        f"{x} + pt.tanh(pt.arange({add_perturbed_length(graph, x)}).astype('{x.dtype}'))"
    )


def perturb_dot_length(graph, x):
    x = to_float(graph, x)
    other = f"pt.tanh(pt.arange({add_perturbed_length(graph, x, x.ndim - 1)}).astype('{x.dtype}'))"
    return graph.add_value(f"({x} @ {other})[None]")


def perturb_update_length(graph, x):
    x = to_vector(graph, to_numeric(graph, x))
    part = graph.add_value(f"{x}[{graph.add_int(0, 3)}:]")
    update = f"pt.arange({add_perturbed_length(graph, part)}).astype('{x.dtype}')"
    return graph.add_value(f"{part}.{graph.draw_choice('set', 'inc')}({update})")


def perturb_mask_length(graph, x):
    return graph.add_value(
        f"{x}[pt.arange({add_perturbed_length(graph, x)}) % 3 > 0]", x.is_exact
    )


def perturb_join_length(graph, x):
    x = to_vector(graph, x)
    other = f"pt.arange({add_perturbed_length(graph, x)}).astype('{x.dtype}')"
    return graph.add_value(f"pt.stack([{x}, {other}])", x.is_exact)


def perturb_split_sizes(graph, x):
    n = add_perturbed_length(graph, x)
    return graph.add_value(
        f"pt.split({x}, [{n} // 2, {n} - {n} // 2], n_splits=2)[1]", x.is_exact
    )


def perturb_reshape_size(graph, x):
    return graph.add_value(f"{x}.reshape(({graph.add_int(1, 3)}, -1))", x.is_exact)


def allocate_negative_size(graph, x):
    x = to_vector(graph, x)
    return graph.add_value(
        f"pt.join(0, {x}, pt.ones(({graph.add_int(-2, 3)},), '{x.dtype}'))", x.is_exact
    )


def slice_with_zero_step(graph, x):
    return graph.add_value(f"{x}[::{graph.add_int(-1, 1)}]", x.is_exact)


def reduce_empty_axis(graph, x):
    name = graph.draw_choice("max", "min", *["argmax"] * x.is_exact)
    part = f"{to_numeric(graph, x)}[:{graph.add_int(0, 2)}]"
    return graph.add_value(f"pt.{name}({part}, axis=0, keepdims=True)", x.is_exact)


def perturb_specified_shape(graph, x):
    x = to_vector(graph, x)
    return graph.add_value(
        f"pt.specify_shape({x}, ({add_perturbed_length(graph, x)},))", x.is_exact
    )


def assert_length(graph, x):
    op = graph.draw_choice(
        "Assert('too long')", "CheckAndRaise(ValueError, 'too long')"
    )
    return graph.add_value(
        f"{op}({x}, {x}.shape[0] < {graph.add_int(2, 12)})", x.is_exact
    )


def read_list_index(graph, x):
    x = to_vector(graph, x)
    x = graph.add_value(f"{x}[{graph.add_int(0, 1)}:]", x.is_exact)
    items = f"make_list([{x}, {x}[{graph.add_int(0, 2)}:]])"
    return graph.add_value(f"{items}[{graph.add_int(-3, 2, ['int64'])}]", x.is_exact)


def read_in_branch(graph, x):
    """A branch that is not taken never raises."""
    x = to_vector(graph, to_float(graph, x))
    fallible = f"pt.tanh({x} * {x}[{graph.add_int(0, 12)}])"
    return graph.add_value(f"ifelse({graph.add_int(0, 1)} > 0, {fallible}, {x})")


def read_in_scan(graph, x):
    """An iteration that does not run never raises."""
    x = to_vector(graph, to_float(graph, x))
    if graph.draw_bool(0.5):
        body, steps = "x[t] + x[:t].sum()", f"pt.arange({graph.add_int(1, 8)})"
    else:
        body, steps = f"(x[t], until(t >= {graph.draw_int(0, 6)}))", "pt.arange(20)"
    return graph.add_value(f"scan(lambda t, x: {body}, {steps}, non_sequences={x})")


def apply_narrow_arithmetic(graph, x):
    x, k = to_numeric(graph, x), graph.add_int(-128, 127, ["int8"])
    if x.is_float:
        return graph.add_value(f"{x} * (({k} * np.int8(3)) % 5)")
    template = graph.draw_choice(
        "{0} * {1}", "{0} + {1} * {0}.shape[0]", "{0} * np.int8(50)", "({0} - {1}) // 3"
    )
    return graph.add_value(template.format(x, k))


def slice_with_narrow_bound(graph, x):
    k = graph.add_int(0, 127, ["int8", "uint8"])
    stop = graph.draw_choice(
        f"{k} + {k}", f"{k} * np.int8(3)", f"{k} * {x}.shape[0] // 100", f"-{k}"
    )
    return graph.add_value(f"{x}[:{stop}]", x.is_exact)


def slice_with_wide_integer(graph, x):
    big = graph.add_int(2**40, 2**40 + 9)
    return graph.add_value(f"{x}[:({big} + 1) % 7]", x.is_exact)


INVALID_STEPS = (
    *(
        read_scalar_index,
        read_array_index,
        write_at_index,
        read_invalid_index_in_padding,
        read_list_index,
    ),
    *(
        perturb_operand_length,
        perturb_dot_length,
        perturb_update_length,
        perturb_mask_length,
        perturb_join_length,
    ),
    *(
        perturb_split_sizes,
        perturb_reshape_size,
        allocate_negative_size,
        slice_with_zero_step,
        reduce_empty_axis,
    ),
    *(perturb_specified_shape, assert_length, read_in_branch, read_in_scan),
)
NARROW_STEPS = (
    apply_narrow_arithmetic,
    slice_with_narrow_bound,
    slice_with_wide_integer,
)
