"""The primitive that calls one kernel. It exists only in lowering, so it has no transformations."""

from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from pytensor.link.jax.kernels import cuda, host
from pytensor.link.jax.kernels.emitter import Kernel


def lower_kernel(
    context: Any, *operands: Any, kernel: Kernel, avals: object = ()
) -> Any:
    """Compile `kernel`, and emit its call on `operands`."""
    constants = kernel.constants
    avals_in = [*context.avals_in, *(ShapedArray(x.shape, x.dtype) for x in constants)]
    target = cuda if kernel.platform == "cuda" else host
    name, attributes, scratch_bytes = target.prepare_call(
        kernel, len(avals_in), context.module_context
    )
    scratch = ShapedArray((max(scratch_bytes, 1),), np.dtype("uint8"))
    context = context.replace(
        avals_in=avals_in, avals_out=[*context.avals_out, scratch]
    )
    rule = jax.ffi.ffi_lowering(name, operand_output_aliases=kernel.aliases)
    return rule(context, *operands, *map(mlir.ir_constant, constants), **attributes)[
        :-1
    ]


#: Its parameters are the `kernel`, and the `avals` of its results.
kernel_call = Primitive("kernel_call")
kernel_call.multiple_results = True
kernel_call.def_abstract_eval(lambda *_, kernel, avals: avals)
mlir.register_lowering(kernel_call, lower_kernel, cacheable=False)
