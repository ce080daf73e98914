"""A `gpu.func` for each kernel."""

import functools
from collections.abc import Callable, Sequence
from contextlib import closing

from mlir import ir
from mlir.dialects import gpu

from placedc.ir.dialect import placed
from placedc.ir.kernels import body_of, find_op
from placedc.ir.memory import has_exclusive_buffers
from placedc.ir.types import bytes_of, dtype_of, integer, size_of
from placedc.sizes import Size, is_static, upper
from placedc.targets.cuda.attention import ScalarAttention
from placedc.targets.cuda.attention_gradient import AttentionGradient
from placedc.targets.cuda.attention_grid import generate_tiled
from placedc.targets.cuda.buffer import memory_type
from placedc.targets.cuda.combo import generate_combo
from placedc.targets.cuda.frame import Frame
from placedc.targets.cuda.gemm import is_tiled
from placedc.targets.cuda.matmul import generate_matmul
from placedc.targets.cuda.ordered import generate_scan, generate_scatter, generate_sort
from placedc.targets.cuda.overlap import let_next_start
from placedc.targets.cuda.rows import generate_rows
from placedc.targets.cuda.target import VECTOR_BYTES
from placedc.targets.cuda.tiled_attention import TiledAttention, suits_tiles
from placedc.targets.cuda.tiled_matmul import generate_tiled_matmul

_GLOBAL_SPACE = 1


def _generate_attention(frame: Frame) -> None:
    if suits_tiles(frame.kernel):
        generate_tiled(TiledAttention, frame)
    else:
        ScalarAttention(frame).generate()


def _generate_matmul(frame: Frame) -> None:
    (generate_tiled_matmul if is_tiled(find_op(frame.kernel, placed.MatmulOp)) else generate_matmul)(frame)


_GENERATORS: dict[str, Callable[[Frame], None]] = {
    "rows": generate_rows,
    "matmul": _generate_matmul,
    "gemm": generate_tiled_matmul,
    "attention": _generate_attention,
    "attention_gradient": functools.partial(generate_tiled, AttentionGradient),
    "combo": generate_combo,
    "scan": generate_scan,
    "sort": generate_sort,
    "scatter": generate_scatter,
}


def _extent_attribute(size: Size) -> dict[str, ir.Attribute]:
    """LLVM may load early from a pointer that is `dereferenceable`. It must not where the size varies."""
    return {"llvm.dereferenceable" + "_or_null" * (not is_static(size)): integer(upper(size))} if size else {}


def generate_kernel(kernel: placed.KernelOp, symbol: str, alignments: Sequence[int]) -> Frame:
    """Adds `gpu.func @symbol(inputs..., results...)` at the insertion point, and gives the frame with its grid."""
    values = [*kernel.inputs, *kernel.results]
    # LLVM converts a generic pointer at the start of the kernel, which for all of a combo's would take many registers.
    space = integer(_GLOBAL_SPACE) if kernel.kind.value == "combo" else None
    buffers = [
        ir.MemRefType.get([max(upper(size_of(x)), 1)], memory_type(dtype_of(x)), memory_space=space) for x in values
    ]
    function = gpu.GPUFuncOp(ir.FunctionType.get(buffers, []), symbol, kernel=True)
    block = function.add_entry_block()
    with ir.InsertionPoint(block):
        frame = Frame(kernel, block, alignments)
        with closing(frame):
            _GENERATORS[kernel.kind.value](frame)
        gpu.ReturnOp([])
    with ir.InsertionPoint.at_block_begin(block):
        let_next_start()
        frame.wait()

    attributes = [_extent_attribute(bytes_of(value)) for value in values]
    for own, argument in zip(attributes, body_of(kernel).arguments, strict=False):
        if has_exclusive_buffers(kernel):
            own["llvm.readonly"] = ir.UnitAttr.get()
        if argument in frame.weights:  # only a weight's loads may move across barriers and the wait
            own["llvm.noalias"] = ir.UnitAttr.get()
    function.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(own) for own in attributes])
    shared = len(block.arguments) - len(buffers)
    function.attributes["workgroup_attributions"] = integer(shared)
    if shared:
        aligned = ir.DictAttr.get({"llvm.align": integer(VECTOR_BYTES)})
        function.attributes["workgroup_attrib_attrs"] = ir.ArrayAttr.get([aligned] * shared)
    function.attributes["known_block_size"] = ir.DenseI32ArrayAttr.get([frame.threads, 1, 1])
    if frame.resident_blocks:
        function.attributes["nvvm.minctasm"] = ir.IntegerAttr.get(
            ir.IntegerType.get_signless(32), frame.resident_blocks
        )
    return frame
