"""Join the all-reduces of a training step's small gradients, which would each cost more to start than to run.

Before:  %a = boxing %bias [P] to [B];  ...;  %b = boxing %gain [P] to [B]
After:   ...;  %both = boxing (concat %bias, %gain) [P] to [B];  %a = slice %both;  %b = slice %both

A bucket closes when it is full, or when an op needs one of its results. Large gradients go alone, and so uncopied.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import TypeGuard

from mlir import ir

from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions, terminator
from placedc.ir.loops import ops_in_loops
from placedc.ir.rewrite import before, replace
from placedc.ir.training import settings_of
from placedc.ir.types import bytes_of, dtype_of, integer, layout_of, size_of, tensor_type
from placedc.layout import Layout, Split
from placedc.passes.options import Options
from placedc.sizes import Size, is_static, static

# Above this, the copy into a bucket is no longer small beside the latency that it saves.
SMALL_BYTES = 32 * 2**10
BUCKET_BYTES = 2**20


def bucket_boxings(module: ir.Module, options: Options) -> None:
    for function in filter(settings_of, functions(module)):
        for bucket in _buckets([*body_ops(function), terminator(function)], ops_in_loops(function)):
            if len(bucket) > 1:
                _join(bucket)


def _buckets(ops: list[ir.OpView], in_loops: set[ir.OpView]) -> list[list[placed.BoxingOp]]:
    closed, kinds = [], dict[ir.Value, Hashable]()
    open_: dict[Hashable, list[placed.BoxingOp]] = defaultdict(list)

    def close(kind: Hashable) -> None:
        closed.append(open_.pop(kind))
        for member in closed[-1]:
            del kinds[member.result]

    for op in ops:
        for operand in op.operands:
            if operand in kinds:
                close(kinds[operand])
        if _is_small_all_reduce(op) and op not in in_loops:
            kinds[op.result] = kind = layout_of(op.input), layout_of(op.result), dtype_of(op.result)
            open_[kind].append(op)
            if sum(bytes_of(member.result) for member in open_[kind]) >= BUCKET_BYTES:
                close(kind)
    return [*closed, *open_.values()]


def _is_small_all_reduce(op: ir.OpView) -> TypeGuard[placed.BoxingOp]:
    if not isinstance(op, placed.BoxingOp) or not is_static(size := bytes_of(op.result)) or not 0 < size <= SMALL_BYTES:
        return False
    source, target = layout_of(op.input), layout_of(op.result)
    is_split = any(isinstance(sbp, Split) for sbp in source.sbp)
    return bool(source.combiner) and not is_split and target == Layout.replicated(source.placement)


def _join(bucket: list[placed.BoxingOp]) -> None:
    source, target = layout_of(bucket[0].input), layout_of(bucket[0].result)
    with before(bucket[-1]):
        parts = [placed.ReshapeOp(_flat(op.input, size_of(op.input), source), op.input).result for op in bucket]
        size = sum(map(size_of, parts))
        joined = placed.ConcatOp(_flat(parts[0], size, source), parts, 0).result
        combined, start, results = placed.BoxingOp(_flat(joined, size, target), joined).result, 0, []
        for op in bucket:
            part = placed.SliceOp(_flat(combined, size_of(op.result), target), combined, 0, integer(start), 1).result
            results.append(placed.ReshapeOp(op.result.type, part).result)
            start += static(size_of(part))
    for op, result in zip(bucket, results, strict=True):
        replace(op, result)


def _flat(like: ir.Value, size: Size, layout: Layout) -> ir.Type:
    return tensor_type((size,), dtype_of(like), layout)
