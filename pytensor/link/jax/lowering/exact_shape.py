"""Lowering of an Op that has no rule: it runs on its inputs without their padding."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod

import jax
import numpy as np

from pytensor.bounds import Expr, Size, compute_range, multiply
from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.core.abstract_values import get_symbolic_values
from pytensor.link.jax.core.errors import make_unsupported_error
from pytensor.link.jax.core.padded import Padded, Value, resize_array
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.sparse_matrix import SparseMatrix
from pytensor.link.jax.core.subtraces import lower_branches
from pytensor.link.jax.cost_model.lowering import MAX_SHAPE_BRANCHES


#: Maps a specialized size to its value.
type SizeResolver = Callable[[Size], int]


def run_at_exact_shape(
    scope: Scope, node: Apply, inputs: Sequence[Value]
) -> list[Value]:
    """Apply the `jax_funcify` lowering of `node` to `inputs` without their padding."""

    def lower_unpadded(scope: Scope, arguments: list[PyTree]) -> list[Value]:
        try:
            return _call_lowering(scope, node, arguments)
        except TypeError as error:
            if not _is_concretization_error(error):
                raise
            return _specialize_integer_inputs(scope, node, inputs, arguments)

    return _specialize_shapes(scope, inputs, lower_unpadded)


def call_at_exact_shape(
    scope: Scope, function: Callable[..., Sequence[PyTree]], inputs: Sequence[Value]
) -> list[Value]:
    """Apply the JAX `function` to `inputs` without their padding."""
    return _specialize_shapes(scope, inputs, lambda _, xs: _wrap_arrays(function(*xs)))


def _specialize_shapes(
    scope: Scope,
    inputs: Sequence[Value],
    lower_unpadded: Callable[[Scope, list[PyTree]], list[Value]],
) -> list[Value]:
    """Specialize the lengths of `inputs`, and call `lower_unpadded` on the unpadded values."""

    def remove_padding(scope: Scope, x: Value, resolve_size: SizeResolver) -> PyTree:
        if not isinstance(x, Padded | SparseMatrix):
            return x
        shape = tuple(map(resolve_size, x.lengths))
        if isinstance(x, Padded):
            return resize_array(x.data, shape)
        return replace(x, capacities=shape).to_bcoo(scope)

    def lower_body(scope: Scope, resolve_size: SizeResolver) -> list[Value]:
        arguments = [remove_padding(scope, x, resolve_size) for x in inputs]
        return lower_unpadded(scope, arguments)

    capacities: dict[Size, int] = {}
    for x in inputs:
        if isinstance(x, Padded | SparseMatrix):
            capacities.update(zip(x.lengths, x.capacities, strict=True))
    return specialize_sizes(scope, capacities, lower_body, capacities)


def _wrap_arrays(results: Sequence[PyTree]) -> list[Value]:
    return [Padded.from_array(x) if isinstance(x, jax.Array) else x for x in results]


def _is_concretization_error(error: TypeError) -> bool:
    # For a traced shape, as in ``jnp.zeros(n)``, JAX raises a plain `TypeError` with no
    # cause or context. Only its text distinguishes it from a defect in the lowering.
    return isinstance(error, jax.errors.JAXTypeError) or "concrete" in str(error)


def _specialize_integer_inputs(
    scope: Scope, node: Apply, inputs: Sequence[Value], unpadded: Sequence[PyTree]
) -> list[Value]:
    """Lower `node` with concrete integer inputs, for a lowering that reads sizes from them."""
    exprs = [get_symbolic_values(x) if isinstance(x, Padded) else None for x in inputs]

    def lower_body(scope: Scope, resolve_size: SizeResolver) -> list[Value]:
        arguments = [
            x if sizes is None else np.vectorize(resolve_size, [x.dtype])(sizes)
            for x, sizes in zip(unpadded, exprs, strict=True)
        ]
        try:
            return _call_lowering(scope, node, arguments)
        except TypeError as error:
            if not _is_concretization_error(error):
                raise
            raise make_unsupported_error(
                scope.path,
                "Its JAX lowering needs the value of an input while it is traced.",
                "Make that input a constant, or give the Op a rule with "
                "`pytensor.link.jax.dynamic.rule`.",
            ) from error

    all_sizes = [n for sizes in exprs if sizes is not None for n in sizes.flat]
    return specialize_sizes(scope, all_sizes, lower_body)


def _call_lowering(scope: Scope, node: Apply, inputs: Sequence[PyTree]) -> list[Value]:
    with jax.ensure_compile_time_eval():
        # Lowerings expect JAX's array methods, and concrete values for sizes.
        arguments = [
            (jax.device_put(x) if x.ndim else x[()]) if isinstance(x, np.ndarray) else x
            for x in inputs
        ]
    result = scope.stock(node, *arguments)
    return _wrap_arrays(result if len(node.outputs) > 1 else [result])


def specialize_sizes(
    scope: Scope,
    sizes: Iterable[Size],
    lower_body: Callable[[Scope, SizeResolver], list[Value]],
    limits: dict[Size, int] | None = None,
) -> list[Value]:
    """Return ``lower_body(scope, resolve_size)``, where `resolve_size` maps `sizes` to ints.

    The whole program is specialized on a size where the planner can do so. A size that
    varies within a run gets one branch for each value, up to its maximum in `limits`.
    """
    fixed: dict[Size, int] = {}
    varying: dict[Expr, range] = {}
    for size in dict.fromkeys(sizes):
        if isinstance(size, int):
            continue
        specialize = partial(scope.planner.specialize_value, scope, size)
        if (value := scope.trace_cached(("specialized", size), specialize)) is not None:
            fixed[size] = value
            continue
        low, high = compute_range(size).low, compute_range(size).high
        if limits:
            low, high = max(low, 0), min(high, limits[size])
        varying[size] = range(low, high + 1)

    # `len` of a range overflows beyond 2 ** 63 values.
    if prod(r.stop - r.start for r in varying.values()) > MAX_SHAPE_BRANCHES:
        raise make_unsupported_error(
            scope.path,
            "It has no rule for padded values, and its shape depends on "
            f"{' and '.join(map(str, varying))}, with over {MAX_SHAPE_BRANCHES} "
            "possible values.",
            "Narrow them with `pytensor.tensor.specify_range`, give the Op a rule with "
            "`pytensor.link.jax.dynamic.rule`, or use it outside loops in a "
            "`pytensor.function`.",
        )

    def lower_branch(values: Sequence[int], scope: Scope) -> list[Value]:
        known = fixed | dict(zip(varying, values, strict=True))
        return lower_body(scope, lambda n: n if isinstance(n, int) else known[n])

    index: Size = 0
    for size, values in varying.items():
        index = multiply(index, len(values)) + size - values.start
    branches = [partial(lower_branch, case) for case in product(*varying.values())]
    return lower_branches(scope, index, branches)
