"""Register tiles: the inner loop of every product, and the transpose of a square of vectors."""

from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import arith, llvm, vector

from placedc.codegen.nest import Bound, Nest, Registers
from placedc.codegen.register import Register, integer_type, long, shaped
from placedc.ir.index import Index

Tile = list[list[Register]]  # rows of vectors

UNROLL = 4


def multiply_tile(
    nest: Nest,
    sums: Tile,
    depth: int,
    left: Callable[[int, Index], Register],
    right: Callable[[Index, int], Register],
    stop: Register | None = None,
    each_round: Callable[[Index], None] | None = None,
    multiply_add: Callable[[Register, Register, Register], Register] = Register.multiply_add,
    is_rare: bool = False,
    unroll: int = UNROLL,
) -> Tile:
    """sums[row][vector] + the sum of left(row, k) * right(k, vector), for k below `stop`, which is at most `depth`.

    `left` gives scalars. `stop` leaves the same remainder over `unroll` as `depth` does, or none. `each_round` is
    called once for every `unroll` steps. If the tile `is_rare`, those are a loop, which is less to compile.
    """
    rows, vectors = len(sums), len(sums[0])

    def step(k: Index, carried: Registers) -> Registers:
        rights = [right(k, v) for v in range(vectors)]
        results = []
        for row in range(rows):
            factor = left(row, k).splat(rights[0].lanes)
            results += [multiply_add(factor, rights[v], carried[row * vectors + v]) for v in range(vectors)]
        return results

    def one_round(number: Index, carried: Registers) -> Registers:
        if each_round:
            each_round(number)
        fold = nest.fold if is_rare else nest.fold_unrolled
        return fold(unroll, carried, lambda offset, carried: step(number * unroll + offset, carried))

    flat = [register for row in sums for register in row]
    end = stop or long(depth)
    rounds: Bound = end / unroll
    if depth >= unroll:
        flat = nest.fold(depth // unroll, flat, one_round, stop=rounds)
    if depth % unroll or stop:
        flat = nest.fold(depth, flat, step, start=end / unroll * unroll, stop=end)
    return [flat[row * vectors : (row + 1) * vectors] for row in range(rows)]


def multiply_add_pairs(a: Register, b: Register, sums: Register) -> Register:
    """Each i32 lane of `a` and `b` is two bf16."""
    pairs = [vector.bitcast(shaped(ir.BF16Type.get(), 2 * x.lanes), x.value) for x in (a, b)]
    name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * sums.lanes}"
    return Register(llvm.CallIntrinsicOp(sums.type, name, [sums.value, *pairs], [], []).result)


def as_pairs(x: Register) -> Register:
    """Of f32 lanes that hold bf16 numbers: each with its neighbour."""
    halves = (_bits(x) >> 16).resize(integer_type(16))
    return Register(vector.bitcast(shaped(integer_type(32), x.lanes // 2), halves.value))


def paired(first: Register, second: Register) -> Register:
    """Of f32 lanes that hold bf16 numbers: each with the same lane of the other."""
    return (_bits(first) >> 16) | _bits(second)


def rounded_pairs(x: Register) -> Register:
    """As `as_pairs`, for any f32."""
    name = f"llvm.x86.avx512bf16.cvtneps2bf16.{32 * x.lanes}"
    halves = llvm.CallIntrinsicOp(shaped(ir.BF16Type.get(), x.lanes), name, [x.value], [], []).result
    return Register(vector.bitcast(shaped(integer_type(32), x.lanes // 2), halves))


def _bits(x: Register) -> Register:
    return x.convert(arith.bitcast, integer_type(32))


def transpose(rows: Sequence[Register]) -> list[Register]:
    """Of n vectors of n lanes, where n is a power of two: log2(n) rounds of interleaving halves."""
    size, half = len(rows), len(rows) // 2
    low = [lane // 2 + lane % 2 * size for lane in range(size)]
    high = [pick + half for pick in low]
    for _ in range(size.bit_length() - 1):
        rows = [rows[i].shuffle(rows[i + half], picks) for i in range(half) for picks in (low, high)]
    return list(rows)


def lane_sums(rows: Sequence[Register]) -> Register:
    """Of n vectors of n lanes: the vector whose lane i is the sum of row i."""
    even, odd = range(0, 2 * len(rows), 2), range(1, 2 * len(rows), 2)
    while len(rows) > 1:
        rows = [a.shuffle(b, even) + a.shuffle(b, odd) for a, b in zip(rows[::2], rows[1::2], strict=True)]
    return rows[0]
