"""NPBench's programs with loops, beside the JAX that its contributors wrote by hand.

Each builder has the name and arguments of an NPBench kernel, and computes the same results with
one `scan` for each loop of the algorithm. None is tuned for a back end. The inputs, the expected
results and the hand-written JAX are imported from the user's checkout of spcl/npbench.
"""
