"""The dependences between iterations that each state of a loop carries."""

from collections.abc import Sequence
from enum import Enum, auto
from math import prod

from pytensor.bounds import Size, get_symbols, less, less_equal
from pytensor.bounds.polyhedra import substitute_atoms
from pytensor.link.jax.core.padded import Padded
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.cost_model.loops import MAX_TILE_COUNT_RATIO
from pytensor.link.jax.loops.analysis.accesses import AccessKind, ArrayAccess
from pytensor.link.jax.loops.codegen.traced_body import TracedBody, tabulate_size
from pytensor.link.jax.loops.plans import ForwardedElement
from pytensor.link.jax.lowering.indexing import ScalarIndex
from pytensor.link.jax.lowering.indexing.proxies import TileUpdate


class StateDependence(Enum):
    #: Each iteration writes its own row or strided tile, and reads nothing: ``x[t] = y``.
    TILES = auto()
    #: Iterations only add to parts of the state: ``x[a:b] += y``.
    INCREMENTS = auto()
    #: Iterations only add to the state, some to all of it: ``x += y``.
    SUM = auto()
    #: An iteration may need the result of an earlier one.
    CARRIED = auto()


def classify_dependence(
    full_body: TracedBody, state: int, accesses: Sequence[ArrayAccess]
) -> StateDependence:
    """Return the dependence that `state` carries, given all its `accesses`."""
    # A state that is recorded in each iteration must be computed in each.
    if not accesses or full_body.body.has_history(state):
        return StateDependence.CARRIED
    if len(accesses) == 1 and _is_tiled(full_body, state, accesses[0]):
        return StateDependence.TILES
    kinds = {access.kind for access in accesses}
    if not kinds <= {AccessKind.INCREMENT, AccessKind.SUM}:
        return StateDependence.CARRIED
    has_sum = AccessKind.SUM in kinds
    return StateDependence.SUM if has_sum else StateDependence.INCREMENTS


def _is_tiled(full_body: TracedBody, state: int, access: ArrayAccess) -> bool:
    """Return whether `access` updates about one tile per iteration, and increments none twice."""
    if access.kind in (AccessKind.READ, AccessKind.SUM) or not access.axes:
        return False
    tile = TileUpdate.locate_tile(full_body.carries[state].initial, access.axes)
    if tile is None:
        return False
    (view, indices), trip_count = tile, len(full_body.iterations)
    counts = prod(view.capacities[axis] for axis in indices), trip_count
    if max(counts) > MAX_TILE_COUNT_RATIO * min(counts):
        return False
    if access.kind is AccessKind.SET:
        return True
    tables = [tabulate_size(index, full_body.counter) for index in indices.values()]
    if any(table is None for table in tables):
        return False
    return len(set(zip(*tables, strict=True))) == trip_count


def find_forwarded_element(
    scope: Scope, full_body: TracedBody, state: int, accesses: Sequence[ArrayAccess]
) -> ForwardedElement | None:
    """Return the read among `accesses` of the element that the previous iteration stored.

    That store must be the only update of `state`.
    """
    updates = [access for access in accesses if access.kind is not AccessKind.READ]
    if len(updates) != 1 or updates[0].kind is not AccessKind.SET:
        return None
    x: Padded = full_body.carries[state].initial
    counter = full_body.counter

    def evaluate_index(access: ArrayAccess, iteration: Size) -> list[Size] | None:
        """Return the index of `access` in `iteration`, if it is affine and in bounds."""
        indices = [axis.value for axis in access.axes if isinstance(axis, ScalarIndex)]
        if not indices or len(indices) < len(access.axes):
            return None
        for index, length in zip(indices, x.lengths, strict=True):
            offset = substitute_atoms(index, {counter: 0})
            in_bounds = less_equal(0, index) == less(index, length) == 1
            is_affine = counter not in get_symbols(offset)
            if not (is_affine and scope.is_in_scope(offset) and in_bounds):
                return None
        return [substitute_atoms(index, {counter: iteration}) for index in indices]

    if (stored_index := evaluate_index(updates[0], counter.as_expr() - 1)) is None:
        return None
    array, _ = full_body.body.get_state_variables(state)
    for access in accesses:
        if access.kind is AccessKind.READ and access.node.inputs[0] is array:
            if evaluate_index(access, counter.as_expr()) == stored_index:
                written, read = updates[0].node.inputs[1], access.node.outputs[0]
                first_index = tuple(evaluate_index(access, 0) or ())
                return ForwardedElement(state, written, read, first_index)
    return None
