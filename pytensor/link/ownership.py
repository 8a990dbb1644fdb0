"""One owner for each shared value, which synchronizes every reader and writer.

- A *reader* takes a snapshot of its values, which stay valid until it has finished. It needs
  no owner's lock, so a signal handler or a callback can read during a JAX call. It blocks only
  while an in-place update starts, or while another back end mutates the value on the host.
- A *writer* holds the locks of the values that it updates, and replaces all of them
  atomically. Its *version* is stale if a signal handler has written in the meantime.
- A writer that updates a value *in place* first waits until no snapshot holds it, or else
  updates a copy.

Python runs signal handlers, and switches threads, only between bytecodes. So an atomic
operation is written as iterators that a single call of `list` or `extend` consumes.
"""

import copy
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, repeat, starmap, tee
from operator import attrgetter, itemgetter, methodcaller, setitem
from threading import get_ident
from typing import Any
from weakref import WeakValueDictionary

from pytensor.link.locks import Lock
from pytensor.link.residency import (
    CachedHostValue,
    Cell,
    DeviceValue,
    copy_to_host,
    is_borrowed,
    is_cacheable,
)


#: The cells that one write will fill. A later write empties the list, which makes it stale.
type Version = list[Cell]

#: Held to take a snapshot, and from the search for readers to the end of an in-place update.
snapshot_lock = Lock()
#: The snapshots in use, by their `id`.
snapshots: dict[int, list[object]] = {}
#: The results of `update_in_place` that are not stored yet, each with what storing it needs.
pending_updates: list[tuple[Any, Any]] = []
#: For each owner, the thread whose host function may be mutating its value.
_host_writers: dict["Owner", int] = {}
_owners: WeakValueDictionary[int, "Owner"] = WeakValueDictionary()
_ZEROS = repeat(0)

_get_content, _get_cell = itemgetter(0), attrgetter("cell")
_get_lock = attrgetter("lock")
_acquire_lock, _release_lock = methodcaller("acquire"), methodcaller("release")


class Owner:
    """The owner of the value in `cell`. It lives as long as a function uses the cell.

    Attributes
    ----------
    is_used_by_jax
        Whether JAX has used the value. Until then, all code accesses the cell directly.
    cached
        The device copies of the host value in `cell`, if it has any.
    """

    __slots__ = ("__weakref__", "cached", "cell", "is_used_by_jax", "lock", "version")

    version: Version

    def __init__(self, cell: Cell):
        self.cell, self.lock, self.version = cell, Lock(), []
        self.is_used_by_jax = isinstance(cell[0], DeviceValue)
        self.cached: CachedHostValue | None = None

    def get_value(self, *, is_internal: bool = False) -> object:
        """Return a copy of the value, on the host unless `is_internal` and it is on a device."""

        def copy_value(snapshot: list[object]) -> object:
            [value] = snapshot
            if is_internal and isinstance(value, DeviceValue):
                return value.to_internal()
            return copy_to_host(value)

        return call_with_snapshot([self], copy_value)

    def set_value(self, value: object) -> None:
        def try_write() -> bool:
            return store_values([self], begin_write([self]), [value])

        while not call_with_locks([self], try_write):
            pass

    def borrow_value(self) -> object:
        """Return the stored host value, which the caller may mutate at any time."""
        return self._move_to_host(may_mutate=True)

    @property
    def is_on_device(self) -> bool:
        """Whether the value was last written on a device."""
        cached = self.cached
        return isinstance(self.cell[0], DeviceValue) or bool(cached and cached.source)

    def _move_to_host(self, *, may_mutate: bool) -> object:
        """Return the value on the host, and store that unless an update has intervened."""

        def move_value(snapshot: list[object]) -> object:
            [value] = snapshot
            if isinstance(value, CachedHostValue):
                value = value.host
            cached = self.cached
            if cached is not None and cached.source is value:
                value = cached.host
            if not isinstance(value, DeviceValue):
                with snapshot_lock:
                    self.cached = None if may_mutate else self.cached
                return value
            host = value.to_host()
            keeps_source = not may_mutate and is_cacheable(host)
            cached = CachedHostValue(host, value) if keeps_source else None
            with snapshot_lock:
                if self.cell[0] is value:
                    self.cell[0], self.cached = host, cached
            return host

        return call_with_snapshot([self], move_value)

    def _cache_value(self, snapshot: list[object], k: int) -> object:
        """Return the host value ``snapshot[k]``, as a `CachedHostValue` if nothing can mutate it.

        The value is passed by index, since `is_borrowed` counts the references to it.
        """
        is_eligible = is_cacheable(snapshot[k]) and self not in _host_writers
        is_safe = is_eligible and not is_borrowed(snapshot, k, holder_count=2)
        cached = self.cached = CachedHostValue(snapshot[k]) if is_safe else None
        return cached or snapshot[k]

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as a plain cell, which all containers of this owner still share."""
        return list, (), None, iter([self.get_value()])

    def __deepcopy__(self, memo: dict[int, object]) -> Cell:
        return [self.get_value()]


def get_owner(cell: Cell, *, is_used_by_jax: bool = False) -> Owner:
    """Return the owner of `cell`, which is created if necessary."""
    with snapshot_lock:
        owner = _owners.setdefault(id(cell), Owner(cell))
        owner.is_used_by_jax |= is_used_by_jax
    return owner


def get_device_owner(cell: Cell) -> Owner | None:
    """Return the owner of `cell`, or None if the cell may be accessed directly."""
    owner = _owners.get(id(cell))
    if owner is None:
        return get_owner(cell) if isinstance(cell[0], DeviceValue) else None
    return owner if owner.is_used_by_jax else None


def sort_owners(owners: Iterable[Owner]) -> list[Owner]:
    """Return the distinct `owners` in the global lock order."""
    return sorted(set(owners), key=id)


def call_with_locks[T](
    owners: Sequence[Owner], function: Callable[..., T], *args: object
) -> T:
    """Return ``function(*args)``, holding the locks of `owners`, ordered by `sort_owners`."""
    if len(owners) == 1:
        with owners[0].lock:
            if pending_updates:
                _store_pending_updates()
            return function(*args)
    held: list[Lock] = []
    releases = map(_release_lock, held)
    try:
        held.extend(filter(_acquire_lock, map(_get_lock, owners)))
        if pending_updates:
            _store_pending_updates()
        return function(*args)
    finally:
        list(releases)


def call_with_snapshot[T](
    owners: Sequence[Owner], function: Callable[..., T], *args: object
) -> T:
    """Return ``function(snapshot, *args)``, for a consistent list of the values of `owners`.

    Each is a `DeviceValue`, a `CachedHostValue`, or a host value that a borrower may mutate.
    """
    snapshot: list[object] = []
    key = id(snapshot)
    try:
        with snapshot_lock:
            if pending_updates:
                _store_pending_updates()
            busy = _host_writers and [
                o for o in owners if _host_writers.get(o) not in (None, get_ident())
            ]
            if not busy:
                snapshots[key] = snapshot
                snapshot.extend(map(_get_content, map(_get_cell, owners)))
                for k, owner in enumerate(owners):
                    cached = owner.cached
                    if cached is not None and cached.host is snapshot[k]:
                        snapshot[k] = cached.source or cached
                    elif not isinstance(snapshot[k], DeviceValue):
                        snapshot[k] = owner._cache_value(snapshot, k)
        if busy:
            locked = sort_owners(busy)
            return call_with_locks(locked, call_with_snapshot, owners, function, *args)
        return function(snapshot, *args)
    finally:
        snapshots.pop(key, None)


def begin_write(owners: Sequence[Owner]) -> Version:
    """Begin a write to `owners`, whose locks the caller holds, and make earlier ones stale."""
    version = [owner.cell for owner in owners]
    for owner in owners:
        owner.version.clear()
        owner.version = version
    return version


def store_values(
    owners: Sequence[Owner], version: Version, values: Sequence[object]
) -> bool:
    """Store `values` in `owners` atomically, or return False if `version` is stale."""
    # Freeing an old value can run Python code, so it is deferred to the end.
    old_values = [cell[0] for cell in version]
    if not list(map(setitem, version, _ZEROS, values)):
        return False
    version.clear()
    for owner in owners:
        owner.cached = None
    del old_values
    return True


def update_in_place[T](
    owners: Sequence[Owner],
    version: Version,
    run: Callable[..., T],
    arguments: Sequence[object],
    collect_values: Callable[[T], Sequence[object]],
) -> T | None:
    """Store ``collect_values(run(*arguments))``. The caller holds `snapshot_lock`.

    Return the result of `run`, or None without calling it if `version` is stale.

    `run` is compiled code that may destroy the old values. So its result is recorded
    atomically with the call, and the next reader or writer stores it after an interrupt.
    """
    recorded, returned = tee(starmap(run, compress((arguments,), version)))
    pending_updates.extend(zip(recorded, [(owners, version, collect_values)]))
    _store_pending_updates()
    return next(returned, None)


def _store_pending_updates() -> None:
    with snapshot_lock:
        for result, (owners, version, collect_values) in pending_updates:
            store_values(owners, version, collect_values(result))
        pending_updates.clear()


def _has_reader(value: object, ignored: list[object] | None = None) -> bool:
    """Return whether a snapshot other than `ignored` holds `value`."""
    return any(
        held is value or (type(held) is CachedHostValue and held.host is value)
        for snapshot in list(snapshots.values())
        if snapshot is not ignored
        for held in snapshot
    )


def wait_for_readers(
    values: Sequence[object], ignored: list[object], timeout: float
) -> bool:
    """Wait up to `timeout` seconds until no snapshot but `ignored` holds any of `values`.

    Return False on timeout. The caller holds `snapshot_lock` until it has replaced `values`.
    """
    deadline = time.monotonic() + timeout
    while any(_has_reader(value, ignored) for value in values):
        if time.monotonic() > deadline:
            return False
        time.sleep(0)
    return True


def call_on_host[T](
    uses: Sequence[tuple[Owner, bool]], function: Callable[..., T], *args: object
) -> T:
    """Return ``function(*args)``, which accesses cells directly and expects host values.

    Parameters
    ----------
    uses
        Each owner, whose lock the caller holds, and whether `function` may replace or mutate
        its value.
    """
    written = [o for o, may_mutate in uses if may_mutate and o not in _host_writers]
    releases = map(_host_writers.pop, written, repeat(None))
    try:
        for owner, may_mutate in uses:
            if isinstance(owner.cell[0], DeviceValue):
                owner._move_to_host(may_mutate=may_mutate)
        with snapshot_lock:
            for owner in written:
                _host_writers[owner] = get_ident()
                owner.cached = None
                owner.version.clear()
                if _has_reader(owner.cell[0]):
                    owner.cell[0] = copy.deepcopy(owner.cell[0])
        return function(*args)
    finally:
        list(releases)
