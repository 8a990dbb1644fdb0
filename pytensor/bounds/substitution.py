"""The range of an expression when some of its symbols are known to lie in narrower ranges."""

from collections.abc import Callable, Mapping

from pytensor.bounds import algebra
from pytensor.bounds.expr import (
    Atom,
    Call,
    Size,
    Symbol,
    combine_linear,
    walk_atoms,
)
from pytensor.bounds.interval import Interval
from pytensor.bounds.ranges import compute_range


_CONSTRUCTORS: dict[str, Callable[..., Size]] = {
    "min": algebra.minimum,
    "max": algebra.maximum,
    "less": algebra.less,
    "equal": algebra.equal,
    "select": algebra.select,
    "floor_divide": algebra.floor_divide,
    "modulo": algebra.modulo,
    "product": lambda *factors: algebra.product(factors),
    "sum": lambda value: value,
    "wrap": lambda value, low, bits: algebra.wrap(
        value, f"{'u' * (low == 0)}int{bits}"
    ),
}


def compute_range_given(value: Size, ranges: Mapping[Symbol, Interval]) -> Interval:
    """Return the range of `value`, given that each symbol in `ranges` lies in that interval."""
    replacements: dict[Atom, Size] = {
        symbol: Symbol(symbol.name, interval).as_expr()
        for symbol, interval in ranges.items()
    }

    def substitute_atoms(size: Size) -> Size:
        if isinstance(size, int):
            return size
        terms = ((k, replacements.get(x, x.as_expr())) for x, k in size.terms.items())
        return combine_linear(terms) + size.constant

    for atom in walk_atoms(value):
        if isinstance(atom, Call) and atom.operator in _CONSTRUCTORS:
            args = tuple(map(substitute_atoms, atom.args))
            if args != atom.args:
                replacements[atom] = _CONSTRUCTORS[atom.operator](*args)
    return compute_range(substitute_atoms(value))
