"""Conversion between a JAX key and the dictionary that represents a generator in a trace."""

import jax

from pytensor.link.jax.arrays import Array, PyTree


#: The algorithm of the key in a generator's dictionary.
KEY_IMPL = "threefry2x32"


def is_key(value: object) -> bool:
    """Return whether `value` is one key of `jax.random.key` or `jax.random.PRNGKey`."""
    if not isinstance(value, jax.Array):
        return False
    if _is_typed(value):
        return value.shape == ()
    return value.dtype == "uint32" and value.shape == (2,)


def _is_typed(key: Array) -> bool:
    return jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)


def convert_to_generator(key: Array) -> PyTree:
    """Return the generator that `key` seeds."""
    if _is_typed(key) and jax.random.key_impl(key) != KEY_IMPL:
        return {"jax_state": jax.random.bits(key, (2,), "uint32")}
    return {"jax_state": jax.random.key_data(key) if _is_typed(key) else key}


def convert_to_key(generator: PyTree, template: Array | None = None) -> Array:
    """Return the state of `generator` as a key, with the dtype of `template` if given."""
    if template is not None and not _is_typed(template):
        return generator["jax_state"]
    key = jax.random.wrap_key_data(generator["jax_state"], impl=KEY_IMPL)
    if template is None or template.dtype == key.dtype:
        return key
    bits = jax.random.bits(key, jax.random.key_data(template).shape, "uint32")
    return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(template))
