"""The mapping from the symbols and buffers of a schedule to graph variables."""

from functools import reduce

import numpy as np

import pytensor.tensor as pt
from pytensor.bounds import Size
from pytensor.bounds.expr import Atom, combine_linear
from pytensor.bounds.prover import IntegerProver
from pytensor.link.jax.loops.polyhedral.statements import BEFORE_TILES, Buffer
from pytensor.link.jax.loops.polyhedral.vectorization import AxisBounds, LoopContext
from pytensor.tensor.variable import TensorVariable


#: A symbol, a buffer for its current value, or a buffer with a `Load.level`.
type ValueKey = Atom | Buffer | tuple[Buffer, int]


class GraphBuilder:
    """The variables of the outermost graph, or of a loop body inside `parent`.

    Attributes
    ----------
    captured
        The body's non-sequence for each variable of `parent` that it uses.
    inputs
        The outermost graph's variable for each input of the Scan that it uses, by index.
    """

    def __init__(self, parent: "GraphBuilder | None" = None):
        self.parent = parent
        self.level: int = parent.level + 1 if parent else 0
        self.values: dict[ValueKey, TensorVariable] = {}
        self.captured: dict[TensorVariable, TensorVariable] = {}
        self.inputs: dict[int, TensorVariable] = {}
        self._integers: dict[Size, TensorVariable] = {}

    def get_value(self, key: ValueKey) -> TensorVariable:
        if key not in self.values:
            self.values[key] = self._make_initial_value(key)
        return self.values[key]

    def _make_initial_value(self, key: ValueKey) -> TensorVariable:
        if isinstance(key, tuple) and key[1] == self.level:
            return self.get_value(key[0])
        if self.parent is not None:
            if isinstance(key, tuple) and key[1] == BEFORE_TILES:
                key = key[0]
            outer = self.parent.get_value(key)
            return self.captured.setdefault(outer, outer.type())
        assert isinstance(key, Buffer)
        if isinstance(key.source, int):
            return self.inputs.setdefault(key.source, key.make_variable())
        if key.source is not None:
            return pt.constant(key.source)
        return pt.zeros([*map(self.emit_integer, key.shape)], key.dtype)

    def store_buffer(self, buffer: Buffer, value: TensorVariable) -> None:
        # Keep the value on entry, which a later statement may load.
        self.get_value((buffer, self.level))
        self.values[buffer] = value

    def emit_integer(self, size: Size) -> TensorVariable:
        """Return the int64 scalar for `size`, an expression in parameters and loop counters."""
        if isinstance(size, int):
            return pt.constant(np.int64(size))
        if size not in self._integers:
            terms = [
                self.get_value(atom) if k == 1 else np.int64(k) * self.get_value(atom)
                for atom, k in size.terms.items()
            ]
            terms += [self.emit_integer(size.constant)] * bool(size.constant)
            self._integers[size] = reduce(pt.add, terms)
        return self._integers[size]

    def emit_range(
        self, bounds: AxisBounds, context: LoopContext, offset: Size = 0, step: int = 1
    ) -> tuple[TensorVariable, TensorVariable]:
        """Return the start and stop of ``offset + step * k``, for each `k` within `bounds`."""
        starts = [offset + combine_linear([(step, low)]) for low in bounds.lows]
        stops = [offset + combine_linear([(step, high)]) + 1 for high in bounds.highs]
        start = reduce(pt.maximum, map(self.emit_integer, starts))
        stop = reduce(pt.minimum, map(self.emit_integer, stops))
        # A negative stop would count from the end.
        lengths = (b - a for a in starts for b in stops)
        if not IntegerProver(context.domain).is_nonnegative(*lengths):
            stop = pt.maximum(start, stop)
        return start, stop
