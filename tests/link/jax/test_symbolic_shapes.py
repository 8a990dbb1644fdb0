"""An export with symbolic shapes has the values and dtypes of the Python linker."""

import jax
import numpy as np
import pytest

import pytensor.tensor as pt
from pytensor.conditional.op import ifelse
from pytensor.tensor import linalg
from tests.link.jax.helpers import compile_standalone
from tests.reference import REFERENCE, assert_same, compile_function, scan


pytestmark = pytest.mark.usefixtures("quick_compilation")


def scale_in_branch(A, K):
    step = lambda x: ifelse(x > 0, (A[K[0, 0] % 2] @ A) * x, A[0])
    return scan(step, A[0, [0, 1, 2]])


GRAPHS = {
    "ignore_duplicates": lambda A, K: pt.inc_subtensor(
        A[[0, 0, 1]], 1.0, ignore_duplicates=True
    ),
    "symmetric solve": lambda A, K: linalg.solve(A, A[0], assume_a="sym"),
    "eigvalsh": lambda A, K: linalg.eigvalsh(A),
    "Fortran order": lambda A, K: pt.unravel_index(K % 6, (2, 3), order="F")[0],
    "division by zero": lambda A, K: K // (K % 2),
    "pad": lambda A, K: pt.pad(K, 1, mode="mean"),
    "einsum": lambda A, K: pt.einsum("ij,jk", K, A.astype("float32")),
    "block_diag": lambda A, K: linalg.block_diag(K, A.astype("float32")),
    "exp": lambda A, K: pt.exp(K % 3),
    "inv": lambda A, K: linalg.inv(K),
    "hoisted index": scale_in_branch,
}


@pytest.mark.parametrize("build", GRAPHS.values(), ids=list(GRAPHS))
def test_export_agrees_with_python_linker(build):
    inputs = [pt.dmatrix(), pt.imatrix()]
    output, (n,) = build(*inputs), jax.export.symbolic_shape("n", constraints=["n>=3"])
    shapes = [jax.ShapeDtypeStruct((n, n), x.dtype) for x in inputs]
    exported = jax.export.export(jax.jit(compile_standalone(inputs, [output])))(*shapes)
    A = np.random.default_rng(0).normal(size=(4, 4)) + 5 * np.eye(4)
    arguments = A, (3 * A).astype("int32")
    assert_same(
        exported.call(*arguments)[0],
        compile_function(inputs, output, REFERENCE)(*arguments),
    )
