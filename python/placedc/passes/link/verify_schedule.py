"""Prove that the workers cannot deadlock, by running the very commands that the plan will hold.

Only `await` blocks: for a receive until each sender has passed its `send`, and for a send until each receiver has
passed its `release`. No transport waits for more. Kernels always end, and passing a command never holds up another
worker, so if one order of events gets every worker to its end, all do. The order that is tried keeps the workers of a
class in step, so that the proof costs the same for any number of them.

Transports match the messages between two workers by their order, so each worker must start them in the order of ids.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlir import ir
from mlir.dialects import func

from placedc.dtypes import DType
from placedc.ir.attributes import INIT
from placedc.ir.dialect import placed
from placedc.ir.functions import class_of, entry_of, functions, workers_of
from placedc.ir.memory import is_scatter
from placedc.ir.rewrite import users
from placedc.ir.source import SourceError
from placedc.ir.symbols import worker_symbols
from placedc.ir.types import dtype_of, integers_from, shape_of, symbol_from
from placedc.layout import Shape, Worker
from placedc.passes.options import Options
from placedc.sizes import evaluate

Class = tuple[int, ...]  # its workers
Command = tuple[str, int]  # a verb, and the id of its exchange
# What must come earlier in the same program, and what a wait needs its peers to have passed.
_FOLLOWS = {"await send": "send", "await receive": "receive", "release": "await receive"}
_WAITS_FOR = {"await send": "release", "await receive": "send"}


class Piece(NamedTuple):
    shape: Shape
    dtype: DType
    peers: ir.Attribute  # one for each worker of the class


class Step(NamedTuple):
    op: ir.OpView
    time: int
    pieces: tuple[Piece, ...]


Program = dict[Command, Step]  # in order


def verify_schedule(module: ir.Module, options: Options) -> None:
    by_name = {function.name.value: function for function in functions(module)}
    # The functions of an entry run together, and so do their init functions.
    runs: dict[tuple[str | None, bool], dict[Class, Program]] = defaultdict(dict)
    symbols: dict[str | None, dict[int, dict[str, int]]] = defaultdict(dict)
    for function in filter(entry_of, by_name.values()):
        symbols[entry_of(function)].update(zip(class_of(function), worker_symbols(function), strict=True))
        inits = [by_name[symbol_from(function.attributes[INIT])]] if INIT in function.attributes else []
        for part in (function, *inits):
            program = runs[entry_of(function), part is function][tuple(class_of(function))] = _commands(part)
            _require_order(program)
            _require_reads_inside(part, program)
    for (entry, _), programs in runs.items():
        _require_matching(programs, workers_of(module), symbols[entry])
        _simulate(programs, workers_of(module))


def _commands(function: func.FuncOp) -> Program:
    program: Program = {}
    for time, op in enumerate(function.entry_block.operations):
        pieces: tuple[Piece, ...] = ()
        if isinstance(op, placed.SendOp):
            verb, pieces = "send", tuple(map(_piece, op.pieces, op.targets))
        elif isinstance(op, placed.ReceiveOp):
            verb, pieces = "receive", tuple(map(_piece, op.received, op.sources))
        elif isinstance(op, placed.AwaitOp):
            verb = f"await {op.side.value}"
        elif isinstance(op, placed.ReleaseOp):
            verb = "release"
        elif isinstance(op, placed.ExchangeOp):
            raise SourceError(op.location, "an exchange is left, which lower-exchanges turns into commands")
        else:
            continue
        if program.setdefault((verb, op.id.value), Step(op, time, pieces)).op is not op:
            raise SourceError(op.location, f"`{verb} {op.id.value}` is repeated")
    return program


def _piece(value: ir.Value, peers: ir.Attribute) -> Piece:
    return Piece(shape_of(value), dtype_of(value), peers)


def _require_order(program: Program) -> None:
    """With a GPU, all the messages of one exchange start together, and its sends first."""
    has_gpu = any(isinstance(step.op, placed.ReceiveOp) and step.op.in_arena for step in program.values())
    latest = {"send": -1, "receive": -1}
    for (verb, number), step in program.items():
        if verb in latest:
            if number < latest[verb] or (has_gpu and (number < latest["send"] or number <= latest["receive"])):
                raise SourceError(step.op.location, f"`{verb} {number}` is out of order")
            latest[verb] = number
        elif (earlier := program.get((_FOLLOWS[verb], number))) is None or earlier.time > step.time:
            raise SourceError(step.op.location, f"`{verb} {number}` must follow `{_FOLLOWS[verb]} {number}`")


def _require_reads_inside(function: func.FuncOp, program: Program) -> None:
    times = {op.operation: time for time, op in enumerate(function.entry_block.operations)}
    for (verb, number), step in program.items():
        if verb != "receive":
            continue
        if (release := program.get(("release", number))) is None:
            raise SourceError(step.op.location, f"the pieces of exchange {number} are never released")
        allowed = range(program["await receive", number].time, release.time)
        if any(times[reader.operation] not in allowed for piece in step.op.results for reader in _readers(piece)):
            raise SourceError(step.op.location, f"a piece of exchange {number} is read before await or after release")


def _readers(value: ir.Value) -> Iterator[ir.OpView]:
    """Of its memory, under any name."""
    names = [value]
    while names:
        for user, position in users(names.pop()):
            if not isinstance(user, placed.AliasOp):
                yield user
            if isinstance(user, placed.AliasOp) or (is_scatter(user) and position == 0):
                names.append(user.results[0])


def _require_matching(
    programs: dict[Class, Program], names: Sequence[Worker], symbols: dict[int, dict[str, int]]
) -> None:
    """What is sent is what is received. Repeated layers repeat their exchanges, which are checked once."""
    by_id: dict[int, list[tuple[Class, str, Step]]] = defaultdict(list)
    for workers, program in programs.items():
        for (verb, number), step in program.items():
            if step.pieces:
                by_id[number].append((workers, verb, step))
    distinct = {tuple((workers, verb, x.pieces) for workers, verb, x in sides): sides for sides in by_id.values()}
    for sides in distinct.values():
        sent: dict[tuple[int, int], list[tuple[Shape, DType]]] = defaultdict(list)
        received: dict[tuple[int, int], list[tuple[Shape, DType]]] = defaultdict(list)
        for workers, side, step in sides:
            for piece in step.pieces:
                for worker, peer in zip(workers, integers_from(piece.peers), strict=True):
                    shape = tuple(evaluate(size, symbols[worker]) for size in piece.shape)
                    (sent[worker, peer] if side == "send" else received[peer, worker]).append((shape, piece.dtype))
        for source, target in sorted(sent.keys() | received.keys()):
            if sent[source, target] != received[source, target]:
                message = f"{names[target]} does not receive what {names[source]} sends it"
                raise SourceError(sides[-1][2].op.location, message)


def _simulate(programs: dict[Class, Program], names: Sequence[Worker]) -> None:
    class_of_worker = {worker: workers for workers in programs for worker in workers}
    classes_of = functools.cache(lambda peers: {class_of_worker[peer] for peer in peers})
    remaining = {workers: list(reversed(program)) for workers, program in programs.items()}
    passed: dict[Class, set[Command]] = {workers: set() for workers in programs}

    def blockers(workers: Class) -> list[Class]:
        verb, number = remaining[workers][-1]
        if verb not in _WAITS_FOR:
            return []
        pieces = programs[workers][_FOLLOWS[verb], number].pieces
        peers = {peer for piece in pieces for peer in classes_of(piece.peers)}
        return [peer for peer in peers if (_WAITS_FOR[verb], number) not in passed[peer]]

    while running := [workers for workers in programs if remaining[workers]]:
        has_moved = False
        for workers in running:
            while remaining[workers] and not blockers(workers):
                passed[workers].add(remaining[workers].pop())
                has_moved = True
        if not has_moved:
            stuck = ", ".join(
                f"{names[workers[0]]} waits for {names[min(blockers(workers))[0]]}" for workers in running
            )
            raise SourceError(programs[running[0]][remaining[running[0]][-1]].op.location, f"deadlock: {stuck}")
