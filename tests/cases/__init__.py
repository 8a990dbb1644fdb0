"""Graphs that users write, each with a few calls.

A case is a public function that returns ``(inputs, outputs, calls)``. Its
``reference`` attribute, if set, names the mode to compare with instead of the
Python linker.
"""
