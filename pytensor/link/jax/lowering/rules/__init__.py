"""One module of rules for each family of Ops."""

from pytensor.link.jax.lowering.rules import (
    blockwise,
    control,
    convolution,
    creation,
    diagonals,
    dot,
    elemwise,
    inner_graphs,
    joining,
    linalg,
    list_elements,
    lists,
    multi_index,
    random,
    reductions,
    reshape,
    sequences,
    shapes,
    sorting,
    value_checks,
)
