"""The warp-wide matrix instructions, on fragments of 8 x 8 elements.

Thread t of a warp holds, of each fragment, row t // 4 and the two columns from 2 * (t % 4) on: a vector of 2.
"""

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import llvm, nvgpu, nvvm, vector

from placedc.codegen.buffer import Buffer, as_index
from placedc.codegen.register import Register, integer_type, long
from placedc.codegen.scalars import lane_of
from placedc.ir.index import Index
from placedc.targets.cuda.buffer import from_lanes
from placedc.targets.cuda.target import VECTOR_BYTES

Fragments = Sequence[Register]


def copy_async(
    tile: Buffer, to: Index, source: Buffer, start: Index, exists: Register | None = None, size: int = VECTOR_BYTES
) -> None:
    """Starts to copy `size` aligned bytes from global to shared memory. If they do not exist, it writes zeros."""
    count, is_whole = size // tile.dtype.itemsize, size == VECTOR_BYTES
    there, here = ([as_index(tile.nest.compute(offset))] for offset in (to, start))
    read = None if exists is None else as_index(exists.select(long(count), 0))
    nvgpu.device_async_copy(tile.memory, there, source.memory, here, count, src_elements=read, bypass_l1=is_whole)


def commit_copies() -> None:
    """Makes a group of the copies that this thread has started since its last group, even if there are none."""
    nvvm.cp_async_commit_group()


def wait_for_copies(groups_left: int = 0) -> None:
    """Waits for all but this thread's latest groups. Other threads see the data only after a barrier."""
    nvvm.cp_async_wait_group(groups_left)


def load_fragments(tile: Buffer, row_start: Index, transpose: bool = False) -> list[Register]:
    """Four fragments from shared memory. Thread t gives the start of row t % 8 of fragment t // 8."""
    result = ir.VectorType.get([4, 2], tile.type.element_type)
    stack = nvgpu.ldmatrix(result, tile.memory, [as_index(tile.nest.compute(row_start))], transpose, 4)
    return [Register(vector.extract(stack, [], [number])) for number in range(4)]


def multiply(left: Fragments, right: Fragments, sums: Fragments) -> list[Register]:
    """sums + left x right, of 16 x 16 by 16 x 8.

    `left` is top left, bottom left, top right, bottom right. `right` is its top and its bottom, each transposed.
    `sums` is its top and its bottom, in f32.
    """
    single, is_half = sums[0].element, isinstance(left[0].element, ir.F16Type)
    kind = ir.Attribute.parse("#nvvm.mma_type<f16>" if is_half else "#nvvm.mma_type<bf16>")
    # The instruction takes a pair of bf16 as one word.
    a, b = ([x.value if is_half else llvm.bitcast(integer_type(32), x.value) for x in side] for side in (left, right))
    product = nvvm.mma_sync(
        llvm.StructType.get_literal([single] * 4),
        ir.Attribute.parse("#nvvm.shape<m = 16, n = 8, k = 16>"),
        ir.Attribute.parse("#nvvm.mma_layout<row>"),
        ir.Attribute.parse("#nvvm.mma_layout<col>"),
        a,
        b,
        [lane_of(fragment, lane).value for fragment in sums for lane in range(2)],
        multiplicand_a_ptx_type=kind,
        multiplicand_b_ptx_type=kind,
    )
    totals = [Register(llvm.extractvalue(single, product, [number])) for number in range(4)]
    return [from_lanes(totals[:2]), from_lanes(totals[2:])]
