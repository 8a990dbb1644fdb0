"""A host Op runs once for each evaluation in the graph, and only on valid inputs."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import JAX, Mode
from pytensor.compile.ops import wrap_py
from pytensor.graph import Op
from pytensor.link.jax import JAXLinker, explain
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.link.jax.lowering.host_callback import evaluations
from pytensor.link.jax.runtime.outputs import OutputHandler
from pytensor.link.jax.runtime.program import CompiledProgram
from pytensor.printing import Print
from pytensor.scalar.basic import UnaryScalarOp
from pytensor.tensor.elemwise import Elemwise
from tests.link.jax.helpers import compile_standalone, get_program
from tests.reference import assert_same, compile_function, scan


x, step = pt.dvector("x"), pt.lscalar("step")


class Reader:
    """A data source whose batch `k` is filled with `k`. It reuses one buffer."""

    def __init__(self, get_length=lambda k: 32, length=None):
        self.steps, buffer = [], np.zeros(1 << 12)

        def read_batch(step):
            batch_index = len(self.steps)
            self.steps.append(int(step))
            buffer[:] = batch_index
            return buffer[: get_length(batch_index)]

        infer_shape = length and (lambda *_: [(length,)])
        self.read = wrap_py([pt.lscalar], [pt.dvector], infer_shape)(read_batch)


def make_spy(variable_type=pt.dvector):
    """Return a list of inputs, and an identity Op that appends to it."""
    seen = []

    def record_value(value):
        seen.append(value.tolist())
        return value

    return seen, wrap_py([variable_type], [variable_type], lambda *args: args[-1])(
        record_value
    )


class CountingScalarOp(UnaryScalarOp):
    """Adds the number of its earlier evaluations."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self):
        super().__init__()
        self.counter = itertools.count()

    def impl(self, value):
        return value + next(self.counter)


class LoweredToCallback(Op):
    itypes, otypes = [pt.dscalar], [pt.dscalar]

    def __init__(self):
        self.seen = []

    def perform(self, node, inputs, outputs):
        raise NotImplementedError


@jax_funcify.register(LoweredToCallback)
def jax_funcify_LoweredToCallback(op, **kwargs):
    def record_value(value):
        op.seen.append(float(value))
        if value < 0:
            raise ValueError("negative value")
        return value

    return lambda value: jax.pure_callback(record_value, value, value)


@pytest.fixture
def program_runs(monkeypatch):
    """A list with one element for each run of a program that returns a status vector."""
    runs, decode_status = [], CompiledProgram.decode_status
    monkeypatch.setattr(
        CompiledProgram,
        "decode_status",
        lambda *args: runs.append(1) or decode_status(*args),
    )
    return runs


class TestRerun:
    def test_overflow_of_own_output(self, program_runs):
        reader = Reader(lambda k: 32 << 2 * (k // 2))
        fn = compile_function([step], reader.read(step).mean())
        assert [float(fn(k)) for k in range(4)] == [0, 1, 2, 3]
        assert len(program_runs) == 6

    def test_overflow_between_two_evaluations(self, program_runs):
        reader, (seen, spy) = Reader(length=32), make_spy(pt.dscalar)
        selected = x[x > reader.read(step)[0]]
        fn = compile_function([x, step], spy(pt.sort(selected)[1:].sum()))
        values = np.arange(3000.0)
        assert fn(values, 7) == values[2:].sum()
        assert (reader.steps, seen, len(program_runs)) == ([7], [values[2:].sum()], 2)

    def test_failed_finiteness_speculation(self, program_runs):
        reader, (seen, spy) = Reader(length=32), make_spy()
        matrix = pt.dmatrix("matrix")
        product = spy(matrix[:, :step] @ x[:step])
        fn = compile_function([matrix, x, step], product + reader.read(step)[0])
        value = np.ones((300, 300))
        value[:, 200:] = np.nan
        assert_same(fn(value, np.ones(300), 200), np.full(300, 200.0))
        assert (reader.steps, seen, len(program_runs)) == ([200], [[200] * 300], 2)

    @pytest.mark.parametrize("spills", [False, True])
    def test_scan_with_growing_batches(self, spills, monkeypatch):
        if spills:
            monkeypatch.setattr(evaluations, "MAX_RECORDED_BYTES", 2000)
        reader = Reader(lambda k: 1 + k // 2)
        read_mean = lambda k: reader.read(k).mean()
        read_pair = lambda k: read_mean(-read_mean(k).astype("int64"))
        assert_same(
            compile_function([], scan(read_pair, [pt.arange(15)]))(),
            np.arange(1.0, 30, 2),
        )
        assert reader.steps == [s for k in range(15) for s in (k, -2 * k)]

    @pytest.mark.slow
    def test_branch_and_op_from_graph(self):
        reader = Reader()
        read_mean = OpFromGraph([step], [reader.read(step).mean()], inline=False)
        chosen = pytensor.ifelse(step > 0, read_mean(step), -read_mean(step - 5))
        fn = compile_function([step], chosen + 10 * read_mean(chosen.astype("int64")))
        assert [float(fn(k)) for k in (3, 0)] == [10, 28]
        assert reader.steps == [3, 0, -5, -2]

    def test_fallback_to_exact_shapes_replays_exception(self, program_runs):
        seen = []

        @wrap_py([pt.dvector], [pt.dscalar])
        def reject_long(value):
            seen.append(len(value))
            if len(value) > 4:
                raise KeyError("too long")
            return value.sum()

        fn = compile_function([x], reject_long(x))
        fn(np.ones(2)), fn(np.ones(3))
        with pytest.raises(KeyError, match="too long"):
            fn(np.ones(5))
        assert (seen, len(program_runs)) == ([2, 3, 5], 4)

    def test_out_of_memory_retry(self, monkeypatch):
        reader, decode_status = Reader(length=32), CompiledProgram.decode_status
        errors = [jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")]

        def fail_once(*args):
            if errors:
                raise errors.pop()
            return decode_status(*args)

        monkeypatch.setattr(CompiledProgram, "decode_status", fail_once)
        assert compile_function([step], reader.read(step).mean())(4) == 0
        assert (reader.steps, errors) == ([4], [])

    def test_update_retry_evaluates_only_changed_inputs(self, monkeypatch):
        reader, (seen, spy) = Reader(length=32), make_spy(pt.dscalar)
        total, store, writes = (
            pytensor.shared(1.0),
            OutputHandler.store_updates,
            [100.0],
        )

        def store_after_write(*args):
            # As a signal handler would.
            if writes:
                total.set_value(writes.pop())
            return store(*args)

        monkeypatch.setattr(OutputHandler, "store_updates", store_after_write)
        update = spy(total) + reader.read(step).mean()
        compile_function([step], [], updates={total: update})(4)
        assert (total.get_value(), reader.steps, seen) == (100, [4], [1, 100])

    def test_rerun_without_records_raises(self, monkeypatch):
        monkeypatch.setattr(evaluations, "MAX_RECORDED_BYTES", 0)
        reader, total = Reader(length=32), pytensor.shared(1.0)
        fn = compile_function([step], [], updates={total: reader.read(step).mean()})
        monkeypatch.setattr(OutputHandler, "store_updates", lambda *args: False)
        with pytest.raises(RuntimeError, match="must run again"):
            fn(0)
        assert (total.get_value(), reader.steps) == (1, [0])
        assert not evaluations._open_logs

    @pytest.mark.slow
    def test_threads_replay_their_own_records(self):
        barrier, seen = threading.Barrier(2), []
        repeat = wrap_py([pt.lscalar], [pt.dvector])(
            lambda k: seen.append(int(k)) or np.full(20 * k, float(k))
        )
        fn = compile_function([step], repeat(step).mean())

        def call_all(steps):
            barrier.wait()
            return [float(fn(k)) for k in steps]

        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(call_all, [(1, 3), (2, 4)])) == [[1, 3], [2, 4]]
        assert sorted(seen) == [1, 2, 3, 4]


class TestExtraRuns:
    def test_explain_does_not_evaluate(self, capsys):
        reader = Reader()
        fn = compile_function([step], reader.read(step).mean())
        explain(fn, 0)
        assert "On the host" in capsys.readouterr().out
        assert (fn(5), reader.steps) == (0, [5])

    def test_launch_split_into_compute_and_commit(self):
        reader, table = Reader(), pytensor.shared(np.ones((2000, 32)))
        new_table = table[step].set(reader.read(step) + 5)
        fn = compile_function([step], [], updates={table: new_table})
        for k in range(3):
            fn(k)
        assert get_program(fn, 0).executable.commit is not None
        assert table.get_value()[:4, 0].tolist() == [5, 6, 7, 1]

    def test_debug_nans(self):
        seen, spy = make_spy(pt.dscalar)
        fn = compile_function([x], pt.log(spy(x.sum())))
        with jax.debug_nans(), pytest.raises(FloatingPointError, match="log"):
            fn([-1.0])
        assert seen == [-1]

    @pytest.mark.slow
    def test_overridden_jit_compile(self):
        class Linker(JAXLinker):
            def jit_compile(self, fn):
                return super().jit_compile(fn)

        reader, mode = Reader(), Mode(Linker(), JAX.provided_optimizer)
        fn = compile_function([step], reader.read(step).mean(), mode)
        assert [float(fn(k)) for k in range(3)] == [0, 1, 2]

    def test_index_of_borrowed_table(self):
        rows = np.arange(5000.0)
        start = Elemwise(CountingScalarOp())(step)
        fn = compile_function(
            [step], [start, pytensor.shared(rows, borrow=True)[start]]
        )
        assert [[*map(int, fn(10))] for _ in range(2)] == [[10, 10], [11, 11]]

    def test_loop_invariant_print_runs_at_every_step(self):
        seen, mode = [], Mode("jax", None)
        printer = Print(global_fn=lambda op, value: seen.append(1))
        steps = scan(lambda s, v: s + printer(v), None, x, x, n_steps=5)
        compile_function([x], steps, mode)(np.ones(2))
        assert len(seen) == 5

    @pytest.mark.slow
    def test_ragged_loop_keeps_order(self):
        seen, spy = make_spy()
        lengths = np.random.default_rng(0).integers(1, 200, 101)
        sums = scan(lambda n: spy(x[:n]).sum(), [pt.constant(lengths)])
        assert_same(compile_function([x], sums)(np.ones(200)), lengths.astype(float))
        assert [*map(len, seen)] == lengths.tolist()


class TestCallbackInLowering:
    @pytest.mark.parametrize("lengths", [(2, 2, 2), (2, 3, 4)], ids=["fast", "padded"])
    def test_exception_does_not_repeat_callback(self, lengths):
        op = LoweredToCallback()
        fn = compile_function([x], op(x.max()))
        for length in lengths:
            fn(np.ones(length))
        with pytest.raises(Exception, match="negative value"):
            fn(-np.ones(lengths[-1])).block_until_ready()
        assert op.seen == [1, 1, 1, -1]

    @pytest.mark.slow
    def test_program_does_not_speculate(self):
        op, matrix = LoweredToCallback(), pt.dmatrix("matrix")
        fn = compile_function(
            [matrix, x, step], op((matrix[:, :step] @ x[:step]).max())
        )
        value = np.ones((300, 300))
        value[:, 200:] = np.nan
        assert (fn(value, np.ones(300), 200), op.seen) == (200, [200])


class TestStandalone:
    @pytest.mark.slow
    def test_concrete_inputs_need_no_trial(self):
        reader = Reader()
        fn = compile_standalone([step], [reader.read(step).mean()])
        assert [float(jax.jit(lambda: fn(7)[0])()), float(fn(8)[0])] == [0, 1]
        assert reader.steps == [7, 8]

    def test_known_length_needs_no_trial(self):
        reader = Reader(length=32)
        fn = jax.jit(compile_standalone([step], [reader.read(step).mean()]))
        assert [float(fn(k)[0]) for k in range(3)] == [0, 1, 2]

    def test_stateful_op_of_unknown_length_is_rejected(self):
        fn = jax.jit(compile_standalone([step], [Reader().read(step).mean()]))
        with pytest.raises(NotImplementedError, match=r"equal inputs.*infer_shape"):
            fn(0)

    @pytest.mark.slow
    def test_loop_does_not_start_after_failed_check(self):
        seen, spy = make_spy(pt.dscalar)
        fn = compile_standalone([x, step], [scan(spy, None, x[step], n_steps=3)])
        with pytest.raises(Exception, match="out of bounds"):
            jax.jit(fn)(np.ones(2), 5)[0].block_until_ready()
        assert not seen

    @pytest.mark.slow
    def test_vmap_skips_unselected_branch(self):
        seen, spy = make_spy(pt.dscalar)
        value = pt.dscalar("value")
        fn = compile_standalone(
            [value], [pytensor.ifelse(value > 0, spy(value), -value)]
        )
        assert jax.jit(jax.vmap(fn))(np.array([1.0, -2, 3]))[0].tolist() == [1, 2, 3]
        assert seen == [1, 3]
