"""Reduce a failing program to a small one that fails in the same way."""

from dataclasses import MISSING, fields, is_dataclass, replace

from tests.fuzz.imperative.checks import check_route
from tests.fuzz.imperative.oracle import InvalidProgram, compute_expected
from tests.fuzz.imperative.syntax import Expression, If, Size, find_names
from tests.fuzz.imperative.translation import format_program


def _simplify_items(items):
    for k, item in enumerate(items):
        yield items[:k] + items[k + 1 :]
        if isinstance(item, If):
            yield items[:k] + item.then + items[k + 1 :]
    for k, item in enumerate(items):
        for simpler in _simplify_node(item):
            yield (*items[:k], simpler, *items[k + 1 :])


def _simplify_node(node):
    """Yield the variants of `node` with one simplification each."""
    if isinstance(node, Expression):
        if node.axes is not None:
            yield from (x for x in node.operands if x.axes == node.axes)
            if node.operands and not node.axes:
                yield Expression("constant(0.25, float64)", (), ())
        variants = _simplify_items(node.operands)
        yield from (
            replace(node, operands=x) for x in variants if len(x) == len(node.operands)
        )
    elif is_dataclass(node):
        if isinstance(node, Size) and node.value > 9:
            yield replace(node, value=node.value // 2)
        for field in fields(node):
            value = getattr(node, field.name)
            if field.default is not MISSING:
                variants = [field.default] * (value != field.default)
            elif field.name == "until":
                variants = [None, *_simplify_node(value)] if value else []
            elif field.name == "is_reversed":
                variants = [False] * value
            elif isinstance(value, tuple) and field.name != "dimensions":
                variants = _simplify_items(value)
            else:
                variants = _simplify_node(value)
            yield from (replace(node, **{field.name: x}) for x in variants)


def shrink_program(program, failure):
    """Return a program with the same `failure` that no single simplification keeps."""
    compares_costs = failure.kind in ("work", "steps", "memory")
    tried = set()

    def is_failing(candidate):
        if len(candidate.sizes) < len(program.sizes) or candidate in tried:
            return False
        tried.add(candidate)
        try:
            expected = compute_expected(candidate)
        except InvalidProgram:
            return False
        failures = check_route(
            candidate,
            expected,
            failure.route,
            compares_costs=compares_costs,
            checks_kernels=failure.kind.startswith("kernel"),
        )
        # An exception must keep the start of its message too.
        length = 12 * failure.kind.endswith("Error")
        return any(
            (x.kind, x.message[:length]) == (failure.kind, failure.message[:length])
            for x in failures
        )

    # Resuming at the last success saves retrying most of the variants before it.
    source = None
    while source != (source := format_program(program)):
        start = 0
        while True:
            variants = list(_simplify_node(program))[start:]
            match = next(
                ((k, x) for k, x in enumerate(variants) if is_failing(x)), None
            )
            if match is None:
                break
            start, program = start + match[0], match[1]
    used = find_names(program.body, program.outputs)
    return replace(program, inputs=tuple(x for x in program.inputs if x.name in used))
