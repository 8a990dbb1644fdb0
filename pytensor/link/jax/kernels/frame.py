"""Emitting the nodes of a block: fusion, liveness, and updates in place."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from pytensor.link.jax.cost_model import kernels as thresholds
from pytensor.link.jax.kernels.builder import (
    Buffer,
    Builder,
    Tensor,
    make_constant,
    make_uniform,
)
from pytensor.link.jax.kernels.program import Block, Node, Variable


type Rule = Callable[["Frame", Node], Sequence[Tensor]]
type PureRule = Callable[..., Tensor | Sequence[Tensor]]

#: The rule of each supported primitive, by name.
RULES: dict[str, Rule] = {}


def register_rule(*names: str) -> Callable[[Rule], Rule]:
    """Register ``rule(frame, node)``, which may update the buffers that it acquires."""

    def add_rule(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return add_rule


def register_pure_rule(*names: str) -> Callable[[PureRule], PureRule]:
    """Register ``rule(builder, node, *operands)``, which only reads its operands."""

    def add_rule(rule: PureRule) -> PureRule:
        @register_rule(*names)
        def apply_rule(frame: Frame, node: Node) -> Sequence[Tensor]:
            result = rule(frame.builder, node, *frame.get_tensors(node.inputs))
            return [result] if isinstance(result, Tensor) else result

        return rule

    return add_rule


class Frame:
    """The live tensors while one block is emitted.

    Parameters
    ----------
    constants
        The buffer of each constant that is not a scalar.
    readable
        The block's arguments.
    writable
        The buffers among them that it may overwrite. No tensor outside the block reads them.
    destinations
        Where to compute an output, if its rule allocates it.
    """

    def __init__(
        self,
        builder: Builder,
        constants: Mapping[Variable, Buffer],
        block: Block,
        readable: Sequence[Tensor],
        writable: Iterable[Buffer] = (),
        destinations: Mapping[Variable, Buffer] = {},
    ) -> None:
        self.builder, self._constants, self._block = builder, constants, block
        self._destinations = destinations
        self._use_counts = Counter(v for node in block.nodes for v in node.inputs)
        self._use_counts.update(block.outputs)
        external = [*readable, *constants.values()]
        self._read_only = {a for tensor in external for a in tensor.allocations}
        self._read_only -= {buffer.allocation for buffer in writable}
        self._tensors: dict[Variable, Tensor] = {}
        self._define_variables(block.inputs, readable)

    def emit_nodes(self) -> list[Tensor]:
        """Emit the block, and return its outputs."""
        for node in self._block.nodes:
            if any(v.size for v in node.outputs):
                results = RULES[node.name](self, node)
            else:
                results = [
                    self.builder.allocate_buffer(v.shape, v.dtype) for v in node.outputs
                ]
            for variable in node.inputs:
                self._use_counts[variable] -= 1
                if not self._use_counts[variable]:
                    self._tensors.pop(variable, None)
            self._define_variables(node.outputs, results)
        return self.get_tensors(self._block.outputs)

    def emit_block(
        self, block: Block, arguments: Sequence[Tensor], writable: Iterable[Buffer] = ()
    ) -> list[Tensor]:
        """Emit the inner `block`, and return its outputs."""
        frame = Frame(self.builder, self._constants, block, arguments, writable)
        return frame.emit_nodes()

    def _define_variables(
        self, variables: Sequence[Variable], tensors: Sequence[Tensor]
    ) -> None:
        for variable, tensor in zip(variables, tensors, strict=True):
            assert (tensor.shape, tensor.dtype) == (variable.shape, variable.dtype)
            if use_count := self._use_counts[variable]:
                is_deep = tensor.depth > thresholds.MAX_FUSION_DEPTH
                if use_count > 1 or is_deep or tensor.size == 1:
                    tensor = self.builder.evaluate_once(tensor)
                self._tensors[variable] = tensor

    def get_tensors(self, variables: Iterable[Variable]) -> list[Tensor]:
        """Return the tensors of `variables`, which are valid until a buffer is acquired."""
        return [*map(self._get_tensor, variables)]

    def _get_tensor(self, variable: Variable) -> Tensor:
        if variable.value is None:
            return self._tensors[variable]
        if variable.size != 1:
            return self._constants[variable]
        value = make_constant(variable.value, variable.dtype)
        return make_uniform(value, variable.shape, variable.dtype)

    def allocate_output(self, variable: Variable) -> Buffer:
        destination = self._destinations.get(variable)
        return destination or self.builder.allocate_buffer(
            variable.shape, variable.dtype
        )

    def acquire_in_place(self, variable: Variable) -> Buffer | None:
        """Return the buffer of `variable`, if the current node may overwrite it.

        The smaller tensors that still read from it are copied first.
        """
        buffer = self._get_tensor(variable)
        if not isinstance(buffer, Buffer) or buffer.allocation in self._read_only:
            return None
        readers = [
            v
            for v, tensor in self._tensors.items()
            if buffer.allocation in tensor.allocations and v is not variable
        ]
        if self._use_counts[variable] > 1 or any(v.size > buffer.size for v in readers):
            return None
        for reader in readers:
            self._tensors[reader] = self.builder.copy_tensor(self._tensors[reader])
        return buffer

    def acquire_buffer(self, variable: Variable, output: Variable) -> Buffer:
        """Return a buffer with the value of `variable`, in which to compute `output`."""
        if (buffer := self.acquire_in_place(variable)) is None:
            buffer = self.allocate_output(output)
            buffer.assign_tensor(self._get_tensor(variable))
        return buffer


def assign_simultaneously(
    builder: Builder, targets: Sequence[Buffer], sources: Sequence[Tensor]
) -> None:
    """Store each of `sources` in its target, although they may read from `targets`."""
    moves = [
        (target, source)
        for target, source in zip(targets, sources, strict=True)
        if not (isinstance(source, Buffer) and source.pointer is target.pointer)
    ]
    overwritten = {target.allocation for target, _ in moves}
    moves = [
        (target, builder.copy_tensor(x) if x.allocations & overwritten else x)
        for target, x in moves
    ]
    for target, source in moves:
        target.assign_tensor(source)
