"""The table of programs, and their inputs and references from an NPBench checkout."""

import copy
import importlib
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import TimedCall
from benchmarks.npbench import (
    algorithms,
    flows,
    linear_algebra,
    networks,
    physics,
    stencils,
)


#: The parameters of NPBench's presets that `--scale` multiplies.
SIZE_PARAMETERS = {*"H I J M N NM NR NX NY W XN YN nnz nx ny".split()}


@dataclass(frozen=True)
class Program:
    """A graph builder, and how to compare it with NPBench.

    Attributes
    ----------
    results
        What the builder returns, separated by spaces: "return" for the NumPy version's
        return value, or the name of an argument that it modifies.
    target
        The minimum speed-up over NPBench's JAX version, at `preset`.
    is_differentiable
        False if the inputs or results are integers or complex numbers.
    """

    build: Callable[..., Any]
    preset: str = "M"
    results: str = "return"
    target: float = 0.9
    is_differentiable: bool = True


PROGRAMS = {
    program.build.__name__.removeprefix("build_"): program
    for program in (
        Program(linear_algebra.build_cholesky, "L", "A", 4),
        Program(linear_algebra.build_lu, "L", "A", 2),
        Program(linear_algebra.build_ludcmp, "M", "return A"),
        Program(linear_algebra.build_trisolv, "M", "x", 1.3),
        Program(linear_algebra.build_durbin, target=1.3),
        Program(linear_algebra.build_gramschmidt, "L", target=3),
        # NPBench's JAX versions of `trmm` and `covariance` have no loop.
        Program(linear_algebra.build_trmm, "M", "B", 0.7),
        Program(linear_algebra.build_symm, "L", "C", 10),
        Program(linear_algebra.build_syrk, "M", "C", 5),
        Program(linear_algebra.build_syr2k, "L", "C", 10),
        Program(linear_algebra.build_covariance, target=0.7),
        Program(linear_algebra.build_correlation, "S"),
        Program(linear_algebra.build_spmv, "S", target=50),
        Program(stencils.build_seidel_2d, "M", "A"),
        Program(stencils.build_jacobi_1d, "M", "A B"),
        Program(stencils.build_jacobi_2d, "M", "A B"),
        Program(stencils.build_heat_3d, "M", "A B"),
        Program(stencils.build_fdtd_2d, "M", "ex ey hz"),
        Program(stencils.build_deriche),
        Program(stencils.build_adi),
        Program(stencils.build_vadv, "M", "utens_stage"),
        # NPBench's JAX version discards its pressure solve.
        Program(flows.build_channel_flow, "S", "return u v p", 0.25),
        Program(flows.build_cavity_flow, "M", "u v p"),
        Program(networks.build_conv2d_bias, target=2),
        Program(networks.build_resnet, "S"),
        Program(networks.build_lenet),
        Program(physics.build_nbody, "S"),
        Program(physics.build_azimint_naive, "S"),
        Program(physics.build_contour_integral, is_differentiable=False),
        Program(physics.build_scattering_self_energies, "M", "Sigma", 0.9, False),
        Program(algorithms.build_nussinov, "L", target=1.3, is_differentiable=False),
        Program(algorithms.build_floyd_warshall, "M", "path", is_differentiable=False),
        Program(algorithms.build_stockham_fft, "M", "y", is_differentiable=False),
        Program(algorithms.build_go_fast, "S"),
        Program(algorithms.build_crc16, "paper", is_differentiable=False),
        Program(algorithms.build_mandelbrot1, is_differentiable=False),
        Program(algorithms.build_mandelbrot2, target=1, is_differentiable=False),
    )
}


class Kernel:
    """NPBench's kernel `name` in `checkout`, with its `arguments` at a preset."""

    def __init__(self, checkout: Path, name: str, preset: str, scale: float):
        # NPBench's own `__init__` imports its harness, which has further dependencies.
        sys.modules["npbench"] = package = ModuleType("npbench")
        package.__path__ = [str(checkout / "npbench")]
        path = checkout / "bench_info" / f"{name}.json"
        self.name, self.info = name, json.loads(path.read_text())["benchmark"]
        values = {
            key: int(value * scale) if key in SIZE_PARAMETERS else value
            for key, value in self.info["parameters"][preset].items()
        }
        if init := self.info.get("init"):
            initialize = getattr(self._import_module(""), init["func_name"])
            arrays = initialize(*(values[key] for key in init["input_args"]))
            arrays = arrays if isinstance(arrays, tuple) else [arrays]
            values.update(zip(init["output_args"], arrays))
        self.arguments = {key: values[key] for key in self.info["input_args"]}

    def _import_module(self, suffix: str) -> ModuleType:
        package = self.info["relative_path"].replace("/", ".")
        module = self.info["module_name"] + suffix
        return importlib.import_module(f"npbench.benchmarks.{package}.{module}")

    def convert_arrays(self, convert: Callable[[np.ndarray], Any]) -> list[Any]:
        """Return the arguments, with `convert` applied to each array."""
        values = self.arguments.values()
        return [convert(x) if isinstance(x, np.ndarray) else x for x in values]

    def compute_expected(self) -> list[np.ndarray]:
        """Return the results of the NumPy version, in the order of the builder's."""
        values: dict[str, Any] = copy.deepcopy(self.arguments)
        function = getattr(self._import_module("_numpy"), self.info["func_name"])
        values["return"] = function(*values.values())
        if self.name == "mandelbrot2":  # The builder returns only the escape times.
            values["return"] = values["return"][1]
        results = [values[key] for key in PROGRAMS[self.name].results.split()]
        return [np.asarray(x) for x in jax.tree.leaves(results)]

    def bind_jax_version(self) -> TimedCall:
        function = getattr(self._import_module("_jax"), self.info["func_name"])
        if self.name == "adi":  # NPBench omits `jax.jit` on this one.
            function = jax.jit(function, static_argnums=(0, 1))
        arguments = self.convert_arrays(jnp.asarray)
        return lambda: function(*arguments)
