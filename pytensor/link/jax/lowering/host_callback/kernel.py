"""A node as a function of NumPy arrays, which a host callback runs."""

import hashlib
from collections.abc import Sequence
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np

from pytensor.compile.mode import Mode
from pytensor.compile.side_effects import may_have_side_effects
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op, _NoPythonOp
from pytensor.graph.traversal import toposort
from pytensor.link.c.op import _NoPythonCOp
from pytensor.link.jax.core.errors import make_unsupported_error
from pytensor.link.jax.core.packed_list import PackedList
from pytensor.link.jax.core.padded import Padded, Value
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.sparse_matrix import SparseMatrix
from pytensor.link.jax.lowering.host_callback.handles import HostHandle, get_host_value
from pytensor.link.locks import Lock
from pytensor.printing import Print
from pytensor.scalar.basic import ScalarType
from pytensor.sparse.basic import CSM, CSMProperties
from pytensor.sparse.type import SparseTensorType
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.optimize import ScipyWrapperOp
from pytensor.tensor.random.type import RandomGeneratorType
from pytensor.tensor.type import DenseTensorType
from pytensor.typed_list.basic import make_list
from pytensor.typed_list.type import TypedListType


# Ops keep state between calls, and JAX may call back on several threads at once.
_locks: WeakValueDictionary[int, Any] = WeakValueDictionary()
# An Op that inherits one of these can run only by its C code or its own `make_thunk`.
_PERFORM_STUBS = Op.perform, _NoPythonOp.perform, _NoPythonCOp.perform


def is_generator(variable: Variable) -> bool:
    return isinstance(variable.type, RandomGeneratorType)


def is_sparse(variable: Variable) -> bool:
    return isinstance(variable.type, SparseTensorType)


def is_print(op: Op) -> bool:
    return type(op).perform is Print.perform


def has_perform(op_type: type[Op]) -> bool:
    return not (op_type.perform is Op.perform and op_type.make_thunk is Op.make_thunk)


def require_perform(path: Sequence[Apply]) -> None:
    """Raise `NotImplementedError` if the host cannot run the last node of `path`."""
    node = path[-1]
    if not has_perform(type(node.op)):
        problem = "No JAX conversion for the given `Op`, and it has no `perform`."
        raise make_unsupported_error(path, problem, "Register one with `jax_funcify`.")
    for variable in node.outputs:
        sparse_format = getattr(variable.type, "format", None)
        if not (_is_array(variable) or sparse_format in ("csr", "csc")):
            raise _make_transfer_error(path, variable)


def _is_array(variable: Variable) -> bool:
    return isinstance(variable.type, DenseTensorType | ScalarType | RandomGeneratorType)


def _make_transfer_error(path: Sequence[Apply], variable: Variable) -> Exception:
    return make_unsupported_error(
        path,
        "No JAX conversion for the given `Op`, and a value of type "
        f"{variable.type} cannot pass between the device and the host.",
        "Register one with `jax_funcify`, or use another back end.",
    )


def flatten_value(scope: Scope, variable: Variable, value: Value) -> list[Padded]:
    """Return the dense tensors that carry the traced `value` of `variable` to the host."""
    if isinstance(variable, Constant) or value is None:
        return []
    if is_generator(variable):
        return [Padded.from_array(value["jax_state"])]
    match value:
        case Padded():
            return [value]
        case SparseMatrix() if value.format == variable.type.format:
            return value.get_csm_properties(scope)
        case PackedList():
            return value.get_items(scope)
        case HostHandle(object_id):
            return [Padded.from_array(object_id)]
    raise _make_transfer_error(scope.path, variable)


class HostKernel:
    """A copy of a node, in a graph whose `inputs` and `outputs` are dense or generators.

    For a product of two sparse matrices, that graph is::

        csm_properties(CSR(*inputs[:4]) * CSR(*inputs[4:]))

    Parameters
    ----------
    counts
        The number of dense operands for each input of `node`. A constant has none, since
        it stays on the host.
    op
        The Op to run instead of that of `node`.

    Attributes
    ----------
    source
        The `node` of which this is a copy.
    """

    def __init__(self, node: Apply, counts: Sequence[int], op: Op | None = None):
        self.source = node
        self.has_side_effects = op is not None or may_have_side_effects(node.op)
        self.inputs: list[Variable] = []
        #: The outputs of evaluations made while tracing, by the digest of their inputs.
        self._prefetched: dict[bytes, list[np.ndarray]] = {}
        inputs = [*map(self._add_input, node.inputs, counts)]
        op = op or _prepare_for_host(node.op)
        self.node = Apply(op, inputs, [v.type() for v in node.outputs])
        self.node.tag.__update__(node.tag)
        self.outputs: list[Variable] = [
            part
            for v in self.node.outputs
            for part in (_get_csm_properties(v) if is_sparse(v) else [v])
        ]
        # The value of a `Print` stays on the device.
        self._returned_outputs = [] if is_print(op) else self.outputs
        nodes = list(toposort(self.outputs))
        cells = {
            v: [getattr(v, "data", None)] for n in nodes for v in n.inputs + n.outputs
        }
        self._thunks = [
            n.op.make_thunk(n, cells, None, [], impl=_choose_impl(n.op)) for n in nodes
        ]
        self._cells = {
            v: cell for v, cell in cells.items() if not isinstance(v, Constant)
        }
        self._lock = _locks.setdefault(id(node.op), Lock())

    def _add_input(self, variable: Variable, count: int) -> Variable:
        """Append `count` dense inputs, and return the copy of `variable` that they form."""
        if isinstance(variable, Constant):
            return variable
        copy: Any
        if isinstance(variable.type, TypedListType):
            parts = [variable.type.ttype() for _ in range(count)]
            copy = make_list(parts) if parts else Constant(variable.type, [])
        elif not count:
            return Constant(variable.type, None)
        elif is_sparse(variable):
            parts = [part.type() for part in _get_csm_properties(variable)]
            copy = Apply(CSM(variable.type.format), parts, [variable.type()]).out
        else:
            parts = [copy := variable.type()]
        self.inputs += parts
        return copy

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the outputs for `arrays`. A generator is passed and returned as a JAX key."""
        cells = self._cells
        with self._lock:
            if self._prefetched:
                outputs = self._prefetched.pop(self.compute_digest(arrays), None)
                if outputs is not None:
                    return outputs
            try:
                for variable, array in zip(self.inputs, arrays, strict=True):
                    cells[variable][0] = _decode_input(variable, array)
                for thunk in self._thunks:
                    thunk()
                return [_encode_output(v, cells[v][0]) for v in self._returned_outputs]
            finally:
                for cell in cells.values():
                    cell[0] = None

    def prefetch_outputs(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the outputs for `arrays`, and cache them for the next call with equal inputs."""
        with self._lock:
            outputs = [array.copy() for array in self(arrays)]
            self._prefetched[self.compute_digest(arrays)] = outputs
        return outputs

    def compute_digest(self, arrays: Sequence[np.ndarray]) -> bytes:
        """Return a hash of the shapes and values of the inputs that `arrays` carry."""
        digest = hashlib.sha256()
        for variable, array in zip(self.inputs, arrays, strict=True):
            if not _is_array(variable):
                array = np.asarray(id(get_host_value(array)))
            digest.update(repr(array.shape).encode())
            digest.update(np.ascontiguousarray(array))
        return digest.digest()


def _get_csm_properties(matrix: Variable) -> list[Variable]:
    return CSMProperties().make_node(matrix).outputs


def _prepare_for_host(op: Op) -> Op:
    """Compile the objective of a SciPy solver, which JAX mode has not rewritten."""
    if isinstance(op, ScipyWrapperOp):
        solver = op.clone_with_inner_graph(op.fgraph)
        solver._fn = solver.compile_fn(Mode("vm", "fast_run"))
        return cast(Op, solver)
    if isinstance(op, Blockwise) and isinstance(op.core_op, ScipyWrapperOp):
        return Blockwise(_prepare_for_host(op.core_op), signature=op.signature)
    return op


def _choose_impl(op: Op) -> str | None:
    """Return the ``impl`` for `make_thunk`. Prefer `perform`, which needs no C compiler."""
    return None if type(op).perform in _PERFORM_STUBS else "py"


def _decode_input(variable: Variable, array: np.ndarray) -> object:
    """Return the value of `variable` that `array` carries, as `perform` expects it."""
    if is_generator(variable):
        return np.random.default_rng(array)
    if not _is_array(variable):
        return get_host_value(array)
    # A copy, since an Op may retain or mutate its input.
    array = np.array(array, variable.type.dtype)
    return array[()] if isinstance(variable.type, ScalarType) else array


def _encode_output(variable: Variable, value: Any) -> np.ndarray:
    """Return the `value` that `perform` stored for `variable`, as an array of its dtype."""
    if is_generator(variable):
        return value.integers(1 << 32, size=2, dtype=np.uint32)
    if value is None:
        raise ValueError(f"`perform` stored no value in output {variable.index}")
    array, dtype = np.asarray(value), np.dtype(variable.type.dtype)
    if np.can_cast(array.dtype, dtype, "same_kind" if dtype.kind in "fc" else "safe"):
        return array.astype(dtype, copy=False)
    with np.errstate(invalid="ignore"):
        result = array.real.astype(dtype)
    if not np.array_equal(array, result, equal_nan=array.dtype != object):
        raise TypeError(
            f"{variable.owner_op} declares an output as {dtype}, which cannot represent "
            f"its {array.dtype} result. Correct the dtype in `make_node`."
        )
    return result
