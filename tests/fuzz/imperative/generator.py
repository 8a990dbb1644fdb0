"""Random programs. Each enables a random subset of `FEATURES`, so that many are plain."""

from dataclasses import replace
from random import Random

from tests.fuzz.imperative.expressions import (
    DIMENSIONS,
    Context,
    Counter,
    Variable,
    draw_axis,
    draw_condition,
    draw_expression,
    draw_load,
    draw_reduction,
    draw_subscript,
    get_axes,
)
from tests.fuzz.imperative.oracle import InvalidProgram, compute_expected
from tests.fuzz.imperative.syntax import (
    Assign,
    Expression,
    If,
    Input,
    Lag,
    Loop,
    Program,
    Row,
    Size,
    Update,
    find_assigned_names,
    find_names,
)


#: The probability that a program may use each.
FEATURES = {
    "reductions": 0.65,
    "accumulations": 0.4,
    "windows": 0.4,
    "triangles": 0.3,
    "resizing": 0.25,
    "branches": 0.2,
    "until": 0.15,
    "indirect": 0.2,
    "masks": 0.15,
    "dtypes": 0.15,
    "lags": 0.2,
}
#: A nest with only these can be reordered.
AFFINE_FEATURES = {
    "reductions",
    "accumulations",
    "windows",
    "triangles",
    "dtypes",
    "lags",
}
FORCED_THRESHOLDS = (
    *("vectorized", "segmented") * 2,
    *("reordered", "fixed", "resized", "size_classes", "plain"),
)
INPUT_DIMENSIONS = {
    "theta": (),
    "u": ("d",),
    "v": ("m",),
    "w": ("n",),
    "W": ("d", "d"),
    "E": ("n", "d"),
    "B": ("n", "m"),
    "A": ("n", "n"),
}
#: A program draws the dimensions of its states from one of these.
STATE_DIMENSIONS = (
    *[(*[()] * 5, *[("d",), ("n",), ("n", "n")] * 2, ("n", "m"), ("m",))] * 2,
    ((), (), (), ("d",)),
    (("n", "n"), ("n", "n"), ("n", "n"), ("n",), ("n", "m")),
)


def _cast_expression(context, value, dtype):
    if "dtypes" not in context.features:
        return value
    return Expression(f"{{}}.astype({dtype})", (value,), None)


def _is_resizable(variable):
    return not set(variable.dimensions) <= set(DIMENSIONS)


def _draw_dtype(context):
    return "float32" if context.flip_coin(0.4, "dtypes") else "float64"


def draw_declaration(context, dimensions):
    """Return the assignment of a new variable, which is added to `context`."""
    variable = Variable(context.create_name("x"), dimensions, _draw_dtype(context))
    axes, dtype = get_axes(variable), variable.dtype
    if not dimensions and context.flip_coin(0.3, "indirect"):
        variable = variable._replace(dtype="int64")
        value = Expression("constant(1, 'int64')", (), axes)
    elif context.flip_coin(0.5):
        shape = f"({''.join(f'{x}, ' for x in dimensions)})"
        zeros = f"xp.zeros({shape}, {dtype})"
        filled = f"xp.ones({shape}, {dtype})" if axes else f"constant(0.25, {dtype})"
        value = Expression(context.choose_option(zeros, filled), (), axes)
    else:
        value = _cast_expression(context, draw_expression(context, axes, 1), dtype)
    context.variables.append(variable)
    return Assign(variable.name, value)


def draw_resizable_declaration(context):
    """Return the assignment of a new variable whose first axis may change length."""
    name, trailing = context.create_name("x"), context.choose_option((), ("d",))
    axes = get_axes(Variable(name, trailing, "float64"))
    shape = "".join(f", {x}" for x in trailing) or ","
    options = [
        (f"xp.zeros((0{shape}), float64)", ()),
        (f"xp.ones((2{shape}), float64)", ()),
        ("{}[None]", (draw_expression(context, axes, 1),)),
        ("E" if trailing else "w", ()),
        ("E[:3]" if trailing else "constant([0.5, -0.25, 0.75], float64)", ()),
    ]
    value = Expression(*context.choose_option(*options), None)
    context.variables.append(Variable(name, (f"{name}_length", *trailing), "float64"))
    return Assign(name, _cast_expression(context, value, "float64"))


def _draw_resize(context, target):
    name, (_, *trailing) = target.name, get_axes(target)
    row = draw_expression(context, tuple(trailing), 2)
    key = f"{name}[:, 0]" if trailing else name
    templates = [
        *[f"xp.concatenate([{name}, xp.tanh({{}})[None]])"] * 4,
        f"xp.concatenate([xp.tanh({{}})[None], {name} / 2])",
        f"xp.concatenate([{name}[1:], xp.tanh({{}})[None]])",
        f"xp.concatenate([{name}, xp.tanh({{}})[None]])[-4:]",
        f"xp.tanh({name}[1:] + {{}})",
        f"xp.tanh({name} + {{}})",
        f"({name} - 0.01 * xp.tanh({{}}) ** 2)[{key} > -0.57]",
    ]
    value = Expression(context.choose_option(*templates), (row,), None)
    return Assign(name, _cast_expression(context, value, "float64"))


def draw_write(context, target, source=None):
    """Return a statement that writes `target`, and reads `source` if there is one."""
    name = target.name
    if _is_resizable(target):
        return _draw_resize(context, target)
    if target.dtype == "int64":
        template = context.choose_option(
            f"{name} + ({{}})", f"(3 * {name} + ({{}})) % 11"
        )
        return Assign(name, Expression(template, (draw_condition(context),), None))

    # A dimension that a counter runs over is more often indexed than sliced.
    positions = tuple(
        k
        for k, dimension in enumerate(target.dimensions)
        if context.flip_coin(0.3 if context.find_counters(dimension) else 0.9)
    )
    if len(positions) == 2 and len(context.counters) == 1 and context.flip_coin(0.7):
        positions = (context.choose_option(0, 1),)
    axes = tuple(draw_axis(context, target.dimensions[k]) for k in positions)
    subscript = draw_subscript(context, target, axes, positions)
    value = draw_expression(context, axes, context.choose_option(0, 1, 1, 2, 2, 3))
    if context.flip_coin(0.25):
        factors = draw_expression(context, axes, 0), draw_expression(context, axes, 0)
        value = Expression("({} * {})", factors, axes)
    elif context.flip_coin(0.2, "reductions"):
        value = draw_reduction(context, axes, 1)
    # States often read each other.
    if source is None and len(context.targets) > 1 and context.flip_coin(0.3):
        source = context.choose_option(*(x for x in context.targets if x != target))
    if source is not None:
        load = draw_load(context, axes, [source]) or draw_load(context, (), [source])
        total = Expression("({} + {})", (value, load), axes)
        value = context.choose_option(total, load if load.axes == axes else total)
    is_whole = not subscript.strip(":, ")
    if context.flip_coin(0.4) and not is_whole:
        if context.flip_coin(0.3, "indirect") and target.dimensions == ("n",):
            subscript = f"order[{subscript}]"
        value = Expression(context.choose_option("{}", "(-0.25 * {})"), (value,), axes)
        return Update(
            name, subscript, "inc", _cast_expression(context, value, target.dtype)
        )
    old = Expression(name + f"[{subscript}]" * (not is_whole), (), axes)
    template = context.choose_option(
        *("({} + {})", "({} + {})", "({} - {})", "xp.maximum({}, {})"),
        *("(0.5 * {} + {})", "xp.tanh({} + {})", "xp.tanh({1})", "({1})"),
    )
    if context.flip_coin(0.8, "accumulations"):
        template = context.choose_option("({} + {})", "({} + {})", "({} - {})")
    value = _cast_expression(
        context, Expression(template, (old, value), axes), target.dtype
    )
    return Assign(name, value) if is_whole else Update(name, subscript, "set", value)


def _draw_range(context):
    """Return a `Counter`, its start and stop, and whether that range may be empty."""
    name, margin = context.create_name("i"), context.choose_option(0, 1)
    dimension = "d" if len(context.counters) > 1 and context.flip_coin(0.5) else None
    dimension = dimension or context.choose_option("n", "n", "n", "n", "m")
    start, stop = str(margin), dimension + " - 1" * margin
    outer = context.find_counters(dimension)
    if not (outer and context.flip_coin(0.7, "triangles")):
        return Counter(name, dimension, margin), start, stop, False
    i, _, margin = context.choose_option(*outer)
    start, stop = str(margin), dimension + " - 1" * margin
    inclusive = start, f"{i} + 1", False
    # An empty trace has no last row, and cannot be joined to a start of another shape.
    exclusive = inclusive if "resizing" in context.features else (start, i, True)
    choices = inclusive, (i, stop, False), exclusive
    return Counter(name, dimension, margin), *context.choose_option(*choices)


def _draw_rows(context, counter):
    candidates = [
        x
        for x in context.variables
        if x.dimensions[:1] == (counter.dimension,) and x not in context.targets
    ]
    rows = []
    for _ in range(context.choose_option(0, 1, 1, 2) * bool(candidates)):
        array, name = context.choose_recent(candidates), context.create_name("r")
        offset = context.choose_option(0, 0, -1, 1) * counter.margin
        spelling = context.choose_option("index", "sequence", "sequence", "tap")
        rows.append(Row(name, array.name, offset, spelling))
        context.variables.append(Variable(name, array.dimensions[1:], array.dtype))
    return tuple(rows)


def _draw_body(context, depth):
    """Return statements that write each of `context.targets`, and may hold a loop."""
    body, targets = [], list(context.targets)
    context.random.shuffle(targets)
    source = None
    if context.flip_coin(0.2):
        body.append(
            draw_declaration(context, context.choose_option((), ("d",), ("n",)))
        )
    for _ in range(context.choose_option(1, 1, 1, 1, 1, 2) * (depth > 1)):
        statements, results = draw_loop(context, depth - 1)
        body += statements
        source = context.choose_option(*results)
        targets = [x for x in targets if x not in results or context.flip_coin(0.3)]
    writes = [
        draw_write(context, x, None if k else source) for k, x in enumerate(targets)
    ]
    if targets and context.flip_coin(0.5, "branches"):
        otherwise = [draw_write(context, targets[-1])] * context.choose_option(0, 1)
        can_select = "resizing" not in context.features and context.flip_coin(0.3)
        function = "switch" if can_select else "ifelse"
        condition = draw_condition(context)
        writes[-1] = If(condition, (writes[-1],), tuple(otherwise), function)
    if targets and context.flip_coin(0.25):
        writes.append(draw_write(context, context.choose_option(*targets)))
    return (*body, *writes), source


def draw_loop(context, depth):
    """Return a loop at most `depth` deep, after its declarations, and the variables it sets."""
    statements = []
    targets = [
        x for x in context.targets if context.flip_coin(0.3 + 0.3 * len(x.dimensions))
    ]
    is_outermost = not context.counters
    for _ in range(
        context.choose_option(*[0, 1, 1, 2, 2, 3][bool(depth == 1 and not targets) :])
    ):
        if len(targets) >= 3:
            break
        if context.flip_coin(0.4, "resizing"):
            statements.append(draw_resizable_declaration(context))
        else:
            choices = [
                x for x in context.state_dimensions if len(x) < 2 or is_outermost
            ]
            if len(choices) == 1 and targets:
                break
            statements.append(
                draw_declaration(context, context.choose_option(*choices))
            )
        targets.append(context.variables[-1])

    counter, start, stop, may_be_empty = _draw_range(context)
    inner = context.enter_scope(
        targets=tuple(targets), counters=(*context.counters, counter)
    )
    rows, lags, traces = _draw_rows(inner, counter), [], []
    for x in targets:
        if not _is_resizable(x) and context.flip_coin(0.4, "lags"):
            lags.append(Lag(context.create_name("x"), x.name, context.flip_coin(0.7)))
            inner.variables.append(x._replace(name=lags[-1].name))
    body, source = _draw_body(inner, depth)
    until = draw_condition(inner) if context.flip_coin(0.5, "until") else None

    results = list(targets)
    if not targets or (not may_be_empty and context.flip_coin(0.4)):
        traced = source or context.choose_option(*targets, None)
        trailing = (
            traced.dimensions[-1:] if traced and not _is_resizable(traced) else ()
        )
        axes = get_axes(Variable("", trailing, "float64"))
        value = traced and draw_load(inner, axes, [traced])
        if value is None or context.flip_coin(0.5):
            operands = filter(None, [value, draw_expression(inner, axes, 2)])
            value = Expression("({} + {})" if value else "{}", tuple(operands), axes)
        name = context.create_name("x")
        traces.append(Assign(name, _cast_expression(context, value, "float64")))
        is_full = (start, stop) == ("0", counter.dimension) and until is None
        length = counter.dimension if is_full else f"{name}_length"
        results.append(Variable(name, (length, *trailing), "float64"))
        context.variables.append(results[-1])

    is_reversed = context.flip_coin(0.15)
    loop = Loop(
        *(counter.name, start, stop, is_reversed, may_be_empty, rows, tuple(lags)),
        *(body, tuple(traces), until),
        counter_spelling=context.choose_option(
            "range", "range", "go_backwards", "state"
        ),
        uses_non_sequences=context.flip_coin(0.4),
    )
    return [*statements, loop], results


def _draw_program(random):
    features = frozenset(x for x, p in FEATURES.items() if random.random() < p)
    depths, forced = (1, 1, 1, 2, 2, 2, 2, 3), FORCED_THRESHOLDS
    if random.random() < 0.4:
        features &= AFFINE_FEATURES
        depths, forced = (2, 2, 2, 3), ("reordered", "reordered", "tiled")
    feedback = random.choice([0, 0.1, 0.3, 0.6])
    context = Context(random, features, feedback, random.choice(STATE_DIMENSIONS), [])
    thresholds = context.choose_option(*forced) if context.flip_coin(0.55) else None
    max_depth = context.choose_option(*depths)
    # At the default thresholds, the planners leave a smaller loop as it is.
    low, high = (
        (5, 9) if thresholds else [(130, 260), (66, 90), (20, 28)][max_depth - 1]
    )
    lengths = random.randint(low, high), random.randint(low, high), random.randint(3, 5)
    sizes = tuple(
        Size(
            name,
            length,
            context.choose_option(*["literal"] * 5, *["shape"] * 4, "argument"),
        )
        for name, length in zip(DIMENSIONS, lengths, strict=True)
    )

    def draw_input(name, dimensions, dtype):
        kind = context.choose_option(*["argument"] * 3, "shared", "shared", "constant")
        return Input(name, dimensions, dtype, kind, context.flip_coin(0.4))

    inputs = [draw_input(*x, _draw_dtype(context)) for x in INPUT_DIMENSIONS.items()]
    context.variables.extend(Variable(x.name, x.dimensions, x.dtype) for x in inputs)
    inputs.append(draw_input("order", ("n",), context.choose_option("int64", "int32")))

    body, results = [], []
    loop_count = context.choose_option(1, 1, 2, 2, 3 if max_depth == 1 else 1)
    depths = [max_depth, *[1] * (loop_count - 1)]
    for depth in random.sample(depths, len(depths)):
        reused = [x for x in results if context.flip_coin(0.15)]
        statements, results = draw_loop(replace(context, targets=tuple(reused)), depth)
        body += statements
    outputs = [x.name for x in results if context.flip_coin(0.5)] or [results[-1].name]
    outputs += [x.name for x in context.variables[-6:] if context.flip_coin(0.08)]
    outputs = [x for x in dict.fromkeys(outputs) if x in find_assigned_names(body)]
    used = find_names(body)
    return Program(
        random.randrange(1 << 32),
        thresholds,
        sizes,
        tuple(x for x in inputs if x.name in used),
        tuple(body),
        tuple(outputs),
    )


def generate_program(seed):
    """Return the first valid program of `seed`, and its `Expected` results."""
    random = Random(seed)
    while True:
        program = _draw_program(random)
        try:
            expected = compute_expected(program)
        except InvalidProgram:
            continue
        if expected.derivative:
            return program, expected
