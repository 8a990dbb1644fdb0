"""Lowerings that upstream lacks, or for which it differs from NumPy even at static shapes."""

from pytensor.link.jax.lowering.static import (
    choose,
    comparisons,
    decompositions,
    derived_samplers,
    hypergeometric,
    index_ops,
    samplers,
    scalar_fixes,
    scalar_loops,
    signal,
    subgradients,
)
