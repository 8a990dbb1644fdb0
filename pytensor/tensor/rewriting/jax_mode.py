"""A predicate for shared rewrites that behave differently in JAX mode."""

from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import get_active_mode


def is_jax_mode(fgraph: FunctionGraph) -> bool:
    """Return whether `fgraph` is being rewritten for JAX."""
    return "jax" in get_active_mode(fgraph).linker.required_rewrites
