import numpy as np

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.fg import FunctionGraph


def test_clone_infers_shape_of_new_inner_graph(run_graph):
    x = pt.dvector()
    op = OpFromGraph([x], [x + 1])
    assert run_graph(lambda v: op(v).shape[0], np.ones(3), static_shapes=False) == 3
    op.infer_shape(op(x).owner, [(x.shape[0],)])
    clone = op.clone_with_inner_graph(FunctionGraph([x], [pt.concatenate([x, x])]))
    assert run_graph(lambda v: clone(v).shape[0], np.ones(3), static_shapes=False) == 6
