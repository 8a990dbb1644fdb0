"""Constant lists for Numba, which does not support a list as a global."""

import numpy as np

from pytensor.compile.mode import optdb
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.typed_list.basic import getitem, make_list
from pytensor.typed_list.entries import is_tensor_list


@graph_rewriter
def build_constant_lists(fgraph: FunctionGraph) -> None:
    """Replace each constant list by a `MakeList` of its items."""
    constants = [
        x for x in fgraph.variables if isinstance(x, Constant) and is_tensor_list(x)
    ]
    for constant in constants:
        item_type = constant.type.ttype
        # Numba infers the type of a list from its items, so an empty one is a slice.
        placeholder = np.zeros([n or 0 for n in item_type.shape], item_type.dtype)
        items = [
            item_type.make_constant(x.copy()) for x in constant.data or [placeholder]
        ]
        [replacement] = Apply(make_list, items, [constant.type()]).outputs
        if not constant.data:
            replacement = getitem.make_node(replacement, slice(0)).out
        fgraph.replace(constant, replacement, reason="build_constant_lists")


# After the last constant folding.
optdb.register("build_constant_lists", build_constant_lists, "numba", position=101)
