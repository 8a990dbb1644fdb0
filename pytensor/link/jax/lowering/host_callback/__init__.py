"""Host callbacks: an Op with no JAX lowering runs its own `perform` on the host.

::

    y = op(x[:n])    ->    header, y = callback(kernel, [error_code, n], x)

The host removes the padding, so one program serves every length. An exception stays on the
host, and the program returns its ID as it returns the error code of any failed check.
"""

from pytensor.link.jax.lowering.host_callback.call import (
    run_on_host,
    warn_host_callback,
)
from pytensor.link.jax.lowering.host_callback.kernel import has_perform
from pytensor.link.jax.lowering.host_callback.selection import (
    iter_traced_graphs,
    needs_host,
)
