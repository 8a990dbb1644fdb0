"""Buffer donation that cannot lose a shared value.

XLA may fail long after it has consumed a donated buffer, which loses both the old value and
the new one. So only an *infallible* program receives donations: one that has no check, calls
nothing outside XLA, and needs little memory. Any other runs without donation, and the host
waits for it. To avoid copying a large array, the writes to it are then moved to a second
program, which is infallible::

    rows = f(table[i])                  compute:  rows = f(table[i])
    table = table.at[i].set(rows)   ->  commit:   table = table.at[i].set(rows)
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun
from jax.stages import Wrapped

from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.core.errors import make_memory_error
from pytensor.link.jax.cost_model import runtime as thresholds
from pytensor.link.jax.cost_model.costs import get_default_platform
from pytensor.link.jax.cost_model.loops import MIN_ORDERED_ARRAY_SIZE
from pytensor.link.jax.cost_model.runtime import MAX_INFALLIBLE_BYTES
from pytensor.link.jax.jaxpr_passes import dataflow
from pytensor.link.jax.jaxpr_passes.access_ordering import order_accesses
from pytensor.link.jax.lowering.host_callback.evaluations import get_evaluation_log


# XLA updates the first operand of these primitives in place, or forwards it.
_IN_PLACE = (
    *("dynamic_update_slice", "scatter", "scatter-add"),
    *("reshape", "copy", "optimization_barrier", "sharding_constraint"),
)
# XLA materializes the results of these and of control flow, and fuses most others.
_MATERIALIZED = "dot_general", "conv_general_dilated", "sort"
_CONTROL_FLOW = "scan", "while", "cond"
_CALLBACKS = "pure_callback", "io_callback", "debug_callback", "host_callback"
_EXTERNAL = *_CALLBACKS, "ffi_call"

type ArrayFunction = Callable[..., PyTree]
#: An override of `JITLinker.jit_compile`.
type Compiler = Callable[[ArrayFunction], ArrayFunction]


class Executable(NamedTuple):
    """The jitted parts of a program. Either may be None.

    Attributes
    ----------
    compute
        Takes the arguments, and mutates none. It returns the outputs and the status vector.
        If there is a `commit`, output ``committed[0]`` holds the intermediates for it.
    commit
        Takes the arguments, followed by any intermediates. It returns the outputs whose
        indices are in `committed`.
    donated
        The indices of the arguments that are donated to `commit`.
    run_counts
        The number of runs of `commit` so far, for each tuple of argument types.
    is_external
        Whether the program calls anything outside XLA.
    """

    compute: Any
    commit: Any = None
    committed: Sequence[int] = ()
    donated: Sequence[int] = ()
    run_counts: Counter[tuple[type, ...]] | None = None
    is_external: bool = False


def build_executable(
    jaxpr: Jaxpr,
    replay: ArrayFunction,
    shapes: list[PyTree],
    arguments: Sequence[PyTree],
    aliases: dict[int, int] | None,
    memory_limit: float,
) -> Executable:
    """Return the executable of `jaxpr`, which `replay` evaluates to results with `shapes`.

    Parameters
    ----------
    aliases
        Maps the index of each output that may reuse an argument's buffer to the index of
        that argument. None disables donation.
    memory_limit
        The bytes available on a device. A program that needs more raises `MemoryError`.
    """
    equations = list(dataflow.walk_equations(jaxpr.eqns))
    max_bytes, is_external = _estimate_max_bytes(equations), _is_external(equations)
    if aliases is not None and shapes[-1] is None and not is_external:
        donated = tuple(aliases.values())
        commit = _jit_with_donation(lambda *a: replay(*a)[:-1], donated)
        buffers = [arguments[k] for k in donated]
        if max_bytes <= MAX_INFALLIBLE_BYTES or (
            _estimate_min_bytes(equations, buffers) <= MAX_INFALLIBLE_BYTES
            and _measure_bytes(commit, arguments, max_bytes) <= MAX_INFALLIBLE_BYTES
        ):
            return Executable(None, commit, range(len(shapes) - 1), donated, Counter())

    executable = _split_commit(jaxpr, shapes, arguments, aliases or {})
    executable = executable or Executable(jax.jit(replay))
    if max_bytes > memory_limit:
        if (nbytes := _measure_bytes(executable.compute, arguments, 0)) > memory_limit:
            raise make_memory_error(nbytes, memory_limit)
    return executable._replace(is_external=is_external)


def build_custom_executable(
    compiler: Compiler, replay: ArrayFunction, shapes: list[PyTree], takes_call_id: bool
) -> Executable:
    """Compile `replay` with the user's `compiler`, which expects only the graph's outputs."""
    compute_outputs = compiler(lambda *a: tuple(replay(*a)[:-1]))
    if shapes[-1] is None:
        return Executable(lambda *a: [*compute_outputs(*a), None])
    compute_status = jax.jit(lambda *a: replay(*a)[-1])

    def run_programs(*arguments: PyTree) -> list[PyTree]:
        status = compute_status(*arguments)
        if not takes_call_id:
            return [*compute_outputs(*arguments), status]
        # The second program replays the host callbacks that the first has evaluated.
        status.block_until_ready()
        get_evaluation_log(arguments[-1]).rewind_records()
        return [*jax.block_until_ready(compute_outputs(*arguments)), status]

    return Executable(run_programs)


def _jit_with_donation(function: ArrayFunction, donated: Sequence[int]) -> Wrapped:
    function.__name__ = "jax_funcified_fgraph"
    options = None
    if jax.__version_info__ < (0, 12) and get_default_platform() == "cpu":
        # Without this, XLA copies an array that a program both reads and updates.
        options = {"xla_cpu_copy_insertion_use_region_analysis": True}
    return jax.jit(function, donate_argnums=donated, compiler_options=options)


def _get_nbytes(variable: Var) -> int:
    aval = variable.aval
    return aval.size * aval.dtype.itemsize if hasattr(aval, "dtype") else 0  # type: ignore[attr-defined]


def _estimate_max_bytes(equations: Sequence[JaxprEqn]) -> int:
    """Return the memory that `equations` would need if XLA fused and reused nothing."""
    return sum(_get_nbytes(v) for equation in equations for v in equation.outvars)


def _estimate_min_bytes(equations: Sequence[JaxprEqn], donated: list[jax.Array]) -> int:
    """Return a low estimate, which saves most large programs a second compilation."""
    donated_shapes = {array.shape for array in donated}
    return sum(
        _get_nbytes(v)
        for e in equations
        for v in e.outvars
        if (name := e.primitive.name) in _MATERIALIZED
        or (name in _CONTROL_FLOW and dataflow.get_atom_shape(v) not in donated_shapes)
    )


def _measure_bytes(jitted: Wrapped, arguments: Sequence[PyTree], default: int) -> int:
    """Compile `jitted`, and return what it allocates on each device, or else `default`."""
    usage = jitted.lower(*arguments).compile().memory_analysis()
    if usage is None:
        return default
    output_bytes = usage.output_size_in_bytes - usage.alias_size_in_bytes
    return int(usage.temp_size_in_bytes + output_bytes)


def _is_external(equations: Sequence[JaxprEqn]) -> bool:
    return any(e.effects or e.primitive.name in _EXTERNAL for e in equations)


def _find_versions(
    producers: dict[Var, JaxprEqn], old: Var, new: Var | Literal
) -> set[Var]:
    """Return the results of the chain of in-place updates from `old` to `new`, if one exists."""
    versions = set()
    while isinstance(new, Var) and new in producers:
        equation = producers[new]
        if equation.primitive.name not in _IN_PLACE or len(equation.outvars) > 1:
            break
        versions.add(new)
        new = equation.invars[0]
    return versions if new is old else set()


def _split_commit(
    jaxpr: Jaxpr, shapes: PyTree, arguments: Sequence[PyTree], aliases: dict[int, int]
) -> Executable | None:
    """Return an executable whose `commit` does the writes to large arrays, if there are any."""
    leaf_offsets = [0, *accumulate(len(jax.tree.leaves(x)) for x in arguments)]
    outputs = jax.tree.unflatten(jax.tree.structure(shapes), jaxpr.outvars)
    equations = jaxpr.eqns
    producers = {v: equation for equation in equations for v in equation.outvars}

    committed: dict[int, int] = {}
    deferred_ids: set[int] = set()
    for k, input_index in aliases.items():
        old = jaxpr.invars[leaf_offsets[input_index]]
        is_large = _get_nbytes(old) >= thresholds.MIN_COMMITTED_BYTES
        if not (is_large and (versions := _find_versions(producers, old, outputs[k]))):
            continue
        # A later write may read what an earlier one has written.
        dependents = dataflow.find_dependents(equations, versions)
        required = dataflow.find_required_equations(equations, [outputs[k]])
        deferred = [e for e in required if dependents & {*e.outvars}]
        others = [e for e in deferred if e.outvars[0] not in versions]
        rest = list(dataflow.walk_equations(others))
        if not _is_external(rest) and _estimate_max_bytes(rest) <= MAX_INFALLIBLE_BYTES:
            committed[k] = input_index
            deferred_ids.update(map(id, deferred))
    if not committed:
        return None

    deferred = [e for e in equations if id(e) in deferred_ids]
    free = dataflow.filter_variables(v for e in deferred for v in e.invars)
    free -= {v for e in deferred for v in e.outvars}
    intermediates = [v for v in producers if v in free]
    indices, donated = zip(*committed.items(), strict=True)
    computed = [None if k in committed else x for k, x in enumerate(outputs)]
    computed[indices[0]] = intermediates
    compute = jax.jit(_extract_function(jaxpr, equations, jaxpr.invars, computed))
    inputs = [*jaxpr.invars, *intermediates]
    commit = _extract_function(jaxpr, deferred, inputs, [outputs[k] for k in indices])
    jitted_commit = _jit_with_donation(commit, donated)
    return Executable(compute, jitted_commit, indices, donated, Counter())


def _extract_function(
    jaxpr: Jaxpr, equations: Sequence[JaxprEqn], inputs: Sequence[Var], outputs: PyTree
) -> ArrayFunction:
    """Return the function that computes the tree `outputs` from `inputs` by `equations`."""
    leaves, tree = jax.tree.flatten(outputs)
    required = dataflow.find_required_equations(equations, leaves)
    part = jaxpr.replace(invars=list(inputs), eqns=required, outvars=leaves)
    part = order_accesses(part, MIN_ORDERED_ARRAY_SIZE)

    def jax_funcified_fgraph(*arguments: PyTree) -> PyTree:
        return jax.tree.unflatten(tree, jaxpr_as_fun(part)(*jax.tree.leaves(arguments)))

    return jax_funcified_fgraph
