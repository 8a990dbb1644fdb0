"""Wrappers for the calls of a `Function` whose values may be on a device."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pytensor.link.ownership import (
    call_on_host,
    call_with_locks,
    get_owner,
    sort_owners,
)


if TYPE_CHECKING:
    from pytensor.link.basic import Container

#: Takes a `Function`, its positional arguments and its keyword arguments.
type CallWrapper = Callable[[Any, tuple[object, ...], dict[str, object]], object]


def make_call_wrapper(function: Any) -> CallWrapper | None:
    """Return the wrapper for the calls of `function`, or None if they need none."""
    if getattr(function.vm, "takes_device_values", False):
        return _make_device_wrapper(function)
    return _make_host_wrapper(function)


def _make_host_wrapper(function: Any) -> CallWrapper | None:
    """Return a wrapper that moves the values that JAX also uses to the host, and locks them."""
    maker = function.maker
    has_alias = any(output.borrow for output in maker.outputs)
    uses = [
        (get_owner(c.storage), has_alias or spec.mutable or spec.update is not None)
        for spec, c in zip(maker.inputs, function.input_storage, strict=True)
        if spec.value is not None
    ]
    owners = sort_owners(owner for owner, _ in uses)

    def call_function(
        function: Any, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        for owner in owners:
            if owner.is_used_by_jax:
                shared = [use for use in uses if use[0].is_used_by_jax]
                locked = [owner for owner in owners if owner.is_used_by_jax]
                call = function._call
                return call_with_locks(locked, call_on_host, shared, call, args, kwargs)
        return function._call(args, kwargs)

    return call_function if uses else None


def _make_device_wrapper(function: Any) -> CallWrapper:
    """Return a wrapper that passes the arguments directly to the JAX runtime.

    Upstream's validation of a Python `int` takes as long as reading a minibatch, and passing
    arguments through storage cells would keep threads from calling concurrently.
    """
    explicit = [c for c in function.input_storage if not c.implicit]
    is_direct = (
        explicit == function.input_storage[: len(explicit)]
        and all(c.required and not c.strict for c in explicit)
        and function.vm.has_leading_arguments(len(explicit))
    )
    argument_count = len(explicit) if is_direct else None
    filters = [*map(_make_fast_filter, explicit)]
    names_by_id = {id(c): k for k, c in function._finder.items() if type(k) is str}
    names = [names_by_id.get(id(container)) for container in explicit]

    def bind_keywords(
        args: tuple[object, ...], kwargs: dict[Any, object]
    ) -> tuple[object, ...] | None:
        """Return all arguments as positional ones, or None if `kwargs` are not the rest."""
        rest = names[len(args) :]
        return (*args, *map(kwargs.get, rest)) if kwargs.keys() == {*rest} else None

    def filter_and_run(function: Any, args: Sequence[object]) -> list[object] | None:
        """Return the outputs, or None if an argument is invalid."""
        try:
            if not function.trust_input:
                args = [filter_arg(arg) for filter_arg, arg in zip(filters, args)]
        except Exception:
            return None  # `Function._call` raises it again, and names the argument.
        return function.vm.run_graph(args)

    def call_function(
        function: Any, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        values = bind_keywords(args, kwargs) if kwargs else args
        if values is not None and len(values) == argument_count:
            if not function.profile:
                outputs = (fast_path := function.vm.fast_path) and fast_path(values)
                if outputs is None:
                    outputs = filter_and_run(function, values)
                if outputs is not None:
                    if function.unpack_single:
                        return outputs[0]
                    output_count = function._n_returned_outputs
                    return None if function.return_none else outputs[:output_count]
        with function.vm.cells_lock:
            return function._call(args, kwargs)

    return call_function


def _make_fast_filter(container: "Container") -> Callable[[object], object]:
    """Return `container.filter`, with fast paths for a NumPy array and a Python `int`."""
    from pytensor.tensor.type import TensorType

    value_type: Any = container.type
    dtype = value_type.numpy_dtype if type(value_type) is TensorType else None
    convert_int, last_shape = None, None
    if getattr(value_type, "shape", None) == ():
        scalar_dtype = np.dtype(value_type.dtype)
        convert_int = scalar_dtype.type if scalar_dtype.kind in "iu" else None

    def filter_argument(arg: object) -> object:
        nonlocal last_shape
        if type(arg) is np.ndarray and arg.dtype is dtype:
            if arg.shape != last_shape or not arg.flags.aligned:
                last_shape = container.filter(arg).shape
            return arg
        if convert_int and type(arg) is int:
            return convert_int(arg)
        return container.filter(arg, False, container.allow_downcast)

    return filter_argument
