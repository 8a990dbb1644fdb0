"""`explain`: how a JAX function handles its run-time lengths and its loops."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from textwrap import TextWrapper
from typing import TYPE_CHECKING, Any

from pytensor.bounds import Expr, Size, is_enumerable
from pytensor.bounds.ranges import enumerate_values


if TYPE_CHECKING:
    from pytensor.compile.executor import Function
    from pytensor.link.jax.core.speculation import Path
    from pytensor.link.jax.core.trace_info import CapacityRequest, TraceInfo

_ITEM_WRAPPER = TextWrapper(88, initial_indent="  - ", subsequent_indent=" " * 4)
_DETAIL_WRAPPER = TextWrapper(88, initial_indent=" " * 6, subsequent_indent=" " * 8)
_NEW_SHAPE = "an input changes its shape"
_UNSUPPORTED_FUNCTION = (
    'explain takes a function compiled with mode="JAX", or one made by `jax_funcify`'
)


def explain(fn: Any, *args: Any, **kwargs: Any) -> None:
    """Print what the JAX function `fn` does when called with these arguments.

    The output lists:

    - the dynamic axes of the inputs, and why they are dynamic;
    - each run-time length's source line, expression, capacity and share of padding;
    - each loop's source line, its plan, and why each preferred plan was rejected;
    - the loops that a gradient recomputes, to bound its memory;
    - the checks left in compiled code, and the Ops that run on the host;
    - the conditions under which another program is compiled.

    No shared variable changes.

    Parameters
    ----------
    fn
        A function compiled with ``mode="JAX"``, by PyTensor or by a PyMC model. Or a
        function for `jax.jit` that calls what `jax_funcify` made of a graph, such as the
        result of PyMC's `get_jaxified_logp`.
    args
        Its arguments. PyMC's functions take one point, as a list or by name.
    """
    from pytensor.compile.executor import Function

    if isinstance(getattr(fn, "f", None), Function):
        fn, [point] = fn.f, args or kwargs.values()
        args, kwargs = ((), dict(point)) if isinstance(point, Mapping) else (point, {})
    describe = _describe_runtime if isinstance(fn, Function) else _describe_standalone
    print("\n".join(describe(fn, args, kwargs)))  # noqa: T201


def _describe_runtime(
    fn: "Function", args: Sequence[object], kwargs: dict[str, object]
) -> Iterator[str]:
    """Yield the lines of `explain` for a function that PyTensor compiled."""
    from pytensor.link.jax.runtime import Runtime

    if not isinstance(fn.vm, Runtime):
        raise TypeError(_UNSUPPORTED_FUNCTION)
    with fn.vm.cells_lock:
        fn._validate_inputs(args, kwargs)
        program, call, sizes = fn.vm.dry_run()
    if axes := fn.vm.shape_history.describe_axes(call):
        yield from _format_section("Axes that have varied", axes)
    triggers = [_NEW_SHAPE]
    if call.axis_groups:
        triggers = ["a dynamic axis outgrows its capacity, or another axis changes"]
    triggers += [_format_guard(size, *ends) for size, ends in program.guards.items()]
    if program.sites:
        triggers.append("a size computed on the device leaves its speculated range")
    yield from _describe_trace(program.trace_info, sizes, triggers)
    yield from _describe_kernels(program.jaxpr)


def _describe_standalone(
    fn: object, args: Sequence[object], kwargs: dict[str, object]
) -> Iterator[str]:
    """Return the lines of `explain` for a function that calls standalone lowerings."""
    import jax

    from pytensor.link.jax.core.trace_info import TraceInfo
    from pytensor.link.jax.standalone.function import on_trace

    if not callable(fn):
        raise TypeError(_UNSUPPORTED_FUNCTION)
    # Only the last trace of each graph runs: an earlier one may be a trial.
    infos: dict[object, TraceInfo] = {}
    with on_trace(lambda fgraph, info: infos.update({fgraph: info})):
        jaxpr = jax.make_jaxpr(fn)(*(_order_point(fn, x) for x in args), **kwargs)
    if not infos:
        raise TypeError(_UNSUPPORTED_FUNCTION)
    merged = TraceInfo()
    # JAX's caches keep the listener alive, and would keep `infos` with it.
    for fgraph in list(infos):
        merged.merge_child(infos.pop(fgraph))
    yield from _describe_trace(merged, {}, [_NEW_SHAPE])
    yield from _describe_kernels(jaxpr)


def _describe_kernels(jaxpr: Any) -> Iterator[str]:
    from pytensor.link.jax.kernels.selection import describe_kernels

    if items := [*describe_kernels(jaxpr)]:
        yield from _format_section("Loop kernels", items)


def _order_point(fn: Callable[..., object], point: object) -> object:
    """Return a `point` given by name as a list in input order, if `fn` wraps a graph."""
    from pytensor.link.jax.standalone.function import JAXGraph

    if isinstance(point, Mapping) and inspect.isfunction(fn := inspect.unwrap(fn)):
        for graph in inspect.getclosurevars(fn).nonlocals.values():
            if isinstance(graph, JAXGraph):
                names = [variable.name for variable in graph.fgraph.inputs]
                if all(name in point for name in names):
                    return [point[name] for name in names]
    return point


def _describe_trace(
    info: "TraceInfo", sizes: Mapping[Size, int], triggers: Sequence[str]
) -> Iterator[str]:
    """Yield the sections for `info`, given the call's `sizes` and the recompilation `triggers`."""
    from pytensor.link.jax.core.errors import format_location

    # A segmented loop requests a capacity in each segment.
    groups: dict[tuple[Path, str], list[CapacityRequest]] = {}
    for request in info.requests:
        groups.setdefault((request.path, str(request.length)), []).append(request)
    lengths: dict[str, list[str]] = {}
    for (path, text), group in groups.items():
        if text not in lengths:
            capacity = _format_capacity(group, sizes)
            lengths[text] = [format_location(path), f"length: {text}", capacity]
    yield from _format_section("Run-time lengths", [*lengths.values()])

    # A loop inside a segmented loop is planned once in each segment.
    loops: list[tuple[Path, Sequence[str]]] = [
        (path, [f"reordered by {', '.join(sorted(plan.transformations))}: {plan}"])
        for path, plan in dict(info.plans).items()
    ]
    loops += dict.fromkeys((x.path, (*x.format_lines(),)) for x in info.loops)
    items = [[format_location(path), *lines] for path, lines in loops]
    yield from _format_section("Loops", items)
    if recomputations := dict.fromkeys(info.recomputations):
        items = [[format_location(path), text] for path, text in recomputations]
        yield from _format_section("Recomputed under differentiation", items)

    checks = {
        (f"{type(c.error).__name__}: {c.error}", format_location(c.path))
        for c in info.checks
    }
    items = [[location, message] for message, location in sorted(checks)]
    yield from _format_section("Checks left in compiled code", items)
    if locations := dict.fromkeys(map(format_location, info.host_paths)):
        yield from _format_section("On the host", [[text] for text in locations])
    items = [[trigger] for trigger in triggers]
    yield from _format_section("Another program is needed when", items)


def _format_capacity(
    group: Sequence["CapacityRequest"], sizes: Mapping[Size, int]
) -> str:
    """Return the capacities that one node requested for one length, and the share of padding."""
    capacities = sorted({request.choice.capacity for request in group})
    _, length, choice, is_size_class = max(group, key=lambda r: r.choice.capacity)
    text = f"capacity: {', '.join(map(str, capacities))} ({choice.reason})"
    # Each request must apply to every value of its length, which a size class's does not.
    is_distinct = len(group) == len({request.length for request in group})
    if is_distinct and not is_size_class:
        if all(is_enumerable(request.length) for request in group):
            values = [(enumerate_values(r.length), r.choice.capacity) for r in group]
            used = sum(int(v.clip(0, capacity).sum()) for v, capacity in values)
            total = sum(v.size * capacity for v, capacity in values)
            return f"{text}; {1 - used / total:.0%} padding"
    if (size := sizes.get(length)) is None:
        return f"{text}; padding depends on values on the device"
    return f"{text}; {1 - size / choice.capacity:.0%} padding at length {size}"


def _format_guard(size: Expr, low: int, high: int) -> str:
    return f"{size} is not {low}" if low == high else f"{size} leaves {low}..{high}"


def _format_section(title: str, items: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield `title` and a bulleted list. Each of `items` is a first line and its details."""
    yield title
    for first, *details in items:
        yield _ITEM_WRAPPER.fill(first)
        yield from map(_DETAIL_WRAPPER.fill, details)
    if not items:
        yield "  none"
