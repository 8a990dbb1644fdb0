"""The statement IR: a loop nest as assignments to single array elements.

Indices are affine in three kinds of symbol: loop counters, *axes* (the index variables of an
array operation or a reduction), and parameters, which are integers from outside the nest.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np

from pytensor.bounds import Expr, Interval, Size, Symbol
from pytensor.bounds.expr import Atom, get_term_atoms
from pytensor.bounds.polyhedra import substitute_atoms
from pytensor.scalar.basic import ScalarOp
from pytensor.tensor import TensorType, TensorVariable


#: The bound on every counter and axis, under which index arithmetic cannot overflow.
MAX_EXTENT = 1 << 40
#: The `Load.level` of a buffer's value on entry to the innermost loop, a loop over tiles.
BEFORE_TILES = -1

#: A polyhedron: each expression is ``>= 0``.
type Constraints = tuple[Size, ...]
type Indices = tuple[Size, ...]
#: A 2d+1 schedule of the original order: statement numbers alternate with loop counters.
type Timestamp = tuple[Size, ...]
type Substitution = Mapping[Atom, Size]


class Unsupported(Exception):
    """The nest must run in its original order. The message tells the user why."""


def make_dimension(name: str) -> Symbol:
    """Return a new counter or axis."""
    return Symbol(name, Interval(-MAX_EXTENT, MAX_EXTENT))


def make_range_domain(dimension: Symbol, length: Size) -> Constraints:
    """Return the constraints ``0 <= dimension < length``."""
    return dimension.as_expr(), length - 1 - dimension.as_expr()


@dataclass(eq=False)
class Buffer:
    """An array that statements load from and store to.

    Attributes
    ----------
    source
        The initial value: the index of an input of the Scan, a constant, or None for zeros.
    name
        Used only for printing.
    """

    shape: Indices
    dtype: str
    source: int | np.ndarray | None = None
    name: str = "constant"

    def make_variable(self) -> TensorVariable:
        return TensorType(self.dtype, (None,) * len(self.shape))()


@dataclass(frozen=True, eq=False)
class Term:
    """A scalar expression in the free `symbols`."""

    dtype: str

    @property
    def operands(self) -> tuple["Term", ...]:
        if isinstance(self, Map):
            return self.arguments
        return (self.body,) if isinstance(self, Reduce) else ()

    @cached_property
    def symbols(self) -> frozenset[Atom]:
        match self:
            case Integer():
                return frozenset(get_term_atoms(self.value))
            case Load():
                return frozenset(get_term_atoms(*self.indices, *self.timestamp))
            case Reduce():
                symbols = frozenset(get_term_atoms(*self.domain)) | self.body.symbols
                return symbols - {self.axis}
        return frozenset().union(*(x.symbols for x in self.operands))


@dataclass(frozen=True, eq=False)
class Number(Term):
    """A constant that cannot occur in an index."""

    value: complex


@dataclass(frozen=True, eq=False)
class Integer(Term):
    """The value of an affine expression."""

    value: Size


@dataclass(frozen=True, eq=False)
class Load(Term):
    """The value of ``buffer[indices]`` at `timestamp`.

    Attributes
    ----------
    level
        If set by the scheduler, load the value that `buffer` had on entry to the body at
        this loop depth, instead of its current value.
    """

    buffer: Buffer
    indices: Indices
    timestamp: Timestamp
    level: int | None = None


@dataclass(frozen=True, eq=False)
class Map(Term):
    """``op(*arguments)``"""

    op: ScalarOp
    arguments: tuple[Term, ...]


@dataclass(frozen=True, eq=False)
class Reduce(Term):
    """The reduction by `op` of `body`, over each value of `axis` in `domain`.

    Attributes
    ----------
    is_dot
        Whether the original graph has a matrix product here.
    """

    op: ScalarOp
    axis: Symbol
    domain: Constraints
    body: Term
    is_dot: bool = False


@dataclass(frozen=True, eq=False)
class Statement:
    """``buffer[indices] = term`` for each point of `domain`, at `timestamp`.

    Attributes
    ----------
    op
        If given, it accumulates `term` into the old element, in any order.
    counters, axes
        The dimensions of `domain`. All points along `axes` are stored simultaneously.
    """

    buffer: Buffer
    indices: Indices
    term: Term
    op: ScalarOp | None
    counters: tuple[Symbol, ...]
    axes: tuple[Symbol, ...]
    domain: Constraints
    timestamp: Timestamp

    def substitute_symbols(self, values: Substitution, term: Term) -> "Statement":
        """Return a copy that stores `term`, with `values` in its indices and domain."""
        indices = substitute_all(self.indices, values)
        domain = substitute_all(self.domain, values)
        return replace(self, indices=indices, domain=domain, term=term)


#: The store of a statement, or a load.
type BufferAccess = Statement | Load


@dataclass
class Nest:
    """Statements in their original order, and the buffers that hold the Scan's outputs.

    Attributes
    ----------
    stores_reductions
        Whether a reduction that is invariant in an inner loop has its own statement.
    """

    parameters: list[Symbol]
    stores_reductions: bool = False
    statements: list[Statement] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)

    @cached_property
    def context(self) -> Constraints:
        """The ranges of `parameters`."""
        ranges = [(Expr({p: 1}, 0), p.range) for p in self.parameters]
        return tuple(c for x, r in ranges for c in (x - r.low, r.high - x))

    @property
    def depth(self) -> int:
        return max((len(s.counters) for s in self.statements), default=0)


def substitute_all(expressions: Indices, values: Substitution) -> Indices:
    return tuple(substitute_atoms(x, values) for x in expressions)


def rewrite_term(
    term: Term,
    values: Substitution,
    rewrite_load: Callable[[Load, Load], Load] = lambda old, new: new,
) -> Term:
    """Substitute `values` in `term`, and replace each load by ``rewrite_load(old, new)``."""

    @cache
    def rebuild_term(x: Term) -> Term:
        match x:
            case Integer():
                return replace(x, value=substitute_atoms(x.value, values))
            case Load():
                indices = substitute_all(x.indices, values)
                timestamp = substitute_all(x.timestamp, values)
                return rewrite_load(x, replace(x, indices=indices, timestamp=timestamp))
            case Map():
                return replace(x, arguments=tuple(map(rebuild_term, x.arguments)))
            case Reduce():
                domain = substitute_all(x.domain, values)
                return replace(x, domain=domain, body=rebuild_term(x.body))
        return x

    return rebuild_term(term)


def iter_subterms(term: Term) -> Iterator[tuple[Term, Constraints]]:
    """Yield each subterm of `term`, with the domain of the enclosing reductions it depends on."""
    stack: list[tuple[Term, tuple[Reduce, ...]]] = [(term, ())]
    visited = set()
    while stack:
        x, enclosing = stack.pop()
        live = set(x.symbols)
        relevant: tuple[Reduce, ...] = ()
        for reduction in reversed(enclosing):
            if reduction.axis in live:
                live.update(get_term_atoms(*reduction.domain))
                relevant = (reduction, *relevant)
        if (x, relevant) not in visited:
            visited.add((x, relevant))
            yield x, tuple(c for reduction in relevant for c in reduction.domain)
            inner = (*relevant, x) if isinstance(x, Reduce) else relevant
            stack += [(operand, inner) for operand in x.operands]


def iter_loads(term: Term) -> Iterator[tuple[Load, Constraints]]:
    return ((x, domain) for x, domain in iter_subterms(term) if isinstance(x, Load))


def iter_reductions(term: Term) -> Iterator[tuple[Reduce, Constraints]]:
    return ((x, domain) for x, domain in iter_subterms(term) if isinstance(x, Reduce))


def iter_accesses(statement: Statement) -> Iterator[tuple[BufferAccess, Constraints]]:
    """Yield the store and each load of `statement`, with its iteration domain."""
    yield statement, statement.domain
    for load, domain in iter_loads(statement.term):
        yield load, statement.domain + domain
