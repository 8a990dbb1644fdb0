"""Renaming: two statements that write disjoint parts of a buffer get a buffer each.

It is legal if they never write the same element, and no load reads from both::

    for t:                                      for t:
        M[t, t:] -= M[t, :t] @ M[:t, t:]   ->       U[t, t:] -= L[t, :t] @ U[:t, t:]
        M[t + 1 :, t] -= ...                        L[t + 1 :, t] -= ...
                                                L[t, t:] = U[t, t:], for all t

Each buffer then grows along one axis, so a loop segment need not carry the rest of it.
"""

from dataclasses import replace

from pytensor.link.jax.loops.polyhedral import statements as ir
from pytensor.link.jax.loops.polyhedral.dependences import compute_dependences
from pytensor.link.jax.loops.polyhedral.schedule import Schedule


def rename_buffer(nest: ir.Nest, schedule: Schedule) -> ir.Nest | None:
    """Return `nest` with one matrix renamed, or None if that is illegal or useless.

    The matrix must have exactly two writers, both vectorized inside a loop of `schedule`.
    """
    steps = schedule.iter_statements()
    stored = [step.statement.buffer for step, times in steps if times and step.axes]
    for buffer in dict.fromkeys(stored):
        writers = [s for s in nest.statements if s.buffer is buffer]
        if len(writers) == stored.count(buffer) == len(buffer.shape) == 2:
            return _split_writers(nest, *writers)
    return None


def _split_writers(
    nest: ir.Nest, first: ir.Statement, second: ir.Statement
) -> ir.Nest | None:
    """Give `second` its own copy of the buffer, which a final statement merges back."""
    buffer, axes = first.buffer, second.counters + second.axes
    # As plain stores, so that two accumulations into one element are dependent.
    overlaps = compute_dependences([replace(s, op=None) for s in (first, second)])
    if any(d.kind == "output" and d.source is not d.sink for d in overlaps):
        return None
    flows = [d for d in compute_dependences(nest.statements) if d.kind == "flow"]
    moved = {d.load for d in flows if d.source is second}
    reads_both = any(d.load in moved for d in flows if d.source is first)
    if reads_both or len(axes) > len(buffer.shape):
        return None
    copy = replace(buffer, name=f"{buffer.name}_copy")

    def redirect_load(old: ir.Load, new: ir.Load) -> ir.Load:
        return replace(new, buffer=copy) if old in moved else new

    statements = []
    for s in nest.statements:
        term = ir.rewrite_term(s.term, {}, redirect_load)
        target = copy if s is second else s.buffer
        statements.append(replace(s, buffer=target, term=term))
    end = max(int(s.timestamp[0]) for s in statements) + 1  # type: ignore[arg-type]
    load = ir.Load(buffer.dtype, copy, second.indices, (end,))
    merge = replace(second, term=load, op=None, counters=(), axes=axes)
    return replace(nest, statements=[*statements, replace(merge, timestamp=(end + 1,))])
