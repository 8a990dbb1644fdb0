"""Greedy decoding with a key-value cache that starts empty and gains a row at each step."""

import numpy as np

import pytensor
import pytensor.tensor as pt


vocabulary_size, d, token_count = 50, 16, 30
rng = np.random.default_rng(0)
weights = [rng.normal(size=(vocabulary_size, d)), *rng.normal(size=(3, d, d)) / 4]


def decode_token(xp, token, keys, values, E, Wq, Wk, Wv):
    keys = xp.concatenate([keys, (E[token] @ Wk)[None]])
    values = xp.concatenate([values, (E[token] @ Wv)[None]])
    attention = xp.exp(keys @ (E[token] @ Wq) / d**0.5)
    hidden = attention @ values / attention.sum()
    return xp.argmax(E @ xp.sin(4 * hidden)), keys, values


first_token = pt.lscalar("first_token")
tokens, _, _ = pytensor.scan(
    lambda *state: decode_token(pt, *state, *map(pt.as_tensor, weights)),
    outputs_info=[first_token, pt.zeros((0, d)), pt.zeros((0, d))],
    n_steps=token_count,
    return_updates=False,
)
decode = pytensor.function([first_token], tokens, mode="JAX")

state, expected = (7, np.zeros((0, d)), np.zeros((0, d))), []
for _ in range(token_count):
    state = decode_token(np, *state, *weights)
    expected.append(state[0])
np.testing.assert_array_equal(decode(7), expected)
print(f"The tokens {np.array(expected[:8])}... match NumPy's.")
