"""Seeded random graphs, compared with the Python linker.

``scripts/fuzz.py`` makes long runs and prints the graph of any seed.
"""
