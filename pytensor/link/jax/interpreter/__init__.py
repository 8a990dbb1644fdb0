"""The graph interpreter, which chooses a lowering for each node."""

# Imported first: the dispatch package imports every rule, in dependency order.
import pytensor.link.jax.dispatch
