"""Rewrite large scans, sorts and scatters so that all of a GPU can work on them, with the same results.

Before:  %new = scatter sum %table[%ids], %rows
After:   %order = sort %ids;  %new = scatter sum %table[gather %ids[%order]], gather %rows[%order] {placed.grouped}

The sort is stable, so the updates of each element keep their order. A long sort becomes a merge sort: short runs first,
and then several runs at a time. A long scan is done in chunks, each of which then takes in the totals of those before.
"""

import functools
import itertools
import math
from typing import TYPE_CHECKING

from mlir import ir

from placedc import dtypes
from placedc.codegen import serial
from placedc.ir import build
from placedc.ir.access import view_chain
from placedc.ir.attributes import GROUPED, SORTED_RUNS
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, cuda_functions
from placedc.ir.markers import pin
from placedc.ir.rewrite import before, clean_up, copy_op, replace, users
from placedc.ir.types import dtype_of, integer, shape_of, size_of
from placedc.sizes import Size, ceil_div, estimate, product, round_up, span
from placedc.targets.cuda.partial_reductions import LONG_ROW, SHORT_ROW
from placedc.targets.cuda.target import BUSY_BLOCKS, BUSY_THREADS

if TYPE_CHECKING:
    from placedc.passes.options import Options

FEW_PICKS = 16  # one after the other, they take no longer than the launches that would sort them
MAX_COMPARISONS = 2**25  # of each element with each other: about ten microseconds
FIRST_RUN = 64
MAX_WAYS = 16


def split_ordered(module: ir.Module, options: "Options") -> None:
    for op in (op for function in cuda_functions(module) for op in body_ops(function)):
        with before(op):
            if isinstance(op, placed.ScanOp):
                replace(op, _scan(op.combiner.value, op.input))
            elif isinstance(op, placed.SortOp):
                replace(op, _sort(op.input, bool(op.descending)))
            elif isinstance(op, placed.ScatterOp) and _is_too_serial(op):
                replace(op, _grouped(op))
            elif isinstance(op, placed.ElementwiseOp) and (total := _added_in_place(op)) is not None:
                replace(op, total)
    if cuda_functions(module):
        clean_up(module)


def _in_runs(x: ir.Value, length: Size) -> ir.Value:
    *outer, size = shape_of(x)
    return build.reshape(x, (*outer, size // length, length))


def _padded(x: ir.Value, multiple: int, value: float) -> ir.Value:
    *outer, size = shape_of(x)
    return build.pad(x, len(outer), 0, round_up(size, multiple) - size, value)


def _scan(combiner: str, x: ir.Value) -> ir.Value:
    (*outer, size), dtype = shape_of(x), dtype_of(x)
    if estimate(size) <= LONG_ROW // 2 or estimate(product(outer)) >= BUSY_BLOCKS:
        return build.scan(combiner, x)
    # As within one kernel, floats are rounded only once.
    wide, last = dtypes.FLOAT64 if dtypes.is_float(dtype) else dtype, len(outer)
    identity = dtypes.identity(combiner, wide)
    chunks = build.scan(combiner, _in_runs(_padded(build.cast(x, wide), SHORT_ROW, identity), SHORT_ROW))
    *_, count, _ = shape = shape_of(chunks)
    totals = build.reshape(build.slice_(chunks, last + 1, span(SHORT_ROW - 1, SHORT_ROW)), shape[:-1])
    starts = _scan(combiner, build.slice_(build.pad(totals, last, 1, 0, identity), last, span(0, count)))
    whole = build.elementwise(build.COMBINERS[combiner], build.broadcast(starts, shape, range(last + 1)), chunks)
    return build.cast(build.slice_(build.reshape(whole, (*outer, count * SHORT_ROW)), last, span(0, size)), dtype)


def _sort(x: ir.Value, descending: bool) -> ir.Value:
    (*outer, size), dtype = shape_of(x), dtype_of(x)
    if estimate(size) <= 2 * FIRST_RUN or estimate(size_of(x) * size) <= MAX_COMPARISONS:
        return build.sort(x, descending)
    runs = [FIRST_RUN]
    while (left := ceil_div(estimate(size), runs[-1])) > MAX_WAYS:
        runs.append(runs[-1] * math.ceil(left ** (1 / math.ceil(math.log(left, MAX_WAYS)))))
    # The padding sorts last, also among its equals.
    largest = math.nan if dtypes.is_float(dtype) else dtypes.identity("min", dtype)
    keys = _padded(x, runs[-1], dtypes.identity("max", dtype) if descending else largest)
    shape, last = shape_of(keys), len(outer)
    places = build.broadcast(build.iota(shape[-1]), shape, [last])
    for run, length in zip([1, *runs], [*runs, shape[-1]], strict=True):
        order = build.sort(_in_runs(keys, length), descending)
        build.defining_op(order).attributes[SORTED_RUNS] = integer(run)
        keys, places = (
            build.reshape(build.gather(_in_runs(y, length), [order], last + 1), shape) for y in (keys, places)
        )
    return build.slice_(places, last, span(0, size))


def _is_too_serial(op: placed.ScatterOp) -> bool:
    picks = estimate(product(shape_of(op.indices[0])[op.batch.value :]))
    return picks > FEW_PICKS and estimate(size_of(op.updates)) // picks < 2 * BUSY_THREADS


def _grouped(op: placed.ScatterOp) -> ir.Value:
    picks, batch = shape_of(op.indices[0]), op.batch.value
    flat, sizes = (*picks[:batch], product(picks[batch:])), shape_of(op.input)[batch:][: len(op.indices)]
    indices = [build.reshape(index, flat) for index in op.indices]
    order = _sort(_slot(indices, sizes), descending=False)
    updates = build.reshape(op.updates, (*flat, *serial.slice_shape(op)))
    indices, ordered = [build.gather(index, [order], batch) for index in indices], build.gather(updates, [order], batch)
    pin(updates)  # the kernel reads them in many places
    result = build.scatter(op.combiner.value, op.input, indices, ordered, batch)
    build.defining_op(result).attributes[GROUPED] = ir.UnitAttr.get()
    return result


def _added_in_place(op: placed.ElementwiseOp) -> ir.Value | None:
    """A tied embedding has a dense gradient too. Its rows are added to that, and not to a table of zeros first."""
    if op.fn.value != "add" or dtypes.accumulator(dtype_of(op.result)) != dtype_of(op.result):
        return None
    for dense, sparse in itertools.permutations(op.inputs):
        scatter = build.producer(sparse)
        if isinstance(scatter, placed.ScatterOp) and scatter.combiner.value == "sum" and len(users(sparse)) == 1:
            start = build.producer(view_chain(scatter.input).source)
            if isinstance(start, placed.ConstantOp) and build.constant_value(start) == 0:
                return copy_op(scatter, [dense]).result
    return None


def _slot(indices: list[ir.Value], sizes: tuple[Size, ...]) -> ir.Value:
    """A key that is equal for equal indices. No pick that is in range shares its key with any other index."""
    if len(indices) == 1:
        return indices[0]
    full = functools.partial(build.full, shape_of(indices[0]), dtype=dtypes.INT64)
    slot, is_valid = full(0), build.full(shape_of(indices[0]), True, dtypes.BOOL)
    for index, size in zip(indices, sizes, strict=True):
        slot = build.elementwise("add", build.elementwise("mul", slot, full(size)), index)
        for inside in (build.elementwise("ge", index, full(0)), build.elementwise("lt", index, full(size))):
            is_valid = build.elementwise("and", is_valid, inside)
    return build.elementwise("select", is_valid, slot, full(-1))
