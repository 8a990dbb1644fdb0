"""What a trace may assume about how its program will be used."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from jax import lax

from pytensor.link.jax.cost_model import costs
from pytensor.link.jax.cost_model.costs import Costs


@dataclass(frozen=True)
class Target:
    """The properties of the execution mode. Rules test these, and never the mode itself."""

    costs: Costs
    #: Whether the code may be differentiated: by the caller, or as the region of a `Linearize`.
    may_differentiate: bool = False
    #: Whether a loop's residuals must be no larger than what its gradient Scan would store.
    limits_residuals: bool = False
    #: Whether the caller turns a failed check into its exception.
    can_raise: bool = False
    #: Whether the caller reads the status vector, and reruns after a failed speculation.
    can_rerun: bool = False
    #: Whether the program may be exported for another platform than that of `costs`.
    is_portable: bool = False
    #: Whether any input is sharded across devices.
    is_sharded: bool = False

    @property
    def can_speculate_finite(self) -> bool:
        """Whether a finite product proves its masks unnecessary. It proves nothing of a gradient."""
        return self.can_rerun and not self.may_differentiate

    @classmethod
    def for_standalone(cls) -> Self:
        """Return the target of a function that `jax_funcify` returns."""
        return cls(costs.get_device_costs(), may_differentiate=True, is_portable=True)

    @classmethod
    def for_runtime(cls, *, is_sharded: bool, minimizes_memory: bool = False) -> Self:
        """Return the target of a program that `pytensor.function` runs."""
        device_costs = costs.get_device_costs()
        return cls(
            device_costs.exclude_batching() if minimizes_memory else device_costs,
            can_raise=True,
            can_rerun=True,
            is_sharded=is_sharded,
        )

    def dispatch_platform[T](
        self, *, cpu: Callable[[], T], other: Callable[[], T]
    ) -> T:
        """Return ``cpu()`` if the program runs on a CPU, and ``other()`` otherwise."""
        if not self.costs.is_cpu:
            return other()
        if self.is_portable:
            return lax.platform_dependent(cpu=cpu, default=other)
        return cpu()
