"""Every import between two packages is a permitted edge, including one inside a function."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from tests.fork.conftest import ROOT


JAX = "pytensor.link.jax"

# From the lowest layer to the highest. A module may import its own package and any package
# on an earlier line. The packages on one line are independent of each other.
BACKEND_INDEPENDENT_LAYERS = [["pytensor.bounds"], ["pytensor"]]
JAX_LAYERS = """
    arrays version example_shapes
    primitives jaxpr_passes
    cost_model
    kernels
    core
    lowering
    lowering.indexing lowering.static lowering.host_callback
    lowering.rules lowering.sparse
    interpreter.poison
    interpreter
    standalone loops.polyhedral loops.plans loops.deferred_errors
    loops.codegen dispatch.subtensor runtime
    loops.analysis
    loops.transforms
    loops
    linker explanation coverage dynamic
    functional
"""
LAYERS = BACKEND_INDEPENDENT_LAYERS + [
    [f"{JAX}.{name}" for name in line.split()] for line in JAX_LAYERS.split("\n")
]
LEVELS = {package: level for level, layer in enumerate(LAYERS) for package in layer}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for path in (ROOT / "pytensor").rglob("*.py")
}


def list_imported_modules(path):
    package = ".".join(path.parent.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            for name in (f"{module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES else module


IMPORTS = {module: set(list_imported_modules(path)) for module, path in MODULES.items()}


def is_within(module, package):
    return f"{module}.".startswith(f"{package}.")


def get_package(module):
    return max((package for package in LEVELS if is_within(module, package)), key=len)


def test_every_jax_module_has_a_layer():
    assert all(get_package(m).startswith(JAX) for m in MODULES if is_within(m, JAX))


def test_imports_point_to_lower_layers():
    edges = {
        (module, imported)
        for module, imports in IMPORTS.items()
        for imported in imports & MODULES.keys()
        if get_package(module) != get_package(imported)
    }
    assert (f"{JAX}.interpreter.graph_walk", f"{JAX}.core.scope") in edges
    assert not sorted(
        (module, imported)
        for module, imported in edges
        if LEVELS[get_package(module)] <= LEVELS[get_package(imported)]
    )


def test_backend_independent_modules_do_not_import_jax():
    assert not [
        (module, imported)
        for module, imports in IMPORTS.items()
        if not is_within(module, JAX)
        for imported in imports
        if any(is_within(imported, package) for package in (JAX, "jax", "jaxlib"))
    ]


def test_bounds_imports_nothing_else_of_pytensor():
    assert not [
        (module, imported)
        for module, imports in IMPORTS.items()
        if is_within(module, "pytensor.bounds")
        for imported in imports
        if is_within(imported, "pytensor")
        and not is_within(imported, "pytensor.bounds")
    ]


def test_imports_have_no_cycle():
    graph = {module: imports - {module} for module, imports in IMPORTS.items()}
    TopologicalSorter(graph).prepare()
