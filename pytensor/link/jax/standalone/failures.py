"""How a failed check affects the outputs of the standalone lowering.

It raises. The exception is a log-density that is not finite anyway, as at a divergent step
of a sampler's warm-up: its floating-point outputs become NaN, which the sampler rejects.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pytensor.link.jax.core.padded import Array, Padded, Value
from pytensor.link.jax.core.planner import Check
from pytensor.link.jax.lowering.host_callback import exceptions
from pytensor.link.jax.standalone.raising import raise_unless_zero
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.specify import SpecifyRange


class CheckedOutput(NamedTuple):
    """An output, and the code of the first error that it depends on, if any can occur."""

    data: jax.Array
    code: Array | None


def attach_errors(
    outputs: Sequence[CheckedOutput],
    checks: Sequence[Check],
    unaffected: Iterable[Value],
) -> list[jax.Array]:
    """Return the data of `outputs`, so that using one raises if one of its `checks` failed.

    Parameters
    ----------
    unaffected
        Values that `outputs` depend on, and that depend on no check themselves.
    """
    if all(output.code is None for output in outputs):
        return [output.data for output in outputs]

    def get_error(code: int) -> BaseException:
        if code >= exceptions.FIRST_ERROR_ID:
            return exceptions.get_exception(code)
        return checks[code - 1].make_exception()

    has_nonfinite_output = _reduce_or(
        (code != 0) & ~jnp.isfinite(data)
        for data, code in outputs
        if code is not None and _is_inexact(data) and not data.ndim
    )
    has_nonfinite_operand = _reduce_or(
        ~jnp.isfinite(x.data).all()
        for x in unaffected
        if isinstance(x, Padded) and not x.is_known and not x.padded_axes
        if _is_inexact(x.data) and x.data.size == 1
    )
    # Indexed by code. JAX clamps an index, so the last element serves all host error IDs.
    has_valid_fallback = jnp.array([False, *map(_has_valid_fallback, checks), False])
    # These errors mark a precision limit of JAX mode, at which other backends give a value.
    is_imprecise = [isinstance(check.error, FloatingPointError) for check in checks]

    def attach_error(data: jax.Array, code: Array) -> jax.Array:
        if not _is_inexact(data):
            return jnp.where(raise_unless_zero(code, get_error), ~data, data)
        if not all(is_imprecise):
            is_independent = has_nonfinite_operand | has_valid_fallback[code]
            is_suppressed = has_nonfinite_output & is_independent
            is_suppressed |= jnp.array([False, *is_imprecise, False])[code]
            code += raise_unless_zero(jnp.where(is_suppressed, 0, code), get_error)
        # A product and not a select, so that gradients depend on the check too.
        return data * jnp.where(code != 0, np.nan, 1).astype(data.dtype)

    return [x if code is None else attach_error(x, code) for x, code in outputs]


def _has_valid_fallback(check: Check) -> bool:
    """Return whether the run continues with a valid value, such as the nearest element.

    Any other fallback, such as the maximum of an empty array, may itself be the reason why
    an output is not finite.
    """
    return isinstance(check.error, IndexError) or any(
        isinstance(node.op, SpecifyRange | CheckAndRaise) for node in check.path[-1:]
    )


def _is_inexact(data: Array) -> bool:
    return jnp.issubdtype(data.dtype, jnp.inexact)


def _reduce_or(conditions: Iterable[Array]) -> Array | np.bool:
    return reduce(or_, conditions, np.False_)
