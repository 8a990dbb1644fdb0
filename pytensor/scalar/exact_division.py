"""A division that no rewrite replaces with a multiplication by the reciprocal."""

from typing import Any

from pytensor.scalar.basic import BinaryScalarOp, true_div


class ExactDiv(BinaryScalarOp):
    """``x / y``, correctly rounded. It does not subclass `TrueDiv`, so rewrites skip it."""

    name = "exact_div"
    nfunc_spec = ("true_divide", 2, 1)

    def resolve_dtypes(self, input_dtypes: Any) -> Any:
        return true_div.resolve_dtypes(input_dtypes)

    def impl(self, *operands: Any) -> Any:
        return true_div.impl(*operands)

    def c_code(self, *args: Any) -> Any:
        return true_div.c_code(*args)

    def pullback(self, *args: Any) -> Any:
        return true_div.pullback(*args)


exact_div = ExactDiv()
