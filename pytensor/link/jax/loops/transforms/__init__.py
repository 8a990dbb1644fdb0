"""Transformations of a single loop. Each has a planner and an emitter."""
