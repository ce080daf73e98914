"""Move what depends only on weights into an init function, which runs once at load.

Before:  func @f:  %s = sqrt (parameter "variance");  %y = div %x, %s
After:   func @f.init:  return sqrt (parameter "variance")
         func @f:       %s = folded 0;  %y = div %x, %s

Views are free and stay where they are. So does a result of more than twice the size of what it is made from. State is
an argument, and random values depend on state, so neither is ever folded; nor is what comes from another rank, or
depends on a run-time size, or is dequantised.
"""

import xxhash
from mlir import ir
from mlir.dialects import func

from placedc.ir.access import dense_source, is_view
from placedc.ir.attributes import INIT
from placedc.ir.build import defining_op, producer
from placedc.ir.dialect import placed
from placedc.ir.functions import (
    Port,
    body_ops,
    class_of,
    device_of,
    finish_function,
    functions,
    new_function,
    set_class,
    terminator,
)
from placedc.ir.memory import MAX_GROWTH
from placedc.ir.rewrite import before, clean_up, copy_ops, recipe_of
from placedc.ir.symbols import symbols_named_by
from placedc.ir.types import bytes_of
from placedc.passes.options import Options
from placedc.sizes import estimate
from placedc.targets.cuda.factors import factors_of, narrow_form
from placedc.targets.cuda.gemm import as_matrices, is_tiled, suits_library

MANY_READS = 32


def fold_constants(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        _fold(function)
    clean_up(module)


def _fold(function: func.FuncOp) -> None:
    # For each value that is the same in every call: the weights, constants and iotas that it is made from.
    leaves: dict[ir.Value, frozenset[ir.Value]] = {}
    constant_ops, varying_ops = [], [terminator(function)]
    for op in body_ops(function):
        if not all(operand in leaves for operand in op.operands) or _varies(op):
            varying_ops.append(op)
            continue
        constant_ops.append(op)
        for result in op.results:
            leaves[result] = frozenset().union(*(leaves[operand] for operand in op.operands)) or frozenset([result])

    stored = _worth_storing(varying_ops, leaves)
    checks = [op for op in constant_ops if isinstance(op, placed.CheckOp)]
    if not stored and not checks:
        return
    with before(function):
        init = new_function(f"{function.name.value}.init", [])
        set_class(init, device_of(function), class_of(function))
        with ir.InsertionPoint(init.entry_block):
            copies = copy_ops(constant_ops, {})
        names = _digests(constant_ops, class_of(function))
        finish_function(init, [(Port("output", names[value]), copies[value]) for value in stored])
    function.attributes[INIT] = ir.FlatSymbolRefAttr.get(init.name.value)
    for number, value in enumerate(stored):
        with before(defining_op(value)):
            value.replace_all_uses_with(placed.FoldedOp(value.type, number).result)
    for op in checks:
        op.operation.erase()


def _varies(op: ir.OpView) -> bool:
    """Whether the op has to run in each call, even on constant operands."""
    return isinstance(op, placed.ExchangeOp | placed.SetSizeOp | placed.DequantizeOp) or bool(symbols_named_by(op))


def _digests(ops: list[ir.OpView], workers: list[int]) -> dict[ir.Value, str]:
    """Names that tell how values are computed. Entries share the folded results that have the same name."""
    digests: dict[ir.Value, str] = {}
    for op in ops:
        for number, result in enumerate(op.results):
            recipe = [recipe_of(op), number, *(digests[operand] for operand in op.operands)]
            recipe += workers if isinstance(op, placed.PerWorkerOp) else ()
            digests[result] = xxhash.xxh3_128_hexdigest(" ".join(map(str, recipe)).encode())
    return digests


def _worth_storing(varying_ops: list[ir.OpView], leaves: dict[ir.Value, frozenset[ir.Value]]) -> list[ir.Value]:
    def is_small(value: ir.Value) -> bool:
        return bytes_of(value) <= MAX_GROWTH * sum(map(bytes_of, leaves[value]))

    stored: list[ir.Value] = []
    pending, seen = list(varying_ops), set()
    while pending:
        user = pending.pop()
        for operand in user.operands:
            op = producer(operand)
            if operand not in leaves or operand in seen or op is None or not op.operands:
                continue
            seen.add(operand)
            is_wanted = is_small(operand) and (_is_needed_in_memory(operand, user) or not is_view(op))
            is_widened_in_kernel = isinstance(user, placed.MatmulOp) and narrow_form(operand) != operand
            if (is_wanted and not is_widened_in_kernel) or isinstance(op, placed.PinOp):
                stored.append(operand)
            else:
                pending.append(op)
    return stored


def _is_needed_in_memory(operand: ir.Value, user: ir.OpView) -> bool:
    """Panels are views, but a matmul needs them in memory. So does a library, of a view with no even strides.

    Small weights that are read again and again, such as a depthwise filter, are worth laying out as they are read.
    """
    if isinstance(user, placed.BroadcastOp):
        source, _ = dense_source(operand) or (operand, 0)
        is_transposed = isinstance(producer(source), placed.TransposeOp)
        return is_transposed and estimate(bytes_of(user.result)) >= MANY_READS * bytes_of(operand)
    if isinstance(user, placed.MatmulOp):
        if suits_library(user):
            return operand == user.rhs and as_matrices(user)[1] is None
        return operand == user.rhs and is_tiled(user) and not factors_of(user)[1].is_worth_reading
    op = producer(operand)
    is_stored = isinstance(op, placed.ReshapeOp) and isinstance(producer(op.input), placed.ParameterOp)
    return isinstance(user, placed.PackedMatmulOp) and operand == user.rhs and not is_stored
