"""Hopper's matrix instructions, with which four warps multiply operands that stay in shared memory.

Only sm_90 has them. In the PTX that serves all architectures they are comments, behind a test that ptxas folds.
"""

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import arith, llvm, memref

from placedc import dtypes
from placedc.codegen.nest import Registers
from placedc.codegen.register import Register, integer_type
from placedc.ir.index import Index
from placedc.targets.cuda.shared_tiles import Tiles

ARCHITECTURE = 90
_COMMENT = f"// on sm_{ARCHITECTURE}a: "
_SWIZZLES = {128: 1, 64: 2, 32: 3}  # by the bytes in a panel's width


def with_warp_groups(ptx: bytes, architecture: int) -> tuple[bytes, str]:
    """The PTX for an architecture that it already names as its target, and what ptxas should assemble it for."""
    name = f"sm_{architecture}"
    if architecture != ARCHITECTURE or _COMMENT.encode() not in ptx:
        return ptx, name
    return ptx.replace(_COMMENT.encode(), b"").replace(
        f".target {name}".encode(), f".target {name}a".encode()
    ), f"{name}a"


def has_warp_groups() -> Register:
    return Register(llvm.InlineAsmOp(integer_type(32), [], f"mov.b32 $0, 0; {_COMMENT}mov.b32 $0, 1;", "=r").result) > 0


def publish_tiles() -> None:
    """Lets the instructions see what this thread has written to shared memory, once it has passed a barrier."""
    _emit("fence.proxy.async.shared::cta;")


def begin_products() -> None:
    _emit("wgmma.fence.sync.aligned;")


def commit_products() -> None:
    _emit("wgmma.commit_group.sync.aligned;")


def wait_for_products(sums: Registers) -> Registers:
    return _emit("wgmma.wait_group.sync.aligned 0;", sums)


def describe(tiles: Tiles, slot: Index, line: int, k: int) -> Register:
    """The descriptor of a tile from this line and depth on. Its fields count units of 16 bytes."""
    size, nest = tiles.buffer.dtype.itemsize, tiles.buffer.nest
    origin = memref.extract_aligned_pointer_as_index(tiles.buffer.memory)
    address = Register(origin).convert(arith.index_cast, integer_type()) & 0x3FFFF
    units = nest.compute(tiles.unswizzled(slot, Index(line), Index(k)) * size // 16)
    panel, eight_runs = (runs * tiles.panel_width * size // 16 for runs in (tiles.runs, 8))
    return (address >> 4) + units + (panel << 16 | eight_runs << 32 | _SWIZZLES[tiles.panel_width * size] << 62)


def start_product(left: Tiles, right: Tiles, descriptors: Registers, sums: Registers) -> Registers:
    """Starts to add a product of 64 rows and a depth of 16. A thread has one sum for every two columns."""
    count, kind = len(sums), "bf16" if left.buffer.dtype == dtypes.BFLOAT16 else "f16"
    registers = ", ".join(f"${number}" for number in range(count))
    transposes = ", ".join(str(int(not tiles.along_depth)) for tiles in (left, right))
    name = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{kind}.{kind}"
    return _emit(f"{name} {{{registers}}}, ${2 * count}, ${2 * count + 1}, 1, 1, 1, {transposes};", sums, descriptors)


def _emit(instruction: str, updated: Registers = (), words: Sequence[Register] = ()) -> Registers:
    constraints = [*["=f"] * len(updated), *map(str, range(len(updated))), *["l"] * len(words), "~{memory}"]
    kind = llvm.StructType.get_literal([ir.F32Type.get()] * len(updated)) if updated else None
    operands = [register.value for register in (*updated, *words)]
    op = llvm.InlineAsmOp(kind, operands, _COMMENT + instruction, ",".join(constraints), has_side_effects=True)
    return [Register(llvm.extractvalue(old.type, op.result, [number])) for number, old in enumerate(updated)]
