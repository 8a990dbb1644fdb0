import itertools
import pickle

import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.gradient import pushforward, verify_grad
from pytensor.graph.replace import vectorize_graph
from pytensor.tensor.dynamic_subtensor import SliceLength
from pytensor.tensor.subtensor import DynamicIncSubtensor, DynamicSubtensor
from tests.tensor.helpers import PERFORM, REFERENCE, find_nodes, rewrite_for_jax


FULL = (slice(0, 1, 2),)
MIXED = (0, slice(1, 2))
BOUNDS = list(itertools.product(range(-7, 8), range(-7, 8), (-7, -2, -1, 1, 3)))


def update_copy(x, index, y, overwrite):
    x = x.copy()
    x[index] = y if overwrite else x[index] + y
    return x


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "mode",
    [PERFORM, REFERENCE, Mode("cvm", None), "NUMBA"],
    ids=["perform", "py", "cvm", "numba"],
)
def test_dynamic_ops_match_numpy(mode):
    x, bounds = pt.dvector("x"), pt.lscalars("start", "stop", "step")
    outputs = [
        SliceLength()(x.shape[0], *bounds),
        DynamicSubtensor(FULL)(x, *bounds),
        *(DynamicIncSubtensor(FULL, flag)(x, 0.5, *bounds) for flag in (True, False)),
    ]
    fn = pytensor.function([x, *bounds], outputs, mode=mode)
    value = np.arange(5.0)
    for args in BOUNDS:
        length, read, written, incremented = fn(value, *args)
        index = slice(*args)
        assert length == len(value[index])
        assert read.tolist() == value[index].tolist()
        assert written.tolist() == update_copy(value, index, 0.5, True).tolist()
        assert incremented.tolist() == update_copy(value, index, 0.5, False).tolist()
    with pytest.raises(ValueError, match="step cannot be zero"):
        fn(value, 0, 3, 0)


@pytest.mark.parametrize("mode", [PERFORM, REFERENCE], ids=["perform", "lowered"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "uint64"])
def test_dynamic_ops_accept_dtype_limits(dtype, mode):
    x, bounds = pt.dvector("x"), [pt.scalar(dtype=dtype) for _ in range(3)]
    outputs = [DynamicSubtensor(FULL)(x, *bounds), SliceLength()(x.shape[0], *bounds)]
    fn = pytensor.function([x, *bounds], outputs, mode=mode)
    value, limits = np.arange(300.0), np.iinfo(dtype)
    for args in itertools.product((limits.min, 1, limits.max), repeat=3):
        if args[2] != 0:
            read, length = fn(value, *(np.array(arg, dtype) for arg in args))
            assert read.tolist() == value[slice(*args)].tolist()
            assert length == len(read)


@pytest.mark.parametrize("mode", [PERFORM, REFERENCE], ids=["perform", "lowered"])
def test_slice_length_accepts_omitted_bounds(mode):
    n, k = pt.lscalars("n", "k")
    flag_sets = list(itertools.product((False, True), repeat=3))
    lengths = [
        SliceLength()(n, *(k if g else None for g in flags)) for flags in flag_sets
    ]
    fn = pytensor.function([n, k], lengths, mode=mode)
    for size, bound in itertools.product((0, 1, 5), (-9, -2, 2, 9)):
        slices = [slice(*(bound if g else None for g in flags)) for flags in flag_sets]
        assert fn(size, bound) == [len(range(size)[s]) for s in slices]


def test_dynamic_ops_infer_shapes():
    x, (i, a, b) = pt.tensor("x", shape=(4, 6, 3)), pt.lscalars("i", "a", "b")
    assert DynamicSubtensor(MIXED)(x, i, 1, 3).type.shape == (2, 3)
    read = DynamicSubtensor(MIXED)(x, i, a, b)
    assert read.type.shape == (None, 3)
    update = DynamicIncSubtensor(MIXED)(x, 1.0, i, a, b)
    assert update.type == x.type

    fgraph = rewrite_for_jax([x, i, a, b], [read.shape[0], update.shape])
    assert [node.op for node in fgraph.toposort()] == [SliceLength()]


def test_make_node_rejects_invalid_indices():
    x, op = pt.vector("x"), DynamicSubtensor((slice(0, None),))
    for index in (pt.dscalar(), pt.lvector(), pt.scalar(dtype="bool")):
        with pytest.raises(TypeError, match="integer scalar"):
            op(x, index)
    with pytest.raises(ValueError, match="takes 1 indices"):
        op(x, 1, 2)
    with pytest.raises(IndexError, match="too many indices"):
        DynamicSubtensor(MIXED)(x, 0, 1, 2)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("y_shape", [(), (1, 2), (3, 2)])
def test_pullback_matches_finite_differences(y_shape, overwrite):
    def update_and_read(x, y):
        out = DynamicIncSubtensor(MIXED, overwrite)(x, y, 1, -3, 9)
        return DynamicSubtensor((slice(None), slice(0, None)))(out, 1)

    rng = np.random.default_rng(0)
    point = [rng.normal(size=(2, 4, 2)), rng.normal(size=y_shape)]
    verify_grad(update_and_read, point, n_tests=1, rng=rng, mode=PERFORM)


@pytest.mark.parametrize("overwrite", [False, True])
def test_pushforward_accepts_one_tangent(overwrite):
    x, y, tangent = pt.dvectors("x", "y", "tangent")
    update = DynamicIncSubtensor(FULL, overwrite)(x, y, 0, 4, 2)
    out = DynamicSubtensor((slice(0, None),))(update, 1)
    point = {x: np.zeros(4), y: np.zeros(2)}
    for wrt, value, expected in (
        (x, [1.0, 2.0, 3.0, 4.0], [2, 0 if overwrite else 3, 4]),
        (y, [1.0, 2.0], [0, 2, 0]),
    ):
        result = pushforward(out, wrt, tangent, use_op_pushforward=True)
        inputs = {**point, tangent: value}
        actual = result.eval(inputs, mode=PERFORM, on_unused_input="ignore")
        assert actual.tolist() == expected


@pytest.mark.parametrize("batched", ["x", "y", "i", "ab", "xy", "xyiab"])
def test_vectorize_matches_unbatched_ops(batched):
    core = dict(x=pt.dtensor3(), y=pt.dvector(), **{k: pt.lscalar() for k in "iab"})
    x, y, i, a, b = core.values()
    outputs = [
        DynamicSubtensor(MIXED)(x, i, a, b),
        *(DynamicIncSubtensor(MIXED, flag)(x, y, i, a, b) for flag in (True, False)),
        SliceLength()(5, a, b, None),
    ]
    rng = np.random.default_rng(0)
    values = dict(
        x=rng.normal(size=(3, 2, 5, 4)),
        y=rng.normal(size=(3, 4)),
        i=np.array([0, -1, 1]),
        a=np.array([0, -3, 3]),
        b=np.array([2, -1, 9]),
    )
    replace = {
        core[k]: pt.tensor(dtype=core[k].dtype, shape=values[k].shape) for k in batched
    }
    inputs = [replace.get(v, v) for v in core.values()]
    fn = pytensor.function(inputs, vectorize_graph(outputs, replace), mode=PERFORM)
    results = fn(*(v if k in batched else v[0] for k, v in values.items()))

    core_fn = pytensor.function(list(core.values()), outputs, mode=PERFORM)
    for batch_index in range(3):
        expected = core_fn(
            *(v[batch_index if k in batched else 0] for k, v in values.items())
        )
        for actual, expected_value in zip(results, expected, strict=True):
            np.testing.assert_array_equal(
                actual[batch_index] if actual.ndim > expected_value.ndim else actual,
                expected_value,
            )


def test_vectorize_rejects_unequal_lengths():
    x, stop, stops = pt.dvector("x"), pt.lscalar("stop"), pt.lvector("stops")
    out = vectorize_graph(DynamicSubtensor((slice(None, 0),))(x, stop), {stop: stops})
    fn = pytensor.function([x, stops], out, mode=PERFORM)
    assert fn(np.arange(2.0), [2, 7]).tolist() == [[0, 1], [0, 1]]
    with pytest.raises(ValueError, match="same length"):
        fn(np.arange(2.0), [2, 1])


def test_other_back_ends_lower_hoisted_slices():
    x, n = pt.dvector("x"), pt.lscalar("n")
    out = pytensor.scan(
        lambda s, x, n: s * DynamicSubtensor((slice(None, 0),))(x, n).sum(),
        sequences=x,
        non_sequences=[x, n],
        return_updates=False,
    )
    fgraph = rewrite_for_jax([x, n], [out], Mode("py", "fast_run"))
    assert not find_nodes(fgraph, DynamicSubtensor)


def test_dynamic_ops_print_and_pickle():
    ops = {
        DynamicSubtensor(MIXED): "DynamicSubtensor{i, start:stop}",
        DynamicIncSubtensor(FULL): "DynamicIncSubtensor{start:stop:step}",
        DynamicIncSubtensor(FULL, True): "DynamicSetSubtensor{start:stop:step}",
        SliceLength(): "SliceLength",
    }
    for op, text in ops.items():
        assert str(op) == text
        assert ops[pickle.loads(pickle.dumps(op))] == text
