"""A linear function whose transpose is given.

`jax.custom_derivatives.linear_call` has that purpose, but does not support `jax.vmap`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


#: Takes the residuals and the arrays in which it is linear.
type LinearFunction = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]


def apply_linear_map(
    function: LinearFunction,
    transpose: LinearFunction,
    residuals: Sequence[Any],
    arrays: Sequence[Any],
) -> list[jax.Array]:
    """Return ``function(residuals, arrays)``, which `jax.grad` transposes by calling `transpose`.

    `function` is linear in `arrays`. Neither function may close over a tracer.
    """
    params = {
        "function": function,
        "transpose": transpose,
        "residual_count": len(residuals),
    }
    return list(_linear_map.bind(*residuals, *arrays, **params))


def _evaluate_map(
    *operands: Any,
    function: LinearFunction,
    transpose: LinearFunction,
    residual_count: int,
) -> list[Any]:
    return list(function(operands[:residual_count], operands[residual_count:]))


def _infer_outputs(*avals: Any, **params: Any) -> Any:
    return jax.make_jaxpr(lambda *x: _evaluate_map(*x, **params))(*avals).out_avals


def _differentiate_map(
    primals: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> Any:
    count = params["residual_count"]
    if not all(isinstance(t, ad.Zero) for t in tangents[:count]):
        tangents = [*map(ad.instantiate_zeros, tangents)]
        return jax.jvp(partial(_evaluate_map, **params), [*primals], tangents)
    operands = *primals[:count], *map(ad.instantiate_zeros, tangents[count:])
    return _linear_map.bind(*primals, **params), _linear_map.bind(*operands, **params)


def _transpose_map(
    cotangents: Sequence[Any], *operands: Any, **params: Any
) -> list[Any]:
    count = params["residual_count"]
    cotangents = [*map(ad.instantiate_zeros, cotangents)]
    results = params["transpose"](operands[:count], cotangents)
    pairs = zip(operands, [*[None] * count, *results], strict=True)
    return [result if ad.is_undefined_primal(x) else None for x, result in pairs]


def _batch_map(
    axis: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any
) -> Any:
    if all(dim is None for dim in dims):
        outputs = _linear_map.bind(*operands, **params)
        return outputs, [None] * len(outputs)
    count = params["residual_count"]
    pairs = zip(operands[count:], dims[count:], strict=True)
    arrays = [batching.bdim_at_front(x, dim, axis.size) for x, dim in pairs]

    def batch_function(function: LinearFunction) -> LinearFunction:
        batched = jax.vmap(function, (tuple(dims[:count]), 0))
        return lambda residuals, arrays: batched(tuple(residuals), arrays)

    functions = map(batch_function, (params["function"], params["transpose"]))
    outputs = apply_linear_map(
        next(functions), next(functions), operands[:count], arrays
    )
    return outputs, [0] * len(outputs)


_linear_map = Primitive("linear_map")
_linear_map.multiple_results = True
_linear_map.def_impl(_evaluate_map)
_linear_map.def_abstract_eval(_infer_outputs)
mlir.register_lowering(_linear_map, mlir.lower_fun(_evaluate_map))
ad.primitive_jvps[_linear_map] = _differentiate_map
ad.primitive_transposes[_linear_map] = _transpose_map
batching.fancy_primitive_batchers[_linear_map] = _batch_map
