"""Random draws, whose seeded values equal those of a draw at the exact shape.

JAX derives an element's bits from its row-major index alone. So a padded array is drawn
as one flat vector, with all its padding at the end, and is then reshaped.
"""

from pytensor.link.jax.lowering.rules.random import draw, multivariate, shuffles
