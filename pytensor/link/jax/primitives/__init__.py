"""JAX primitives and derivative rules that know nothing of PyTensor graphs."""
