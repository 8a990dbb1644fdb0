"""Text for the statement IR and for schedules, as the DEBUG log and rejections show it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from textwrap import indent

from pytensor.bounds.expr import get_term_atoms
from pytensor.link.jax.loops.polyhedral import statements as ir
from pytensor.link.jax.loops.polyhedral.dependences import Dependence
from pytensor.link.jax.loops.polyhedral.schedule import Schedule, ScheduledLoop


def _join_items(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _format_domain(dimensions: Iterable[object], domain: ir.Constraints) -> str:
    constraints = _join_items(f"{c} >= 0" for c in dict.fromkeys(domain))
    return f"{{[{_join_items(dimensions)}]: {constraints}}}"


def format_access(access: ir.BufferAccess) -> str:
    return f"{access.buffer.name}[{_join_items(access.indices)}]"


def format_statement(statement: ir.Statement) -> str:
    """Return `statement` as an assignment, followed by its domain and its shared subterms.

    Shared subterms are numbered, since the expanded text can be exponentially long. A load
    is followed by ``@level`` if it has a `Load.level`.
    """
    subterms = dict(ir.iter_subterms(statement.term))
    use_counts = Counter(operand for x in subterms for operand in x.operands)
    definitions: list[str] = []

    @cache
    def format_term(x: ir.Term) -> str:
        match x:
            case ir.Number() | ir.Integer():
                return str(x.value)
            case ir.Load():
                return format_access(x) + ("" if x.level is None else f"@{x.level}")
            case ir.Map():
                text = f"{x.op}({_join_items(map(format_term, x.arguments))})"
            case ir.Reduce():
                domain = _format_domain([x.axis], x.domain)
                text = f"reduce({x.op}, {domain}, {format_term(x.body)})"
        if use_counts[x] <= 1:
            return text
        definitions.append(f"  with %{len(definitions)} = {text}")
        return f"%{len(definitions) - 1}"

    operator = f"{statement.op or ''}="
    assignment = f"{format_access(statement)} {operator} {format_term(statement.term)}"
    symbols = get_term_atoms(*statement.domain)
    dimensions = [x for x in (*statement.counters, *statement.axes) if x in symbols]
    domain = _format_domain(dimensions, statement.domain)
    return "\n".join([assignment, f"  for {domain}", *definitions])


def format_nest(nest: ir.Nest) -> str:
    return "\n".join(map(format_statement, nest.statements))


def format_dependence(dependence: Dependence) -> str:
    """For example, ``flow dependence from x[i0 + 1] to x[i0]``."""
    kind, load = dependence.kind, dependence.load
    source = load if load and kind == "anti" else dependence.source
    sink = load if load and kind == "flow" else dependence.sink
    return f"{kind} dependence from {format_access(source)} to {format_access(sink)}"


def format_dependences(dependences: Sequence[Dependence]) -> str:
    return "\n".join(map(format_dependence, dependences))


def format_schedule(schedule: Schedule) -> str:
    """Return the loops and statements of `schedule`, indented by loop depth."""
    lines = []
    for step in schedule.steps:
        if isinstance(step, ScheduledLoop):
            domain = _format_domain([step.time], step.bounds.make_domain(step.time))
            lines += [f"loop {domain}", indent(format_schedule(step.body), "    ")]
        else:
            lines.append(format_statement(step.statement))
    return "\n".join(lines)
