"""Ops with no JAX lowering run their own `perform` in a callback."""

import warnings

import jax
import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.compile.ops import wrap_py
from pytensor.graph import Apply, Op, vectorize_graph
from pytensor.link.c.type import generic
from pytensor.link.jax.cost_model import costs
from pytensor.link.jax.dynamic import rule
from pytensor.printing import Print
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.optimize import minimize, root
from pytensor.tensor.random.op import RandomVariable
from tests.link.jax.helpers import (
    compile_standalone,
    get_program,
    record_compilations,
    trace_parts,
)
from tests.reference import (
    REFERENCE,
    assert_same,
    compare_with_reference,
    compile_function,
    scan,
)


class Cube(Op):
    __props__ = ()
    itypes, otypes = [pt.dvector], [pt.dvector]
    gufunc_signature = "(n)->(n)"

    def perform(self, node, inputs, outputs):
        if (inputs[0] > 100).any():
            raise OverflowError("too large")
        outputs[0][0] = inputs[0] ** 3

    def pullback(self, inputs, outputs, cotangents):
        return [3 * inputs[0] ** 2 * cotangents[0]]


class Doubled(Op):
    """Repeats each element twice. Its `infer_shape` is correct only if `factor` is 2."""

    __props__ = ("factor",)
    itypes, otypes = [pt.dvector], [pt.dvector]

    def __init__(self, factor):
        self.factor = factor

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.repeat(inputs[0], 2)

    def infer_shape(self, node, shapes):
        return [(self.factor * shapes[0][0],)]


class LaplaceByNumPy(RandomVariable):
    name, signature, dtype = "by_numpy", "()->()", "float64"

    @classmethod
    def rng_fn(cls, rng, mean, size):
        return rng.laplace(mean, size=size)


@wrap_py([pt.dvector], [pt.dvector])
def select_positive(v):
    if not len(v):
        raise KeyError("nothing")
    return v[v > 0]


cube = Cube()
x, n = pt.dvector("x"), pt.lscalar("n")
VALUES = np.linspace(-1, 2, 40)


def make_print_recorder():
    seen = []

    def record_value(op, value):
        seen.append((op.message, np.asarray(value).tolist()))

    return seen, lambda name: Print(name, global_fn=record_value)


class TestWarning:
    def test_each_op_warns_once_with_its_line(self):
        out = cube(cube(x)).sum() + select_positive(x).sum()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fn = pytensor.function([x], out, mode="JAX")
            assert len(caught) == 2
            fn(np.ones(2)), fn(np.ones(3))
        messages = sorted(str(warning.message) for warning in caught)
        assert len(messages) == 2
        assert "Cube" in messages[0] and "positive" in messages[1]
        assert all("out = cube(cube(x))" in message for message in messages)

    def test_explain_lists_host_op(self, capsys):
        pytensor.link.jax.explain(compile_function([x], cube(x)), VALUES)
        assert "On the host\n  - Cube at" in capsys.readouterr().out

    def test_graph_without_host_op_has_no_callback_or_status(self):
        fn = compile_function([x], pt.tanh(x))
        assert not get_program(fn, VALUES).can_fail
        assert "callback" not in str(trace_parts(fn, VALUES)[0].jaxpr)

    def test_op_without_perform_is_rejected(self):
        class Abstract(Op):
            def make_node(self, v):
                return Apply(self, [v], [v.type()])

            perform = Op.perform

        Abstract.__abstractmethods__ = frozenset()
        with pytest.raises(NotImplementedError, match="no `perform`"):
            compile_function([x], Abstract()(x))


class TestShapes:
    def test_speculated_capacity_grows(self):
        out = select_positive(pt.tile(x, 3)[:n])
        compare_with_reference(
            [x, n], [out, Doubled(2)(out)], *((VALUES, k) for k in (3, 120, 20))
        )

    def test_output_length_may_diverge_from_input_length(self):
        out = select_positive(x)
        sums = scan(
            lambda k: select_positive(x[: k + 1]).sum(), [pt.arange(x.shape[0])]
        )
        compare_with_reference([x], [out, sums], (abs(VALUES) + 1,), (VALUES,))
        compare_with_reference(
            [x, m := pt.dmatrix()], [m @ out], (VALUES, np.ones((2, 26)))
        )

    def test_long_output_evaluates_op_once(self):
        calls = []
        counting_op = wrap_py([pt.dvector], [pt.dvector])(
            lambda v: calls.append(1) or v
        )
        compile_function([x], counting_op(x))(np.ones(5000))
        assert calls == [1]

    def test_varying_lengths_share_one_program(self):
        sums = scan(lambda k: cube(x[:k]).sum(), [pt.arange(x.shape[0])])
        fn, values = compile_function([x], sums), np.linspace(0, 1, 100)
        with record_compilations() as seen:
            actual = np.asarray(fn(values))
        assert_same(actual[1:], np.cumsum(values**3)[:-1])
        assert len(seen) == 1

    def test_wrong_infer_shape_raises(self):
        with pytest.raises(ValueError, match=r"shape \(4,\).*infer_shape"):
            compile_function([x], Doubled(3)(x))(np.ones(2))

    def test_standalone_error_has_op_location_and_hint(self):
        fn = jax.jit(compile_standalone([x], [select_positive(x).sum()]))
        expected = r"(?s)positive.*test_host_callback.py.*infer_shape"
        with pytest.raises(NotImplementedError, match=expected):
            fn(VALUES)

    def test_vectorized_op_skips_padding(self):
        m = pt.dmatrix("m")
        out = vectorize_graph(cube(x), {x: m[:n]})
        compare_with_reference(
            [m, n], [out], *((VALUES.reshape(10, 4), k) for k in (3, 5))
        )

    def test_vectorized_op_broadcasts_unbatched_operand(self):
        m, y = pt.dmatrix("m"), pt.dvector("y")
        add = wrap_py([pt.dvector] * 2, [pt.dvector])(np.add)
        out = Blockwise(add, signature="(n),(n)->(n)")(m, y)
        compare_with_reference([m, y], [out], (VALUES.reshape(10, 4), VALUES[:4]))

    def test_large_and_narrow_arrays_without_64_bit_types(self):
        codes = pt.bvector("codes")
        stack = wrap_py([pt.dvector, pt.bvector], [pt.dvector])(np.append)
        args = np.linspace(0, 1, 5000), np.arange(-3, 3, dtype="int8")
        fn = compile_function([x, codes], stack(x, codes))
        with jax.enable_x64(False):
            assert_same(fn(*args), np.append(*args))


class TestErrors:
    def test_exception_keeps_type_and_skips_updates(self):
        calls = pytensor.shared(0)
        with pytest.warns(UserWarning, match="positive"):
            fn = pytensor.function(
                [x, n],
                select_positive(x[:n]).sum(),
                updates={calls: calls + 1},
                mode="JAX",
            )
        assert fn(np.array([1.0, -2, 3, 4]), 3) == 4
        with pytest.raises(KeyError, match="nothing"):
            fn(np.ones(4), 0)
        assert calls.get_value() == 1

    def test_exception_stops_loop(self):
        seen = []

        @wrap_py([pt.dscalar], [pt.dscalar])
        def increase_value(v):
            seen.append(float(v))
            return v + 1 / (2 - float(v))

        start = pt.dscalar("start")
        with pytest.raises(ZeroDivisionError):
            compile_function([start], scan(increase_value, None, start, n_steps=5))(1.0)
        assert seen == [1, 2]

    def test_op_does_not_run_after_failed_check(self):
        seen, make_print = make_print_recorder()
        with pytest.raises(IndexError):
            compile_function([x, n], make_print("late")(x[x.argmax() + n]))(VALUES, 1)
        assert not seen

    def test_standalone_function_raises_exception(self):
        with pytest.raises(Exception, match="OverflowError: too large"):
            jax.jit(compile_standalone([x], [cube(x).sum()]))(1000 * VALUES)[
                0
            ].block_until_ready()


class TestTransformations:
    def test_batched_gradient_ignores_padding(self):
        fn = compile_standalone([x, n], [cube(x[:n]).sum()])
        gradient = jax.vmap(jax.grad(lambda *args: fn(*args)[0]), (None, 0))
        lengths = np.array([0, 7, 40])
        expected = 3 * VALUES**2 * (np.arange(40) < lengths[:, None])
        assert_same(jax.jit(gradient)(VALUES, lengths), expected)

    def test_gradient_through_a_loop(self):
        cost = scan(lambda s: cube(s) / 4 + s[::-1], None, x, n_steps=3)[-1].sum()
        fn, values = compile_standalone([x], [cost]), VALUES[::10] / 2
        expected = compile_function([x], pt.grad(cost, x), mode=REFERENCE)(values)
        assert_same(jax.jit(jax.grad(lambda v: fn(v)[0]))(values), expected)

    def test_op_without_gradient_raises(self):
        fn = compile_standalone([x], [Doubled(2)(x).sum()])
        with pytest.raises(NotImplementedError, match=r"(?s)Doubled.*pullback"):
            jax.grad(lambda v: fn(v)[0])(VALUES)

    def test_gradient_of_a_root_with_one_unknown(self):
        y, a = pt.dvector("y"), pt.dscalar("a")
        with pytensor.config.change_flags(cxx=""):
            fn = compile_standalone([a, y], [root(y**3 + y - a, y)[0].sum()])
            actual = jax.jit(jax.grad(lambda v: fn(v, np.ones(1))[0]))(2.0)
        assert_same(actual, np.float64(1 / 4), rtol=1e-4)

    @pytest.mark.parametrize("solver", [root, minimize])
    def test_gradient_of_a_solver(self, solver):
        y = pt.dvector("y")
        objective = (
            y**3 + y - x if solver is root else (y**4 / 4 + y**2 / 2 - x * y).sum()
        )
        with pytensor.config.change_flags(cxx=""):
            fn = compile_standalone([x, y], [solver(objective, y)[0].sum()])
            step = jax.value_and_grad(lambda v: fn(v, np.ones(2))[0])
            actual = jax.jit(step)(np.array([2.0, 10.0]))
        assert_same(actual, [np.float64(3), np.array([1 / 4, 1 / 13])], rtol=1e-4)


class TestPrint:
    def test_prints_once_in_order_after_failed_speculation(self):
        seen, make_print = make_print_recorder()
        selected = x[x > make_print("limit")(x[0])]
        fn = compile_function([x], make_print("total")(pt.sort(selected)[-2:]))
        for _ in range(2):
            fn(np.arange(3000.0))
        assert seen == [("limit", 0), ("total", [2998, 2999])] * 2

    def test_loop_iterations_print_in_order(self):
        seen, make_print = make_print_recorder()
        step = lambda k: make_print("b")(x[: make_print("a")(k)].sum())
        compile_function([x], scan(step, [pt.arange(70)]))(np.ones(70))
        assert seen == [(name, k) for k in range(70) for name in "ab"]

    def test_prints_once_under_hessian(self):
        seen, make_print = make_print_recorder()
        fn = compile_standalone([x], [(make_print("x")(x) ** 2).sum()])
        hessian = jax.jit(jax.hessian(lambda v: fn(v)[0]))(np.array([1.0, 2.0]))
        assert_same(hessian, 2 * np.eye(2))
        assert seen == [("x", [1, 2])]


def test_non_array_input_stays_on_host():
    name = generic("name")
    apply = wrap_py([generic, pt.dvector], [pt.dvector])(lambda f, v: getattr(np, f)(v))
    fn = compare_with_reference([name, x], [apply(name, x)], ("sin", VALUES))
    with record_compilations() as seen:
        assert_same(fn("cos", VALUES), [np.cos(VALUES)])
    assert not seen
    take_prefix = wrap_py([generic, pt.dvector], [pt.dvector])(lambda k, v: v[:k])
    compare_with_reference([name, x], [take_prefix(name, x)], (None, VALUES))
    with pytest.raises(NotImplementedError, match="cannot pass"):
        compile_function([x], wrap_py([pt.dvector], [generic])(str)(x))


def test_complex_operand_uses_host_only_for_real_only_op():
    z, value = pt.zvector("z"), VALUES + 0.5j
    fn = compare_with_reference([z], [pt.erf(z), pt.exp(z)], (value,))
    assert len(get_program(fn, value).trace_info.host_paths) == 1


def test_host_sampler_advances_and_resets_with_rng():
    rng = pytensor.shared(np.random.default_rng(1))
    next_rng, draws = LaplaceByNumPy()(5.0, size=(n,), rng=rng, return_next_rng=True)
    fn = compile_function([n], draws, updates={rng: next_rng})
    first, second = np.array(fn(1000)), np.array(fn(1000))
    assert abs(first.mean() - 5) < 0.2 and abs(first.var() - 2) < 0.5
    assert not np.isin(first, second).any()
    rng.set_value(np.random.default_rng(1))
    assert_same(fn(1000), first)


@pytest.mark.slow
def test_draw_rejected_by_rule_runs_on_host():
    rng = pytensor.shared(np.random.default_rng(1))
    cov = lambda k: pt.eye(k) * 1e-12
    step = lambda k, rng: pt.random.multivariate_normal(
        pt.ones(k), cov(k), method="eigh", rng=rng, return_next_rng=True
    )[1].sum()
    with pytest.warns(match="(?s)multivariate_normal.*over 64"):
        actual = pytensor.function(
            [], scan(step, [pt.arange(1, 80)], None, rng), mode="JAX"
        )()
    assert_same(actual, np.arange(1.0, 80), atol=1e-3)


@pytest.mark.parametrize("sort", [None, "lhp"])
def test_schur_runs_on_host_without_lowering(sort, monkeypatch):
    if sort is None:
        monkeypatch.setattr(costs, "get_device_costs", lambda: costs.ACCELERATOR)
    a, value = pt.dmatrix("a"), np.array([[2.0, 1], [3, -4]])
    fn = compare_with_reference([a], pt.linalg.schur(a, sort=sort), (value,))
    assert get_program(fn, value).trace_info.host_paths


def test_user_rule_replaces_host_callback():
    class CubeWithRule(Cube):
        pass

    rule(CubeWithRule, always=True)(lambda scope, node, v: v.with_data(v.data**3))
    fn = compare_with_reference([x], [CubeWithRule()(x)], (VALUES,))
    assert not get_program(fn, VALUES).trace_info.host_paths
    with pytest.raises(ValueError, match="CubeWithRule already has a rule"):
        rule(CubeWithRule)(lambda scope, node, v: v)


def test_raw_qr_runs_on_host():
    a, value = pt.dmatrix("a"), np.random.default_rng(0).normal(size=(3, 3))
    fn = compare_with_reference([a], pt.linalg.qr(a, mode="raw"), [value])
    assert get_program(fn, value).trace_info.host_paths
