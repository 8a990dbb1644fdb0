"""Tracing a loop body, and running it inside JAX control flow."""
