"""Identical kernels compile once."""

from collections.abc import Hashable

from placedc.ir.dialect import placed
from placedc.ir.kernels import body_of
from placedc.ir.memory import IN_PLACE, STREAMED


def kernel_key(kernel: placed.KernelOp) -> Hashable:
    """Equal for kernels whose bodies differ only in their source locations."""
    body = body_of(kernel)
    numbers = {argument: number for number, argument in enumerate(body.arguments)}
    ops = []
    for op in body.operations:
        attributes = tuple(op.attributes[name] for name in op.attributes)
        ops.append((op.name, attributes, tuple(numbers[operand] for operand in op.operands), tuple(op.results.types)))
        numbers.update({result: len(numbers) for result in op.results})
    return tuple(body.arguments.types), tuple(ops), STREAMED in kernel.attributes, IN_PLACE in kernel.attributes
