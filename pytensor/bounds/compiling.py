"""Code generation for expressions that are evaluated on every call of a function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytensor.bounds.evaluation import INT_OPERATORS
from pytensor.bounds.expr import Atom, Call, Expr, Size, Symbol, walk_atoms


# These operators are inlined, since a Python call would cost more than the operation.
_INLINE_TEMPLATES = {
    "min": "a if (a := {}) < (b := {}) else b",
    "max": "a if (a := {}) > (b := {}) else b",
    "wrap": "({0} - {1}) % (1 << {2}) + {1}",
    "less": "{} < {}",
    "equal": "{} == {}",
    "select": "{1} if {0} else {2}",
}


def compile_guarded_function(
    guards: Mapping[Expr, tuple[int, int]], results: Sequence[Size]
) -> Callable[[Any], tuple[int, ...] | None]:
    """Return a function that computes `results`, or returns None if a guard fails.

    `guards` maps an expression to its inclusive ``(low, high)`` bounds. The function passes its
    argument to each `Symbol.read`.
    """
    namespace: dict[str, Any] = dict(INT_OPERATORS)
    names: dict[Atom, str] = {}
    lines: list[str] = []

    def format_linear(value: Size) -> str:
        if isinstance(value, int):
            return str(value)
        terms = [
            names[atom] if coefficient == 1 else f"{coefficient} * {names[atom]}"
            for atom, coefficient in value.terms.items()
        ]
        return " + ".join([*terms, str(value.constant)] if value.constant else terms)

    def emit_expr(value: Size) -> str:
        """Append an assignment to `lines` for each new atom, and return the code of `value`."""
        for atom in walk_atoms(value, known=names):
            name = names[atom] = f"v{len(names)}"
            if isinstance(atom, Call):
                args = list(map(format_linear, atom.args))
                code = f"{atom.operator}({', '.join(args)})"
                code = _INLINE_TEMPLATES.get(atom.operator, code).format(*args)
            else:
                assert isinstance(atom, Symbol)
                namespace[f"read_{name}"], code = atom.read, f"read_{name}(values)"
            lines.append(f"{name} = {code}")
        return format_linear(value)

    for value, (low, high) in guards.items():
        lines.append(f"if not {low} <= {emit_expr(value)} <= {high}: return None")
    lines.append(
        f"return ({''.join(f'0 + {emit_expr(result)}, ' for result in results)})"
    )
    exec("def guarded(values):\n    " + "\n    ".join(lines), namespace)
    return namespace["guarded"]
