"""Graphs and compiled functions as pure JAX functions, with explicit state."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO

from pytensor.compile.executor import Function
from pytensor.compile.maker import function
from pytensor.compile.mode import JAX
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.core import keys
from pytensor.link.jax.core.padded_array import PaddedArray
from pytensor.link.jax.dispatch import jax_funcify, jax_typify
from pytensor.link.jax.linker import JAXLinker
from pytensor.link.jax.runtime.values import DeviceGenerator
from pytensor.link.jax.standalone.x64 import is_wide_array, protect_wide_arguments
from pytensor.tensor.random.type import RandomType


__all__ = ["JAXFunction", "PaddedArray", "as_jax_function"]

type State = dict[str, PyTree]


def as_jax_function(
    inputs: Function | Sequence[Variable], outputs: Any = None, **options: Any
) -> "JAXFunction":
    """Return a graph, or a compiled function of any mode, as a pure JAX function.

    Parameters
    ----------
    inputs
        The input variables of a graph, or a result of `pytensor.function`.
    outputs, options
        For a graph, the other arguments of `pytensor.function`, such as `updates`.
    """
    if not isinstance(inputs, Function):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The RandomType SharedVariables")
            return JAXFunction(function(inputs, outputs, **{"mode": "JAX", **options}))
    if outputs is not None or options:
        raise TypeError("A compiled function takes no outputs and no options")
    return JAXFunction(inputs)


class JAXFunction:
    """The pure function ``(state, *arguments) -> (outputs, new_state)``.

    A state is a dictionary with the value of each shared variable. A call neither reads nor
    writes the variables themselves.
    """

    #: The shared variable of each key of a state. A key is the variable's name, or
    #: ``"shared"`` if it has none, with a suffix such as ``"_1"`` if that is taken.
    variables: dict[str, SharedVariable]

    def __init__(self, compiled: Function):
        maker, self.variables = compiled.maker, {}
        self.__name__ = compiled.name or "jax_function"
        #: For each input of the graph, its key in the state, or None for an argument.
        self._keys: list[str | None] = []
        names = {spec.variable.name for spec in maker.inputs}
        for spec in maker.inputs:
            variable = spec.variable
            if not isinstance(variable, SharedVariable):
                if spec.update is not None:
                    raise TypeError(f"{variable} has an update, so it must be shared")
                self._keys.append(None)
                continue
            key = base = variable.name or "shared"
            suffix = 0
            while key in self.variables or (key != variable.name and key in names):
                key = f"{base}_{(suffix := suffix + 1)}"
            self.variables[key] = variable
            self._keys.append(key)

        # Upstream annotates this with variables, but it maps output to input indices.
        self._updates = cast(dict[int, int], maker.fgraph.update_mapping or {})
        self._is_single = compiled.unpack_single
        fgraph = _get_rewritten_graph(compiled)
        graph = jax_funcify(fgraph, fgraph_name=self.__name__, pads_outputs=True)
        # With every argument traced, no value decides whether an output is a `PaddedArray`.
        self._call_graph = protect_wide_arguments(jax.jit(graph), fgraph.inputs)
        self._inputs = fgraph.inputs

    def __call__(self, state: State, /, *arguments: PyTree) -> tuple[PyTree, State]:
        if not isinstance(state, Mapping):
            raise TypeError(
                "The first argument must be a state, as from `get_state`, "
                f"got {type(state).__name__}"
            )
        if missing := [key for key in self.variables if key not in state]:
            raise KeyError(f"The state lacks {missing}")
        if len(arguments) != (count := self._keys.count(None)):
            raise TypeError(
                f"Expected {count} arguments after the state, got {len(arguments)}"
            )
        remaining = iter(arguments)
        values = [next(remaining) if k is None else state[k] for k in self._keys]
        for variable, value in zip(self._inputs, values, strict=True):
            _check_argument(variable, value)
        results = self._call_graph(*values)
        outputs = [x for k, x in enumerate(results) if k not in self._updates]
        updates = {str(self._keys[i]): results[k] for k, i in self._updates.items()}
        return outputs[0] if self._is_single else outputs, {**state, **updates}

    def get_state(self) -> State:
        """Return copies of the current values of the shared variables. A generator is a key."""
        return {
            key: jax.tree.map(_convert_to_jax, v.get_value(return_internal_type=True))
            for key, v in self.variables.items()
        }

    def set_state(self, state: State) -> None:
        """Store the values of `state`, which may omit keys, in the shared variables."""
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(state)):
            raise TypeError("Cannot store a traced state. Return it from the trace.")
        variables = {key: self.variables[key] for key in state}
        # Validate every value before storing any.
        values = [_convert_to_host(v, state[key]) for key, v in variables.items()]
        for variable, value in zip(variables.values(), values, strict=True):
            variable.set_value(value)


def _get_rewritten_graph(compiled: Function) -> FunctionGraph:
    """Return the graph of `compiled`, updates included, as JAX mode rewrites it."""
    maker = compiled.maker
    if isinstance(maker.linker, JAXLinker):
        return maker.fgraph
    outputs = [spec.variable for spec in maker.outputs]
    outputs += [spec.update for spec in maker.inputs if spec.update is not None]
    fgraph = FunctionGraph([spec.variable for spec in maker.inputs], outputs)
    JAX.optimizer.rewrite(fgraph)
    return fgraph


def _check_argument(variable: Variable, value: PyTree) -> None:
    """Raise unless the array `value` has a shape and a kind of dtype that `variable` takes."""
    expected = variable.type
    array = value.data if isinstance(value, PaddedArray) else value
    array = np.asarray(array) if isinstance(array, int | float | complex) else array
    if not (hasattr(expected, "numpy_dtype") and hasattr(array, "shape")):
        return
    is_valid = len(array.shape) == expected.ndim and (
        isinstance(value, PaddedArray)
        or all(n in (None, m) for n, m in zip(expected.shape, array.shape, strict=True))
    )
    is_truncated = jnp.issubdtype(array.dtype, jnp.inexact) and not np.can_cast(
        "complex64" if array.dtype.kind == "c" else "float16",
        expected.dtype,
        "same_kind",
    )
    if not is_valid or is_truncated:
        raise TypeError(
            f"Expected {expected} for {variable}, got {array.dtype} of shape {array.shape}"
        )


def _convert_to_jax(value: Any) -> PyTree:
    if isinstance(value, np.random.Generator):
        return keys.convert_to_key(DeviceGenerator.from_host(value).data)
    if not isinstance(value, np.ndarray | np.generic):
        return jax_typify(value)
    with jax.enable_x64(jax.enable_x64.value or is_wide_array(np.asarray(value))):
        return jnp.array(value)


def _convert_to_host(variable: SharedVariable, value: PyTree) -> object:
    """Return the `value` of a state as one that the type of `variable` has accepted."""

    def convert_leaf(x: PyTree) -> object:
        if isinstance(x, BCOO):
            # Unused elements have indices beyond the shape.
            indices = np.asarray(x.indices)
            is_used = (indices < x.shape).all(axis=1)
            elements = np.asarray(x.data)[is_used], tuple(indices[is_used].T)
            matrix = scipy.sparse.coo_matrix(elements, x.shape)
            return matrix.asformat(variable.type.format)
        return np.array(x.remove_padding() if isinstance(x, PaddedArray) else x)

    if isinstance(variable.type, RandomType):
        return DeviceGenerator.from_host(value).to_host()
    is_leaf = lambda x: isinstance(x, PaddedArray | BCOO)
    return variable.type.filter(jax.tree.map(convert_leaf, value, is_leaf=is_leaf))
