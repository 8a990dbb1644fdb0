"""The Ops by which JAX mode differentiates a region of a graph after planning its loops.

A cotangent usually depends on the region's outputs, so each pass has its own node::

    *outputs, residuals = Linearize(...)(*inputs)
    gradients = ApplyPullback(...)(residuals, *cotangents)
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pytensor.compile.builders import FinalizedOpFromGraph
from pytensor.compile.mode import Mode
from pytensor.gradient import grad
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.type import Type
from pytensor.scan.gradient.op_pullbacks import attach_pullbacks
from pytensor.tensor.basic import tensor_copy
from pytensor.tensor.exceptions import ShapeError


class ResidualsType(Type):
    """The type of the values that a forward pass saves for its reverse pass."""

    __props__ = ()

    def filter(
        self, data: Any, strict: bool = False, allow_downcast: bool | None = None
    ) -> Any:
        return data


class ExpansionCost(NamedTuple):
    """How a region's gradient Scans would store the states that an iteration updates in part."""

    #: The region's inputs that start those states.
    state_indices: Sequence[int]
    #: Whether they have an undo log, instead of a copy for each iteration.
    has_undo_log: bool
    #: Whether they are preferred while those inputs are small. The inputs then include the
    #: differentiated arrays that an iteration reads in part.
    is_preferred: bool = False


class Linearize(FinalizedOpFromGraph):
    """Evaluate the graph `source`, rewritten for `mode`, and also return its residuals.

    They are those of its first `cotangent_count` outputs, with respect to its first
    `gradient_count` inputs.
    """

    is_internal = True

    def __init__(
        self,
        source: FunctionGraph,
        mode: Mode,
        gradient_count: int,
        cotangent_count: int,
        expansion_cost: ExpansionCost,
    ):
        self.source, self.mode, self.expansion_cost = source, mode, expansion_cost
        self.gradient_count, self.cotangent_count = gradient_count, cotangent_count
        region = source.clone()
        if expansion_cost.is_preferred:
            attach_pullbacks(region)
        mode.optimizer.rewrite(region)
        # The data makes Ops with different counts compare unequal.
        residuals = Constant(ResidualsType(), (gradient_count, cotangent_count))
        super().__init__(list(region.inputs), [*region.outputs, residuals])

    def build_expansion(self) -> FunctionGraph:
        """Return a graph from the inputs and cotangents to the outputs and gradients.

        It has gradient Scans. Those are kept apart from the forward Scans, which run
        before the cotangents are known.
        """
        source = self.source.clone()
        # A copy is distinct from any other output, so their cotangents add up.
        outputs: list[Any] = [*map(tensor_copy, source.outputs[: self.cotangent_count])]
        cotangents = {x: x.type() for x in outputs}
        primals = source.inputs[: self.gradient_count]
        gradients: Any = grad(None, primals, None, "ignore", known_grads=cotangents)
        fgraph = FunctionGraph(
            [*source.inputs, *cotangents.values()], [*source.outputs, *gradients]
        )
        mode = self.mode.excluding("jax_linearize_scans", "scan_merge")
        mode.optimizer.rewrite(fgraph)
        return fgraph

    def infer_shape(self, node: Apply, shapes: Any) -> Any:
        # The inner graph's shapes may depend on its loops, which must run only once.
        raise ShapeError("The shapes of Linearize are known only when it is traced")

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        return False


class ApplyPullback(Op):
    """Return gradients of `output_types`, given the residuals of a `Linearize` and cotangents."""

    is_internal = True
    __props__ = ("output_types",)

    def __init__(self, output_types: Sequence[Type]):
        self.output_types = tuple(output_types)

    def __str__(self) -> str:
        return type(self).__name__

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [output_type() for output_type in self.output_types])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: Any) -> None:
        raise NotImplementedError("ApplyPullback runs only in JAX mode")
