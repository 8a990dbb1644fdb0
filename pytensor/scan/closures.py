"""The results of earlier Scans and of other expensive Ops that a step function closes over.

`scan` clones each closure variable's whole graph into the body. A nest clones it once for each
level, so in a chain of nests the graph would grow exponentially. A gradient Scan would
differentiate the clone in each iteration. Such results become non-sequences instead.
"""

from collections.abc import Iterable, Sequence

from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scan.gradient.vjp import ScanVJP
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.sort import SortOp
from pytensor.tensor.subtensor import Subtensor
from pytensor.tensor.type import TensorType, continuous_dtypes


_EXPENSIVE_OPS = Blockwise, CumOp, Dot, OpFromGraph, SortOp


def allocate_creation_index() -> int:
    """Return an integer that exceeds the creation index of every existing variable."""
    return next(Variable.__count__)


def _get_creation_index(variable: Variable) -> int:
    return int(variable.auto_name.removeprefix("auto_"))


def _is_expensive(node: Apply) -> bool:
    """Return whether `node` is a Scan, or may take more than one pass over float operands."""
    # `pytensor.tensor` imports this module before it can import `random`.
    from pytensor.tensor.random.type import RandomType

    if isinstance(node.op, Scan):
        return True
    is_float = any(
        getattr(x.type, "dtype", None) in continuous_dtypes for x in node.outputs
    )
    if not (is_float and isinstance(node.op, _EXPENSIVE_OPS)):
        return False
    # Probabilistic programs find the random variables of a step in its body.
    return not any(isinstance(x.type, RandomType) for x in ancestors(node.inputs))


def _is_trace(variable: Variable) -> bool:
    if isinstance(variable.owner_op, Subtensor):
        variable = variable.owner.inputs[0]
    return isinstance(variable.owner_op, Scan)


def _may_truncate_trace(client_output: Variable) -> bool:
    """Return whether rewrites may compute `client_output` without its operand's whole trace."""
    node = client_output.owner
    if isinstance(node.op, Subtensor):
        return all(isinstance(x, Constant) for x in node.inputs[1:])
    return isinstance(node.op, Shape | Shape_i)


def find_captured_results(
    outputs: Sequence[Variable],
    non_sequences: Sequence[Variable],
    iteration_inputs: Iterable[Variable],
    first_index: int,
) -> list[Variable]:
    """Return the tensors that `outputs` read, and that expensive nodes' results determine.

    Parameters
    ----------
    outputs
        The results of the step function.
    non_sequences
        The variables that the loop already takes. They are not returned.
    iteration_inputs
        The variables that change between iterations, including updated shared variables.
    first_index
        The creation index from before the step function was called. Later variables stay in
        the body, since they must not raise if the loop does not reach them.
    """
    varying, results = set(iteration_inputs), set[Variable]()
    nodes = list(toposort(outputs, blockers=non_sequences))
    for node in nodes:
        if isinstance(node.op, ScanVJP) and _get_creation_index(node.out) > first_index:
            # A gradient in the body, as in `jacobian`, must see the Scan that it differentiates.
            if scan_node := node.op.find_scan_node(node):
                varying.update(scan_node.outputs)
    for node in nodes:
        if not varying.isdisjoint([*node.inputs, *node.outputs]):
            varying.update(node.outputs)
        elif not results.isdisjoint(node.inputs) or _is_expensive(node):
            # Lengths stay in the body, where their relation to the tensor is visible.
            if not isinstance(node.op, Shape | Shape_i):
                results.update(node.outputs)

    captured: dict[Variable, None] = {}
    visited = set()
    stack = [(x, False) for x in reversed(outputs)]
    while stack:
        variable, may_truncate = item = stack.pop()
        if item in visited or variable.owner is None or variable in non_sequences:
            continue
        visited.add(item)
        if (
            variable in results
            and isinstance(variable.type, TensorType)
            and _get_creation_index(variable) < first_index
            and not (may_truncate and _is_trace(variable))
        ):
            captured[variable] = None
        else:
            may_truncate = _may_truncate_trace(variable)
            stack += [(x, may_truncate) for x in reversed(variable.owner.inputs)]
    return list(captured)
