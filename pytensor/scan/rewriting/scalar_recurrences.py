"""Recognizing a scalar recurrence that is faster with its arithmetic left inside."""

from pytensor.graph.basic import Constant, Variable
from pytensor.scalar.basic import Add, Mul, Neg, Sqr, Sub
from pytensor.scan.op import Scan
from pytensor.scan.structure import ScanStructure
from pytensor.tensor.elemwise import Elemwise


def has_only_free_push_outs(op: Scan) -> bool:
    """Return whether `op` is a scalar recurrence with only arithmetic on its sequences to push out.

    That arithmetic runs while the loop waits for its state. Outside the loop it is a pass over
    memory, and its gradient needs a stack of cotangents and a reduction for each parameter.
    """
    indices = ScanStructure.from_info(op.info)
    sequences = {op.inner_inputs[x.inner_input] for x in indices.sequences}
    parameters = {op.inner_inputs[x.inner_input] for x in indices.non_sequences}
    states = set(op.inner_inputs) - sequences - parameters
    if any(getattr(x.type, "ndim", None) != 0 for x in sequences | states):
        return False
    movable: set[Variable] = {*sequences}
    is_recurrence = has_parameter = False
    for node in op.fgraph.toposort():
        inputs = {x for x in node.inputs if not isinstance(x, Constant)}
        if inputs <= parameters:
            parameters.update(node.outputs)
        elif not isinstance(node.op, Elemwise):
            return False
        elif inputs <= movable | parameters:
            if not isinstance(node.op.scalar_op, Add | Sub | Mul | Neg | Sqr):
                return False
            movable.update(node.outputs)
            has_parameter |= bool(inputs & parameters)
        elif inputs & states and not isinstance(node.op.scalar_op, Add | Sub):
            # A state that is only added to may become a sum, once its terms are pushed out.
            is_recurrence = True
    return is_recurrence and has_parameter
