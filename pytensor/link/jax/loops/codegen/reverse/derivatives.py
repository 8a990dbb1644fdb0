"""Forward derivatives of a function of arrays, with tangents only where they are not 0."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import ad


#: Takes the operands, and the nonzero tangents by index. Returns the same for the outputs.
type JVPRule = Callable[
    [Sequence[Any], Mapping[int, Any]], tuple[list[Any], dict[int, Any]]
]


def define_jvp(function: Callable[..., Sequence[Any]], rule: JVPRule) -> Any:
    """Return `function`, whose derivative `rule` computes."""

    def compute_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        pairs = enumerate(tangents)
        nonzero = {k: t for k, t in pairs if not isinstance(t, SymbolicZero)}
        outputs, results = rule(primals, nonzero)
        zeros = (SymbolicZero(jax.typeof(x).to_tangent_aval()) for x in outputs)
        return outputs, [results.get(k, zero) for k, zero in enumerate(zeros)]

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(compute_jvp, symbolic_zeros=True)
    return wrapped


class Derivative:
    """The JVP of `function` in the `operands` at `input_indices`, in ascending order.

    `output_indices` are those of the outputs that depend on them.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        operands: Sequence[Any],
        input_indices: Collection[int],
    ):
        jaxpr = jax.make_jaxpr(function)(*operands)
        is_perturbed = [k in input_indices for k in range(len(operands))]
        self._jaxpr, has_tangent = ad.jvp_jaxpr(jaxpr, is_perturbed, False)
        self._output_count = len(has_tangent)
        self.output_indices = [k for k, flag in enumerate(has_tangent) if flag]

    def __call__(
        self, operands: Sequence[Any], tangents: Collection[Any]
    ) -> tuple[list[Any], dict[int, Any]]:
        results, count = (
            jaxpr_as_fun(self._jaxpr)(*operands, *tangents),
            self._output_count,
        )
        return results[:count], dict(
            zip(self.output_indices, results[count:], strict=True)
        )
