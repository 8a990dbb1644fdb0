"""Each Op's declared dtypes and shapes, against what its `perform` returns."""

import inspect
import itertools
import warnings

import numpy as np
import pytest
import scipy.sparse

import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort
from pytensor.scalar.basic import ScalarOp
from pytensor.sparse.type import SparseTensorType
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.utils import import_func_from_string
from tests.reference import REFERENCE, compile_function
from tests.tensor.op_samples import SAMPLES, VALUES


DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
COMMON_DTYPES = ("bool", "int8", "int64", "float32", "complex64")


@pytest.fixture(autouse=True)
def disable_c_and_warnings():
    flags = pytensor.config.change_flags(cxx="", mode=REFERENCE)
    with flags, warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


def get_value(variable, values):
    if variable in values:
        return values[variable]
    return variable.get_value() if hasattr(variable, "get_value") else variable.data


def perform_node(node, inputs):
    """Return the outputs of `node`, or None if `perform` rejects `inputs`."""
    storage = [[None] for _ in node.outputs]
    try:
        if isinstance(node.op, Elemwise):
            node.op.prepare_node(node, None, None, "py")
        node.op.perform(node, inputs, storage)
    except (TypeError, ValueError, NotImplementedError, IndexError):
        return None
    return [value for [value] in storage]


def assert_declared_types(node, results):
    for variable, value in zip(node.outputs, results, strict=True):
        if isinstance(variable.type, pt.TensorType | SparseTensorType):
            value = value if scipy.sparse.issparse(value) else np.asarray(value)
            actual = variable.type.clone(dtype=value.dtype.name, shape=value.shape)
            input_types = [x.type for x in node.inputs]
            assert variable.type.is_super(actual), f"{node.op} of {input_types}"


def check_graph(outputs, values, op_types):
    """Check each node, add its results to `values`, and return whether all of them ran."""
    for node in toposort(outputs):
        inputs = [get_value(x, values) for x in node.inputs]
        variants = [node]
        if isinstance(node.op, Blockwise) and not node.op.batch_ndim(node):
            variants.append(node.op.core_op.make_node(*(x.type() for x in node.inputs)))
        if isinstance(variants[-1].op, OpFromGraph):
            variants = variants[-1:]
        for variant in variants:
            if isinstance(variant.op, OpFromGraph):
                fgraph = variant.op.fgraph
                inner_values = dict(zip(fgraph.inputs, inputs, strict=True))
                if not check_graph(fgraph.outputs, inner_values, op_types):
                    return False
                results = [get_value(x, inner_values) for x in fgraph.outputs]
            elif (results := perform_node(variant, inputs)) is None:
                return False
            assert_declared_types(variant, results)
            op_types.add(type(variant.op))
        values.update(zip(node.outputs, results, strict=True))
    return True


def build_sample(sample, dtypes, static_shapes=True):
    """Return the inputs with their values, and the outputs.

    The first input has ``dtypes[0]``, and the others ``dtypes[1]``.
    """
    if not isinstance(sample, tuple):
        sample = sample, inspect.signature(sample).parameters
    build_graph, names = sample
    values = {}
    for index, name in enumerate(names):
        value = VALUES[name].astype(dtypes[min(index, 1)])
        shape = value.shape if static_shapes else (None,) * value.ndim
        values[pt.tensor(dtype=value.dtype, shape=shape)] = value
    outputs = build_graph(*values)
    return values, list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def check_samples(samples, dtype_pairs):
    """Return the types of the Ops that were checked."""
    op_types = set()
    for sample, dtypes in itertools.product(samples, dtype_pairs):
        try:
            values, outputs = build_sample(sample, dtypes)
        except (TypeError, ValueError, NotImplementedError, AssertionError):
            continue  # `make_node` rejects these dtypes.
        check_graph(outputs, values, op_types)
    return op_types


@pytest.mark.parametrize("family", SAMPLES)
@pytest.mark.parametrize(
    "dtype_pairs",
    [
        pytest.param([(dtype, dtype) for dtype in COMMON_DTYPES], id="common"),
        pytest.param(
            list(itertools.product(DTYPES, repeat=2)), id="all", marks=pytest.mark.slow
        ),
    ],
)
def test_perform_returns_declared_types(family, dtype_pairs):
    assert check_samples(SAMPLES[family], dtype_pairs)


@pytest.mark.slow
@pytest.mark.parametrize("family", SAMPLES)
def test_inferred_shapes_match_perform(family):
    checked_count = 0
    for sample in SAMPLES[family]:
        for dtype in ("float64", "int64"):
            try:
                values, outputs = build_sample(sample, (dtype, dtype), False)
            except (TypeError, ValueError, NotImplementedError, AssertionError):
                continue
            inputs, arguments = list(values), list(values.values())
            if check_graph(outputs, values, set()):
                mode = REFERENCE.including("ShapeOpt", "canonicalize")
                shapes = compile_function(inputs, [x.shape for x in outputs], mode)(
                    *arguments
                )
                assert list(map(tuple, shapes)) == [
                    np.shape(values[x]) for x in outputs
                ]
                checked_count += 1
                break
    assert checked_count


def list_subclasses(base):
    return {base}.union(*map(list_subclasses, base.__subclasses__()))


UNSAMPLED_OPS = {
    # These return no tensor.
    *("AbstractRNGConstructor", "MakeSlice"),
    # These cast their solution to the type of its initial value, which must be a float.
    *("MinimizeOp", "MinimizeScalarOp", "RootOp", "RootScalarOp"),
    # Only rewrites create these, in place of an Op that has a sample.
    *("DynamicIncSubtensor", "DynamicSubtensor", "SliceLength", "Shape_i"),
}


@pytest.mark.slow
def test_every_op_with_perform_has_a_sample():
    samples = [sample for family in SAMPLES.values() for sample in family]
    checked = check_samples(samples, [("float64", "float64"), ("int64", "int64")])
    missing = {
        op_type.__name__
        for op_type in list_subclasses(Op)
        if op_type.__module__.startswith(("pytensor.tensor.", "pytensor.sparse."))
        and ".rewriting" not in op_type.__module__
        and "perform" in vars(op_type)
        and not any(issubclass(other, op_type) for other in checked)
    }
    assert not missing - UNSAMPLED_OPS, " ".join(sorted(missing - UNSAMPLED_OPS))


SCALAR_OPS = {
    name: op
    for module in (pytensor.scalar.basic, pytensor.scalar.math)
    for name, op in vars(module).items()
    if isinstance(op, ScalarOp) and hasattr(op, "nfunc_spec")
}


@pytest.mark.parametrize("name", SCALAR_OPS)
def test_scalar_op_declares_kind_of_numpy_result(name):
    """`Elemwise.perform` casts to the declared dtype, which would hide a wrong one."""
    op = SCALAR_OPS[name]
    numpy_name, input_count, _ = op.nfunc_spec
    numpy_function, checked_count = import_func_from_string(numpy_name), 0
    for first, other in itertools.product(COMMON_DTYPES, repeat=2):
        arrays = [np.ones(1, d) for d in [first, *[other] * input_count][:input_count]]
        try:
            declared = Elemwise(op)(*arrays).type.numpy_dtype
            actual = numpy_function(*arrays).dtype
        except (TypeError, NotImplementedError):
            continue
        # NumPy has no Boolean loop for the square or the quotient, which are 0 or 1.
        if (declared, actual) != ("bool", "int8"):
            assert np.can_cast(actual, declared, "same_kind"), (first, other)
        checked_count += 1
    assert checked_count
