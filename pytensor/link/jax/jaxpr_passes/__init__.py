"""Analyses of a jaxpr, and pure functions from one jaxpr to another."""
