"""Lowering of graphs whose lengths are known only at run time.

The public API for registering the lowering rule of an Op; see `rule`.
"""

# isort: off
# Imported first: the dispatch package loads the interpreter and every rule.
import pytensor.link.jax.dispatch
from pytensor.link.jax.core.padded import Padded
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope

# isort: on

__all__ = ["Padded", "Scope", "rule"]
