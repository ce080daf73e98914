"""Several rows kernels in one launch. Each has a run of the blocks, and those with equal bodies share their code."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from mlir import ir
from mlir.dialects import llvm, scf

from placedc.codegen.buffer import Buffer
from placedc.codegen.kernel_key import kernel_key
from placedc.codegen.register import Register
from placedc.dtypes import DType
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.index import Index
from placedc.ir.kernels import body_of, members_of, stored_values
from placedc.sizes import Size, static
from placedc.targets.cuda.buffer import DeviceBuffer
from placedc.targets.cuda.frame import Frame
from placedc.targets.cuda.rows import generate_rows, schedule_rows


class _MemberFrame(Frame):
    """Its grid and its shared memory are parts of the whole launch's."""

    def __init__(
        self,
        whole: Frame,
        kernel: placed.KernelOp,
        alignments: Sequence[int],
        memories: Sequence[ir.Value],
        *place: Register,
    ) -> None:
        super().__init__(kernel, body_of(kernel), alignments, memories)
        self.threads = whole.threads
        self._whole, self._place = whole, place

    def launch(self, blocks: Size, threads: int, live: Register | None = None) -> tuple[Index, Index]:
        return self.nest.bind(self._place[0], blocks), self.nest.bind(self._place[1], threads)

    def shared(self, size: int, dtype: DType) -> Buffer:
        return DeviceBuffer(self.nest, self._whole.shared(size, dtype).memory, dtype)


def generate_combo(frame: Frame) -> None:
    buffers = frame.buffers | dict(zip(stored_values(frame.kernel), frame.results, strict=True))
    alike: dict[Hashable, list[placed.KernelOp]] = defaultdict(list)
    operands: dict[placed.KernelOp, list[DeviceBuffer]] = {}
    for member in members_of(frame.kernel):
        operands[member] = [downcast(buffers[value], DeviceBuffer) for value in (*member.inputs, *member.results)]
        alike[kernel_key(member), *(x.alignment for x in operands[member])].append(member)

    teams = [schedule_rows(members[0]).teams for members in alike.values()]
    threads = max(each.threads for each in teams)
    runs = [(members, static(each.blocks(threads))) for members, each in zip(alike.values(), teams, strict=True)]
    # The members with the fewest blocks go first: such a block often takes long, and should not be left for the end.
    runs.sort(key=lambda run: run[1])
    place = frame.launch(sum(len(members) * blocks for members, blocks in runs), threads)
    block, thread = map(frame.nest.compute, place)
    for members, blocks in runs:
        count = len(members) * blocks
        with frame.nest.only_if((block >= 0) & (block < count)):
            number, own = map(frame.nest.compute, divmod(frame.nest.bind(block, count), blocks))
            chosen = _choose(number, [[x.memory for x in operands[member]] for member in members])
            alignments = [x.alignment for x in operands[members[0]]]
            generate_rows(_MemberFrame(frame, members[0], alignments, chosen, own, thread))
        block -= count


def _choose(number: Register, options: Sequence[Sequence[ir.Value]], first: int = 0) -> Sequence[ir.Value]:
    """The option of this number, by a binary search. They are numbered from `first`."""
    if len(options) == 1:
        # This keeps the branch. Without one, every thread would load all the operands into registers to select its own.
        llvm.inline_asm(None, [], f"// member {first}", "", has_side_effects=True)
        return options[0]
    half = len(options) // 2
    branch = scf.IfOp((number < first + half).value, [value.type for value in options[0]], has_else=True)
    with ir.InsertionPoint(branch.then_block):
        scf.YieldOp(_choose(number, options[:half], first))
    with ir.InsertionPoint(downcast(branch.else_block, ir.Block)):
        scf.YieldOp(_choose(number, options[half:], first + half))
    return list(branch.results)
