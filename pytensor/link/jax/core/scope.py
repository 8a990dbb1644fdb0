"""The interface of a rule to the trace: lengths, capacities, masks and checks."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial, reduce
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from pytensor import bounds
from pytensor.bounds import Expr, Interval, Size, Symbol, evaluate_expr
from pytensor.bounds.algebra import match_call
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import AbstractFunctionGraph
from pytensor.link.jax.arrays import Array, PyTree, get_jax_dtype
from pytensor.link.jax.core import errors
from pytensor.link.jax.core.padded import Padded, Value, align_to_axis, apply_mask
from pytensor.link.jax.core.planner import CapacityChoice, Check, Planner
from pytensor.link.jax.core.settings import call_with_caller_settings, has_user_lowering
from pytensor.link.jax.core.speculation import Assumption, Path, Site
from pytensor.link.jax.core.status import OVERFLOW, Status, StatusBuilder
from pytensor.link.jax.core.trace_info import CapacityRequest, TraceInfo
from pytensor.link.jax.cost_model.tracing import MIN_REUSED_HEIGHT


#: Lengths and capacities.
type PaddedShape = tuple[tuple[Size, ...], tuple[int, ...]]
#: Computes the value of a symbol on the host, from the input values of a call.
type HostReader = Callable[[Sequence[Value]], object]


class InterpreterProtocol(Protocol):
    """The part of `Interpreter` that rules use. That class imports this module."""

    options: dict[str, Any]
    untracked_nodes: set[Apply]

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T: ...
    def get_lowering(self, node: Apply) -> Callable[..., PyTree]: ...
    def get_toposort(self, fgraph: AbstractFunctionGraph) -> Sequence[Apply]: ...
    def get_value(self, variable: Variable, values: dict[Variable, Value]) -> Value: ...
    def apply_node(
        self, scope: "Scope", node: Apply, inputs: Sequence[Value]
    ) -> list[Value]: ...
    def run_graph(
        self, scope: "Scope", fgraph: AbstractFunctionGraph, inputs: Sequence[Value]
    ) -> list[Value]: ...
    def compute_outputs(
        self,
        scope: "Scope",
        fgraph: AbstractFunctionGraph,
        values: dict[Variable, Value],
    ) -> list[Value]: ...
    def make_poison_tracker(
        self, scope: "Scope", fgraph: AbstractFunctionGraph
    ) -> Any: ...
    def walk_nodes(
        self,
        scope: "Scope",
        nodes: Iterable[Apply],
        values: dict[Variable, Value],
        poison_tracker: Any = None,
    ) -> Iterable[Apply]: ...


class Scope:
    """One straight-line trace: a whole graph, a loop body or a branch.

    Tracers must not escape the scope that computed them, so a child scope collects its own
    checks and returns them to its parent as a `Status`.
    """

    def __init__(
        self,
        interpreter: InterpreterProtocol,
        planner: Planner,
        parent: "Scope | None" = None,
        *,
        is_loop_body: bool = False,
    ):
        self.interpreter = interpreter
        self.planner, self.target = planner, planner.target
        #: The node that is being lowered, after the nodes that enclose it.
        self.path: Path = parent.path if parent else ()
        self.depth: int = parent.depth + 1 if parent else 0
        #: The depth of the innermost loop body, or 0 outside loops.
        self.loop_depth: int = self.depth
        if parent and not is_loop_body:
            self.loop_depth = parent.loop_depth
        #: Whether `jax.vmap` runs this scope, so that values differ across the batch.
        self.is_batched: bool = parent.is_batched if parent else False
        #: Whether a `switch` may discard the current result; see `interpreter.poison`.
        self.may_discard: bool = parent.may_discard if parent else False
        limits = parent.capacity_limits if parent else {}
        #: The capacities that a size class imposes.
        self.capacity_limits: dict[Size, int] = dict(limits)
        self.status_builder: StatusBuilder = StatusBuilder(
            planner.speculated_sites,
            parent.status_builder if parent else None,
            is_loop_body=is_loop_body,
        )
        #: The traced ID of the call's `EvaluationLog`, if it has one.
        self.call_id: Array | None = parent.call_id if parent else None
        #: The traced counters of the enclosing loops.
        self.loop_counters: tuple[Array, ...] = parent.loop_counters if parent else ()
        #: The exception that ended the tracing of this scope, if any.
        self.error: Exception | None = None
        self.trace_info = TraceInfo()
        inherited = parent.requirements if parent else ()
        #: The conditions that a run must meet: a list for each scope, outermost first.
        self.requirements: list[list[tuple[Size, Check]]] = [*inherited, []]
        self._site_count = 0
        parent_maps = parent._cache.maps if parent else ()
        self._cache: ChainMap[Any, Any] = ChainMap({}, *parent_maps)

    def make_child(self, *, is_loop_body: bool = False) -> "Scope":
        """Return the scope of a branch, or of a loop body if `is_loop_body`."""
        return Scope(self.interpreter, self.planner, self, is_loop_body=is_loop_body)

    def enter_node(self, node: Apply) -> None:
        self.path, self._site_count = (*self.path, node), 0

    def exit_node(self) -> None:
        self.path = self.path[:-1]

    def make_site(self, kind: type[Assumption]) -> Site:
        """Return the next site of the current node. Later traces get the same sites."""
        self._site_count += 1
        return Site(kind, self.path, self._site_count)

    def trace_cached[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return ``compute()``, cached under `key` for this scope and its children."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def stock(self, node: Apply, *arrays: PyTree) -> PyTree:
        """Apply the `jax_funcify` lowering of `node` to `arrays`. It is unaware of padding."""
        lowering = self.interpreter.get_lowering(node)
        if has_user_lowering(node.op):
            return call_with_caller_settings(lowering, *arrays)
        return lowering(*arrays)

    # Integers

    def symbol(
        self,
        name: str,
        value: Array,
        low: int,
        high: int,
        read: HostReader | None = None,
    ) -> Size:
        """Return an expression `name` for the traced integer `value`, in ``low..high``."""
        return self.make_symbol(name, value, Interval(low, high), read).as_expr()

    def make_symbol(
        self, name: str, array: Array, interval: Interval, read: HostReader | None
    ) -> Symbol:
        """Return a symbol for the scalar or vector `array`, whose elements are in `interval`.

        The symbol is host-computable if `read` is given.
        """
        symbol = Symbol(name, interval, self.depth, read)
        # Expressions outlive the trace, so the scope holds the tracer and they do not.
        self._cache["array", symbol] = array
        return symbol

    def bind_symbol(self, symbol: Symbol, value: Array) -> None:
        """Bind `value` to a `symbol` that outlives this trace, such as a loop counter."""
        self._cache[symbol] = value
        if symbol.is_counter:
            self.loop_counters += (value,)

    def cache_expr(self, size: Size, data: Array) -> None:
        """Record that the graph has already computed `size`, as `data`.

        `value` then returns `data`, and does not evaluate a long expression again.
        """
        call = match_call(size)
        if call and call.height >= MIN_REUSED_HEIGHT and not call.is_host_computable:
            self._cache.setdefault(call, _cast_to_index(data))

    def value(self, size: Size) -> Any:
        """Return `size` as a traced scalar, or unchanged if it is an `int`."""
        if isinstance(size, int):
            return size
        operators = bounds.get_array_operators(jnp, get_jax_dtype("int64"))
        # Without barriers, XLA recomputes a chain in each kernel that uses part of it.
        barrier = lax.optimization_barrier
        return evaluate_expr(size, self._read_symbol, operators, self._cache, barrier)

    def _read_symbol(self, symbol: Symbol) -> Array:
        table = symbol.table
        return _cast_to_index(self._cache["array", symbol]) if table is None else table

    def guard_or_false(self, condition: Size) -> bool:
        """Return whether the program may assume `condition`. This may add a guard.

        If the host can compute `condition` from the arguments, the planner guards on its
        current value, true or false, so a call with the other value compiles another
        program. Otherwise the result is False, which does not imply the negation. To test
        a condition without a guard, compare it with 1.
        """
        return self._guard_condition(condition) is True

    def _guard_condition(self, condition: Size) -> bool | None:
        if isinstance(condition, int):
            return bool(condition)
        return self.planner.guard_condition(condition)

    # Capacities

    def room(self, length: Size, at_most: int | None = None) -> CapacityChoice:
        """Choose a capacity for `length`, which must be non-negative and at most `at_most`.

        The result has the fields `capacity` and `length`, which may have become an `int`.
        """
        if isinstance(length, int):
            return CapacityChoice(length, length)
        bound = max(bounds.compute_range(length).high, 0)
        if at_most is not None:
            bound = min(bound, at_most)
        if bound == 0:
            return CapacityChoice(0, 0)
        if is_size_class := length in self.capacity_limits:
            choice = CapacityChoice(length, self.capacity_limits[length], "size class")
        else:
            choose = partial(self.planner.choose_capacity, self, length, bound)
            choice = self.trace_cached(("capacity", length), choose)
        choice = choice._replace(capacity=min(choice.capacity, bound))
        request = CapacityRequest(self.path, length, choice, is_size_class)
        self.trace_info.requests.append(request)
        return choice

    def choose_capacities(self, sizes: Iterable[Size]) -> PaddedShape:
        """Return the lengths and capacities of a new array of shape `sizes`."""
        choices = []
        for size in sizes:
            error = ValueError(f"negative dimensions are not allowed: {size}")
            self.require(bounds.less_equal(0, size), error)
            choices.append(self.room(size))
        return tuple(c.length for c in choices), tuple(c.capacity for c in choices)

    def report_capacity(
        self, site: Site, required_capacity: Size, is_sufficient: Size
    ) -> None:
        """Report the `required_capacity` of `site`. The call reruns unless `is_sufficient`."""
        code = jnp.where(self.value(is_sufficient), 0, OVERFLOW)
        required = jnp.asarray(self.value(required_capacity), int)
        self.status_builder.add_status(Status(code, {site: required}))

    # Masks

    def mask(self, x: Padded, axes: Iterable[int] | None = None) -> Array | None:
        """Return a mask that is false in the padding of `x` along `axes`, or None if it has none."""
        return self.make_mask(x.lengths, x.capacities, axes)

    def make_mask(
        self,
        lengths: Sequence[Size],
        capacities: Sequence[int],
        axes: Iterable[int] | None = None,
    ) -> Array | None:
        """Like `mask`, for an array of these `lengths` and `capacities`."""
        ndim = len(lengths)
        masks = [
            align_to_axis(self._get_axis_mask(lengths[k], capacities[k]), k, ndim)
            for k in (range(ndim) if axes is None else axes)
            if bounds.compute_range(lengths[k]).low < capacities[k]
        ]
        return reduce(jnp.logical_and, masks) if masks else None

    def _get_axis_mask(self, length: Size, capacity: int) -> Array:
        key = "mask", length, capacity
        return self.trace_cached(key, lambda: jnp.arange(capacity) < self.value(length))

    def fill(
        self, x: Padded, value: ArrayLike, axes: Iterable[int] | None = None
    ) -> Array:
        """Return the data of `x`, with `value` in its padding along `axes`."""
        return apply_mask(x.data, self.mask(x, axes), value)

    def shield(self, data: Array, mask: Array | None) -> Array:
        """Return `data`, with its gradient stopped where `mask` is false.

        A cotangent of 0 in the padding becomes NaN at the first derivative that is not
        finite, so every non-linear rule applies this to its operands.
        """
        if mask is None or not self.target.may_differentiate:
            return data
        if isinstance(data, np.ndarray) or not jnp.issubdtype(data.dtype, jnp.inexact):
            return data
        return jnp.where(mask, data, lax.stop_gradient(data))

    # Checks

    def require(self, condition: Size | Array, error: Exception) -> None:
        """Make the call raise `error` unless `condition` is true.

        Compiled code continues after a failed check, so the rule must still return values
        of the right shapes.
        """
        if isinstance(condition, int | Expr):
            self.record_requirement(condition, error)
            known = self._guard_condition(condition)
            condition = self.value(condition) if known is None else np.array(known)
        if isinstance(condition, jax.Array):
            self._emit_check(error, condition.astype(bool))
        elif not condition:
            if not self._is_discardable(error):
                raise error
            self._emit_check(error, False)

    def record_requirement(self, condition: Size, error: Exception) -> None:
        """Record that the call raises `error` unless `condition` is true, without checking it.

        The planner can derive a bound from it: if ``x[arange(n)]`` is read, `n` is at most
        the length of `x`.
        """
        if isinstance(condition, Expr) and not self._is_discardable(error):
            self.requirements[-1].append((condition, Check(error, self.path)))

    def require_equal(self, a: Size, b: Size, error: Exception) -> None:
        self.require(bounds.equal(a, b), error)

    def _is_discardable(self, error: Exception) -> bool:
        return self.may_discard and errors.is_bounds_error(error)

    def _emit_check(self, error: Exception, is_valid: Array | bool) -> None:
        code = jnp.where(is_valid, 0, self.register_error(error))
        self.status_builder.error_codes.append(code)

    def register_error(self, error: Exception) -> int:
        """Return a new code by which compiled code reports `error` at the current node."""
        check = Check(errors.copy_exception(error), self.path)
        self.planner.checks.append(check)
        self.trace_info.checks.append(check)
        return len(self.planner.checks)

    def try_trace[T](self, trace: Callable[[], T]) -> T | None:
        """Return ``trace()``, for code that may never run, such as a branch.

        If `trace` raises anything but `NotImplementedError`, return None and make the
        program report that error when it reaches this point.
        """
        path = self.path
        try:
            return trace()
        except NotImplementedError:
            raise
        except Exception as error:
            self.error = errors.add_source_location(error, self.path)
            self._emit_check(error, False)
            self.path = path
            return None

    def merge_children(self, status: Status, *scopes: "Scope") -> None:
        """Add the `status` and the trace information of the child `scopes` to this scope."""
        self.status_builder.add_status(status)
        for scope in scopes:
            self.trace_info.merge_child(scope.trace_info)

    def is_in_scope(self, *sizes: Size) -> bool:
        """Return whether `sizes` use no symbol that a deeper scope defines."""
        return bounds.get_scope_depth(*sizes) <= self.depth


def _cast_to_index(array: Array) -> Array:
    """Saturate `array` to the range of the index dtype, and cast it if it is a scalar."""
    array = jnp.asarray(array)
    index_dtype = get_jax_dtype("int64")
    if array.dtype.kind == "u" and array.dtype.itemsize == index_dtype.itemsize:
        # As a slice bound or an index, all larger values behave the same.
        array = jnp.minimum(array, np.iinfo(index_dtype).max)
    return array if array.ndim else array.astype(index_dtype)
