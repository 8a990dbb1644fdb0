"""Example shapes, from which `wrap_jax` infers the types of a function's results."""

from collections.abc import Callable, Sequence
from typing import Any

from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs


type Shape = tuple[int, ...]

#: Lengths to try first: one that most functions accept, and one with many divisors.
_EXAMPLE_LENGTHS = 12, 720
_MAX_SMALL_LENGTH = 8


def has_runtime_shape(variables: Sequence[Variable]) -> bool:
    """Return whether the shapes of `variables` depend on a call's arguments.

    False if only graph inputs lack a static shape, since their types can declare one.
    """
    unknown = [v for v in variables if None in v.type.shape]
    return any(v.owner for v in unknown) and not all(
        isinstance(v, Constant | SharedVariable) for v in graph_inputs(unknown)
    )


def find_example_shapes(
    function: Callable[[list[Any]], object], variables: Sequence[Variable]
) -> list[Shape]:
    """Return a shape for each of `variables` at which JAX can trace `function`.

    Only the ranks and dtypes of its results are used, so any such shapes serve.
    """
    import jax

    types = [variable.type for variable in variables]
    static_lengths = [n for t in types for n in t.shape if n]
    small_lengths = range(_MAX_SMALL_LENGTH, 0, -1)
    lengths = dict.fromkeys([*_EXAMPLE_LENGTHS, *static_lengths, *small_lengths])
    errors = []
    for length in lengths:
        shapes = [tuple(length if n is None else n for n in t.shape) for t in types]
        pairs = zip(shapes, types, strict=True)
        try:
            jax.eval_shape(
                function, [jax.ShapeDtypeStruct(s, t.dtype) for s, t in pairs]
            )
        except (TypeError, ValueError, IndexError, AssertionError) as error:
            errors.append(error)
        else:
            return shapes
    raise ValueError(
        f"The function fails for {types} with each unknown length in {list(lengths)}. "
        "Use `pt.specify_shape` for the lengths that it requires."
    ) from errors[0]
