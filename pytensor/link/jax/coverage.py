"""The lowering strategy of each of PyTensor's own Ops in JAX mode."""

from collections.abc import Iterator
from importlib import import_module
from typing import Literal

from pytensor import scalar
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.jax.core.registry import get_ops_with_rule, get_rule_for_type
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.link.jax.dispatch.random import jax_sample_fn
from pytensor.link.jax.interpreter.graph_walk import Interpreter
from pytensor.link.jax.lowering.host_callback import has_perform, needs_host
from pytensor.link.jax.lowering.rules.inner_graphs import lower_solve_sylvester
from pytensor.link.jax.lowering.rules.value_checks import lower_expm
from pytensor.link.jax.lowering.static import derived_samplers
from pytensor.scalar.basic import ScalarOp
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.rewriting import jax as random_rewrites


type LoweringStrategy = Literal["rule", "inner graph", "exact shape", "host"]

# The modules whose Ops can be in a graph once JAX mode has rewritten it.
_OP_MODULES = (
    *("breakpoint", "compile.ops", "printing", "sparse.basic", "sparse.math"),
    *("tensor.basic", "tensor.fourier", "tensor.linalg", "tensor.optimize"),
    "tensor.random.basic",
)
# These rules run their Op at its exact shape.
_EXACT_SHAPE_RULES = lower_solve_sylvester, lower_expm


def find_supported_ops() -> list[type]:
    """Return PyTensor's own Ops that have a JAX lowering or a rule, sorted by name.

    Ops that only the compiler creates set ``is_internal``, and are omitted.
    """
    op_types = [
        op_type
        for op_type in {*jax_funcify.registry, *get_ops_with_rule()}
        if issubclass(op_type, Op)
        and op_type.__module__.startswith("pytensor.")
        and not getattr(op_type, "is_internal", False)
    ]
    return sorted(op_types, key=lambda op_type: (op_type.__name__, op_type.__module__))


def get_lowering_strategy(op_type: type) -> LoweringStrategy:
    """Return how `op_type`, which has a JAX lowering, handles padded inputs."""
    rule = get_rule_for_type(op_type)
    if rule is None or rule.function in _EXACT_SHAPE_RULES:
        return "exact shape"
    return "inner graph" if issubclass(op_type, OpFromGraph) else "rule"


def find_ops_without_rule() -> list[type]:
    """Return the supported Ops that run at their exact shape."""
    op_types = find_supported_ops()
    return [op for op in op_types if get_lowering_strategy(op) == "exact shape"]


def find_host_ops() -> set[type]:
    """Return PyTensor's own Ops that have no JAX lowering on any platform."""
    modules = tuple(import_module(f"pytensor.{name}").__name__ for name in _OP_MODULES)
    host_ops = {
        op_type
        for op_type in _iter_leaf_subclasses(Op)
        if op_type.__module__.startswith(modules)
        and has_perform(op_type)
        and not _has_lowering(op_type)
    }
    for op in vars(scalar.math).values():
        if isinstance(op, ScalarOp):
            inputs = [scalar.float64() for _ in range(op.nin)]
            if needs_host(Interpreter(), Apply(op, inputs, [scalar.float64()])):
                host_ops.add(type(op))
    return host_ops


def _iter_leaf_subclasses(base: type) -> Iterator[type]:
    child: type
    for child in base.__subclasses__():
        yield from _iter_leaf_subclasses(child) if child.__subclasses__() else [child]


def _has_lowering(op_type: type) -> bool:
    """Return whether JAX mode lowers `op_type`, or rewrites it to other random Ops."""
    if not issubclass(op_type, RandomVariable):
        is_lowered = jax_funcify.dispatch(op_type) is not jax_funcify.dispatch(object)
        return is_lowered or get_rule_for_type(op_type) is not None
    rewrites = [r for r in vars(random_rewrites).values() if hasattr(r, "tracks")]
    return (
        jax_sample_fn.dispatch(op_type) is not jax_sample_fn.dispatch(RandomVariable)
        or derived_samplers.get_qualified_name(op_type) in derived_samplers.SAMPLERS
        or any(op_type in (rewrite.tracks() or ()) for rewrite in rewrites)
    )


def build_table_rows() -> list[tuple[str, LoweringStrategy]]:
    """Return the name and the lowering strategy of each Op, for the manual."""
    rows: set[tuple[str, LoweringStrategy]]
    rows = {(_format_op_name(op), "host") for op in find_host_ops()}
    for op in find_supported_ops():
        name = "Scalar Ops" if issubclass(op, ScalarOp) else _format_op_name(op)
        rows.add((name, get_lowering_strategy(op)))
    return sorted(rows, key=lambda row: row[0].lower())


def _format_op_name(op_type: type) -> str:
    package = op_type.__module__.split(".")[1]
    prefix = f"{package}." if package in ("sparse", "typed_list") else ""
    return prefix + op_type.__name__
