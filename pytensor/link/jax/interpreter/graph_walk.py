"""The interpreter, which lowers a graph node by node, once per trace."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import AbstractFunctionGraph
from pytensor.link.jax.arrays import PyTree, get_jax_dtype
from pytensor.link.jax.core import abstract_values, registry
from pytensor.link.jax.core.errors import add_source_location
from pytensor.link.jax.core.packed_list import PackedList
from pytensor.link.jax.core.padded import IndexProxy, Padded, Value, is_padded
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.sparse_matrix import SparseMatrix
from pytensor.link.jax.core.speculation import Path
from pytensor.link.jax.dispatch.basic import jax_funcify, jax_typify
from pytensor.link.jax.interpreter.liveness import find_untracked_nodes
from pytensor.link.jax.interpreter.narrowing import require_lossless_cast
from pytensor.link.jax.interpreter.poison import PoisonTracker, SelectAnalysis
from pytensor.link.jax.lowering import host_callback
from pytensor.link.jax.lowering.constant_folding import fold_node
from pytensor.link.jax.lowering.exact_shape import run_at_exact_shape
from pytensor.link.jax.lowering.host_callback import needs_host, warn_host_callback
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.basic import ScalarType
from pytensor.sparse.type import SparseTensorType
from pytensor.tensor.type import DenseTensorType
from pytensor.typed_list.type import TypedListType


type Values = Sequence[Value]


def is_tensor(variable: Variable) -> bool:
    """Return whether `variable` is a dense tensor or a scalar, whose value is `Padded`."""
    return isinstance(variable.type, DenseTensorType | ScalarType)


class Interpreter:
    """Lowers the nodes of a graph, and caches what is the same in every trace.

    Parameters
    ----------
    root_node
        The node whose `jax_funcify` lowering this interpreter implements, if any. Its rule
        always applies, since the alternative is that same lowering.
    options
        Passed on to `jax_funcify`.
    """

    def __init__(self, root_node: Apply | None = None, /, **options: Any):
        self._root_node, self.options = root_node, {"storage_map": {}, **options}
        self._cache: dict[Hashable, Any] = {}
        #: The nodes for which rules need not infer abstract values.
        self.untracked_nodes: set[Apply] = set()

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return ``compute()``, cached under `key` for all traces. It must hold no tracer."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def get_lowering(self, node: Apply) -> Callable[..., PyTree]:
        """Return the `jax_funcify` lowering of `node`."""
        return self.get_or_compute(
            node, lambda: jax_funcify(node.op, node=node, **self.options)
        )

    def get_toposort(self, fgraph: AbstractFunctionGraph) -> Sequence[Apply]:
        return self.get_or_compute(fgraph, fgraph.toposort)

    def prepare_graph(self, fgraph: AbstractFunctionGraph) -> None:
        """Analyze `fgraph`, and warn of its host callbacks before the first call."""
        self.untracked_nodes = find_untracked_nodes(self.get_toposort(fgraph))
        self._warn_host_callbacks(fgraph, ())

    def _warn_host_callbacks(self, fgraph: AbstractFunctionGraph, path: Path) -> None:
        for node in self.get_toposort(fgraph):
            if needs_host(self, node) and not _is_user_rule(registry.get_rule(node.op)):
                warn_host_callback(self, (*path, node))
            for inner_graph in host_callback.iter_traced_graphs(node):
                self._warn_host_callbacks(inner_graph, (*path, node))

    def run_graph(
        self, scope: Scope, fgraph: AbstractFunctionGraph, inputs: Values
    ) -> list[Value]:
        """Return the values of the outputs of `fgraph`, given those of its `inputs`."""
        values = dict(zip(fgraph.inputs, inputs, strict=True))
        return self.compute_outputs(scope, fgraph, values)

    def compute_outputs(
        self, scope: Scope, fgraph: AbstractFunctionGraph, values: dict[Variable, Value]
    ) -> list[Value]:
        """Like `run_graph`, given the `values` of any variables. Adds the others to it."""
        tracker = self.make_poison_tracker(scope, fgraph)
        for _ in self.walk_nodes(scope, self.get_toposort(fgraph), values, tracker):
            pass
        for output in fgraph.outputs:
            tracker.consume_variable(output)
        return [self.get_value(output, values) for output in fgraph.outputs]

    def make_poison_tracker(
        self, scope: Scope, fgraph: AbstractFunctionGraph
    ) -> PoisonTracker:
        """Return the tracker of out-of-bounds indices for one walk over `fgraph`."""
        analyze = partial(SelectAnalysis.from_toposort, self.get_toposort(fgraph))
        return PoisonTracker(scope, self.get_or_compute((fgraph, "selects"), analyze))

    def walk_nodes(
        self,
        scope: Scope,
        nodes: Iterable[Apply],
        values: dict[Variable, Value],
        poison_tracker: PoisonTracker | None = None,
    ) -> Iterator[Apply]:
        """Lower each of `nodes` that has an output missing from `values`, and then yield it.

        The values of its outputs are added to `values`.
        """
        for node in nodes:
            if not all(output in values for output in node.outputs):
                inputs = [self.get_value(variable, values) for variable in node.inputs]
                if poison_tracker is None:
                    outputs = self.apply_node(scope, node, inputs)
                else:
                    outputs = poison_tracker.apply_node(node, inputs)
                values.update(zip(node.outputs, outputs, strict=True))
                yield node

    def get_value(self, variable: Variable, values: dict[Variable, Value]) -> Value:
        """Return ``values[variable]``, adding it first if it is a missing constant."""
        if variable not in values:
            assert isinstance(variable, Constant)
            values[variable] = self._convert_constant(variable)
        return values[variable]

    def _convert_constant(self, constant: Constant) -> Value:
        data, constant_type = constant.data, constant.type
        if is_tensor(constant):
            # One value for all traces, so that their expressions are comparable.
            return self.get_or_compute(
                constant,
                lambda: Padded.from_array(np.asarray(data, constant_type.dtype)),
            )
        if isinstance(constant_type, TypedListType):
            return PackedList.from_arrays(data, constant_type.ttype)
        if isinstance(constant_type, SparseTensorType):
            convert = partial(SparseMatrix.from_matrix, data, constant_type.format)
            return self.get_or_compute(constant, convert)
        return jax_typify(data)

    def apply_node(self, scope: Scope, node: Apply, inputs: Values) -> list[Value]:
        """Return the values of the outputs of `node`, by the first strategy that applies."""
        scope.enter_node(node)
        inputs = [abstract_values.specialize_scalar(scope, x) for x in inputs]
        try:
            results = (
                self._try_folding(node, inputs)
                or self._try_rule(scope, node, inputs)
                or self._try_exact_shape(scope, node, inputs)
                or host_callback.run_on_host(scope, node, inputs)
            )
            pairs = zip(node.outputs, results, strict=True)
            outputs = [coerce_value(scope, v, result, node) for v, result in pairs]
        except Exception as error:
            raise add_source_location(error, scope.path) from error.__cause__
        scope.exit_node()
        return outputs

    def _try_folding(self, node: Apply, inputs: Values) -> Values | None:
        may_fold = node is self._root_node or not registry.has_foreign_lowering(node.op)
        return fold_node(node, inputs) if may_fold else None

    def _try_rule(self, scope: Scope, node: Apply, inputs: Values) -> Values | None:
        rule = self._select_rule(node, inputs)
        result = rule.function(scope, node, *inputs) if rule else NotImplemented
        if result is NotImplemented:
            return None
        is_sequence = isinstance(result, list | tuple) or len(node.outputs) > 1
        return list(result) if is_sequence else [result]

    def _select_rule(self, node: Apply, inputs: Values) -> registry.Rule | None:
        """Return the rule of `node`, if it applies to `inputs`."""
        rule = registry.get_rule(node.op)
        if rule is None or node is self._root_node:
            return rule
        if not _is_user_rule(rule) and registry.has_foreign_dispatch(type(node.op)):
            # Another library's lowering takes precedence, except for a check: libraries
            # drop those only because upstream's JAX mode cannot raise.
            return rule if isinstance(node.op, CheckAndRaise) else None
        if needs_host(self, node):
            # Built-in rules call the `jax_funcify` lowering. A user's may not need one.
            return rule if _is_user_rule(rule) else None
        return rule if rule.always or any(map(is_padded, inputs)) else None

    def _try_exact_shape(
        self, scope: Scope, node: Apply, inputs: Values
    ) -> Values | None:
        if needs_host(self, node):
            return None
        try:
            return run_at_exact_shape(scope, node, inputs)
        except NotImplementedError as error:
            if not host_callback.has_perform(type(node.op)):
                raise
            warn_host_callback(self, scope.path, lowering_error=error)
            return None


def _is_user_rule(rule: registry.Rule | None) -> bool:
    return rule is not None and not registry.is_built_in(rule.function)


def coerce_value(
    scope: Scope, variable: Variable, value: Value, node: Apply | None = None
) -> Value:
    """Convert `value` to the interpreter's representation for the type of `variable`.

    If `value` is a result of `node`, the cast to the declared dtype is checked.
    """
    if isinstance(variable.type, SparseTensorType):
        if isinstance(value, SparseMatrix):
            return value
        return SparseMatrix.from_matrix(value, variable.type.format)
    if not is_tensor(variable) or isinstance(value, IndexProxy):
        return value
    if not isinstance(value, Padded):
        is_array = isinstance(value, jax.Array | np.ndarray | np.generic | int | float)
        value = Padded.from_array(value if is_array else jnp.asarray(value))

    dtype = np.dtype(variable.type.dtype)
    if node is not None and value.dtype != dtype:
        require_lossless_cast(scope, node, variable, value)
    is_numpy = isinstance(value.data, np.ndarray)
    stored_dtype = dtype if is_numpy else get_jax_dtype(dtype)
    if value.dtype != stored_dtype:
        value = Padded(value.data.astype(stored_dtype), value.lengths)
    elif not is_numpy and value.data.weak_type:
        value = replace(value, data=jnp.asarray(value.data, value.dtype))

    scope.planner.check_size(value.data.size * dtype.itemsize)
    if value.symbolic_values is not None and not value.ndim:
        scope.cache_expr(value.symbolic_values.item(), value.data)
    name = variable.name or f"<{variable.owner.op if variable.owner else 'input'}>"
    return abstract_values.ensure_symbolic_value(scope, value, name)
