"""Affine expressions over opaque atoms, which are symbols and non-linear calls."""

import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from pytensor.bounds.interval import Interval


# A longer sum becomes one atom, so that no operation's cost grows with the graph's size.
MAX_TERMS = 24
# Subexpressions are shared, so the full text of an expression can be exponentially long.
MAX_PRINT_DEPTH = 4
MAX_TEXT_LENGTH = 200
MAX_LABEL_LENGTH = 80


class Atom:
    """A term that affine arithmetic treats as opaque.

    Attributes
    ----------
    range
        An interval that contains all of its values.
    height
        The length of the longest chain of calls down to a symbol.
    depth
        The maximum scope depth of its symbols.
    is_host_computable
        Whether each of its symbols is a constant table or has a `read` function.
    counters
        Its symbols that are counters, or None if another symbol is not a constant table.
    sort_key
        See `get_sort_key`.
    """

    range: Interval
    height: int
    depth: int
    is_host_computable: bool
    counters: frozenset["Symbol"] | None
    sort_key: tuple[int, int, int]

    def as_expr(self) -> "Size":
        return self.range.low if self.range.size == 1 else Expr({self: 1}, 0)


class Symbol(Atom):
    """An unknown integer, or a table of integers, with values in `range`.

    Parameters
    ----------
    depth
        The nesting depth of the scope that computes it.
    read
        Computes its value on the host from a call's arguments, if that is possible.
    is_counter
        Whether it takes every value of `range`, so that enumeration is exact.
    table
        The elements, if it is a constant table.
    """

    _serials = count()

    def __init__(
        self,
        name: str,
        range: Interval,
        depth: int = 0,
        read: Callable[[Any], Any] | None = None,
        *,
        is_counter: bool = False,
        table: np.ndarray | None = None,
    ):
        self.name, self.range, self.depth, self.height = name, range, depth, 0
        self.read = read if table is None else lambda _: table
        self.is_host_computable = self.read is not None
        self.is_counter, self.table = is_counter, table
        self.serial = next(self._serials)
        # A table may come from an earlier trace, so its serial must not affect the order.
        serial = self.serial if table is None else -1
        self.sort_key = serial, serial, zlib.crc32(name.encode())
        is_unknown = table is None and not is_counter
        self.counters = None if is_unknown else frozenset([self] * is_counter)

    def __hash__(self) -> int:
        return self.serial

    def __repr__(self) -> str:
        return self.name


class Call(Atom):
    """A non-linear operator applied to expressions. Build these through `algebra`."""

    # Equal calls are one object, so that comparing deep expressions is cheap.
    interned: WeakValueDictionary[tuple[str, tuple["Size", ...]], "Call"]
    interned = WeakValueDictionary()

    def __init__(self, operator: str, args: tuple["Size", ...], range: Interval):
        self.operator, self.args, self.range = operator, args, range
        #: The text to print instead of its definition, if that is more readable.
        self.label: str | None = None
        atoms = get_term_atoms(*args)
        self.height = 1 + max(atom.height for atom in atoms)
        self.depth = max(atom.depth for atom in atoms)
        self.is_host_computable = all(atom.is_host_computable for atom in atoms)
        self.counters = get_counters(*args)
        newest, oldest, arg_hashes = zip(*map(get_sort_key, args), strict=True)
        structure_hash = hash((zlib.crc32(operator.encode()), arg_hashes))
        self.sort_key = (
            max(newest),
            min((n for n in oldest if n >= 0), default=-1),
            structure_hash,
        )
        self._hash = hash((operator, args))
        self.interned[operator, args] = self

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return str(self.as_expr())


class Expr:
    """``constant + sum(coefficient * atom)``, with at least one term."""

    # Keeps NumPy from treating an expression as an array operand.
    __array_ufunc__ = None

    def __init__(self, terms: dict[Atom, int], constant: int):
        self.terms = terms
        self.constant = constant
        self.range: Interval | None = None  # Cached by `compute_range`.
        self._hash = hash((frozenset(terms.items()), constant))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        """Return whether both are structurally equal. `algebra.equal` compares values."""
        return self is other or (
            isinstance(other, Expr)
            and self._hash == other._hash
            and (self.constant, self.terms) == (other.constant, other.terms)
        )

    def __bool__(self) -> bool:
        raise TypeError(f"The value of {self} is not known yet")

    def __add__(self, other: "Size") -> "Size":
        return combine_linear([(1, self), (1, other)])

    __radd__ = __add__

    def __sub__(self, other: "Size") -> "Size":
        return combine_linear([(1, self), (-1, other)])

    def __rsub__(self, other: int) -> "Size":
        return combine_linear([(1, other), (-1, self)])

    def __neg__(self) -> "Size":
        return combine_linear([(-1, self)])

    def __repr__(self) -> str:
        text = ""
        for token in _format_tokens(self, MAX_PRINT_DEPTH):
            text += token
            if len(text) > MAX_TEXT_LENGTH:
                return text + "..."
        return text


type Size = int | Expr


def combine_linear(scaled_values: Iterable[tuple[int, Size]]) -> Size:
    """Return the sum of ``scale * value`` over the pairs in `scaled_values`."""
    terms: dict[Atom, int] = {}
    constant = 0
    for scale, value in scaled_values:
        if isinstance(value, Expr):
            constant += scale * value.constant
            for atom, coefficient in value.terms.items():
                terms[atom] = terms.get(atom, 0) + scale * coefficient
        else:
            constant += scale * value
    terms = {atom: coefficient for atom, coefficient in terms.items() if coefficient}
    if len(terms) <= MAX_TERMS:
        return Expr(terms, constant) if terms else constant
    long_sum = Expr(terms, 0)
    call = Call.interned.get(("sum", (long_sum,))) or Call(
        "sum", (long_sum,), compute_termwise_range(long_sum)
    )
    return Expr({call: 1}, constant)


def get_sort_key(value: Size) -> tuple[int, int, int]:
    """Return a key that orders the arguments of a commutative operator.

    The key holds the serials of the newest and the oldest symbol of `value`, and a structural
    hash. The order, and hence the lowered program, therefore depends only on the order in which
    that program's symbols were created, and not on how many symbols preceded them.
    """
    if isinstance(value, int):
        return -1, -1, value
    keys = sorted(
        (atom.sort_key, coefficient) for atom, coefficient in value.terms.items()
    )
    structure_hash = hash(
        (*((key[2], coefficient) for key, coefficient in keys), value.constant)
    )
    return keys[-1][0][0], keys[0][0][1], structure_hash


def compute_termwise_range(
    value: Size, atom_ranges: Mapping[Atom, Interval] | None = None
) -> Interval:
    """Return the range of `value` if its terms were independent.

    `atom_ranges`, if given, overrides the range of every atom.
    """
    if isinstance(value, int):
        return Interval(value, value)
    low = high = value.constant
    for atom, coefficient in value.terms.items():
        interval = atom.range if atom_ranges is None else atom_ranges[atom]
        a, b = coefficient * interval.low, coefficient * interval.high
        low, high = (low + a, high + b) if coefficient > 0 else (low + b, high + a)
    return Interval(low, high)


def get_term_atoms(*values: Size) -> list[Atom]:
    """Return the atoms of the top-level terms of `values`, with repetitions."""
    return [atom for value in values if isinstance(value, Expr) for atom in value.terms]


def walk_atoms(*values: Size, known: Container[Any] = ()) -> Iterator[Atom]:
    """Yield the atoms of `values` in postorder, without entering those in `known`."""
    seen: set[Atom] = set()
    stack = [(atom, False) for atom in reversed(get_term_atoms(*values))]
    while stack:
        atom, is_expanded = stack.pop()
        if is_expanded:
            yield atom
        elif atom not in seen and atom not in known:
            seen.add(atom)
            stack.append((atom, True))
            if isinstance(atom, Call):
                stack += [
                    (inner, False) for inner in reversed(get_term_atoms(*atom.args))
                ]


def get_symbols(*values: Size) -> frozenset[Symbol]:
    """Return the symbols on which `values` depend."""
    return frozenset(atom for atom in walk_atoms(*values) if isinstance(atom, Symbol))


def get_counters(*values: Size) -> frozenset[Symbol] | None:
    """Return the counters of `values`, or None if they depend on another unknown."""
    counters: frozenset[Symbol] = frozenset()
    for atom in get_term_atoms(*values):
        if atom.counters is None:
            return None
        counters |= atom.counters
    return counters


def get_scope_depth(*values: Size) -> int:
    """Return the depth of the innermost scope on whose symbols `values` depend."""
    return max((atom.depth for atom in get_term_atoms(*values)), default=0)


def is_host_computable(*values: Size) -> bool:
    """Return whether the host can compute `values` from the arguments of a call."""
    return all(atom.is_host_computable for atom in get_term_atoms(*values))


def set_label(value: Size, label: str) -> Size:
    """Make `value` print as `label`, if it is a single unlabeled call. Return `value`."""
    if isinstance(value, Expr) and not value.constant:
        match list(value.terms.items()):
            case [(Call(label=None) as call, 1)]:
                call.label = label[:MAX_LABEL_LENGTH] + "..." * (
                    len(label) > MAX_LABEL_LENGTH
                )
    return value


def _format_tokens(value: Size, depth: int) -> Iterator[str]:
    """Yield the text of `value` lazily, with calls expanded to `depth` levels."""
    if isinstance(value, int):
        yield str(value)
        return
    for k, (atom, coefficient) in enumerate(value.terms.items()):
        sign = (" - " if k else "-") if coefficient < 0 else " + " * bool(k)
        yield sign if abs(coefficient) == 1 else f"{sign}{abs(coefficient)}*"
        yield from _format_atom_tokens(atom, depth)
    if value.constant:
        yield f" {'-' if value.constant < 0 else '+'} {abs(value.constant)}"


def _format_atom_tokens(atom: Atom, depth: int) -> Iterator[str]:
    if not isinstance(atom, Call):
        yield str(atom)
    elif atom.label is not None and depth > MAX_PRINT_DEPTH - 2:
        yield atom.label
    elif depth == 0:
        yield "..."
    else:
        args = atom.args
        delimiters = [f"{atom.operator}(", *[", "] * (len(args) - 1), ")"]
        if atom.operator == "lookup":
            delimiters = ["", "[", "]"]
        elif atom.operator in ("wrap", "sum"):
            args, delimiters = args[:1], ["(", ")"]
        for delimiter, arg in zip(delimiters, args, strict=False):
            yield delimiter
            yield from _format_tokens(arg, depth - 1)
        yield delimiters[-1]
