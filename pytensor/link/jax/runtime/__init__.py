"""Calls of a JAX-mode function: argument handling, program selection, and outputs."""

from pytensor.link.jax.runtime.dispatcher import Runtime


__all__ = ["Runtime"]
