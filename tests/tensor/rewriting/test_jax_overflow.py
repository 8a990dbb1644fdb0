from itertools import accumulate

import numpy as np

import pytensor.tensor as pt
from tests.tensor.helpers import rewrite_and_compare


def test_narrow_integers_overflow_before_promotion():
    a, b, wide = pt.bvector("a"), pt.bvector("b"), pt.lvector("wide")
    call = np.int8([100, 3]), np.int8([90, 4]), [1, 2]
    rewrite_and_compare([a, b, wide], [(a + b) + wide, (a * b) * wide], call)


def test_running_sums_stay_linear_in_size():
    terms = [pt.lscalar() for _ in range(60)]
    fgraph = rewrite_and_compare(terms, [*accumulate(terms)], range(60))
    # Fully expanded, they would have 1,829 operands.
    assert sum(len(node.inputs) for node in fgraph.apply_nodes) < 600


def test_sum_of_booleans_saturates_before_it_is_widened():
    a, b, x = pt.vector(dtype="bool"), pt.vector(dtype="bool"), pt.dscalar()
    rewrite_and_compare([a, b, x], [a + b + x], ([True], [True], 0.5))
