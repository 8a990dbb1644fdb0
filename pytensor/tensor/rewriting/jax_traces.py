"""Propagate source locations to the nodes that rewrites create, for JAX mode's errors."""

from itertools import islice
from typing import Any

from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.features import Feature
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.graph.traversal import ancestors


MAX_SEARCHED_ANCESTORS = 16


class KeepUserTraces(Feature):
    """Copies ``tag.user_trace`` from a replaced variable to the nodes that replace it.

    Many rewrites do not copy ``tag.trace``, and the default trace of a new node points to the
    caller of the rewrite.
    """

    def __init__(self) -> None:
        self.imported: list[Apply] = []

    def on_import(self, fgraph: FunctionGraph, node: Apply, reason: object) -> None:
        self.imported.append(node)

    def on_change_input(
        self,
        fgraph: FunctionGraph,
        node: Apply,
        i: int,
        var: Variable,
        new_var: Variable,
        reason: object = None,
    ) -> None:
        if not self.imported:
            return
        # A rewrite of ``scan(...)[1:]`` creates a Scan, which takes the old Scan's location.
        nearest = [*islice(ancestors([var]), MAX_SEARCHED_ANCESTORS)][::-1]
        by_op_type = {
            type(old.owner.op): old for old in nearest if old.owner is not None
        }
        for new_node in self.imported:
            trace = get_user_trace(by_op_type.get(type(new_node.op), var))
            for output in new_node.outputs:
                if not getattr(output.tag, "user_trace", None):
                    output.tag.user_trace = trace
        self.imported.clear()


def get_user_trace(variable: Variable) -> list[Any]:
    """Return the stack traces of the user's code that created `variable`."""
    tag = variable.tag
    return (
        tag.user_trace
        if hasattr(tag, "user_trace")
        else getattr(tag, "trace", None) or []
    )


def keep_user_traces(fgraph: FunctionGraph) -> None:
    fgraph.attach_feature(KeepUserTraces())


def stop_keeping_user_traces(fgraph: FunctionGraph) -> None:
    for feature in [f for f in fgraph._features if isinstance(f, KeepUserTraces)]:
        fgraph.remove_feature(feature)


for rewrite, position in ((keep_user_traces, -0.9), (stop_keeping_user_traces, 1000)):
    optdb.register(
        f"jax_{rewrite.__name__}", graph_rewriter(rewrite), "jax", position=position
    )
