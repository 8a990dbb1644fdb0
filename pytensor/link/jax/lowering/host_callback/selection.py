"""Selection of the nodes that run on the host because they have no JAX lowering."""

from collections.abc import Iterator

import jax

from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import IfElse, LazyIfElse
from pytensor.graph.basic import Apply
from pytensor.graph.fg import AbstractFunctionGraph
from pytensor.link.jax.arrays import get_jax_dtype
from pytensor.link.jax.core.registry import get_rule_for_type, has_foreign_lowering
from pytensor.link.jax.core.scope import InterpreterProtocol
from pytensor.link.jax.cost_model import costs
from pytensor.link.jax.dispatch.basic import jax_funcify
from pytensor.link.jax.dispatch.random import jax_sample_fn
from pytensor.link.jax.lowering.host_callback.eager import is_eager
from pytensor.link.jax.lowering.host_callback.kernel import is_sparse
from pytensor.scalar.basic import ScalarOp
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise, JAXBlockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.linalg.decomposition.schur import Schur
from pytensor.tensor.linalg.products import Sqrtm
from pytensor.tensor.linalg.solvers.linear_control import SolveSylvester
from pytensor.tensor.math import Dot
from pytensor.tensor.random.op import RandomVariable


#: The JAX lowerings of these need a Schur decomposition, which JAX has only for CPUs.
CPU_ONLY_OPS = Schur, Sqrtm, SolveSylvester


def needs_host(interpreter: InterpreterProtocol, node: Apply) -> bool:
    """Return whether `node` must run in a host callback on the platform being traced for."""
    return is_eager(node) or _needs_perform(interpreter, node)


def _needs_perform(interpreter: InterpreterProtocol, node: Apply) -> bool:
    op, is_foreign = node.op, has_foreign_lowering(node.op)
    is_cpu_only = isinstance(op, CPU_ONLY_OPS) and not is_foreign
    if is_cpu_only and not costs.get_device_costs().is_cpu:
        return True
    if isinstance(op, IfElse | LazyIfElse) and any(map(is_sparse, node.outputs)):
        return True
    if isinstance(op, Dot | Elemwise | Blockwise) and any(map(is_sparse, node.inputs)):
        # Their rules take only dense operands. `perform` raises upstream's error for these.
        return True
    if isinstance(op, Blockwise) and not is_foreign:
        return _needs_perform(interpreter, get_core_node(interpreter, node))
    lacks_lowering = lambda: _lacks_lowering(interpreter, node)
    return interpreter.get_or_compute((node, "no lowering"), lacks_lowering)


def _lacks_lowering(interpreter: InterpreterProtocol, node: Apply) -> bool:
    op, rule = node.op, get_rule_for_type(type(node.op))
    is_foreign = has_foreign_lowering(op)
    is_scalar = isinstance(op, Elemwise | ScalarOp)
    try:
        if isinstance(op, RandomVariable) and not is_foreign:
            jax_sample_fn(op, node=node)
        elif is_scalar or not (rule and rule.always):
            interpreter.get_lowering(node)
    except NotImplementedError:
        return True
    except AttributeError:
        # Upstream looks up in JAX the name that a scalar Op has in NumPy or SciPy.
        if is_scalar and not is_foreign:
            return True
        raise
    return is_scalar and not is_foreign and _is_real_only(interpreter, node)


def _is_real_only(interpreter: InterpreterProtocol, node: Apply) -> bool:
    """Return whether the elementwise `node` has complex operands that its lowering rejects."""
    if not any(v.type.dtype.startswith("complex") for v in node.inputs):
        return False
    operands = [
        jax.ShapeDtypeStruct((1,) * v.type.ndim, get_jax_dtype(v.type.dtype))
        for v in node.inputs
    ]
    try:
        jax.eval_shape(interpreter.get_lowering(node), *operands)
    except (TypeError, ValueError):
        return True
    return False


def get_core_node(interpreter: InterpreterProtocol, node: Apply) -> Apply:
    """Return the node that the `Blockwise` `node` applies to each element of its batch."""
    make_node = lambda: node.op._create_dummy_core_node(
        node.inputs, propagate_unbatched_core_inputs=True
    )
    return interpreter.get_or_compute((node, "core"), make_node)


def has_inner_graph_lowering(op: OpFromGraph) -> bool:
    """Return whether the `jax_funcify` lowering of `op` is the default, its inner graph."""
    defaults = map(jax_funcify.dispatch, (OpFromGraph, JAXBlockwise))
    return jax_funcify.dispatch(type(op)) in defaults


def iter_traced_graphs(node: Apply) -> Iterator[AbstractFunctionGraph]:
    """Yield the inner graphs that lowering `node` always traces."""
    op = node.op
    if isinstance(op, LazyIfElse):
        yield from (op.true_branch.fgraph, op.false_branch.fgraph)
    elif isinstance(op, Scan) and not has_foreign_lowering(op):
        yield op.fgraph
    elif isinstance(op, OpFromGraph) and has_inner_graph_lowering(op):
        yield op.fgraph
