"""The back end of `IntegerProver` that refutes conditions by interval propagation."""

import operator
from collections.abc import Sequence
from functools import reduce

from pytensor.bounds.expr import Atom, Call, Size, compute_termwise_range, walk_atoms
from pytensor.bounds.interval import Interval


MAX_ROUNDS = 16
#: An integer substitute for infinity.
UNBOUNDED = 1 << 1024


class _Contradiction(Exception):
    pass


def is_contradictory(conditions: Sequence[Size]) -> bool:
    """Return whether `conditions` cannot all be true. False proves nothing.

    It is assumed that no signed integer of 32 bits or more overflows.
    """
    propagator = _Propagator(conditions)
    try:
        for _ in range(MAX_ROUNDS):
            previous_ranges = dict(propagator.atom_ranges)
            for call in propagator.calls:
                propagator.narrow_atom(call, propagator.propagate_forward(call))
            for condition in conditions:
                propagator.narrow_expr(condition, 1, UNBOUNDED)
            for call in reversed(propagator.calls):
                propagator.propagate_backward(call)
            if propagator.atom_ranges == previous_ranges:
                break
    except _Contradiction:
        return True
    return False


class _Propagator:
    """The range of each atom of `conditions`. An empty one raises `_Contradiction`."""

    def __init__(self, conditions: Sequence[Size]):
        self.atom_ranges = {atom: atom.range for atom in walk_atoms(*conditions)}
        self.calls = [atom for atom in self.atom_ranges if isinstance(atom, Call)]

    def get_range(self, value: Size) -> Interval:
        return compute_termwise_range(value, self.atom_ranges)

    def narrow_atom(self, atom: Atom, interval: Interval) -> None:
        self.atom_ranges[atom] &= interval
        if self.atom_ranges[atom].size < 1:
            raise _Contradiction

    def narrow_expr(self, value: Size, low: int, high: int) -> None:
        """Narrow the ranges of the atoms of `value`, given ``low <= value <= high``."""
        total = self.get_range(value)
        if total.high < low or total.low > high:
            raise _Contradiction
        if isinstance(value, int):
            return
        for atom, coefficient in value.terms.items():
            term = self.atom_ranges[atom] * Interval(coefficient, coefficient)
            a, b = low - (total.high - term.high), high - (total.low - term.low)
            a, b = (a, b) if coefficient > 0 else (b, a)
            self.narrow_atom(atom, Interval(-(-a // coefficient), b // coefficient))

    def propagate_forward(self, call: Call) -> Interval:
        """Return the range of `call` that the ranges of its arguments imply."""
        ranges = [self.get_range(arg) for arg in call.args]
        match call.operator, ranges:
            case "min", [a, b]:
                return a.minimum(b)
            case "max", [a, b]:
                return a.maximum(b)
            case "less", [a, b]:
                return Interval(int(a.high < b.low), int(a.low < b.high))
            case "equal", [a, b]:
                return Interval(int(a == b and a.size == 1), int((a & b).size > 0))
            case "select", [condition, a, b]:
                return a if 0 not in condition else b if condition.size == 1 else a | b
            case "floor_divide", [a, b]:
                return a // b
            case "product", _:
                return reduce(operator.mul, ranges)
        return ranges[0] if _is_identity(call) else call.range

    def propagate_backward(self, call: Call) -> None:
        """Narrow the ranges of the arguments of `call`, given its own range."""
        result = self.atom_ranges[call]
        match call.operator, call.args:
            case ("min" | "max", (a, b)):
                is_minimum = call.operator == "min"
                for arg, other in ((a, self.get_range(b)), (b, self.get_range(a))):
                    is_selected = other.low > result.high or other.high < result.low
                    self.narrow_expr(
                        arg,
                        result.low if is_selected or is_minimum else -UNBOUNDED,
                        result.high if is_selected or not is_minimum else UNBOUNDED,
                    )
            case ("less", (a, b)) if result.size == 1:
                self.narrow_expr(
                    a - b, *((-UNBOUNDED, -1) if result.low else (0, UNBOUNDED))
                )
            case ("equal", (a, b)) if result.low:
                self.narrow_expr(a - b, 0, 0)
            case ("select", (condition, a, b)):
                condition_range = self.get_range(condition)
                if 0 not in condition_range or condition_range.size == 1:
                    self.narrow_expr(
                        b if 0 in condition_range else a, result.low, result.high
                    )
            case ("floor_divide", (a, int(b))) if b > 0:
                self.narrow_expr(a, result.low * b, result.high * b + b - 1)
            case ("product", factors) if 0 not in result:
                magnitude = max(-result.low, result.high)
                for factor in factors:
                    self.narrow_expr(factor, -magnitude, magnitude)
            case (_, (inner, *_)) if _is_identity(call):
                self.narrow_expr(inner, result.low, result.high)


def _is_identity(call: Call) -> bool:
    """Return whether `call` equals its first argument, if wide integers do not overflow."""
    match call:
        case Call(operator="wrap", args=(_, int(low), int(bits))):
            return low < 0 and bits >= 32
    return call.operator == "sum"
