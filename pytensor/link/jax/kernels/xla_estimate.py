"""An estimate of the time that XLA takes to run the loops of a block."""

from collections import Counter
from math import ceil, prod
from typing import NamedTuple

from pytensor.link.jax.cost_model import kernels as thresholds
from pytensor.link.jax.cost_model.kernels import KernelCosts
from pytensor.link.jax.kernels.program import Block, Node, Variable
from pytensor.link.jax.kernels.scalars import MATH_FUNCTIONS


_VIEWS = {"reshape", "squeeze", "broadcast_in_dim", "iota", "slice", "transpose"}
_LIBRARY_CALLS = {"cholesky", "triangular_solve", "lu"}


class XLAEstimator(NamedTuple):
    """Estimates times under `jax.vmap` over `instance_count` instances, which run in lockstep."""

    costs: KernelCosts
    instance_count: int

    def estimate_time(self, block: Block, is_inlined: bool = False) -> float:
        """Return the time of `block`, without the launches of its own nodes."""
        return sum(
            self._estimate_control_flow(node, is_inlined)
            if node.blocks
            else self._estimate_operation(node)
            for node in block.nodes
        )

    def _estimate_operation(self, node: Node) -> float:
        costs, instance_count = self
        time = (
            _count_instructions(node, costs.vector_width / instance_count)
            * costs.vector_time
        )
        if node.name == "gather":
            time += node.inputs[1].size * instance_count * costs.gather_index_time
        return time

    def _estimate_control_flow(self, node: Node, is_inlined: bool) -> float:
        costs, is_loop, row_count = (
            self.costs,
            node.name != "cond",
            len(_list_rows(node)),
        )
        if is_loop and not is_inlined:
            nbytes = _count_accessed_bytes(node) * self.instance_count
            is_inlined = nbytes <= costs.max_inlined_bytes
        if is_inlined:
            roots = [
                root for block in node.blocks for root in _find_fusion_roots(block)
            ]
            time = (len(roots) + row_count) * costs.inlined_fusion_time
        else:
            time = sum(_estimate_launches(block, costs) for block in node.blocks)
            time = max(time + row_count * costs.launch_time, costs.iteration_time)
        time += sum(self.estimate_time(block, is_inlined) for block in node.blocks)
        return time * node.trip_count if is_loop else time / len(node.blocks)


def _list_rows(loop: Node) -> list[Variable]:
    """Return the rows that each iteration of a scan stacks."""
    return loop.blocks[0].outputs[len(loop.carries) :] if loop.name == "scan" else []


def _find_fusion_roots(block: Block) -> list[Node]:
    """Return the nodes whose results XLA stores, instead of fusing them into a consumer."""
    use_counts = Counter(v for node in block.nodes for v in set(node.inputs))
    stored = {*block.outputs}
    for node in block.nodes:
        if node.blocks or node.name in (*_LIBRARY_CALLS, "dot_general"):
            stored.update(node.inputs, node.outputs)
        elif node.carries or node.name.startswith(("reduce", "arg", "cum")):
            stored.update(node.outputs)
        elif node.name in ("div", *MATH_FUNCTIONS):
            stored.update(v for v in node.outputs if use_counts[v] > 1)
    return [node for node in block.nodes if not stored.isdisjoint(node.outputs)]


def _estimate_launches(block: Block, costs: KernelCosts) -> float:
    times = dict.fromkeys(_LIBRARY_CALLS, costs.library_call_time)
    times |= {"dot_general": costs.product_time, "reshape": 0, "squeeze": 0}
    return sum(times.get(x.name, costs.launch_time) for x in _find_fusion_roots(block))


def _count_accessed_bytes(node: Node) -> float:
    """Return the bytes that one execution of `node`'s blocks reads and writes."""
    count_bytes = lambda variables: sum(v.size * v.dtype.itemsize for v in variables)
    total: float = 3 * count_bytes(_list_rows(node))
    for block in node.blocks:
        for inner in block.nodes:
            if inner.name in _LIBRARY_CALLS or inner.name.startswith("scatter"):
                return float("inf")
        for root in _find_fusion_roots(block):
            if root.blocks:
                total += _count_accessed_bytes(root)
            elif root.carries:
                total += 3 * count_bytes(root.inputs[1:2])
            elif root.name in ("dynamic_slice", "gather", "slice"):
                total += 2 * count_bytes(root.outputs)
            else:
                total += count_bytes([*root.inputs, *root.outputs])
    return total


def _count_instructions(node: Node, vector_width: float) -> float:
    size, cost = sum(v.size for v in node.outputs), 1.0
    if node.name in _VIEWS:
        return 0
    if node.carries:
        size = node.inputs[1 if node.name == "dynamic_update_slice" else 2].size
    elif node.name == "dot_general":
        (contracted, _), _ = node.params["dimension_numbers"]
        size *= prod(node.inputs[0].shape[axis] for axis in contracted)
    elif node.name in _LIBRARY_CALLS:
        size *= node.inputs[0].shape[-1]
    elif node.name.startswith(("reduce", "arg")):
        size = node.inputs[0].size
    elif node.name in MATH_FUNCTIONS:
        cost = thresholds.MATH_CALL_COST
    elif node.name == "div":
        cost = thresholds.DIVISION_COST
    return cost * ceil(size / vector_width)
