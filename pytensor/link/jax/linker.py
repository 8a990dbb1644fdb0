"""The linker for ``mode="JAX"``."""

import warnings
from collections.abc import Callable
from typing import Any

from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.link.basic import JITLinker
from pytensor.link.jax.version import check_jax_version
from pytensor.link.residency import Cell


class JAXLinker(JITLinker):
    """A `Linker` that compiles graphs with JAX, run-time lengths included."""

    fgraph: FunctionGraph

    required_rewrites = ("minimum_compile", "jax")
    incompatible_rewrites = (
        # These are for back ends that manage their own memory and kernels.
        *("cxx_only", "BlasOpt", "inplace"),
        *("local_careduce_fusion", "scan_reduce_trace_prealloc"),
        # XLA merges batch axes itself, and this reshape fails on an empty contraction.
        "local_batched_matmul_to_core_matmul_with_reshape",
        # JAX mode has variants of these.
        "reuse_decomposition_multiple_solves",
        "scan_split_non_sequence_decomposition_and_solve",
        "lower_dynamic_ops",
        "scan_check_state_shapes",
        "scan_push_out_non_seq",
        "scan_push_out_seq",
        "scan_push_out_add",
        "scan_push_out_dot1",
    )

    #: The inputs that upstream passes to `jax.jit` as static. Guards replace that mechanism.
    scalar_shape_inputs: tuple[int, ...] = ()

    def fgraph_convert(  # type: ignore[override]
        self,
        fgraph: FunctionGraph,
        input_storage: list[Cell] | None = None,
        storage_map: dict[Variable, Cell] | None = None,
        **kwargs: Any,
    ) -> Callable[..., Any]:
        from pytensor.link.jax.dispatch import jax_funcify

        return jax_funcify(
            fgraph, input_storage=input_storage, storage_map=storage_map or {}, **kwargs
        )

    def jit_compile(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        import jax

        return jax.jit(fn)

    def create_thunk_inputs(self, storage_map: dict[Variable, Cell]) -> list[Cell]:
        return [storage_map[variable] for variable in self.fgraph.inputs]

    def create_jitable_thunk(
        self,
        compute_map: dict[Variable, Cell],
        order: list[Apply],
        input_storage: list[Cell],
        output_storage: list[Cell],
        storage_map: dict[Variable, Cell],
    ) -> tuple[list[Callable[[], None]], list[Apply], Callable[..., Any]]:
        """Return the runtime as the only thunk, its node, and the jitted standalone lowering."""
        check_jax_version()
        from pytensor.link.jax.runtime import Runtime
        from pytensor.link.jax.standalone.x64 import protect_wide_arguments

        fgraph, compiler = self.fgraph, self.jit_compile
        _warn_about_generators(fgraph)
        converted = self.fgraph_convert(
            fgraph,
            order=order,
            input_storage=input_storage,
            output_storage=output_storage,
            storage_map=storage_map,
        )
        is_plain_jit = getattr(compiler, "__func__", None) is _PLAIN_JIT
        inputs = self.create_thunk_inputs(storage_map)
        custom_compiler = None if is_plain_jit else compiler
        runtime = Runtime(fgraph, inputs, output_storage, converted, custom_compiler)
        nodes = [out.owner for out in fgraph.outputs if out.owner][:1]
        jit_fn: Any = compiler(converted)
        if is_plain_jit:
            jit_fn = protect_wide_arguments(jit_fn, fgraph.inputs)
        return [runtime], nodes, jit_fn

    def make_all(self, *args: Any, **kwargs: Any) -> Any:
        from pytensor.tensor.random.type import RandomType

        runtime, inputs, *rest = super().make_all(*args, **kwargs)
        for container in inputs:
            takes_key = isinstance(container.type, RandomType)
            container.takes_jax_arrays = takes_key or hasattr(
                container.type, "numpy_dtype"
            )
        return runtime, inputs, *rest


_PLAIN_JIT = JAXLinker.jit_compile


def _warn_about_generators(fgraph: FunctionGraph) -> None:
    from pytensor.tensor.random.type import RandomType

    generators = [
        variable
        for variable in fgraph.inputs
        if isinstance(variable, SharedVariable)
        and isinstance(variable.type, RandomType)
    ]
    if generators:
        warnings.warn(
            f"The RandomType SharedVariables {generators} will not be used in the "
            "compiled JAX graph as NumPy generators. They seed JAX's own algorithm, so "
            "draws differ from those of other back ends.",
            UserWarning,
        )
