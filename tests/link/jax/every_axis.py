"""Make every axis of every input dynamic, from the first call on."""

from pytensor.link.jax.core.speculation import round_capacity
from pytensor.link.jax.runtime.shapes import InputPadding, ShapeHistory


class EveryAxis(ShapeHistory):
    """Replaces `ShapeHistory`. Axes of equal length share a symbol if `groups_equal_lengths`."""

    groups_equal_lengths = True

    def __init__(self, handlers):
        super().__init__(handlers)
        self._paddings = {}
        self._types = {k: x.variable.type for k, x in self._handlers.items()}

    def choose_padding(self, lengths):
        if len(lengths) != len(self._axes):
            return None
        keys = {
            axis: (n, self.groups_equal_lengths or axis)
            for axis, n in zip(self._axes, lengths)
            if axis not in self.exact_reasons
            and self._types[axis.input_index].shape[axis.axis] is None
        }
        order = list(dict.fromkeys(keys.values()))
        groups = {axis: order.index(key) for axis, key in keys.items()}
        padding = InputPadding(groups, tuple(round_capacity(n) for n, _ in order))
        key = padding.key, padding.capacities
        return self._paddings.setdefault(key, padding) if groups else None

    def disable_padding(self, reasons):
        for reason in reasons.values():
            # The exact program would hide this from the user, but run more slowly.
            assert not reason.startswith("with padding"), reason
        self.exact_reasons |= reasons


class EveryAxisUngrouped(EveryAxis):
    groups_equal_lengths = False


SHAPE_HISTORIES = {"equal": EveryAxis, "apart": EveryAxisUngrouped}
