"""`jax_funcify` without the runtime, for callers that apply JAX transformations."""

# Imported first: the dispatch package imports every rule, in dependency order.
import pytensor.link.jax.dispatch
