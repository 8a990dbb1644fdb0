"""Recognition of updates that accumulate, whose order a schedule may change."""

from collections.abc import Set

from pytensor.link.jax.loops.polyhedral import statements as ir
from pytensor.link.jax.loops.polyhedral.tensors import SymbolicTensor, cast_term
from pytensor.scalar import basic as ps


def match_accumulation(
    term: ir.Term, old: ir.Load
) -> tuple[ps.ScalarOp | None, ir.Term]:
    """Return the Op and operand if `term` accumulates into the element `old`, else ``None, term``.

    ``X[k] = X[k] + y  ->  X[k] += y``, and likewise for a difference, maximum or minimum.
    """
    if not isinstance(term, ir.Map) or old.dtype == "bool":
        return None, term
    op, dtype, current = term.op, term.dtype, (old.buffer, old.indices, old.timestamp)
    if isinstance(op, ps.Add | ps.Sub | ps.Maximum | ps.Minimum):
        for k, x in enumerate(term.arguments[: 1 if isinstance(op, ps.Sub) else None]):
            if isinstance(x, ir.Load) and (x.buffer, x.indices, x.timestamp) == current:
                others = term.arguments[:k] + term.arguments[k + 1 :]
                others = tuple(cast_term(y, dtype) for y in others)
                if isinstance(op, ps.Sub):
                    return ps.add, ir.Map(dtype, ps.neg, others)
                return op, others[0] if len(others) == 1 else ir.Map(dtype, op, others)
    return None, term


def isolate_reduction(x: SymbolicTensor) -> SymbolicTensor:
    """Return `x`, such that a reduction of it is not merged with one inside it."""
    return SymbolicTensor(
        x.shape, x.dtype, lambda k: ir.Map(x.dtype, ps.identity, (x.get_element(k),))
    )


def _get_generic_element(x: SymbolicTensor) -> ir.Term:
    return x.get_element(tuple(ir.make_dimension("j").as_expr() for _ in x.shape))


def has_reduction(x: SymbolicTensor) -> bool:
    return any(ir.iter_reductions(_get_generic_element(x)))


def find_coupled_arrays(
    states: Set[ir.Buffer], body: list[ir.Statement], traces: list[SymbolicTensor]
) -> set[ir.Buffer]:
    """Return the `states` that `body` or `traces` load, or that depend on another state."""
    rows = map(_get_generic_element, traces)
    coupled = {load.buffer for row in rows for load, _ in ir.iter_loads(row)}
    for statement in body:
        for load, _ in ir.iter_loads(statement.term):
            if load.buffer in states:
                coupled |= {load.buffer, statement.buffer}
    return coupled


def is_covering(update: ir.Statement, shape: ir.Indices) -> bool:
    """Return whether each iteration of `update` writes all of `shape`, with identity indices."""
    pairs = [(k, n) for k, n in zip(update.indices, shape) if n != 1]
    return len(pairs) == len(update.axes) and all(
        index == axis.as_expr() and ir.make_range_domain(axis, n)[1] in update.domain
        for (index, n), axis in zip(pairs, update.axes, strict=True)
    )
