"""Tracing child scopes, and passing padded values out of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from pytensor.bounds import Size, equal, select
from pytensor.link.jax.arrays import Array, PyTree
from pytensor.link.jax.core.masked_execution import MaskedEvaluator
from pytensor.link.jax.core.packed_list import PackedList
from pytensor.link.jax.core.padded import IndexProxy, Padded, Value, resize_array
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.slotted_list import FlatList, SlottedList
from pytensor.link.jax.core.status import Status
from pytensor.link.jax.cost_model.batching import is_select_faster
from pytensor.link.jax.jaxpr_passes.dataflow import find_live_equations, has_callback


class FlatPadded(NamedTuple):
    """A padded value as plain arrays, which JAX's control flow can carry."""

    data: Array
    lengths: tuple[Array, ...]


def flatten_value(scope: Scope, value: Value) -> PyTree:
    """Return `value` as arrays that can leave `scope`: its lengths become traced integers."""
    if isinstance(value, PackedList):
        return SlottedList.from_list(scope, value).arrays
    if not isinstance(value, Padded):
        return value.get_arrays(scope) if isinstance(value, IndexProxy) else value
    lengths = tuple(jnp.asarray(scope.value(n), int) for n in value.lengths)
    return FlatPadded(jnp.asarray(value.data), lengths)


def trace_jaxpr(
    function: Callable[..., PyTree], *examples: PyTree
) -> tuple[ClosedJaxpr, PyTree]:
    """Return the jaxpr of ``function(*examples)`` without dead code, and its output shapes."""
    # A child scope is retained for its shapes and lengths. Its tracers are never used.
    with jax.check_tracer_leaks(False):
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    # Rules trace many unused values, which would slow down every replay.
    return jaxpr.replace(eqns=find_live_equations(jaxpr)), shapes


def replay_jaxpr(jaxpr: ClosedJaxpr, shapes: PyTree, *arguments: PyTree) -> PyTree:
    """Evaluate `jaxpr`, and return its results in the tree structure of `shapes`."""
    results = jaxpr_as_fun(jaxpr)(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


@dataclass(frozen=True, eq=False)
class Subtrace:
    """A function of a child scope, traced once and then replayed inside control flow.

    The shapes that a loop or a conditional must agree on are known only after tracing.

    Attributes
    ----------
    values
        The function's results, valid for shapes and lengths only. None if it raised.
    shapes, status
        The shapes of the flattened values, and those of the status.
    """

    scope: Scope
    values: list[Value] | None
    jaxpr: ClosedJaxpr
    shapes: PyTree
    status: Status

    @classmethod
    def from_function(
        cls,
        parent: Scope,
        function: Callable[..., Sequence[Value]],
        *examples: PyTree,
        is_loop_body: bool = False,
    ) -> Self:
        """Trace ``function(scope, *examples)`` in a child scope of `parent`."""
        scope, values = parent.make_child(is_loop_body=is_loop_body), None

        def run_function(*arguments: PyTree) -> tuple[list[PyTree] | None, Status]:
            nonlocal values
            values = scope.try_trace(lambda: list(function(scope, *arguments)))
            flat = values and [flatten_value(scope, value) for value in values]
            return flat, scope.status_builder.build_status()

        jaxpr, (shapes, status) = trace_jaxpr(run_function, *examples)
        return cls(scope, values, jaxpr, shapes, status)

    def __call__(self, *arguments: PyTree) -> tuple[PyTree, Status]:
        """Replay the function on `arguments`, and return its flattened values and status."""
        return replay_jaxpr(self.jaxpr, (self.shapes, self.status), *arguments)

    def replay_masked(
        self, evaluator: MaskedEvaluator, varying: PyTree, shared: PyTree = ()
    ) -> tuple[PyTree, Status]:
        """Replay the function by `evaluator`, on the arguments `varying` and then `shared`."""
        varying, shared = jax.tree.leaves(varying), jax.tree.leaves(shared)
        flags = [True] * len(varying) + [False] * len(shared)
        results = evaluator.evaluate_jaxpr(self.jaxpr, flags, *varying, *shared)
        structure = jax.tree.structure((self.shapes, self.status))
        return jax.tree.unflatten(structure, results)


def unify_output_shapes(subtraces: Sequence[Subtrace]) -> list[PyTree]:
    """Return the smallest flattened shapes and dtypes that hold the values of all `subtraces`."""
    return jax.tree.map(
        lambda *leaves: jax.ShapeDtypeStruct(
            tuple(map(max, zip(*(leaf.shape for leaf in leaves), strict=True))),
            jnp.result_type(*(leaf.dtype for leaf in leaves)),
        ),
        *(subtrace.shapes for subtrace in subtraces if subtrace.values is not None),
    )


def make_zeros(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)


def resize_tree(arrays: PyTree, shapes: PyTree) -> PyTree:
    """Resize and cast each of `arrays` to match its leaf in `shapes`."""
    return jax.tree.map(
        lambda x, leaf: resize_array(x, leaf.shape).astype(leaf.dtype), arrays, shapes
    )


def _unify_result(
    result: tuple[PyTree, Status], subtraces: Sequence[Subtrace], shapes: PyTree
) -> tuple[PyTree, Status]:
    """Give the `result` of one of `subtraces` the `shapes`, and the status leaves of all."""
    flat, status = result
    empty = Status.make_empty(*(subtrace.status for subtrace in subtraces))
    flat = make_zeros(shapes) if flat is None else resize_tree(flat, shapes)
    return flat, empty.merge_later(status)


def switch_subtraces(
    index: Array,
    subtraces: Sequence[Subtrace],
    shapes: PyTree,
    *,
    rematerialize: bool = False,
) -> tuple[PyTree, Status]:
    """Run ``subtraces[index]``, and return its values, resized to `shapes`, and its status.

    Under `jax.grad`, each branch also outputs zeros for the residuals of all the others.
    With `rematerialize`, residuals are recomputed instead.
    """

    def make_branch(subtrace: Subtrace) -> Callable[[], tuple[PyTree, Status]]:
        run_branch = lambda: _unify_result(subtrace(), subtraces, shapes)
        if rematerialize:
            return jax.checkpoint(run_branch, prevent_cse=False)
        return run_branch

    return lax.switch(index, list(map(make_branch, subtraces)))


def select_subtraces(
    scope: Scope, index: Array, subtraces: Sequence[Subtrace], shapes: PyTree
) -> tuple[PyTree, Status]:
    """Like `switch_subtraces`, but run all of `subtraces`, and select the results of one."""
    index = jnp.clip(index, 0, len(subtraces) - 1).astype("int32")

    def run_branch(k: int) -> tuple[PyTree, Status]:
        evaluator = MaskedEvaluator(scope.target, index == k, is_batched=False)
        return _unify_result(
            subtraces[k].replay_masked(evaluator, ()), subtraces, shapes
        )

    results = map(run_branch, range(len(subtraces)))
    return jax.tree.map(partial(lax.select_n, index), *results)


def _should_select(scope: Scope, subtraces: Sequence[Subtrace]) -> bool:
    """Return whether running all of `subtraces` is both safe and faster than a conditional."""
    jaxprs = [subtrace.jaxpr for subtrace in subtraces]
    if not (scope.loop_depth and is_select_faster(jaxprs, scope.target.costs)):
        return False
    has_host_op = any(x.scope.trace_info.host_paths for x in subtraces)
    return not (has_host_op or any(j.effects or has_callback(j) for j in jaxprs))


def lower_branches(
    scope: Scope,
    index: Size,
    branches: Sequence[Callable[[Scope], Sequence[Value]]],
    *,
    rematerialize: bool = False,
) -> list[Value]:
    """Return the values of ``branches[index]``. The others neither run nor raise."""
    if isinstance(index, int):
        return list(branches[index](scope))

    selected = scope.value(index)

    def trace_branch(branch_index: int, scope: Scope) -> Sequence[Value]:
        scope.status_builder.selection = selected, branch_index
        return branches[branch_index](scope)

    functions = [partial(trace_branch, k) for k in range(len(branches))]
    subtraces = [Subtrace.from_function(scope, function) for function in functions]
    children = [subtrace.scope for subtrace in subtraces]
    results = {k: s.values for k, s in enumerate(subtraces) if s.values is not None}
    shapes = unify_output_shapes(subtraces) if results else None
    if _should_select(scope, subtraces):
        flat, status = select_subtraces(scope, selected, subtraces, shapes)
    else:
        flat, status = switch_subtraces(
            selected, subtraces, shapes, rematerialize=rematerialize
        )
    scope.merge_children(status, *children)
    if not results:
        assert children[0].error is not None
        raise children[0].error

    def select_length(output_index: int, axis: int) -> Size:
        lengths = {k: xs[output_index].lengths[axis] for k, xs in results.items()}
        if not scope.is_in_scope(*lengths.values()) or len(set(lengths.values())) > 2:
            data, traced = flat[output_index]
            return scope.symbol("<chosen length>", traced[axis], 0, data.shape[axis])
        _, result = lengths.popitem()
        for k, length in lengths.items():
            result = select(equal(index, k), length, result)
        return result

    return [
        Padded(x.data, tuple(select_length(k, axis) for axis in range(x.data.ndim)))
        if isinstance(x, FlatPadded)
        else SlottedList.from_branches(scope, x, [xs[k] for xs in results.values()])
        if isinstance(x, FlatList)
        else x
        for k, x in enumerate(flat)
    ]


def map_sequentially(
    subtrace: Subtrace,
    batched: dict[int, Array],
    capacities: Sequence[int],
    mask: Array | None,
) -> tuple[PyTree, Status]:
    """Like `jax.vmap` of `subtrace` over the leading `capacities` of `batched`, as a loop.

    An item outside `mask`, or after one that has failed, does not run and gives zeros.
    """
    size, empty = prod(capacities), Status.make_empty(subtrace.status)
    speculated_sites = subtrace.scope.planner.speculated_sites

    def run_iteration(status: Status, flat_index: Array) -> tuple[Status, PyTree]:
        index = jnp.unravel_index(flat_index, capacities)

        def get_item(data: Array) -> Array:
            return data[tuple(k * (n > 1) for k, n in zip(index, data.shape))]

        def run_item() -> tuple[PyTree, Status]:
            flat, item_status = subtrace(jax.tree.map(get_item, batched))
            return flat, empty.merge_later(item_status)

        code = status.apply_speculation_failures(speculated_sites).code
        is_active = (code is None or code == 0) & (mask is None or get_item(mask))
        flat, item_status = lax.cond(
            is_active, run_item, lambda: (make_zeros(subtrace.shapes), empty)
        )
        return status.merge_later(item_status), (flat, item_status)

    if size:
        _, stacks = lax.scan(run_iteration, empty, jnp.arange(size))
        return jax.tree.map(lambda x: x.reshape(*capacities, *x.shape[1:]), stacks)
    item = subtrace.shapes, empty
    return jax.tree.map(lambda x: jnp.zeros((*capacities, *x.shape), x.dtype), item)


def unify_item_lengths(
    scope: Scope,
    stack: FlatPadded,
    values: Sequence[Padded],
    item_mask: Array | None,
    hint: str = "",
) -> list[Size]:
    """Return the common lengths of the items of `stack`. The call raises if they differ.

    Parameters
    ----------
    values
        The item as each child scope traced it.
    item_mask
        Which items are valid. If any is, the first is.
    """
    lengths = []
    for axis, item_lengths in enumerate(stack.lengths):
        exprs = {value.lengths[axis] for value in values}
        capacity = stack.data.shape[item_lengths.ndim + axis]
        if len(exprs) == 1 and scope.is_in_scope(*exprs):
            lengths.append(exprs.pop())
        elif item_lengths.size == 0:
            lengths.append(0)
        else:
            first = item_lengths.ravel()[0]
            message = f"The items of a stacked result differ in shape on axis {axis}"
            are_equal = jnp.all(item_lengths == first, where=item_mask)
            scope.require(are_equal, ValueError(f"{message}. {hint}".strip()))
            lengths.append(scope.symbol("<length of each item>", first, 0, capacity))
    return lengths
