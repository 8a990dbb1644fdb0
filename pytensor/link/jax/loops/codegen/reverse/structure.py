"""Queries on the control flow of a loop's jaxpr, and on the arrays that it accesses."""

from collections.abc import Iterable, Iterator, Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from pytensor.link.jax.cost_model import reverse as thresholds
from pytensor.link.jax.jaxpr_passes import dataflow
from pytensor.link.jax.jaxpr_passes.dataflow import JaxprAtom, count_atom_elements


#: The name of the function in the `custom_jvp_call` that holds a loop.
LOOP_FUNCTION_NAME = "reversible_loop"

_CONTROL_FLOW = frozenset({"scan", "cond", "jit", "loop_kernel"})
_READS = frozenset({"slice", "dynamic_slice", "gather"})
_WRITES = frozenset({"dynamic_update_slice", "scatter", "scatter-add"})


def get_bodies(equation: JaxprEqn) -> list[Jaxpr]:
    """Return the jaxprs of a scan, conditional or call. They take its last operands."""
    name, bodies = equation.primitive.name, list(jaxprs_in_params(equation.params))
    if name == "custom_jvp_call":
        return bodies if bodies[0].debug_info.func_name == LOOP_FUNCTION_NAME else []
    return bodies if name in _CONTROL_FLOW or is_checkpoint(equation) else []


def is_checkpoint(equation: JaxprEqn) -> bool:
    return "prevent_cse" in equation.params


def get_operands(equation: JaxprEqn, body: Jaxpr) -> Sequence[JaxprAtom]:
    return equation.invars[len(equation.invars) - len(body.invars) :]


def count_scan_operands(scan: JaxprEqn) -> tuple[int, int]:
    """Return the numbers of constants and of carries, which keep their rank in the body."""

    def count_unstacked(outer: Sequence[JaxprAtom], inner: Sequence[JaxprAtom]) -> int:
        get_rank = lambda atom: len(dataflow.get_atom_shape(atom))
        return sum(
            get_rank(a) == get_rank(b) for a, b in zip(outer, inner, strict=True)
        )

    body = scan.params["jaxpr"]
    carry_count = count_unstacked(scan.outvars, body.outvars)
    return count_unstacked(scan.invars, body.invars) - carry_count, carry_count


def get_carries(scan: JaxprEqn) -> list[Var]:
    constant_count, carry_count = count_scan_operands(scan)
    return list(scan.params["jaxpr"].invars[constant_count:][:carry_count])


def map_to_inputs(equation: JaxprEqn, body: Jaxpr, variables: set[Var]) -> set[Var]:
    """Return the inputs of `body` to which `equation` passes one of `variables`."""
    pairs = zip(get_operands(equation, body), body.invars, strict=True)
    return {inner for x, inner in pairs if isinstance(x, Var) and x in variables}


def count_bytes(atoms: Iterable[JaxprAtom]) -> int:
    return sum(count_atom_elements(x) * x.aval.dtype.itemsize for x in atoms)  # type: ignore[attr-defined]


def is_large(atom: JaxprAtom) -> bool:
    size = count_atom_elements(atom)
    return isinstance(atom, Var) and size >= thresholds.MIN_THREADED_SIZE


def is_partial_read(equation: JaxprEqn) -> bool:
    """Return whether `equation` reads so little of a large array as to be transposed in place."""
    name = equation.primitive.name
    if name not in _READS or not is_large(equation.invars[0]):
        return False
    ratio = thresholds.MIN_STATIC_SLICE_RATIO if name == "slice" else 1
    size = count_atom_elements(equation.outvars[0])
    return 0 < ratio * size <= count_atom_elements(equation.invars[0])


def is_partial_write(equation: JaxprEqn) -> bool:
    return equation.primitive.name in _WRITES and is_large(equation.invars[0])


def is_reshape(equation: JaxprEqn) -> bool:
    """Return whether `equation` changes only the shape of a large array."""
    return (
        equation.primitive.name in ("reshape", "squeeze", "broadcast_in_dim")
        and is_large(source := equation.invars[0])
        and count_atom_elements(source) == count_atom_elements(equation.outvars[0])
        and not (equation.primitive.name == "reshape" and equation.params["dimensions"])
    )


def find_read_inputs(equation: JaxprEqn) -> list[int]:
    """Return the indices of the inputs of the bodies of `equation` that have partial reads.

    Of a scan, only the constants are considered.
    """
    indices: set[int] = set()
    for body in get_bodies(equation):
        read: set[Var] = set()
        for inner in reversed(body.eqns):
            if is_partial_read(inner) or (
                is_reshape(inner) and inner.outvars[0] in read
            ):
                read.add(inner.invars[0])  # type: ignore[arg-type]
            elif nested := get_bodies(inner):
                operands = get_operands(inner, nested[0])
                read |= dataflow.filter_variables(
                    operands[k] for k in find_read_inputs(inner)
                )
        indices |= {k for k, variable in enumerate(body.invars) if variable in read}
    if equation.primitive.name == "scan":
        indices &= set(range(count_scan_operands(equation)[0]))
    return sorted(indices)


def walk_control_flow(equations: dataflow.Equations) -> Iterator[JaxprEqn]:
    """Yield `equations`, and recursively those of their `get_bodies`."""
    for equation in equations:
        yield equation
        for body in get_bodies(equation):
            yield from walk_control_flow(body.eqns)


def has_partial_write(equation: JaxprEqn) -> bool:
    return any(map(is_partial_write, walk_control_flow([equation])))


def inline_checkpoint(jaxpr: Jaxpr) -> Jaxpr:
    """Return `jaxpr` with the equations of its first checkpoint, if any, in place of that."""
    index = next((k for k, e in enumerate(jaxpr.eqns) if is_checkpoint(e)), None)
    if index is None:
        return jaxpr
    call = jaxpr.eqns[index]
    [body] = get_bodies(call)
    renaming: dict[Var, JaxprAtom] = dict(zip(body.invars, call.invars, strict=True))

    def rename_atoms(atoms: Sequence[JaxprAtom]) -> list[JaxprAtom]:
        return [renaming.get(x, x) if isinstance(x, Var) else x for x in atoms]

    renaming |= zip(call.outvars, rename_atoms(body.outvars), strict=True)
    equations = *jaxpr.eqns[:index], *body.eqns, *jaxpr.eqns[index + 1 :]
    renamed = [e.replace(invars=rename_atoms(e.invars)) for e in equations]
    return jaxpr.replace(eqns=renamed, outvars=rename_atoms(jaxpr.outvars))
