"""Upstream's files, as the build has edited them, read as if written that way."""

import ast
import tomllib
from collections import Counter
from pathlib import Path

import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.compile.executor import Function
from tests.fork.conftest import ROOT


BUILT = Path(pytensor.__file__).parents[1]
EDITED = sorted(tomllib.loads((ROOT / "upstream.toml").read_text())["sha256"])


@pytest.mark.parametrize("name", EDITED)
def test_no_class_or_function_is_shadowed(name):
    body = ast.parse((BUILT / name).read_text(encoding="utf-8")).body
    defined = [
        node.name
        for node in body
        # Overloads and the cases of a generic function may share a name.
        if isinstance(node, ast.ClassDef)
        or (isinstance(node, ast.FunctionDef) and not node.decorator_list)
    ]
    imported = {
        alias.asname or alias.name
        for node in body
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    counts = Counter([*defined, *imported])
    assert [name for name, count in counts.items() if count > 1] == []


def test_jax_function_has_upstream_class():
    x, total = pt.dscalar("x"), pytensor.shared(0.0)
    fn = pytensor.function([x], updates={total: total + x}, mode="JAX")
    fn(2.0)
    assert (type(fn), type(fn.copy()), total.get_value()) == (Function, Function, 2)
