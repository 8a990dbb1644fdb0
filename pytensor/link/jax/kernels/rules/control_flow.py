"""Loops and conditionals. Each carry is one buffer, which the body updates in place."""

from collections.abc import Sequence

from pytensor.link.jax.kernels.builder import (
    BIT,
    BOOL,
    I64,
    ZERO,
    Buffer,
    Builder,
    Tensor,
    Value,
)
from pytensor.link.jax.kernels.frame import Frame, assign_simultaneously, register_rule
from pytensor.link.jax.kernels.program import Node


def _acquire_carries(frame: Frame, node: Node) -> list[Buffer]:
    pairs = zip(node.carries, node.outputs)
    return [frame.acquire_buffer(node.inputs[k], output) for k, output in pairs]


def _get_invariants(frame: Frame, node: Node) -> list[Tensor]:
    tensors = frame.get_tensors(node.inputs[: node.carries.start])
    return [*map(frame.builder.evaluate_once, tensors)]


def _get_row(x: Tensor, index: Value) -> Tensor:
    if isinstance(x, Buffer):
        return x.get_subarray([index])
    return x.make_view(x.shape[1:], lambda inner: [index, *inner])


@register_rule("scan")
def emit_scan(frame: Frame, node: Node) -> list[Tensor]:
    b, carries = frame.builder, _acquire_carries(frame, node)
    invariants, length = _get_invariants(frame, node), node.trip_count
    sequences = frame.get_tensors(node.inputs[node.carries.stop :])
    stacks = [*map(frame.allocate_output, node.outputs[len(carries) :])]
    with b.loop_range(ZERO, I64(length), length) as step:
        b.mark_scalar_loop()
        index = b.sub(I64(length - 1), step) if node.params["reverse"] else step
        arguments = [*invariants, *carries, *(_get_row(x, index) for x in sequences)]
        results = frame.emit_block(node.blocks[0], arguments, carries)
        for stack, row in zip(stacks, results[len(carries) :], strict=True):
            stack.get_subarray([index]).assign_tensor(row)
        assign_simultaneously(b, carries, results[: len(carries)])
    return [*carries, *stacks]


@register_rule("while")
def emit_while(frame: Frame, node: Node) -> list[Tensor]:
    b, carries = frame.builder, _acquire_carries(frame, node)
    invariants, count = _get_invariants(frame, node), node.params["cond_nconsts"]
    head, body, end = (b.append_basic_block() for _ in range(3))
    b.branch(head)
    b.position_at_end(head)
    with b.scale_frequency(node.trip_count):
        [predicate] = frame.emit_block(node.blocks[0], [*invariants[:count], *carries])
        predicate, is_any_active = (
            b.copy_tensor(predicate),
            b.make_variable(BIT(0), BOOL),
        )
        with b.loop_over(predicate.shape) as index:
            is_any_active.write_element(
                (), b.or_(is_any_active.read(()), predicate.read(index))
            )
        b.cbranch(is_any_active.read(()), body, end)
        b.position_at_end(body)
        arguments = [*invariants[count:], *carries]
        if predicate.size == 1:
            results = frame.emit_block(node.blocks[1], arguments, carries)
        else:
            results = frame.emit_block(node.blocks[1], arguments)
            results = _keep_inactive(b, predicate, results, carries)
        assign_simultaneously(b, carries, results)
    b.branch(head)
    b.position_at_end(end)
    return [*carries]


def _keep_inactive(
    b: Builder, predicate: Tensor, results: Sequence[Tensor], carries: Sequence[Tensor]
) -> list[Tensor]:
    """Return `results`, with the old `carries` where the batched `predicate` is false."""
    merged = [b.allocate_buffer(x.shape, x.dtype) for x in carries]
    for target, new, old in zip(merged, results, carries, strict=True):
        with b.loop_over(target.shape) as index:
            is_active = predicate.read(index[: len(predicate.shape)])
            target.write_element(
                index, b.select(is_active, new.read(index), old.read(index))
            )
    return [*merged]


@register_rule("cond")
def emit_conditional(frame: Frame, node: Node) -> list[Tensor]:
    b, candidates, results = frame.builder, node.inputs[1:], []
    # An output takes over a dead operand of its type, which a branch may then update in place.
    acquired = []
    for output in node.outputs:
        for operand in candidates:
            is_match = (operand.shape, operand.dtype) == (output.shape, output.dtype)
            if is_match and (buffer := frame.acquire_in_place(operand)):
                candidates.remove(operand)
                acquired.append(buffer)
                break
        else:
            buffer = frame.allocate_output(output)
        results.append(buffer)
    selector, *arguments = frame.get_tensors(node.inputs)
    blocks = [b.append_basic_block() for _ in node.blocks]
    end, index = b.append_basic_block(), selector.read_first()
    switch = b.switch(index, blocks[-1])
    for k, (block, branch) in enumerate(zip(blocks, node.blocks, strict=True)):
        switch.add_case(index.type(k), block)
        b.position_at_end(block)
        with b.scale_frequency(1 / len(blocks)):
            outputs = frame.emit_block(branch, arguments, acquired)
            assign_simultaneously(b, results, outputs)
        b.branch(end)
    b.position_at_end(end)
    return [*results]
