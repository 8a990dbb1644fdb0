import numpy as np

import pytensor.tensor as pt
from pytensor.assumptions import assume
from pytensor.graph.replace import vectorize_graph
from tests.reference import assert_same


def test_product_after_batched_row_write(run_graph):
    diagonals, rows = np.stack([np.eye(3)] * 2), np.array([0, 2])
    other = np.arange(18.0).reshape(2, 3, 3)

    def build_product(batch, rows, value, other):
        x, row = pt.dmatrix(shape=(3, 3)), pt.lscalar()
        replacements = {x: assume(batch, diagonal=True), row: rows}
        return vectorize_graph(x[row].set(value), replacements) @ other

    actual = run_graph(build_product, diagonals.copy(), rows, 5.0, other)
    diagonals[[0, 1], rows] = 5
    assert_same(actual, diagonals @ other)


def test_product_after_batched_slice(run_graph):
    diagonals, steps = np.stack([np.diag([1.0, 2, 3])] * 2), np.array([1, -1])
    other = np.arange(18.0).reshape(2, 3, 3)

    def build_product(batch, steps, other):
        x, step = pt.dmatrix(shape=(3, 3)), pt.lscalar()
        replacements = {x: assume(batch, diagonal=True), step: steps}
        return vectorize_graph(x[::step], replacements) @ other

    expected = np.stack([diagonals[0], diagonals[1, ::-1]]) @ other
    assert_same(run_graph(build_product, diagonals, steps, other), expected)
