"""Lowering of each Op to JAX primitives."""

# Imported first, because the dispatch package imports every rule in dependency order.
import pytensor.link.jax.dispatch
