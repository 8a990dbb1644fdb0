"""One traced call of a kernel: the shapes of its padded arrays, and its error code."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array
from pytensor.link.jax.core.errors import add_source_location
from pytensor.link.jax.lowering.host_callback.callback import Arrays, emit_callback
from pytensor.link.jax.lowering.host_callback.evaluations import evaluate_once
from pytensor.link.jax.lowering.host_callback.exceptions import store_exception
from pytensor.link.jax.lowering.host_callback.kernel import HostKernel
from pytensor.link.residency import make_prefix_index


class HeaderSlot(NamedTuple):
    """A length at `position` in the header. If the slot `is_output`, the host writes it."""

    position: int
    is_output: bool = False


type SlotShape = tuple[int | HeaderSlot, ...]

#: The indices of the header's fixed fields.
ERROR_CODE, CALL_ID, ITERATION = FIXED_FIELDS = range(3)


class CallbackLayout(NamedTuple):
    """The calling convention of `kernel`, for the last node of `path`.

    A vector of integers, the *header*, goes to the host and back with the arrays. It holds
    the code of the first error, the call's ID, a loop counter, and then the lengths that are
    known only at run time. After an error the arrays may hold anything, so the kernel does
    not run. The counter only keeps JAX and XLA from hoisting the callback out of a loop.

    Attributes
    ----------
    is_standalone
        Whether the program is a result of `jax_funcify`, with no runtime around it.
    output_types
        The capacities and the dtype of each output.
    shape_hint
        The hint in the error for an output with an unexpected shape.
    """

    kernel: HostKernel
    path: Sequence[Apply]
    is_standalone: bool
    input_shapes: Sequence[SlotShape]
    output_shapes: Sequence[SlotShape] = ()
    output_types: Sequence[jax.ShapeDtypeStruct] = ()
    shape_hint: str = ""

    def call_kernel(self, header: Array, *arrays: Array) -> list[jax.Array]:
        """Emit the callback, and return the updated `header` followed by the outputs."""
        types = [jax.ShapeDtypeStruct(header.shape, header.dtype), *self.output_types]
        operands = [header, *arrays]
        return emit_callback(self._run_on_host, types, operands, self.is_standalone)

    def _run_on_host(self, arrays: Arrays) -> Arrays:
        header, outputs = arrays[0].tolist(), None
        if not header[ERROR_CODE]:
            try:
                outputs = self._compute_outputs(header, arrays[1:])
            except BaseException as error:
                located_error = add_source_location(error, self.path)
                header[ERROR_CODE] = store_exception(located_error)
        outputs = outputs or [np.zeros(x.shape, x.dtype) for x in self.output_types]
        return [np.array(header, arrays[0].dtype), *outputs]

    def _compute_outputs(self, header: list[int], arrays: Arrays) -> Arrays:
        """Return the padded outputs for the padded `arrays`, and fill the output slots."""
        inputs = [
            x if x.shape == shape else x[make_prefix_index(read_shape(shape, header))]
            for x, shape in zip(arrays, self.input_shapes, strict=True)
        ]
        outputs = evaluate_once(self.kernel, inputs, header[CALL_ID])
        for array, shape in zip(outputs, self.output_shapes, strict=True):
            if array.shape == shape:
                continue
            for n, length in zip(shape, array.shape, strict=False):
                if type(n) is HeaderSlot and n.is_output:
                    header[n.position] = length
            if array.shape != (expected := read_shape(shape, header)):
                raise ValueError(
                    f"{self.path[-1].op} returned an output of shape {array.shape}, "
                    f"where {expected} was expected. {self.shape_hint}"
                )
        return [*map(_pad_output, outputs, self.output_types)]


def read_shape[T](shape: SlotShape, header: Sequence[T]) -> tuple[T | int, ...]:
    """Return `shape`, with each slot replaced by its value in `header`."""
    return tuple([header[n.position] if type(n) is HeaderSlot else n for n in shape])  # type: ignore[misc]


def _pad_output(array: np.ndarray, output_type: jax.ShapeDtypeStruct) -> np.ndarray:
    """Pad or truncate `array` to the shape of `output_type`, and cast it to its dtype."""
    if array.shape == output_type.shape:
        return array.astype(output_type.dtype, copy=False)
    padded = np.zeros(output_type.shape, output_type.dtype)
    padded[make_prefix_index(array.shape)] = array[make_prefix_index(padded.shape)]
    return padded
