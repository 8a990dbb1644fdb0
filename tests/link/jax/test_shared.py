"""Shared variables on the device."""

import copy
import copyreg
import gc
import pickle
import random

import jax
import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.compile.executor import Function
from pytensor.link.jax.runtime import tensor_arguments
from tests.link.jax.helpers import (
    compile_function,
    count_allocated_bytes,
    get_program,
    record_compilations,
)


def count_device_bytes():
    gc.collect()
    buffers = {a.unsafe_buffer_pointer(): a.nbytes for a in jax.live_arrays() if a.size}
    return sum(buffers.values())


@pytest.fixture
def transfer_sizes(monkeypatch):
    """The size of each NumPy array that reaches a program or a device."""
    sizes, make_argument, upload = (
        [],
        tensor_arguments.TensorHandler.make_argument,
        tensor_arguments.upload_array,
    )

    def record_argument(self, call):
        argument, key = make_argument(self, call)
        sizes.extend(
            x.size for x in jax.tree.leaves(argument) if isinstance(x, np.ndarray)
        )
        return argument, key

    monkeypatch.setattr(
        tensor_arguments.TensorHandler, "make_argument", record_argument
    )
    monkeypatch.setattr(
        tensor_arguments,
        "upload_array",
        lambda x, placement: sizes.append(x.size) or upload(x, placement),
    )
    return sizes


@pytest.mark.parametrize("is_updated", [False, True])
def test_shared_table_is_uploaded_and_stored_once(transfer_sizes, is_updated):
    before, data = (
        count_device_bytes(),
        np.random.default_rng(0).normal(size=(5000, 40)),
    )
    table, i = pytensor.shared(data), pt.lscalar("i")
    rows = table[i : i + 8]
    fn = compile_function(
        [i], rows.sum(), updates={table: rows.set(-rows)} if is_updated else {}
    )
    fn(0)
    addresses = set()
    for k in range(1, 6):
        assert np.isclose(fn(8 * k), data[8 * k : 8 * k + 8].sum())
        assert table.get_value().shape == data.shape
        fn._validate_inputs([0], {})
        addresses.add(fn.vm.dry_run()[1].arguments[1].unsafe_buffer_pointer())
    assert (transfer_sizes, len(addresses)) == ([data.size], 1)
    assert count_device_bytes() - before < 1.1 * data.nbytes
    assert count_allocated_bytes(fn, 0) < 0.1 * data.nbytes


def test_fallible_update_does_not_copy_table():
    table, t = pytensor.shared(np.ones((5000, 40))), pt.dscalar("t")
    i = t.astype("int64")
    rows = table[i : i + 8]
    fn = compile_function([t], table[i + 9].sum(), updates={table: rows.set(rows * 2)})
    assert (fn(9.0), fn(0.0)) == (40, 80)
    assert get_program(fn, 0.0).can_fail
    assert count_allocated_bytes(fn, 0.0) < 100_000


def test_borrowed_table_is_sliced_on_host(transfer_sizes):
    data, order, i = np.zeros((5000, 4)), np.arange(5000)[::-1], pt.lscalar("i")
    table = pytensor.shared(data, borrow=True)
    outputs = [table[i : i + 8], table[pytensor.shared(order)[i : i + 2]], table.shape]
    fn = compile_function([i], outputs)
    for start in (0, 4997, 16):
        data[:] = np.arange(data.size).reshape(data.shape) + start
        window, gathered, shape = fn(start)
        assert np.array_equal(window, data[start : start + 8])
        assert np.array_equal(gathered, data[order[start : start + 2]])
        assert tuple(shape) == data.shape
    assert max(transfer_sizes) < data.size


def test_function_sees_mutation_through_borrowed_view():
    state = pytensor.shared(np.zeros(4))
    total = compile_function([], state.sum())
    assert total() == 0
    view = state.get_value(borrow=True)[1:]
    for k in (1, 2):
        view[0] = k
        assert total() == k
    view[0] = 3
    del view
    assert total() == 3


def test_update_stores_runtime_length():
    data, batch = np.arange(100.0), pytensor.shared(np.zeros(0))
    a, b = pt.lscalars("a", "b")
    load = compile_function([a, b], [], updates={batch: pytensor.shared(data)[a:b]})
    use = compile_function([], [batch.mean(), batch * 2])
    load(3, 20)
    with record_compilations() as compilations:
        for stop in range(20, 35):
            load(3, stop)
            mean, doubled = use()
            assert float(mean) == data[3:stop].mean()
            assert np.array_equal(doubled, 2 * data[3:stop])
            assert np.array_equal(batch.get_value(), data[3:stop])
    assert len(compilations) <= 2


def test_growing_update_compiles_few_programs():
    log, t = pytensor.shared(np.zeros(0)), pt.dscalar("t")
    append = compile_function(
        [t], log.sum(), updates={log: pt.concatenate([log, t[None]])}
    )
    with record_compilations() as compilations:
        totals = [float(append(k)) for k in range(100)]
    assert totals == [k * (k - 1) / 2 for k in range(100)]
    assert log.get_value().tolist() == list(range(100))
    assert len(compilations) <= 15


def test_results_are_not_donated_by_later_calls():
    state, other = pytensor.shared(np.zeros(3)), pytensor.shared(np.zeros(3))
    new = state + 1
    fn = compile_function([], [state, new], updates={state: new, other: new})
    read_state = compile_function([], state)
    results = [
        (*fn(), read_state(), state.get_value(return_internal_type=True))
        for _ in range(3)
    ]
    assert [[x[0] for x in result] for result in results] == [
        [k, k + 1, k + 1, k + 1] for k in range(3)
    ]


def test_updates_swap_two_variables():
    a, b = pytensor.shared(np.zeros(2)), pytensor.shared(np.ones(2))
    swap = compile_function([], [], updates={a: b, b: a + 2})
    swap(), swap()
    assert (a.get_value()[0], b.get_value()[0]) == (2, 3)


def test_shared_copies_jax_array():
    array = jax.numpy.arange(3.0)
    state = pytensor.shared(array, name="state")
    compile_function([], [], updates={state: state + 1})()
    assert (array.tolist(), state.get_value().tolist()) == ([0, 1, 2], [1, 2, 3])
    with pytest.raises(TypeError, match="dimensions"):
        state.set_value(array[None])
    assert state.get_value().tolist() == [1, 2, 3]


def test_pickle_holds_only_numpy_data():
    state = pytensor.shared(np.zeros(3))
    compile_function([], [], updates={state: state + 1})()
    stored = pickle.dumps(state)
    assert b"pytensor.link.jax" not in stored and b"jax._src" not in stored
    assert pickle.loads(stored).container.storage[0].tolist() == [1, 1, 1]


def test_unpickling_converts_upstream_device_array():
    state = pytensor.shared(np.int8(0))
    state.container.storage[0] = jax.numpy.array(3)
    value = pickle.loads(pickle.dumps(state)).container.storage[0]
    assert (type(value), value.dtype, value) == (np.ndarray, "int8", 3)


def test_function_pickled_by_upstream_after_update_loads():
    state = pytensor.shared(np.zeros(2))
    fn = compile_function([], state * 2, updates={state: state + 1})
    construct, (maker, containers, _, trust) = copyreg.dispatch_table[type(fn)](fn)
    state.container.storage[0] = value = jax.numpy.ones(2)
    parts = pickle.loads(pickle.dumps((maker, containers, [value], trust)))
    assert construct(*parts)().tolist() == [2, 2]


def test_host_function_sees_device_updates():
    state = pytensor.shared(np.zeros(2))
    host_function = compile_function([], state.sum(), "FAST_COMPILE")
    step = compile_function([], [], updates={state: state + 1})
    for total in (2, 4):
        step()
        assert pickle.loads(pickle.dumps(host_function))() == host_function() == total
    assert type(host_function) is type(step) is Function


def test_interleaved_back_ends_and_copies_match_model():
    """A seeded state machine, compared with a NumPy model."""
    state, i = pytensor.shared(np.zeros(6)), pt.lscalar("i")
    modes = ["JAX", "JAX", "NUMBA", "CVM"]
    steps = [
        compile_function([i], [], m, updates={state: state[i].inc(1.0)})
        for m in modes[1:]
    ]
    reads = [compile_function([], state * 1.5, m) for m in modes[1:]]
    t = pt.dscalar("t")
    double_and_index = compile_function(
        [t], state[pt.floor(t).astype("int64")], updates={state: state * 2}
    )
    rng, model, results = random.Random(0), np.zeros(6), []

    def increment_element():
        k = rng.randrange(6)
        rng.choice(steps + steps[:1])(k)
        model[k] += 1

    def read_state():
        result = rng.choice(reads)()
        results.append((result, model * 1.5))

    def raise_index_error():
        with pytest.raises(IndexError):
            double_and_index(6.0) if rng.random() < 0.5 else steps[0](6)

    def double_state():
        results.append((double_and_index(1.0), model[1]))
        model[:] *= 2

    def set_value():
        model[:] = [rng.randrange(9) for _ in model]
        value = model.copy()
        state.set_value(
            rng.choice([value, jax.numpy.array(value)]), borrow=rng.random() < 0.5
        )

    def mutate_borrowed_array():
        value = state.get_value(borrow=True)
        for _ in range(2):
            value[0] = model[0] = rng.randrange(9)
            read_state()

    def update_clone():
        clone = rng.choice([copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))])(
            steps[0]
        )
        clone(0)
        assert np.array_equal(clone.get_shared()[0].get_value(), model + np.eye(6)[0])

    def copy_function():
        steps[0] = steps[0].copy()

    actions = [
        increment_element,
        read_state,
        raise_index_error,
        double_state,
        set_value,
        mutate_borrowed_array,
    ] * 8 + [update_clone, copy_function]
    for action in rng.choices(actions, k=400):
        action()
        if rng.random() < 0.5:
            assert type(state.get_value()) is np.ndarray
            assert np.array_equal(state.get_value(), model), action.__name__
    assert all(np.array_equal(result, expected) for result, expected in results)
