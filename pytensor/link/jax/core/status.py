"""The status that compiled code returns: its first error, and its required capacities."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp

from pytensor.link.jax.arrays import Array, PyTree
from pytensor.link.jax.core.speculation import Site


#: The error code of a failed speculation. Any later error may be a consequence of it.
OVERFLOW = -1
#: The required capacity of a site that did not run.
NOT_REPORTED = -1


def merge_required_capacities(
    a: Mapping[Site, Array], b: Mapping[Site, Array]
) -> dict[Site, Array]:
    """Return the union of `a` and `b`, with the maximum at each site that both have."""
    maxima = {site: jnp.maximum(a[site], b[site]) for site in a if site in b}
    return {**a, **b, **maxima}


def find_first_code(codes: Iterable[Array | None]) -> Array | None:
    """Return the first of `codes` that is not 0, or else 0. Return None if all are None."""
    first = None
    for code in codes:
        if code is not None:
            code = jnp.asarray(code, "int32")
            first = code if first is None else jnp.where(first != 0, first, code)
    return first


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class Status:
    """The status of a part of a program, as traced values.

    Attributes
    ----------
    code
        The code of its first error: 0 if there was none, and None if none is possible.
    required_capacities
        The capacity that each speculated length required. For a `Speculation`, 1 if it failed.
    """

    code: Array | None
    required_capacities: dict[Site, Array]

    def tree_flatten(self) -> tuple[PyTree, tuple[Site, ...]]:
        # Sites cannot be sorted, so JAX cannot flatten the dictionary itself.
        required = self.required_capacities
        return (self.code, list(required.values())), tuple(required)

    @classmethod
    def tree_unflatten(cls, sites: Sequence[Site], children: PyTree) -> Self:
        code, capacities = children
        return cls(code, dict(zip(sites, capacities, strict=True)))

    @classmethod
    def from_codes(
        cls, codes: Sequence[Array | None], required_capacities: dict[Site, Array]
    ) -> Self:
        """Return the status whose code is the first of `codes` that is not 0."""
        return cls(find_first_code(codes), required_capacities)

    @classmethod
    def make_empty(cls, *statuses: "Status") -> Self:
        """Return a status that reports nothing, with a leaf for each leaf of `statuses`."""
        can_fail = any(status.code is not None for status in statuses)
        code = jnp.zeros((), "int32") if can_fail else None
        sites = (site for status in statuses for site in status.required_capacities)
        return cls(code, {site: jnp.full((), NOT_REPORTED, int) for site in sites})

    def merge_later(self, later: "Status") -> Self:
        """Return the status of this part of a program followed by the `later` one."""
        required = self.required_capacities, later.required_capacities
        codes = self.code, later.code
        return self.from_codes(codes, merge_required_capacities(*required))

    def apply_speculation_failures(self, speculated_sites: Container[Site]) -> Self:
        """Return the status, with the code `OVERFLOW` if any of `speculated_sites` failed.

        The computed values are then wrong, so any other error may be spurious.
        """
        codes = [
            jnp.where(has_failed > 0, OVERFLOW, 0)
            for site, has_failed in self.required_capacities.items()
            if site in speculated_sites
        ]
        return self.from_codes([*codes, self.code], self.required_capacities)

    def clear_unless(self, is_active: Array | None) -> Self:
        """Return this status if `is_active` is true or None, and an empty one otherwise."""
        if is_active is None:
            return self
        empty = self.make_empty(self)
        return jax.tree.map(lambda x, y: jnp.where(is_active, x, y), self, empty)

    def reduce_batch(self) -> "Status":
        """Reduce a batch of statuses to its first error and its maximum capacities."""
        batches = self.required_capacities.items()
        required = {site: batch.max(initial=NOT_REPORTED) for site, batch in batches}
        if self.code is None or self.code.size == 0:
            return Status(None, required)
        codes = self.code.ravel()
        return Status(codes[jnp.argmax(codes != 0)], required)


class StatusBuilder:
    """Collects the error codes and required capacities of one scope while it is traced.

    Parameters
    ----------
    speculated_sites
        The `Planner.speculated_sites` of the whole trace.
    parent
        The builder of the enclosing scope.
    is_loop_body
        Whether the scope is one iteration of a loop.

    Attributes
    ----------
    selection
        For a branch, the traced index of the selected branch, and its own index. Under
        `jax.vmap` all branches run, and the statuses of the others are discarded.
    error_codes
        The code of each check in program order, which is 0 unless it failed.
    """

    def __init__(
        self,
        speculated_sites: Container[Site],
        parent: "StatusBuilder | None",
        *,
        is_loop_body: bool,
    ):
        self.selection: tuple[Array, int] | None = None
        self.error_codes: list[Array] = []
        self.required_capacities: dict[Site, Array] = {}
        self._speculated_sites = speculated_sites
        self._parent, self._is_loop_body = parent, is_loop_body
        #: The length of a prefix of `error_codes`, and its cached first code.
        self._prefix: tuple[int, Array | None] = 0, None

    def build_status(self) -> Status:
        return Status.from_codes(self.error_codes, dict(self.required_capacities))

    def add_status(self, status: Status) -> None:
        if status.code is not None:
            self.error_codes.append(status.code)
        required = self.required_capacities, status.required_capacities
        self.required_capacities = merge_required_capacities(*required)

    def report_speculation(self, site: Site, is_valid: Array) -> None:
        """Report to the runtime whether the speculation at `site` `is_valid`."""
        self.add_status(Status(None, {site: (~is_valid).astype(int)}))

    def _resolve_code(self, status: Status) -> Array | None:
        return status.apply_speculation_failures(self._speculated_sites).code

    def get_failure_code(self) -> Array | None:
        """Return a code that is not 0 if a check or a speculation has failed so far.

        Inside a loop, only the current iteration of the innermost one counts.
        """
        count, code = self._prefix
        code = find_first_code([code, *self.error_codes[count:]])
        self._prefix = len(self.error_codes), code
        codes = [self._resolve_code(Status(code, self.required_capacities))]
        builder = self
        while builder._parent and not builder._is_loop_body:
            builder = builder._parent
            codes.append(self._resolve_code(builder.build_status()))
        return find_first_code(codes)

    def get_skip_code(self) -> Array | None:
        """Return a code that is not 0 if a host callback at this point must not run.

        That is after a failure in any enclosing scope, and in a branch that is not selected.
        """
        codes, builder, is_outside_loop = [self.get_failure_code()], self, False
        while builder._parent:
            if builder.selection is not None:
                codes.append(jnp.where(jnp.equal(*builder.selection), 0, OVERFLOW))
            is_outside_loop |= builder._is_loop_body
            builder = builder._parent
            if is_outside_loop:
                codes.append(self._resolve_code(builder.build_status()))
        return find_first_code(codes)

    def extract_codes(self, start: int, codes: Sequence[int]) -> list[Array]:
        """Zero each of ``error_codes[start:]`` that is in `codes`, and return what was removed."""
        extracted: list[Array] = []
        for k, code in enumerate(self.error_codes[start:], start):
            extracted.append(jnp.where(jnp.isin(code, jnp.array(codes)), code, 0))
            self.error_codes[k] = code - extracted[-1]
        if start < self._prefix[0]:
            self._prefix = 0, None
        return extracted
