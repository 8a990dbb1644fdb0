import numpy as np

import pytensor.tensor as pt
from tests.reference import compile_function


def evaluate_graph(build_graph, *values, mode, static_shapes=True):
    """Compile ``build_graph(*inputs)`` with an input for each of `values`, and call it."""
    arrays = [np.asarray(value) for value in values]
    inputs = [
        pt.tensor(dtype=x.dtype, shape=x.shape if static_shapes else (None,) * x.ndim)
        for x in arrays
    ]
    return compile_function(inputs, build_graph(*inputs), mode)(*arrays)
