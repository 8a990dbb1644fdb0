"""The table of primitives. Importing this package fills `frame.RULES`."""

from pytensor.link.jax.kernels.rules import (
    control_flow,
    elementwise,
    indexing,
    layout,
    linalg,
    reductions,
)
