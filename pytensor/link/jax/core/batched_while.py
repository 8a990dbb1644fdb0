"""A while loop under `jax.vmap`, whose instances have different trip counts.

The instances advance in lockstep, so they share their counters. On a CPU, the last few finish
one after another, since each step of a batch costs as much as when all were active.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, jaxpr_as_fun

from pytensor.link.jax.arrays import Array, PyTree
from pytensor.link.jax.cost_model.batching import estimate_straggler_count
from pytensor.link.jax.cost_model.costs import Costs


type Arrays = list[Array]
#: The carries that all active instances share, by their index.
type SharedCarry = dict[int, Array]


class WhileLoop(NamedTuple):
    """A while loop. Of its constants, `test` takes the first `test_constant_count`."""

    test: Jaxpr
    body: Jaxpr
    test_constant_count: int
    #: Whether each carry may differ between instances that have run equally many steps.
    is_varying: Sequence[bool]
    #: Takes the mask, the constants and the carry. Returns the next carry, and for each of its
    #: arrays whether it is unchanged in an inactive instance.
    run_masked_body: Callable[[Array, Arrays, Arrays], tuple[Arrays, list[bool]]]

    def evaluate_test(self, constants: Arrays, carry: Arrays) -> Array:
        count = self.test_constant_count
        return jaxpr_as_fun(self.test)(*constants[:count], *carry)[0]

    def run_instance(self, active: Array, constants: Arrays, carry: Arrays) -> Arrays:
        """Return the final `carry` of one instance, which runs only if it is `active`."""
        test = lambda carry: active & self.evaluate_test(constants, carry)
        run_body = partial(
            jaxpr_as_fun(self.body), *constants[self.test_constant_count :]
        )
        return lax.while_loop(test, lambda carry: list(run_body(*carry)), carry)


def run_masked_while(
    loop: WhileLoop, costs: Costs, active: Array, constants: Arrays, carry: Arrays
) -> Arrays:
    """Return ``loop.run_instance(active, constants, carry)``, with its own batching rule."""
    function = jax.custom_batching.custom_vmap(loop.run_instance)
    function.def_vmap(partial(_run_batch, loop, costs))
    return function(active, constants, carry)


def _run_batch(
    loop: WhileLoop,
    costs: Costs,
    size: int,
    batched: PyTree,
    active: Array,
    constants: Arrays,
    carry: Arrays,
) -> tuple[Arrays, list[bool]]:
    """Implement the batching rule of `run_masked_while`, for `size` instances."""
    _, batched_constants, batched_carry = batched
    axes = 0, [0 if is_batched else None for is_batched in batched_constants], 0, None
    shared = {k: x for k, x in enumerate(carry) if not loop.is_varying[k]}
    carry = [
        x if is_batched else jnp.broadcast_to(x, (size, *jnp.shape(x)))
        for x, is_batched in zip(carry, batched_carry, strict=True)
    ]

    # The test reads the stored carry, since XLA would recompute the body for a second result.
    def is_active(was_active: Array, constants: Arrays, *state: PyTree) -> Array:
        return was_active & loop.evaluate_test(constants, _merge_shared(*state))

    def run_step(
        was_active: Array, constants: Arrays, carry: Arrays, shared: SharedCarry
    ) -> PyTree:
        active = is_active(was_active, constants, carry, shared)
        inputs = _merge_shared(carry, shared)
        results, is_masked = loop.run_masked_body(active, constants, inputs)
        carry = [
            new if is_masked[k] else lax.select(active, new, old)
            for k, (new, old) in enumerate(zip(results, carry, strict=True))
        ]
        return active, carry, {k: results[k] for k in shared}

    get_mask = lambda state: jax.vmap(is_active, axes)(state[0], constants, *state[1:])
    step = jax.vmap(run_step, axes, (0, 0, None))
    state = active, carry, shared
    if (limit := estimate_straggler_count(loop.body, size, costs)) < size:
        state = lax.while_loop(
            lambda state: get_mask(state).sum(dtype="int32") > limit,
            lambda state: step(state[0], constants, *state[1:]),
            state,
        )
    _, carry, shared = state
    if limit:
        active = get_mask(state)
        carry = _finish_instances(
            loop, active, constants, batched_constants, carry, shared
        )
    return carry, [True] * len(carry)


def _merge_shared(carry: Arrays, shared: SharedCarry) -> Arrays:
    return [shared.get(k, x) for k, x in enumerate(carry)]


def _finish_instances(
    loop: WhileLoop,
    active: Array,
    constants: Arrays,
    batched_constants: Sequence[bool],
    carry: Arrays,
    shared: SharedCarry,
) -> Arrays:
    """Return the batched `carry`, after running each `active` instance to its end."""
    options: dict[str, Any] = {"axis": 0, "allow_negative_indices": False}
    read_row = partial(lax.dynamic_index_in_dim, keepdims=False, **options)
    # A search with a sentinel is several times faster than `jnp.nonzero`.
    is_skipped = jnp.append(~active, False)

    def find_instance(start: Array) -> Array:
        return lax.while_loop(partial(read_row, is_skipped), lambda k: k + 1, start)

    def finish_instance(state: tuple[Array, Arrays]) -> tuple[Array, Arrays]:
        index, carry = state
        pairs = zip(constants, batched_constants, strict=True)
        rows = [read_row(x, index) if is_batched else x for x, is_batched in pairs]
        inputs = _merge_shared([read_row(x, index) for x in carry], shared)
        results = loop.run_instance(np.array(True), rows, inputs)
        write_row = partial(lax.dynamic_update_index_in_dim, index=index, **options)
        return find_instance(index + 1), [*map(write_row, carry, results)]

    state = find_instance(jnp.zeros((), int)), carry
    return lax.while_loop(lambda s: s[0] < len(active), finish_instance, state)[1]
