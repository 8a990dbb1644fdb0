import numpy as np

import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from tests.reference import REFERENCE, compile_function, scan


def test_scan_accepts_sequence_more_precise_than_inner_input():
    rows = pt.dmatrix("rows")
    column = pt.constant(np.array([[3.0], [4.0]]))
    out = scan(lambda row: 2 * row.sum(), [rows])
    frozen = graph_replace(out, {rows: rows.type.filter_variable(column)}, strict=False)
    assert compile_function([], frozen, REFERENCE)().tolist() == [6, 8]

    n_steps, _, *rest = frozen.owner.inputs
    rebuilt = frozen.owner.op(n_steps, column, *rest)
    assert compile_function([], rebuilt, REFERENCE)().tolist() == [6, 8]
