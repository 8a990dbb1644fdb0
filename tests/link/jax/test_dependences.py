"""The kinds and minimum distances of the dependences in a nest."""

import pytest

from pytensor.link.jax.loops.polyhedral.dependences import compute_dependences
from pytensor.link.jax.loops.polyhedral.statements import (
    Buffer,
    Load,
    Statement,
    make_dimension,
    make_range_domain,
)
from pytensor.scalar.basic import add


X = Buffer((40,), "float64")


def make_statement(written, read, op=None):
    """``for i in range(10): X[written(i)] = X[read(i)]``, or ``+=`` for an `op`."""
    counter = make_dimension("i")
    i = counter.as_expr()
    load = Load(X.dtype, X, (read(i),), (1, i, 1))
    return Statement(
        X,
        (written(i),),
        load,
        op,
        (counter,),
        (),
        make_range_domain(counter, 10),
        (1, i, 2),
    )


@pytest.mark.parametrize(
    "written, read, op, distances",
    [
        (lambda i: i + 3, lambda i: i, None, {"flow": 3}),
        (lambda i: i, lambda i: i + 2, None, {"anti": 2}),
        (lambda i: i, lambda i: i, None, {"anti": 0}),
        (lambda i: i + 9, lambda i: i, None, {"flow": 9}),
        (lambda i: i + 10, lambda i: i, None, {}),
        (lambda i: i + i, lambda i: i + i + 1, None, {}),
        (lambda i: 0, lambda i: i + 1, None, {"output": 1}),
        (lambda i: 0, lambda i: i + 1, add, {}),
        (lambda i: 9 - i, lambda i: i, None, {"flow": 1, "anti": 1}),
    ],
)
def test_dependence_has_kind_and_minimum_distance(written, read, op, distances):
    statement = make_statement(written, read, op)
    schedule = statement.counters[0].as_expr()
    dependences = compute_dependences([statement])
    assert {
        d.kind: d.compute_min_distance(schedule, schedule) for d in dependences
    } == distances
    uncarried = [d.restrict_to_iteration({statement: schedule}) for d in dependences]
    assert [bool(d) for d in uncarried] == [not n for n in distances.values()]
