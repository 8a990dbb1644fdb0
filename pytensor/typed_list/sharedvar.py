"""Typed lists as shared variables."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from pytensor.compile.sharedvalue import SharedVariable
from pytensor.tensor.type import TensorType
from pytensor.typed_list.basic import _typed_list_py_operators
from pytensor.typed_list.type import TypedListType


class TypedListSharedVariable(_typed_list_py_operators, SharedVariable):
    """A shared variable that holds a list of arrays."""


def shared_list(
    values: Sequence[ArrayLike],
    name: str | None = None,
    item_type: TensorType | None = None,
) -> TypedListSharedVariable:
    """Return a shared variable that holds copies of `values`, which may differ in shape.

    Parameters
    ----------
    item_type
        By default, that of any array with the dtype and rank of the first value.
    """
    arrays = [np.array(value) for value in values]
    if item_type is None:
        if not arrays:
            raise ValueError("An empty shared list needs an `item_type`")
        item_type = TensorType(arrays[0].dtype, (None,) * arrays[0].ndim)
    return TypedListSharedVariable(
        TypedListType(item_type), arrays, strict=False, name=name
    )
