"""A vector times a list of differently shaped matrices, as one compiled loop."""

from functools import reduce
from itertools import pairwise

import numpy as np

import pytensor
import pytensor.tensor as pt
from pytensor.typed_list import TypedListType, length, shared_list


def multiply_chain(first, matrices):
    return pytensor.scan(
        lambda k, vector, matrices: vector @ matrices[k],
        sequences=pt.arange(length(matrices)),
        outputs_info=first,
        non_sequences=[matrices],
        return_updates=False,
    )[-1]


first, matrices = pt.dvector("first"), TypedListType(pt.dmatrix)("matrices")
chain = pytensor.function(
    [first, matrices], multiply_chain(first, matrices), mode="JAX"
)

rng = np.random.default_rng(0)
sides = rng.integers(2, 16, size=101)
vector = rng.dirichlet(np.ones(sides[0]))
items = [rng.dirichlet(np.ones(n), size=m) for m, n in pairwise(sides)]
np.testing.assert_allclose(chain(vector, items), reduce(np.matmul, items, vector))
print(f"The product of {len(items)} matrices matches NumPy's.")

# Training
weights, target = shared_list(items), np.eye(sides[-1])[0]
loss = ((multiply_chain(first, weights) - target) ** 2).sum()
step = weights - 0.002 * pt.grad(loss, weights)
train = pytensor.function([first], loss, updates={weights: step}, mode="JAX")

losses = [float(train(vector)) for _ in range(300)]
trained = reduce(np.matmul, weights.get_value(), vector)
np.testing.assert_allclose(train(vector), ((trained - target) ** 2).sum())
print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}, and matches NumPy's.")
