"""Two loops that every CPU plan carries, so that `placedc bench` can measure the machine without a compiler."""

from mlir import ir
from mlir.dialects import func

from placedc import dtypes
from placedc.codegen import elements
from placedc.codegen.buffer import Buffer, buffer_type
from placedc.codegen.nest import Nest, Registers
from placedc.codegen.register import Register, integer_type
from placedc.ir.index import Index
from placedc.plan.probes import MULTIPLY, READ, ROUND_BYTES, ROUND_FLOPS
from placedc.targets.cpu.target import CpuTarget

_MAX_ROUNDS = 2**32
# More than any CPU has in flight, and few enough for 16 registers.
_CHAINS = 12
# A core fetches faster from several places at once, as a matmul's prefetches do.
_STREAMS = 4


def generate_probes(target: CpuTarget) -> None:
    """Each takes a buffer of floats and numbers of passes and rounds. It stores its sums, so that they are needed."""
    lanes = target.lanes(dtypes.FLOAT32)
    for symbol, emit in ((MULTIPLY, _multiply), (READ, _read)):
        types = [buffer_type(_MAX_ROUNDS * ROUND_BYTES, dtypes.FLOAT32), integer_type(), integer_type()]
        function = func.FuncOp(symbol, (types, []))
        with ir.InsertionPoint(function.add_entry_block()):
            memory, passes, rounds = function.arguments
            buffer = Buffer(Nest(), memory, dtypes.FLOAT32)
            with buffer.nest.loop(_MAX_ROUNDS, stop=Register(passes)):
                first, *others = emit(buffer, lanes, Register(rounds))
                buffer[buffer.nest.lanes(first.lanes)] = sum(others, first)
            func.ReturnOp([])


def _multiply(buffer: Buffer, lanes: int, rounds: Register) -> Registers:
    factor, addend, *chains = (buffer[buffer.nest.lanes(lanes) + i * lanes] for i in range(_CHAINS + 2))
    steps = rounds * (ROUND_FLOPS // (2 * _CHAINS * lanes))
    return buffer.nest.fold(
        _MAX_ROUNDS, chains, lambda _, sums: [factor.multiply_add(x, addend) for x in sums], stop=steps
    )


def _read(buffer: Buffer, lanes: int, rounds: Register) -> Registers:
    nest, line = buffer.nest, ROUND_BYTES // 4 // _STREAMS
    length = nest.bind(rounds, _MAX_ROUNDS) * line

    def add(step: Index, sums: Registers) -> Registers:
        return [total + buffer[length * i + step * line + nest.lanes(line)] for i, total in enumerate(sums)]

    return nest.fold(_MAX_ROUNDS, [elements.number(0, dtypes.FLOAT32, line)] * _STREAMS, add, stop=rounds)
