"""The work and the size classes of a matrix decomposition."""

from collections.abc import Sequence
from itertools import product
from math import ceil, prod


#: The fractions of the capacity at which a decomposition is also compiled. Its work is
#: cubic, and each class adds only a LAPACK call to the program.
SIZE_CLASS_FRACTIONS = 1 / 8, 1 / 4, 1 / 2, 3 / 4
#: The minimum order of a size class. Below it, a call's fixed cost dominates.
MIN_SIZE_CLASS_ORDER = 8
#: Up to this order, LAPACK's QR is unblocked and skips trailing zeros, so needs no size class.
MAX_UNBLOCKED_QR_ORDER = 128

#: The work of a decomposition, per element of the matrix and per unit of its smaller length.
DECOMPOSITION_WORK = {"svd": 1.0, "eigh": 0.5, "qr": 0.2}


def list_size_classes(
    capacities: Sequence[int], padded_axes: Sequence[int]
) -> tuple[tuple[int, ...], ...]:
    """Return the shapes below `capacities` that are worth a branch, smallest first."""
    sides = [
        [ceil(n * f) if k in padded_axes else n for f in (*SIZE_CLASS_FRACTIONS, 1)]
        for k, n in enumerate(capacities)
    ]
    shapes = list(zip(*sides, strict=True))
    if len(set(capacities)) > 1:
        # The sides of an oblong matrix, such as a reshaped tensor, vary independently.
        shapes = sorted({*shapes, *product(*(axis[1:] for axis in sides))}, key=prod)
    return tuple(
        shape
        for shape in shapes
        if min(shape) >= MIN_SIZE_CLASS_ORDER and shape != tuple(capacities)
    )
