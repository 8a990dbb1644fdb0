"""Detection of Ops that run Python code that PyTensor does not control."""

from collections.abc import Iterator
from typing import Any

from pytensor.breakpoint import PdbBreakpoint
from pytensor.compile.ops import FromFunctionOp
from pytensor.conditional.op import LazyIfElse
from pytensor.graph.op import Op
from pytensor.printing import Print


def is_built_in_op(op: Op) -> bool:
    return type(op).__module__.startswith("pytensor.")


def iter_nested_ops(op: Op) -> Iterator[Op]:
    """Yield `op`, its scalar or core Op, and the Ops of its inner graphs, recursively."""
    yield op
    nested = [getattr(op, name, None) for name in ("scalar_op", "core_op")]
    if isinstance(op, LazyIfElse):
        nested += [op.true_branch, op.false_branch]
    elif hasattr(op, "fgraph"):
        nested += [node.op for node in op.fgraph.apply_nodes]
    for inner in nested:
        if isinstance(inner, Op):
            yield from iter_nested_ops(inner)


def may_have_side_effects(op: Any) -> bool:
    """Return whether the number or the order of calls to `op.perform` may be observable.

    That holds for `wrap_py`, `Print`, a user-defined Op, and any Op that contains one.
    """
    return any(
        isinstance(inner, FromFunctionOp | Print | PdbBreakpoint)
        or not is_built_in_op(inner)
        for inner in iter_nested_ops(op)
    )
