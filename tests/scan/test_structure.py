"""`ScanStructure` agrees with the layout that `Scan` itself uses."""

import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.graph.traversal import apply_ancestors
from pytensor.scan import until
from pytensor.scan.op import Scan
from pytensor.scan.structure import NitSot, ScanInput, ScanState, ScanStructure
from tests.reference import assert_same, compile_function, scan


def build_while_scan():
    """Return a Scan node that has everything except a mit-mot."""
    x, scale = pt.dvector("x"), pt.dscalar("scale")
    rng = pytensor.shared(np.random.default_rng(0))

    def update_states(element, oldest, newest, total, rng, scale):
        next_rng, noise = pt.random.normal(rng=rng, return_next_rng=True)
        outputs = [oldest * newest, total + noise, next_rng, scale * element]
        return outputs, until(total > 3)

    states = [{"initial": x, "taps": [-3, -1]}, x[0], rng, None]
    outputs = pytensor.scan(
        update_states, x, states, scale, name="loop", return_updates=False
    )
    return outputs[-1].owner


def build_gradient_scan():
    """Return a Scan node that has two mit-mots with different taps."""
    x = pt.dvector("x")
    states = [{"initial": x, "taps": [-3, -1]}, x[0]]
    traces = scan(lambda a, b, c: [a * b, c * b], None, states, n_steps=4)
    gradient = pt.grad(traces[0].sum() + traces[1].sum(), x)
    nodes = [node for node in apply_ancestors([gradient]) if isinstance(node.op, Scan)]
    [node] = (node for node in nodes if node.op.info.n_mit_mot == 2)
    return node


@pytest.fixture(params=[build_while_scan, build_gradient_scan], ids=["while", "grad"])
def scan_node(request):
    return request.param()


def test_indices_match_upstream_accessors(scan_node):
    op, indices = scan_node.op, ScanStructure.from_info(scan_node.op.info)
    outer_inputs = list(range(len(scan_node.inputs)))
    outer_outputs = list(range(len(scan_node.outputs)))
    inner_inputs = list(range(len(op.inner_inputs)))
    inner_outputs = list(range(len(op.inner_outputs)))

    for kind, operands in (
        ("seqs", indices.sequences),
        ("non_seqs", indices.non_sequences),
    ):
        assert [x.outer_input for x in operands] == getattr(op, f"outer_{kind}")(
            outer_inputs
        )
        assert [x.inner_input for x in operands] == getattr(op, f"inner_{kind}")(
            inner_inputs
        )
    states_by_kind = {
        "mitmot": indices.mit_mots,
        "mitsot": indices.mit_sots,
        "sitsot": indices.sit_sots,
        "untraced_sit_sot": indices.untraced,
    }
    for kind, states in states_by_kind.items():
        assert [
            [state.outer_input for state in states],
            [k for state in states for k in state.inner_inputs],
            [k for state in states for k in state.inner_outputs],
            [state.outer_output for state in states],
        ] == [
            getattr(op, f"outer_{kind}")(outer_inputs),
            getattr(op, f"inner_{kind}")(inner_inputs),
            getattr(op, f"inner_{kind}_outs")(inner_outputs),
            getattr(op, f"outer_{kind}_outs")(outer_outputs),
        ]
    nit_sots = indices.nit_sots
    assert [x.outer_input for x in nit_sots] == op.outer_nitsot(outer_inputs)
    assert [x.inner_output for x in nit_sots] == op.inner_nitsot_outs(inner_outputs)
    assert [x.outer_output for x in nit_sots] == op.outer_nitsot_outs(outer_outputs)
    assert indices.condition == (inner_outputs[-1] if op.info.as_while else None)


def test_offsets_are_relative_to_oldest_tap():
    [state] = ScanStructure.from_node(build_while_scan()).mit_sots
    assert (state.depth, state.input_offsets, state.output_offsets) == (3, [0, 2], [3])


def test_make_node_round_trips(scan_node):
    structure = ScanStructure.from_node(scan_node, scan_node.op.fgraph.unfreeze())
    rebuilt = structure.make_node(like=scan_node.op)
    assert (rebuilt.op, rebuilt.op.name) == (scan_node.op, scan_node.op.name)
    assert rebuilt.inputs == scan_node.inputs
    assert [output.outer_output for output in structure.outputs] == rebuilt.outputs


def test_bind_to_new_inputs_preserves_body(scan_node):
    structure = ScanStructure.from_node(scan_node)
    structure.renew_inner_inputs()
    assert set(structure.inner_inputs).isdisjoint(scan_node.op.inner_inputs)
    structure.bind_inner_outputs(scan_node.op, {})
    assert structure.make_op(like=scan_node.op) == scan_node.op


def test_scan_built_from_parts_computes_each_output():
    x, factor = pt.dvector("x"), pt.dscalar("factor")
    element, total, inner_factor = pt.dscalars(3)
    state = ScanState(x[0], [total], [total + element])
    products = NitSot(x.shape[0], inner_factor * total)
    ScanStructure(
        x.shape[0],
        sequences=[ScanInput(x, element)],
        nit_sots=[products],
        untraced=[state],
        non_sequences=[ScanInput(factor, inner_factor)],
    ).make_node()
    f = compile_function([x, factor], [state.outer_output, products.outer_output])
    assert_same(f([1, 2, 3], 10), [7.0, np.array([10.0, 20, 40])])
