"""The standalone lowering: the pure JAX function that `jax_funcify` returns.

Callers apply JAX transformations to it. There is no runtime around it, so capacities come
from the graph alone. A failed check raises through a callback, from the outputs that depend
on it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytensor.bounds import Size
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import AbstractFunctionGraph
from pytensor.link.jax.arrays import PyTree, get_jax_dtype
from pytensor.link.jax.core import keys
from pytensor.link.jax.core.errors import make_unsupported_error
from pytensor.link.jax.core.packed_list import PackedList
from pytensor.link.jax.core.padded import Padded, Value, is_padded, resize_array
from pytensor.link.jax.core.padded_array import (
    PaddedArray,
    make_padded_array,
    read_padded_array,
)
from pytensor.link.jax.core.planner import Planner
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.sparse_matrix import SparseMatrix
from pytensor.link.jax.core.status import find_first_code
from pytensor.link.jax.core.target import Target
from pytensor.link.jax.interpreter.graph_walk import coerce_value, is_tensor
from pytensor.link.jax.standalone import symbolic_shapes, x64
from pytensor.link.jax.standalone.failures import CheckedOutput, attach_errors
from pytensor.link.jax.standalone.implied_bounds import trace_with_implied_bounds
from pytensor.link.jax.standalone.settings import call_with_rule_settings
from pytensor.link.utils import fgraph_to_python
from pytensor.tensor.random.type import RandomType
from pytensor.typed_list.type import TypedListType


#: A context that holds a function, which is called with each traced graph and its `TraceInfo`.
#: It is part of JAX's cache keys, so a function that is already jitted is traced again.
on_trace = jax.make_user_context(None)

#: The check mask that has every bit set; see `_convert_outputs`.
_ALL_CHECKS = -1


class JAXGraph:
    """A JAX function from the inputs of `fgraph` to a tuple of its outputs.

    With `pads_outputs`, an output of run-time shape is a `PaddedArray`, and not an error. If a
    generator is passed as a JAX key, generators are returned as such keys.
    """

    def __init__(
        self,
        fgraph: AbstractFunctionGraph,
        name: str,
        *,
        pads_outputs: bool = False,
        **options: Any,
    ):
        self._pads_outputs = pads_outputs
        self.fgraph, self.interpreter = fgraph, x64.CheckedInterpreter(**options)
        self.__name__ = self.__qualname__ = name
        self.interpreter.prepare_graph(fgraph)

    def __call__(self, *arguments: PyTree) -> tuple[PyTree, ...]:
        key_indices = [
            k
            for k, (v, x) in enumerate(zip(self.fgraph.inputs, arguments, strict=False))
            if isinstance(v.type, RandomType) and keys.is_key(x)
        ]
        if not key_indices:
            return self._call_lowering(*arguments)
        values = list(arguments)
        for k in key_indices:
            values[k] = keys.convert_to_generator(values[k])
        return tuple(
            keys.convert_to_key(x, arguments[key_indices[0]])
            if isinstance(v.type, RandomType)
            else x
            for v, x in zip(
                self.fgraph.outputs, self._call_lowering(*values), strict=True
            )
        )

    def _call_lowering(self, *arguments: PyTree) -> tuple[PyTree, ...]:
        if symbolic_shapes.has_symbolic_shape(arguments):
            return self._call_upstream(*arguments)
        return call_with_rule_settings(self._call_rules, self._call_upstream, arguments)

    def _call_upstream(self, *arguments: PyTree) -> tuple[PyTree, ...]:
        """Compute the outputs by chaining `jax_funcify` lowerings, as upstream does."""
        options = {**self.interpreter.options, "storage_map": {}}
        return fgraph_to_python(
            self.fgraph,
            symbolic_shapes.funcify_at_declared_precision,
            type_conversion_fn=x64.typify_constant,
            **options,
        )(*arguments)

    def _call_rules(self, *arguments: PyTree) -> tuple[PyTree, ...]:
        """Compute the outputs with the interpreter."""

        def trace_graph(narrows_outputs: bool = False) -> tuple[PyTree, ...]:
            trace = partial(self._trace_graph, arguments, narrows_outputs)
            return trace_with_implied_bounds(Target.for_standalone(), trace)

        return x64.trace_with_required_width(trace_graph, self.fgraph.inputs, arguments)

    def _trace_graph(
        self, arguments: Sequence[PyTree], narrows_outputs: bool, planner: Planner
    ) -> tuple[PyTree, ...]:
        """Trace the graph once under `planner`, tracking the checks that each output needs."""
        fgraph, interpreter = self.fgraph, self.interpreter
        scope = Scope(interpreter, planner)
        inputs = _convert_inputs(scope, fgraph.inputs, arguments)
        values = dict(zip(fgraph.inputs, inputs, strict=True))
        check_masks: dict[Variable, int] = {}
        code_count = 0

        def take_new_checks() -> int:
            """Return the mask of the error codes that were added since the last call."""
            nonlocal code_count
            start, code_count = code_count, len(scope.status_builder.error_codes)
            return (1 << code_count) - (1 << start)

        check_masks |= dict.fromkeys(fgraph.inputs, take_new_checks())
        tracker = interpreter.make_poison_tracker(scope, fgraph)
        toposort = interpreter.get_toposort(fgraph)
        for node in interpreter.walk_nodes(scope, toposort, values, tracker):
            input_masks = (check_masks.get(v, 0) for v in node.inputs)
            check_mask = reduce(or_, input_masks, take_new_checks())
            check_masks |= dict.fromkeys(node.outputs, check_mask)
        # A graph with 64-bit data returns 64-bit integers, as they are unlikely to fit.
        narrows_outputs = narrows_outputs and not (
            any(map(x64.is_wide_argument, fgraph.inputs, arguments))
            or any(map(x64.is_wide_value, values.values()))
        )
        outputs = []
        for v in fgraph.outputs:
            tracker.consume_variable(v)
            value = interpreter.get_value(v, values)
            if narrows_outputs:
                value = x64.narrow_integers(scope, value)
            outputs.append((v, value, check_masks.get(v, 0) | take_new_checks()))
        operands = (
            x
            for v, mask in check_masks.items()
            if mask and v.owner
            for x in v.owner.inputs
        )
        unaffected = {x: values[x] for x in operands if not check_masks.get(x)}
        if on_trace.value:
            on_trace.value(fgraph, scope.trace_info)
        return tuple(
            _convert_outputs(scope, outputs, unaffected.values(), self._pads_outputs)
        )


def funcify_node(
    node: Apply, symbolic_lowering: Callable[..., PyTree], /, **options: Any
) -> Callable[..., PyTree]:
    """Return the JAX function for a single `node`, whose rule always applies.

    It calls `symbolic_lowering` instead if an argument has a symbolic shape.
    """
    interpreter = x64.CheckedInterpreter(node, **options)

    def run_node(*arguments: PyTree) -> PyTree:
        if symbolic_shapes.has_symbolic_shape(arguments):
            return symbolic_lowering(*arguments)
        return call_with_rule_settings(apply_rule, symbolic_lowering, arguments)

    def apply_rule(*arguments: PyTree) -> PyTree:
        trace = partial(trace_node, arguments)
        return x64.trace_with_required_width(trace, node.inputs, arguments)

    def trace_node(
        arguments: Sequence[PyTree], narrows_outputs: bool = False
    ) -> PyTree:
        scope = Scope(interpreter, Planner(Target.for_standalone()))
        inputs = _convert_inputs(scope, node.inputs, arguments)
        values = interpreter.apply_node(scope, node, inputs)
        is_wide = map(x64.is_wide_argument, node.inputs, arguments)
        if narrows_outputs and not any(is_wide):
            values = [x64.narrow_integers(scope, value) for value in values]
        pairs = zip(node.outputs, values, strict=True)
        outputs = _convert_outputs(scope, [(*pair, _ALL_CHECKS) for pair in pairs])
        return outputs if len(outputs) > 1 else outputs[0]

    return run_node


def _convert_inputs(
    scope: Scope, variables: Sequence[Variable], arguments: Sequence[PyTree]
) -> list[Value]:
    """Return the interpreter's value for each of `variables`, given the caller's `arguments`."""
    if len(arguments) != len(variables):
        raise TypeError(f"Expected {len(variables)} arguments, got {len(arguments)}")
    values, views = [], x64.make_views(tuple(arguments))
    for variable, value in zip(variables, views, strict=True):
        name = variable.name or "<input>"
        if isinstance(value, PaddedArray):
            value = read_padded_array(scope, value, name, variable.type)
        elif isinstance(variable.type, TypedListType):
            item_type = variable.type.ttype
            items = [
                read_padded_array(scope, x, f"{name}[{k}]", item_type)
                if isinstance(x, PaddedArray)
                else Padded.from_array(jnp.asarray(x64.make_views(x)))
                for k, x in enumerate(value)
            ]
            value = PackedList.from_values(scope, items, item_type)
        elif is_tensor(variable) and not isinstance(value, jax.Array):
            dtype = np.dtype(variable.type.dtype)
            is_traced = any(isinstance(v, jax.Array) for v in jax.tree.leaves(value))
            if dtype.kind in "biu" and not is_traced:
                value = np.asarray(value, dtype)
            else:
                value = jnp.asarray(value, get_jax_dtype(dtype))
        values.append(coerce_value(scope, variable, value))
    return values


def _convert_outputs(
    scope: Scope,
    outputs: Sequence[tuple[Variable, Value, int]],
    unaffected: Iterable[Value] = (),
    pads_outputs: bool = False,
) -> list[PyTree]:
    """Return the caller's result for each ``(variable, value, check_mask)`` in `outputs`.

    Bit `k` of a *check mask* is set if the value depends on error code `k` of the scope's
    `StatusBuilder.error_codes`. See `attach_errors` for `unaffected`.
    """
    error_codes = scope.status_builder.error_codes

    def convert_output(variable: Variable, value: Value, check_mask: int) -> PyTree:
        convert = partial(convert_output, variable, check_mask=check_mask)
        if isinstance(value, PackedList):
            return list(map(convert, value.get_items(scope)))
        if not isinstance(value, Padded | SparseMatrix):
            return value
        if pads_outputs and is_padded(value):
            arrays = make_padded_array(scope, value)
            return jax.tree.map(lambda x: convert(Padded.from_array(x)), arrays)
        shape = _get_static_shape(scope, variable, value.lengths)
        if isinstance(value, SparseMatrix):
            matrix = replace(value, capacities=shape).to_bcoo(scope)
            return jax.tree.map(lambda x: convert(Padded.from_array(x)), matrix)
        data = jnp.asarray(resize_array(value.data, shape))
        codes = [code for k, code in enumerate(error_codes) if check_mask >> k & 1]
        return CheckedOutput(data, find_first_code(codes))

    tree = [convert_output(*output) for output in outputs]
    leaves, structure = jax.tree.flatten(tree, lambda x: isinstance(x, CheckedOutput))
    checked = [leaf for leaf in leaves if isinstance(leaf, CheckedOutput)]
    arrays = iter(attach_errors(checked, scope.planner.checks, unaffected))
    results = [next(arrays) if isinstance(x, CheckedOutput) else x for x in leaves]
    return jax.tree.unflatten(structure, results)


def _get_static_shape(
    scope: Scope, variable: Variable, lengths: Sequence[Size]
) -> tuple[int, ...]:
    """Return the `lengths` of the output `variable` as integers, or raise if one is traced."""
    try:
        return tuple(int(scope.value(n)) for n in lengths)
    except jax.errors.ConcretizationTypeError:
        raise make_unsupported_error(
            [variable.owner],
            f"A JAX function cannot return an array of run-time shape {lengths}.",
            "Reduce it, or write it into an array of fixed shape. For a dense array, "
            "`pytensor.link.jax.functional.as_jax_function` returns padded data and lengths.",
        ) from None
