"""Polyhedral scheduling of loop nests whose indices are affine.

`driver` runs these passes in order, and `verifier` and `printing` check and log the results:

Lifting
    `lifting` translates a Scan and its inner Scans to `statements`, each of the form
    ``X[indices] = term`` for all integer points of a polyhedron.
Dependence analysis
    `dependences` finds the pairs of accesses that must stay in order.
Scheduling
    `scheduler` distributes the statements, and gives a loop only to those on a dependence
    cycle, after interchange or skewing if necessary. The remaining loops become array axes
    (`vectorization`), and sums of products become `contractions`. A `schedule` is plain data.
Profitability
    `profitability` compares the estimated work and memory with those of the original order.
Renaming
    `renaming` gives separate buffers to statements that write disjoint parts of one.
Emission
    `emission` builds a graph of slices and Scans, each of which the single-loop planner lowers.

A pass raises `Unsupported` with the reason if it cannot prove a precondition, even if that is
only that an index is in range. The nest then runs in its original order.
"""

from pytensor.link.jax.loops.polyhedral.driver import lower_reordered_nest


__all__ = ["lower_reordered_nest"]
