"""The values, scopes and status that every lowering works with."""

# Imported first: the dispatch package imports every rule, in dependency order.
import pytensor.link.jax.dispatch
