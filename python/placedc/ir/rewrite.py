"""Small edits of the IR that passes share."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from mlir import ir
from mlir.dialects import func
from mlir.passmanager import PassManager

from placedc import dtypes
from placedc.ir import build
from placedc.ir.dialect import placed


@contextmanager
def before(op: ir.OpView) -> Iterator[None]:
    """New ops go in front of `op`, and take its location."""
    with ir.InsertionPoint(op), op.location:
        yield


@contextmanager
def marked(attributes: Mapping[str, ir.Attribute]) -> Iterator[None]:
    """Gives these attributes to the ops that are added meanwhile."""
    if not attributes:
        yield
        return
    # A block is a linked list: counting or indexing its ops would make the import quadratic.
    bookmark = build.defining_op(build.constant(0, dtypes.BOOL))
    yield
    op, end = ir.InsertionPoint.after(bookmark).ref_operation, ir.InsertionPoint.current.ref_operation
    while op is not None and (end is None or op != end):
        for name, attribute in attributes.items():
            op.attributes[name] = attribute
        op = ir.InsertionPoint.after(op).ref_operation
    bookmark.erase()


def copy_op(op: ir.OpView, operands: Sequence[ir.Value], types: Sequence[ir.Type] | None = None) -> ir.OpView:
    """An op like `op` at the current insertion point, on other operands."""
    copy = op.operation.clone().opview
    for position, operand in enumerate(operands):
        copy.operands[position] = operand
    for result, type_ in zip(copy.results, types or (), strict=False):
        result.set_type(type_)
    return copy


def copy_ops(ops: Sequence[ir.OpView], known: Mapping[ir.Value, ir.Value]) -> dict[ir.Value, ir.Value]:
    """Copies `ops` in order. `known` stands in for values from outside them; the result adds their own."""
    values = dict(known)
    for op in ops:
        copy = copy_op(op, [values[operand] for operand in op.operands])
        values.update(zip(op.results, copy.results, strict=True))
    return values


def recipe_of(op: ir.OpView) -> Hashable:
    """Equal for ops that do the same to their operands, wherever they are in the user's source."""
    attributes = tuple((name, op.attributes[name]) for name in op.attributes)
    blocks = tuple(block_recipe(block) for region in op.regions for block in region.blocks)
    return op.name, attributes, tuple(op.results.types), blocks


def block_recipe(block: ir.Block) -> Hashable:
    numbers: dict[ir.Value, int] = {argument: number for number, argument in enumerate(block.arguments)}
    ops = []
    for op in block.operations:
        ops.append((recipe_of(op), tuple(numbers[operand] for operand in op.operands)))
        for result in op.results:
            numbers[result] = len(numbers)
    return tuple(block.arguments.types), tuple(ops)


def replace(op: ir.OpView, value: ir.Value) -> None:
    op.result.replace_all_uses_with(value)
    op.operation.erase()


def users(value: ir.Value) -> list[tuple[ir.OpView, int]]:
    """The ops that use `value`, each with the operand's position."""
    return [(use.owner.opview, use.operand_number) for use in value.uses]


def drop_dead_ops(function: func.FuncOp) -> None:
    """Unlike `clean_up`, this leaves equal ops apart. An exchange also sends, so it is never dead."""
    for op in reversed(list(function.entry_block.operations)):
        if (
            op.results
            and not any(True for result in op.results for _ in result.uses)
            and not isinstance(op, placed.ExchangeOp)
        ):
            op.operation.erase()


def clean_up(root: ir.Module | func.FuncOp) -> None:
    """Drops dead ops and merges equal ones."""
    run_passes(root, "canonicalize{region-simplify=disabled max-iterations=1},cse")


def run_passes(root: ir.Module | func.FuncOp, pipeline: str) -> None:
    """Runs MLIR's own passes. Verifying after each of them would take as long as they do."""
    manager = PassManager.parse(f"{root.operation.name}({pipeline})")
    manager.enable_verifier(False)
    manager.run(root.operation)
