"""Arithmetic on typed lists, and the gradients of their Ops."""

from collections.abc import Callable

from numpy.typing import ArrayLike

import pytensor
import pytensor.tensor as pt
from pytensor.gradient import grad_not_implemented
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import Op
from pytensor.tensor.totality import is_total
from pytensor.tensor.type_other import MakeSlice, NoneTypeT, make_slice
from pytensor.tensor.variable import TensorVariable
from pytensor.typed_list.entries import (
    ListVariable,
    is_tensor_list,
    join_items,
    make_element_mask,
    make_one_hot_list,
    split_items,
)


type Operand = ListVariable | ArrayLike
type BinaryOperator = Callable[[ListVariable, Operand], ListVariable]


def _apply_elementwise(
    function: Callable[..., Variable], *operands: Operand
) -> ListVariable:
    """Apply `function` to the elements of `operands`: scalars, and lists of equal shapes."""
    lists: list[ListVariable] = [x for x in operands if hasattr(x, "ttype")]
    item_types = [x.ttype for x in lists]
    if not all(map(is_tensor_list, lists)):
        raise TypeError(
            f"Only lists of dense tensors have arithmetic, got items of {item_types}"
        )
    ndims = [item_type.ndim for item_type in item_types]
    if len(set(ndims)) > 1:
        raise TypeError(
            f"The items of the lists differ in their number of dimensions: {ndims}"
        )
    like = lists[0]

    def flatten_operand(operand: Operand) -> TensorVariable:
        if isinstance(operand, Variable) and is_tensor_list(operand):
            return join_items(like, operand)
        x = pt.as_tensor_variable(operand)
        if x.type.ndim:
            raise TypeError(
                f"A list can be combined only with a list or a scalar, got {x.type}"
            )
        return x if isinstance(x, Constant) else join_items(like, x)

    vectors = [*map(flatten_operand, operands)]
    result = function(*vectors)
    if result not in vectors and not is_total(result.owner):
        # Mask by multiplication, since a rewrite would move `function` inside a `switch`.
        mask = make_element_mask(like)
        result = function(*(vector * mask for vector in vectors))
    return split_items(like, result)


def _make_operators(
    function: Callable[..., Variable],
) -> tuple[BinaryOperator, BinaryOperator]:
    """Return the binary operator for `function`, and its reflected version."""
    return (
        lambda self, other: _apply_elementwise(function, self, other),
        lambda self, other: _apply_elementwise(function, other, self),
    )


class ListArithmetic:
    """Elementwise operators, as on tensors.

    The other operand is a scalar, or a list whose items have the same shapes. So ``a + b``
    adds two lists elementwise, and ``a.extend(b)`` concatenates them.
    """

    # Keeps NumPy's scalars from treating a list as an array.
    __array_ufunc__ = None

    __add__, __radd__ = _make_operators(pt.add)
    __sub__, __rsub__ = _make_operators(pt.sub)
    __mul__, __rmul__ = _make_operators(pt.mul)
    __truediv__, __rtruediv__ = _make_operators(pt.true_div)
    __pow__, __rpow__ = _make_operators(pt.pow)

    def __neg__(self) -> ListVariable:
        return _apply_elementwise(pt.neg, self)

    def __abs__(self) -> ListVariable:
        return _apply_elementwise(pt.abs, self)

    def astype(self, dtype: str) -> ListVariable:
        return _apply_elementwise(lambda vector: vector.astype(dtype), self)

    def zeros_like(self, dtype: str | None = None) -> ListVariable:
        return _apply_elementwise(lambda vector: vector.zeros_like(dtype), self)

    def sum(self: ListVariable) -> TensorVariable:
        """Return the sum of all elements of all items."""
        sums = pytensor.scan(
            lambda k, items: items[k].sum(),
            sequences=pt.arange(self.length()),
            non_sequences=[self],
            return_updates=False,
        )
        return sums.sum()


def make_unimplemented_gradient(op: Op, index: int, items: Variable) -> Variable:
    """Return the null gradient for the list `items`, which is input `index` of `op`."""
    return grad_not_implemented(op, index, items)


def differentiate_getitem(
    op: Op, items: ListVariable, index: Variable, cotangent: Variable
) -> Variable:
    """Return the gradient of ``items[index]`` for `items`."""
    if not is_tensor_list(items):
        return make_unimplemented_gradient(op, 0, items)
    if not is_tensor_list(cotangent):
        return make_one_hot_list(items, index, cotangent)
    if isinstance(index, Constant):
        start, step = index.data.start, index.data.step
    elif isinstance(index.owner_op, MakeSlice):
        bounds = index.owner.inputs
        start, _, step = (None if isinstance(x.type, NoneTypeT) else x for x in bounds)
    else:
        return make_unimplemented_gradient(op, 0, items)
    if step is not None:
        return make_unimplemented_gradient(op, 0, items)
    zeros = items.zeros_like()
    prefix = zeros[make_slice(None, 0 if start is None else start, None)]
    head = prefix.extend(cotangent)
    return head.extend(zeros[make_slice(head.length(), None, None)])


def differentiate_insert(
    index: Variable, cotangent: ListVariable
) -> tuple[ListVariable, Variable]:
    """Return the gradients of ``items.insert(index, x)`` for `items` and for `x`."""
    head = cotangent[:-1][make_slice(None, index, None)]
    tail = cotangent[make_slice(head.length() + 1, None, None)]
    return head.extend(tail), cotangent[head.length()]
