"""What `jax.vmap` has done to a loop, so that a kernel can run each instance separately."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

from jax.extend.core import Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr


class BatchAxis(NamedTuple):
    """One application of `jax.vmap`, and which inputs and outputs gained a leading axis."""

    size: int
    inputs: tuple[bool, ...]
    outputs: tuple[bool, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Instances:
    """States that `batched` maps `jaxpr` over `axes`, of which the first is outermost."""

    batched: Jaxpr
    jaxpr: Jaxpr
    axes: tuple[BatchAxis, ...] = ()

    def __repr__(self) -> str:
        return f"Instances{tuple(axis.size for axis in self.axes)}"

    @staticmethod
    def from_marker(jaxpr: Jaxpr, instances: "Instances | None") -> "Instances":
        """Return `instances`, unless differentiation has since replaced its jaxpr by `jaxpr`."""
        is_current = instances is not None and instances.batched is jaxpr
        return instances if instances and is_current else Instances(jaxpr, jaxpr)

    def are_independent(self) -> bool:
        """Return whether each output that instances share depends only on shared inputs.

        A custom batching rule may reduce over the batch, which a single instance cannot do.
        """
        for axis in self.axes:
            _, used = dce_jaxpr(self.jaxpr, [not flag for flag in axis.outputs])
            if any(compress(axis.inputs, used)):
                return False
        return True

    def remove_dead_code(
        self, batched: Jaxpr, used_inputs: Sequence[bool], used_outputs: Sequence[bool]
    ) -> "Instances | None":
        """Return the instances of `batched`, which is `self.batched` without its dead code."""
        jaxpr, required = dce_jaxpr(self.jaxpr, used_outputs, instantiate=used_inputs)
        if list(required) != list(used_inputs):
            return None
        axes = tuple(
            BatchAxis(size, (*compress(x, used_inputs),), (*compress(y, used_outputs),))
            for size, x, y in self.axes
        )
        return Instances(batched, jaxpr, axes)
