"""Dataflow queries on the equations of a jaxpr."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params


type JaxprAtom = Var | Literal
type Equations = Sequence[JaxprEqn]


def filter_variables(atoms: Iterable[JaxprAtom]) -> set[Var]:
    """Return `atoms` without the literals."""
    return {atom for atom in atoms if isinstance(atom, Var)}


def get_atom_shape(atom: JaxprAtom) -> tuple[int, ...]:
    return tuple(atom.aval.shape)  # type: ignore[attr-defined]


def count_atom_elements(atom: JaxprAtom) -> int:
    return prod(get_atom_shape(atom))


def find_largest_result_size(equations: Equations) -> int:
    """Return the size of the largest output of `equations`, ignoring in-place updates."""
    sizes = (
        count_atom_elements(variable)
        for equation in equations
        if not equation.primitive.name.startswith(("dynamic_update", "scatter"))
        for variable in equation.outvars
    )
    return max(sizes, default=0)


def find_required_equations(
    equations: Equations, outputs: Iterable[JaxprAtom]
) -> Equations:
    """Return the `equations` that have effects or contribute to `outputs`, in order."""
    live, required = filter_variables(outputs), []
    for equation in reversed(equations):
        if equation.effects or not live.isdisjoint(equation.outvars):
            live |= filter_variables(equation.invars)
            required.append(equation)
    return required[::-1]


def find_live_equations(jaxpr: Jaxpr) -> Equations:
    """Return the equations of `jaxpr` without dead code. Inner jaxprs are not pruned."""
    return find_required_equations(jaxpr.eqns, jaxpr.outvars)


def walk_equations(equations: Equations) -> Iterator[JaxprEqn]:
    """Yield `equations`, and recursively those of their loops and branches."""
    for equation in equations:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from walk_equations(inner.eqns)


def has_callback(jaxpr: Jaxpr) -> bool:
    return any("callback" in equation.params for equation in walk_equations(jaxpr.eqns))


def find_dependents(equations: Equations, inputs: Iterable[Var]) -> set[Var]:
    """Return `inputs` and every variable that `equations` compute from them."""
    dependents = set(inputs)
    for equation in equations:
        if not dependents.isdisjoint(filter_variables(equation.invars)):
            dependents.update(equation.outvars)
    return dependents


def find_shared_products(
    equations: Equations, inputs: Iterable[Var], min_size: int
) -> list[tuple[JaxprEqn, int]]:
    """Return the products in which only one operand depends on `inputs`, with the other's size.

    The other must be a matrix of at least `min_size` elements. A batch of such products is
    one matrix product.
    """
    varying, products = find_dependents(equations, inputs), []
    for equation in equations:
        if equation.primitive.name == "dot_general":
            invariants = filter_variables(equation.invars) - varying
            if len(invariants) == 1:
                shape = get_atom_shape(invariants.pop())
                if prod(shape) >= min_size and prod(shape) > max(shape, default=1):
                    products.append((equation, prod(shape)))
    return products


def estimate_iteration_size(equations: Equations, inputs: Iterable[Var]) -> float:
    """Return the size of the largest array that depends on `inputs`.

    Return infinity if a while loop or the predicate of a conditional depends on them.
    """
    varying, largest = find_dependents(equations, inputs), 1
    for equation in equations:
        if not varying.isdisjoint(equation.outvars):
            name = equation.primitive.name
            has_varying_index = filter_variables(equation.invars[:1]) & varying
            if name == "while" or (name == "cond" and has_varying_index):
                return float("inf")
            results = (v for inner in walk_equations([equation]) for v in inner.outvars)
            largest = max([largest, *map(count_atom_elements, results)])
    return largest
