import numpy as np

import pytensor.tensor as pt
from pytensor.scalar import constant
from pytensor.tensor.signal.conv import Convolve1d


def test_clone_with_other_mode_has_its_length():
    operands = pt.dvector(shape=(5,)), pt.dvector(shape=(2,))
    full = Convolve1d().make_node(*operands, constant(np.True_))
    valid = full.clone_with_new_inputs([*operands, constant(np.False_)], strict=False)
    assert (full.out.type.shape, valid.out.type.shape) == ((6,), (4,))
