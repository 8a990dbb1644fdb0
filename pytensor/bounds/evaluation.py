"""Evaluation of an expression on integers or arrays, given the values of its symbols."""

import operator
from collections.abc import Callable, Mapping, MutableMapping
from functools import cache, reduce
from math import prod
from types import ModuleType
from typing import Any

import numpy as np

from pytensor.bounds.expr import Atom, Call, Expr, Size, Symbol, walk_atoms


#: `evaluate_expr` applies its `barrier` to the calls whose height is a multiple of this.
BARRIER_INTERVAL = 32

#: An integer, an array of integers or a table, as the `Operators` in use represent it.
type Operand = Any
type Operators = Mapping[str, Callable[..., Operand]]


def _wrap_integer(value: int, low: int, bits: int) -> int:
    return (value - low) % (1 << bits) + low


def _lookup_clipped(table: np.ndarray, index: int) -> int:
    return int(table[min(max(index, 0), len(table) - 1)]) if len(table) else 0


# Every operator is total, so an unused subexpression cannot raise.
INT_OPERATORS: Operators = {
    "min": min,
    "max": max,
    "less": operator.lt,
    "equal": operator.eq,
    "select": lambda condition, a, b: a if condition else b,
    "product": lambda *factors: prod(factors),
    "floor_divide": lambda a, b: a // b if b else 0,
    "modulo": lambda a, b: a % b if b else 0,
    "sum": int,
    "wrap": _wrap_integer,
    "lookup": _lookup_clipped,
    "coefficient": int,
    "constant": int,
}


@cache
def get_array_operators(xp: ModuleType, dtype: np.dtype) -> Operators:
    """Return the operators for arrays of `dtype` in the NumPy-like module `xp`.

    Intermediate sums and products may overflow. They are correct modulo the bit width, hence
    exact whenever the result fits in `dtype`.
    """
    info = np.iinfo(dtype)

    def make_total(divide: Callable[..., Operand]) -> Callable[..., Operand]:
        def divide_or_zero(a: Operand, b: Operand) -> Operand:
            if np.isscalar(b):
                return divide(a, b) if b else a * 0
            return xp.where(b == 0, 0, divide(a, xp.where(b == 0, 1, b)))

        return divide_or_zero

    def wrap_array(value: Operand, low: int, bits: int) -> Operand:
        if bits >= info.bits:
            return value
        return value.astype(f"{'int' if low else 'uint'}{bits}").astype(dtype)

    return {
        "min": xp.minimum,
        "max": xp.maximum,
        "less": lambda a, b: (a < b).astype(dtype),
        "equal": lambda a, b: (a == b).astype(dtype),
        "select": lambda condition, a, b: xp.where(condition != 0, a, b),
        "product": lambda *factors: reduce(operator.mul, factors),
        "floor_divide": make_total(xp.floor_divide),
        "modulo": make_total(xp.mod),
        "sum": lambda value: value,
        "wrap": wrap_array,
        "lookup": lambda table, index: xp.take(table, index, mode="clip").astype(dtype),
        "coefficient": lambda value: dtype.type(
            _wrap_integer(value, info.min, info.bits)
        ),
        "constant": lambda value: dtype.type(min(max(value, info.min), info.max)),
    }


def evaluate_expr(
    value: Size,
    read: Callable[[Symbol], Operand],
    operators: Operators = INT_OPERATORS,
    memo: MutableMapping[Expr | Atom, Operand] | None = None,
    barrier: Callable[[Operand], Operand] | None = None,
) -> Operand:
    """Compute `value`, where ``read(symbol)`` returns the value of a symbol.

    Parameters
    ----------
    operators
        The implementation of each operator.
    memo
        The results of earlier evaluations. New results are added to it.
    barrier
        Applied to each long sum, and to every `BARRIER_INTERVAL`-th result of a chain of calls.
    """
    results = {} if memo is None else memo

    def evaluate_linear(expr: Size) -> Operand:
        if isinstance(expr, int):
            return operators["constant"](expr)
        if expr not in results:
            convert = operators["coefficient"]
            terms = [
                results[atom]
                if coefficient == 1
                else results[atom] * convert(coefficient)
                for atom, coefficient in expr.terms.items()
            ]
            if expr.constant:
                terms.append(convert(expr.constant))
            results[expr] = reduce(operator.add, terms)
        return results[expr]

    for atom in walk_atoms(value, known=results):
        if isinstance(atom, Call):
            results[atom] = operators[atom.operator](*map(evaluate_linear, atom.args))
            if barrier and (
                atom.operator == "sum" or not atom.height % BARRIER_INTERVAL
            ):
                results[atom] = barrier(results[atom])
        else:
            assert isinstance(atom, Symbol)
            results[atom] = read(atom)
    return evaluate_linear(value)
