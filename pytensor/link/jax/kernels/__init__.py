"""Compiling a loop with a small body into one native kernel, for a CPU or for CUDA.

`primitive` marks a loop, and follows it through JAX's transformations. When it is lowered,
`selection` converts it to a `program`, has `emitter` translate that to LLVM IR, and compares
the costs. `host` or `cuda` compiles the IR, and calls it from the XLA program.
"""
