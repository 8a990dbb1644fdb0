"""The memory available to a program, and the errors of one that exceeds it."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from math import inf
from pathlib import Path

import jax


CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_memory_limit(device: jax.Device) -> float:
    """Return the bytes that this process may use on `device`, or infinity if unknown."""
    if device.platform == "cpu" and sys.platform != "win32":
        physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return min([physical_bytes, *_iter_resource_limits(), *_iter_cgroup_limits()])
    return (device.memory_stats() or {}).get("bytes_limit") or inf


def _iter_resource_limits() -> Iterator[int]:
    import resource

    for limit_type in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        soft_limit, _ = resource.getrlimit(limit_type)
        if soft_limit != resource.RLIM_INFINITY:
            yield soft_limit


def _iter_cgroup_limits() -> Iterator[int]:
    """Yield the limits of this process's cgroup and of its ancestors, for v1 and v2.

    A container may mount its own cgroup as the root, so the full path need not exist.
    """
    if not CGROUP_MEMBERSHIP.exists():
        return
    for line in CGROUP_MEMBERSHIP.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, file_name = CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            root, file_name = CGROUP_ROOT / controllers, "memory.limit_in_bytes"
        else:
            continue
        group = Path(path.lstrip("/"))
        for directory in (group, *group.parents):
            # The file is absent, or holds "max", where there is no limit.
            with suppress(OSError, ValueError):
                yield int((root / directory / file_name).read_text())


def is_out_of_memory(error: BaseException) -> bool:
    # XLA has no exception type for this.
    markers = "RESOURCE_EXHAUSTED", "Out of memory"
    return isinstance(error, MemoryError) or any(text in str(error) for text in markers)


def convert_to_memory_error(error: Exception) -> Exception:
    return error if isinstance(error, MemoryError) else MemoryError(str(error))
