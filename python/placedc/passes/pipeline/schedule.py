"""Order the microbatches' ops so that all stages work at once.

Before:  stage 0 of microbatches 0 and 1;  move 0 and 1;  stage 1 of microbatches 0 and 1
After:   stage 0 of 0;  move 0;  stage 0 of 1, stage 1 of 0;  move 1;  stage 1 of 1

Ops go in waves. An op's wave is its microbatch plus its depth, the number of moves between placements ahead of it, and
a wave starts with its moves. Each rank keeps this one order, so no two can wait for each other, and a value lives only
from its wave to that of its last user, so the buffers between stages are bounded.
"""

from mlir import ir
from mlir.dialects import func

from placedc.ir.build import changes_placement
from placedc.ir.functions import body_ops, functions, terminator
from placedc.ir.stages import take_microbatch
from placedc.ir.symbols import prerequisites
from placedc.passes.options import Options


def schedule(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        ops = body_ops(function)
        microbatches = [take_microbatch(op) for op in ops]
        if any(microbatches):
            _reorder(function, ops, [number or 0 for number in microbatches])


def _reorder(function: func.FuncOp, ops: list[ir.OpView], microbatches: list[int]) -> None:
    sources = prerequisites(ops)
    moves = [changes_placement(op) for op in ops]

    # An op that needs a later microbatch than its own starts a new round, with a pipeline of its own.
    rounds, depths = [0] * len(ops), [0] * len(ops)
    for op, needed in enumerate(sources):
        rounds[op] = max((rounds[source] + (microbatches[source] > microbatches[op]) for source in needed), default=0)
        depths[op] = max((depths[source] for source in needed), default=0) + moves[op]
    # Everything happens as late as its users allow: a mask that the last stage makes for itself waits for that stage.
    latest: dict[int, int] = {}
    for op in reversed(range(len(ops))):
        depths[op] = latest.get(op, depths[op])
        for source in sources[op]:
            latest[source] = min(latest.get(source, len(ops)), depths[op] - moves[op])

    end = terminator(function)
    for op in sorted(range(len(ops)), key=lambda op: (rounds[op], microbatches[op] + depths[op], not moves[op])):
        ops[op].operation.move_before(end.operation)
