"""Tracing the result of `jax_funcify` under the caller's JAX settings.

With explicit mesh axes, each primitive must name the sharding of its result. So the graph
is traced with automatic axes, and only its outputs get explicit shardings.
"""

import warnings
from collections.abc import Callable, Sequence

import jax
from jax.sharding import AxisType, PartitionSpec, get_abstract_mesh, use_abstract_mesh
from jax.tree_util import KeyPath

from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.core.settings import use_rule_settings


#: The partitioning of each array of a tree, by its path.
type Specs = dict[KeyPath[object], PartitionSpec]


def call_with_rule_settings(
    function: Callable[..., PyTree],
    upstream_function: Callable[..., PyTree],
    arguments: Sequence[PyTree],
) -> PyTree:
    """Return ``function(*arguments)``, sharded as ``upstream_function(*arguments)`` is."""
    leaves = jax.tree.leaves(arguments)
    meshes = [jax.typeof(x).sharding.mesh for x in leaves if isinstance(x, jax.Array)]
    meshes = [mesh for mesh in (get_abstract_mesh(), *meshes) if mesh.explicit_axes]
    if not meshes:
        with use_rule_settings():
            return function(*arguments)

    mesh, axes = meshes[0], meshes[0].explicit_axes
    auto_mesh = mesh.update_axis_types(dict.fromkeys(axes, AxisType.Auto))
    with use_abstract_mesh(auto_mesh), use_rule_settings(axes):
        outputs = function(*_reshard_arrays(arguments, {}))
    with use_abstract_mesh(mesh):
        return _reshard_arrays(outputs, _infer_specs(upstream_function, arguments))


def _reshard_arrays(tree: PyTree, specs: Specs) -> PyTree:
    """Reshard each array of `tree` to the spec for its path, and by default replicate it."""

    def reshard_leaf(path: KeyPath[object], x: object) -> object:
        spec = specs.get(path, PartitionSpec())
        return jax.sharding.reshard(x, spec) if isinstance(x, jax.Array) else x

    return jax.tree.map_with_path(reshard_leaf, tree)


def _infer_specs(function: Callable[..., PyTree], arguments: Sequence[PyTree]) -> Specs:
    """Return the spec of each output by its path, or nothing if `function` cannot be traced."""
    specs = {}

    def record_specs() -> None:
        # Copy the containers, as a lowering may mutate a generator's dictionary.
        outputs = function(*jax.tree.map(lambda x: x, arguments))
        for path, x in jax.tree.leaves_with_path(outputs):
            if isinstance(x, jax.Array):
                specs[path] = jax.typeof(x).sharding.spec

    with warnings.catch_warnings(action="ignore"):
        try:
            jax.eval_shape(record_specs)
        except Exception:
            return {}
    return specs
