"""Building `placed.kernel` ops, and looking into them."""

from collections.abc import Sequence

from mlir import ir

from placedc.ir.attributes import SIZES
from placedc.ir.build import defining_op, producer
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.rewrite import copy_ops
from placedc.ir.types import items_from, size_from
from placedc.sizes import Symbol, symbols_in

# The operands that a kernel's generator reads straight from memory, however else the kernel uses the same values.
_DIRECT = {placed.PackedMatmulOp: (1,), placed.ScatterOp: (0,)}
MATMULS = (placed.MatmulOp, placed.PackedMatmulOp)
# The other ops that need a loop nest of their own, with the kind of the kernel that holds one.
OWN_LOOPS = {
    placed.AttentionOp: "attention",
    placed.AttentionStatisticsOp: "attention",
    placed.AttentionGradientOp: "attention_gradient",
    placed.ScanOp: "scan",
    placed.SortOp: "sort",
    placed.ScatterOp: "scatter",
}
# The ops that are in no kernel: their operands and results are memory.
IN_MEMORY = (
    placed.ParameterOp,
    placed.FoldedOp,
    placed.PerWorkerOp,
    placed.ExchangeOp,
    placed.CheckOp,
    placed.SetSizeOp,
)


def kind_for(op: ir.OpView) -> str:
    if isinstance(op, placed.QuantizeOp):
        return "quantize"
    return "matmul" if isinstance(op, MATMULS) else OWN_LOOPS.get(type(op), "rows")


def new_kernel(kind: str, ops: Sequence[ir.OpView], stored: Sequence[ir.Value]) -> placed.KernelOp:
    """A kernel with copies of `ops`, which stores some of their results."""
    direct = [op.operands[position] for op in ops for position in _DIRECT.get(type(op), ())]
    inside = {op.result for op in ops}
    # A value that is also used in another way is passed twice: `bufferize` may replace a scatter's target by a copy.
    others = {
        operand: None
        for op in ops
        for position, operand in enumerate(op.operands)
        if operand not in inside and position not in _DIRECT.get(type(op), ())
    }
    inputs = [*direct, *others]
    kernel, block = empty_kernel(kind, inputs, stored)
    with ir.InsertionPoint(block):
        copies = copy_ops(ops, dict(zip(inputs, block.arguments, strict=True)))
        placed.YieldOp([copies[value] for value in stored])
    for op in block.operations:
        for argument, position in zip(block.arguments, _DIRECT.get(type(op), ()), strict=False):
            op.operands[position] = argument
    return kernel


def unpack(kernel: placed.KernelOp, inputs: Sequence[ir.Value] | None = None) -> list[ir.Value]:
    """What the kernel stores, from copies of its ops at the insertion point."""
    *ops, _ = body_of(kernel).operations
    copies = copy_ops(ops, dict(zip(body_of(kernel).arguments, inputs or kernel.inputs, strict=True)))
    return [copies[value] for value in stored_values(kernel)]


def outline(kind: str, stored: Sequence[ir.Value]) -> placed.KernelOp:
    """A kernel of the ops between these values and memory. The ops themselves are erased."""
    ops: dict[ir.Value, ir.OpView] = {}

    def visit(value: ir.Value) -> None:
        op = producer(value)
        if op is not None and value not in ops and not isinstance(op, (placed.KernelOp, placed.AliasOp, *IN_MEMORY)):
            for operand in op.operands:
                visit(operand)
            ops[value] = op

    for value in stored:
        visit(value)
    kernel = new_kernel(kind, list(ops.values()), stored)
    for op in reversed(ops.values()):
        op.operation.erase()
    return kernel


def copy_kernel(value: ir.Value) -> ir.Value:
    kernel, block = empty_kernel("rows", [value], [value])
    with ir.InsertionPoint(block):
        placed.YieldOp([block.arguments[0]])
    return kernel.result


def body_of(kernel: placed.KernelOp) -> ir.Block:
    return kernel.body.blocks[0]


def size_arguments(kernel: placed.KernelOp) -> dict[Symbol, ir.Value]:
    """The arguments of the body from which the kernel reads the symbols that it names."""
    symbols = symbols_in(map(size_from, items_from(kernel.attributes[SIZES]))) if SIZES in kernel.attributes else []
    return dict(zip(reversed(symbols), reversed(list(body_of(kernel).arguments)), strict=False))


def stored_values(kernel: placed.KernelOp) -> list[ir.Value]:
    return list(body_of(kernel).operations[-1].operands)


def stored_value(kernel: placed.KernelOp) -> ir.Value:
    """Of a kernel with one result."""
    (value,) = stored_values(kernel)
    return value


def stored_op[Op: ir.OpView](kernel: placed.KernelOp, kind: type[Op]) -> Op:
    """The op that the kernel is made for, whose result it stores."""
    return downcast(defining_op(stored_value(kernel)), kind)


def reduces(kernel: placed.KernelOp) -> bool:
    return bool(reductions_in(kernel))


def reductions_in(kernel: placed.KernelOp) -> list[placed.ReduceOp]:
    return [op for op in body_of(kernel).operations if isinstance(op, placed.ReduceOp)]


def members_of(kernel: placed.KernelOp) -> list[placed.KernelOp]:
    """The kernels in a combo. Any other kernel is its own only member."""
    return [op for op in body_of(kernel).operations if isinstance(op, placed.KernelOp)] or [kernel]


def find_op[Op: ir.OpView](kernel: placed.KernelOp, *classes: type[Op]) -> Op:
    return next(op for op in body_of(kernel).operations if isinstance(op, classes))


def empty_kernel(kind: str, inputs: Sequence[ir.Value], stored: Sequence[ir.Value]) -> tuple[placed.KernelOp, ir.Block]:
    kernel = placed.KernelOp([value.type for value in stored], ir.StringAttr.get(kind), inputs)
    return kernel, ir.Block.create_at_start(kernel.body, [value.type for value in inputs])
