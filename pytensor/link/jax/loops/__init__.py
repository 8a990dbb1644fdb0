"""The lowering of `Scan` to compiled loops.

`driver`
    Lists the passes in order, and the transformations in order of preference.
`polyhedral`
    Reorders a whole nest, and emits a graph whose Scans are lowered like any other.
`analysis`
    Summarizes one trace of the body: its work, its lengths, and each array's accesses.
`plans`
    What a transformation has decided, as plain data.
`transforms`
    For each transformation a ``plan_*`` function, which tests legality and cost on the
    summary, and an ``emit_*`` function, which traces the body as the plan requires.
`linearization`
    Differentiates the planned loop, for `pt.grad`.
`codegen`
    Traces a body, runs it inside JAX control flow, and assembles the Scan's outputs.
"""

# isort: off
# First, because the dispatch package imports every rule, in the order that they need.
import pytensor.link.jax.dispatch

# isort: on
from pytensor.link.jax.loops import deferred_errors, driver, linearization
