"""The invariants of the statement IR, which are checked after each pass."""

from collections import Counter
from collections.abc import Iterable, Iterator

from pytensor.bounds import Symbol
from pytensor.bounds.expr import get_term_atoms
from pytensor.bounds.prover import IntegerProver
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.loops.polyhedral import statements as ir
from pytensor.link.jax.loops.polyhedral.dependences import Dependence
from pytensor.link.jax.loops.polyhedral.schedule import Schedule


class VerificationError(Exception):
    """A pass has broken an invariant of the statement IR, which is a bug in PyTensor."""


def _raise_first_problem(
    violations: Iterable[str], pass_name: str, subject: str
) -> None:
    for violation in violations:
        raise VerificationError(f"After {pass_name}, {subject} {violation}")


def _iter_type_violations(s: ir.Statement, bound: Iterable[Symbol]) -> Iterator[str]:
    """Yield each mismatch of dtype or rank in `s`, and its symbols that are not `bound`."""
    if s.term.dtype != s.buffer.dtype:
        yield f"stores {s.term.dtype} in a buffer of {s.buffer.dtype}"
    if free := {*s.term.symbols, *get_term_atoms(*s.indices, *s.domain)} - {*bound}:
        yield f"has the free variables {free}"
    for access, _ in ir.iter_accesses(s):
        if len(access.indices) != len(access.buffer.shape):
            yield f"has the indices {access.indices} for the shape {access.buffer.shape}"


def verify_nest(nest: ir.Nest, dependences: list[Dependence], pass_name: str) -> None:
    """Raise `VerificationError` unless `nest`, with these `dependences`, is well formed."""
    stored = {s.buffer for s in nest.statements if s.op is None}
    reached = {(d.sink, d.load) for d in dependences if d.kind == "flow"}

    def iter_violations(s: ir.Statement) -> Iterator[str]:
        yield from _iter_type_violations(s, (*nest.parameters, *s.counters, *s.axes))
        for access, domain in ir.iter_accesses(s):
            buffer, indices = access.buffer, access.indices
            pairs = zip(indices, buffer.shape, strict=True)
            in_range = (c for k, n in pairs for c in (k, n - 1 - k))
            if not IntegerProver(nest.context + domain).is_nonnegative(*in_range):
                yield f"may access {indices} outside the shape {buffer.shape}"
            if buffer.source is None and buffer not in stored:
                yield f"accesses {indices} of a buffer that is never initialized"
        for load, domain in ir.iter_loads(s.term):
            is_defined = load.buffer.source is not None or (s, load) in reached
            if not is_defined and IntegerProver(s.domain + domain).is_feasible():
                yield f"loads {load.indices} with no reaching store"

    for k, statement in enumerate(nest.statements):
        _raise_first_problem(iter_violations(statement), pass_name, f"statement {k}")
    for k, buffer in enumerate(nest.outputs):
        if buffer.source is None and buffer not in stored:
            raise VerificationError(f"After {pass_name}, output {k} is never stored")


def verify_schedule(nest: ir.Nest, schedule: Schedule) -> None:
    """Raise `VerificationError` unless `schedule` has each statement of `nest` exactly once."""
    counts: Counter[tuple[ir.Buffer, ir.Timestamp]] = Counter()
    for k, (step, times) in enumerate(schedule.iter_statements()):
        s = step.statement
        violations = [*_iter_type_violations(s, (*nest.parameters, *times, *step.axes))]
        violations += [
            f"loads at loop level {load.level} inside {len(times)} loops"
            for load, _ in ir.iter_loads(s.term)
            if not ir.BEFORE_TILES <= (load.level or 0) <= len(times)
        ]
        _raise_first_problem(violations, "scheduling", f"statement {k}")
        counts[s.buffer, s.timestamp] += 1
    for k, s in enumerate(nest.statements):
        if (count := counts[s.buffer, s.timestamp]) != 1:
            message = f"After scheduling, statement {k} is scheduled {count} times"
            raise VerificationError(message)


def verify_graph(nest: ir.Nest, fgraph: FunctionGraph) -> None:
    """Raise `VerificationError` unless `fgraph` has the output dtypes and ranks of `nest`."""
    actual = [(x.type.dtype, x.type.ndim) for x in fgraph.outputs]
    if actual != (expected := [(x.dtype, len(x.shape)) for x in nest.outputs]):
        raise VerificationError(f"After emission, outputs are {actual}, not {expected}")
