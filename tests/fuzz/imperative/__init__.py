"""Random imperative programs, with plain NumPy as the oracle.

`generator` draws a program in the `syntax`. `oracle` runs it with NumPy and Python loops, and
`translation` builds its graph. `checks` compares values, gradients and `counts`, the last with
those of `stock` PyTensor. `shrinking` reduces a program that fails.
"""
