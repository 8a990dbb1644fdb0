"""Private functions of JAX, whose public counterparts are too slow to use on every call.

The upper bound in `version.JAX_REQUIREMENT` guards them. Raise it once
`tests/link/jax/test_jax_internals.py` passes on the new release.
"""

from jax._src.config import trace_context
from jaxlib.xla_client import batched_device_put


__all__ = ["batched_device_put", "trace_context"]
