"""Group ops into kernels, each of which stores one value, or the several results of an attention or of its gradient.

Before:  %m = packed_matmul %x, %w;  %b = broadcast %bias;  %s = add %m, %b;  %y = tanh %s
After:   %y = kernel matmul (%x, %w, %bias) { ... }

Ops are visited last to first, and each knows at which positions, in which loops, its users read it. From that the index
algebra tells how often it would be computed inside them. Views always fold into their users, an elementwise op does if
it is not computed much more often than it has elements, and a reduction if exactly once. A matmul takes in the kernel
that reads it once and in order, as its epilogue, unless a GPU's library lacks that and is still the faster way.
On a GPU, an elementwise op also goes into several kernels, if that takes less memory traffic than storing it.

A CPU multiplies with `packed_matmul`, and a GPU with `matmul`. A kernel that its library runs gets the kind `gemm`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache

from mlir import ir
from mlir.dialects import func

from placedc.ir import build
from placedc.ir.access import dense_source, is_view, reads
from placedc.ir.attributes import DEVICE, GROUPED
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, device_of, functions, is_on_gpu, terminator
from placedc.ir.index import Index, Position, Variable, flatten, shared_variable, unflatten
from placedc.ir.kernels import IN_MEMORY, MATMULS, OWN_LOOPS, body_of, kind_for, new_kernel
from placedc.ir.masks import Masked, attention_key
from placedc.ir.rewrite import before, clean_up
from placedc.ir.source import SourceError
from placedc.ir.types import shape_of, size_of
from placedc.passes.local.narrow_attention import reads_cache
from placedc.passes.local.split_reductions import is_lopsided
from placedc.passes.options import Options
from placedc.sizes import Size, divides, estimate, upper
from placedc.targets.cpu.implicit_gemm import is_worth_reading, left_of
from placedc.targets.cuda.factors import factors_of
from placedc.targets.cuda.gemm import FEW_ROWS, as_matrices, extents_of, is_tiled, is_worth_fusing, suits_library
from placedc.targets.cuda.library import epilogue_inputs, library_call
from placedc.targets.cuda.partial_reductions import may_join
from placedc.targets.cuda.recomputation import worth_recomputing
from placedc.targets.cuda.target import MAX_OPERANDS

# A layer norm reads its input in three passes, from the first-level cache. That beats storing it.
MAX_EVALUATIONS = 3.5
# Bounds the code of one kernel, and the depth to which its generator recurses.
MAX_DEPTH = 48
MAX_READS = 64
MAX_SLICES = 4  # of a product that one epilogue combines, as a gated activation or a recurrent cell does


@dataclass(eq=False)
class Group:
    """A kernel in the making."""

    root: ir.OpView
    offset: Index  # of the element of the result that is being computed
    kind: str = "rows"
    ops: list[ir.OpView] = field(default_factory=list)  # last first
    reduces: bool = False
    operands: set[ir.Value] = field(default_factory=set)  # what its ops read and it does not compute
    siblings: list[ir.OpView] = field(default_factory=list)  # further ops whose results it stores, last first
    whole_reads: int = 0  # of operands, each in loops of its own


@dataclass(frozen=True)
class Use:
    """A read of a value by a kernel."""

    group: Group
    position: Position
    loops: tuple[Variable, ...]  # around the read, outermost first
    floor: int = 0  # how many of the loops the read cannot be hoisted out of
    share: float = 1.0  # of the loops' iterations that make the read
    is_indirect: bool = False  # behind a condition or an index that comes from data
    views_only: bool = False  # the generator reads memory here, and computes nothing
    depth: int = field(default=0, compare=False)

    @property
    def level(self) -> int:
        """How many of the loops are around the read, once it is hoisted as far as it can be."""
        return _level(self.position, self.loops, self.floor)

    @property
    def evaluations(self) -> float:
        return self.share * math.prod(_work(loop.extent) for loop in self.loops[: self.level])


@lru_cache(maxsize=4096)
def _level(position: Position, loops: tuple[Variable, ...], floor: int) -> int:
    variables = {variable for index in position for variable in index.variables}
    return max([floor, *(level for level, loop in enumerate(loops, 1) if loop in variables)])


def fuse(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        _require_packed(function)
        _Fuser(function).run()
    clean_up(module)
    for function in functions(module):
        _mark_library_calls(function)


def _require_packed(function: func.FuncOp) -> None:
    if DEVICE in function.attributes and device_of(function) == "cpu":
        for op in body_ops(function):
            if isinstance(op, placed.MatmulOp):
                raise SourceError(op.location, "a CPU has no kernel for a plain matmul: run pack-weights before fuse")


def _mark_library_calls(function: func.FuncOp) -> None:
    for kernel in (op for op in body_ops(function) if isinstance(op, placed.KernelOp)):
        has_gpu_matmul = any(isinstance(op, placed.MatmulOp) for op in body_of(kernel).operations)
        if has_gpu_matmul and library_call(kernel) is not None:
            kernel.kind = ir.StringAttr.get("gemm")


def _work(size: Size) -> int:
    """Sizes that vary count as in the largest call, so a program fuses as it would for that call alone."""
    return max(estimate(size), 1)


def _computed(root: ir.OpView) -> ir.Value:
    """The value whose elements a kernel goes through. Quantising them is only its way to store them."""
    return root.input if isinstance(root, placed.QuantizeOp) else root.result


def _is_free(op: ir.OpView | None) -> bool:
    """Whether the op computes nothing, so that every user may have a copy of it."""
    return is_view(op) or isinstance(op, placed.ConstantOp | placed.IotaOp | placed.SizeOp)


def _has_strided_rows(value: ir.Value) -> bool:
    """Whether a value is a transpose that moves the last dimension, or a padding of one."""
    op = build.producer(value)
    if isinstance(op, placed.ConcatOp):
        return any(map(_has_strided_rows, op.inputs))
    return isinstance(op, placed.TransposeOp) and list(op.order)[-1] != len(op.order) - 1


def _repeats(op: ir.OpView, uses: list[Use]) -> float:
    """How often each element would be computed inside its users."""
    return sum(use.evaluations for use in uses) / _work(size_of(op.result))


def _is_too_much_code(uses: list[Use]) -> bool:
    most_reads = max(Counter(use.group for use in uses).values())
    return most_reads > MAX_READS or any(use.depth >= MAX_DEPTH for use in uses)


def _has_too_many_operands(op: ir.OpView, uses: list[Use]) -> bool:
    """Half of what a GPU's kernel can take is left for the op that needs a loop nest of its own, and for merging."""
    most = max(len(use.group.operands) for use in uses)
    return len(op.operands) > 1 and most + len(op.operands) > MAX_OPERANDS // 2


def _can_each_compute(op: ir.OpView, uses: list[Use]) -> bool:
    """Whether rows kernels are all that read the op, and none of them too often. Widening is as good as free."""
    groups = {use.group for use in uses}
    if any(group.kind != "rows" for group in groups):
        return False
    most = max(_repeats(op, [use for use in uses if use.group is group]) for group in groups)
    return most <= MAX_EVALUATIONS or (build.widens(op) and not isinstance(build.producer(op.inputs[0]), MATMULS))


def _joins_rows(op: placed.ReduceOp, uses: list[Use], on_gpu: bool) -> bool:
    """Whether a reduction should run inside the kernel that reads it."""
    group = uses[0].group
    if group.kind != "rows" or any(use.is_indirect for use in uses):
        return False
    if on_gpu:
        others = sum(isinstance(other, placed.ReduceOp) for other in group.ops)
        return _repeats(op, uses) <= 1 and may_join(op, group.root.result, others)
    # Alone it has results enough for all threads, and inside a kernel with few results it would not.
    would_lose_threads = is_lopsided(op, group.root) and not is_lopsided(op, op)
    return _repeats(op, uses) <= 1 and not would_lose_threads


def _reads_slices(op: placed.MatmulOp, uses: list[Use]) -> bool:
    """Whether the reads of a product with few rows are at the same place in each of equal slices of its columns."""
    (_, rows, _, columns), group = extents_of(op), uses[0].group
    offsets = {flatten(use.position, shape_of(op.result)) for use in uses}
    slices = len(offsets)
    if upper(rows) > FEW_ROWS or not 1 < slices <= MAX_SLICES or not divides(slices, columns):
        return False
    row, column = divmod(group.offset, columns // slices)
    expected = {(row * columns + column + part * (columns // slices)).recombined() for part in range(slices)}
    return offsets == expected and size_of(op.result) == slices * size_of(group.root.result)


def _takes_epilogue(op: ir.OpView, uses: list[Use]) -> bool:
    """Whether a matmul should finish each element with the kernel that reads it."""
    use, group = uses[0], uses[0].group
    if group.kind != "rows" or group.reduces or any(use.is_indirect for use in uses):
        return False
    if len(uses) > 1:
        return isinstance(op, placed.MatmulOp) and _reads_slices(op, uses)
    is_whole = size_of(op.result) == size_of(_computed(group.root))
    is_in_order = flatten(use.position, shape_of(op.result)) == group.offset
    if not (is_whole and is_in_order):
        return False
    if isinstance(group.root, placed.QuantizeOp):  # a panel must hold whole groups
        return all(divides(group.root.group.value, shape_of(x)[-1]) for x in (op.result, op.operands[1]))
    if isinstance(op, placed.MatmulOp) and suits_library(op):
        inputs = epilogue_inputs(op, group.root.result)
        # The library reads its inputs from memory, so the kernel must not be computing them.
        return is_worth_fusing(op) or (inputs is not None and not any(x.result in inputs for x in group.ops))
    return True


class _Fuser:
    def __init__(self, function: func.FuncOp) -> None:
        self.function = function
        self.uses: dict[ir.Value, dict[Use, None]] = defaultdict(dict)
        self.stored: set[ir.Value] = set(terminator(function).operands)
        self.opaque: set[ir.Value] = set()  # values that are stored, and read only from there
        self.groups: list[Group] = []
        self.attentions: dict[Hashable, Group] = {}
        self.aliases: list[tuple[ir.OpView, ir.Value, int]] = []
        self.is_on_gpu = is_on_gpu(function)
        self.recomputed = worth_recomputing(body_ops(function)) if self.is_on_gpu else set()

    def run(self) -> None:
        for op in reversed(body_ops(self.function)):
            if isinstance(op, IN_MEMORY):
                self.stored.update(op.operands)
            else:
                self._visit(op)
        self._rewrite()

    def _visit(self, op: ir.OpView) -> None:
        uses = list(self.uses.pop(op.result, ()))
        if isinstance(op, placed.WindowsOp) and _has_strided_rows(op.input):
            self.opaque.add(op.input)  # windows overlap, so it is transposed once and not once for each tap
        if isinstance(op, placed.PinOp | placed.QuantizeOp):
            self.opaque.add(op.result)
        if uses and self._should_inline(op, uses):
            for use in uses:
                self._inline(op, use)
        elif uses:
            self.stored.add(op.result)
        if op.result in self.stored:
            self._store(op)

    def _should_inline(self, op: ir.OpView, uses: list[Use]) -> bool:
        """Whether all the op's users should compute it themselves. If not, they read it from memory."""
        if _is_too_much_code(uses) or op.result in self.opaque:
            return False
        if self.is_on_gpu and _has_too_many_operands(op, uses):
            return False
        if op.result in self.stored:
            # Reading through a view costs no more than reading its copy. A concat's conditions do.
            return _is_free(op) and not isinstance(op, placed.ConcatOp)
        if _is_free(op):
            return True
        if isinstance(op, placed.DequantizeOp):  # it is several times the size of its words
            return not any(use.views_only for use in uses)
        if op.result in self.recomputed and _can_each_compute(op, uses):
            return True
        # Other arithmetic goes into one kernel only, and only where that kernel's generator can emit it.
        if type(op) in OWN_LOOPS or len({use.group for use in uses}) > 1 or any(use.views_only for use in uses):
            return False
        if isinstance(op, MATMULS):
            return _takes_epilogue(op, uses)
        if isinstance(op, placed.ReduceOp):
            return _joins_rows(op, uses, self.is_on_gpu)
        return _repeats(op, uses) <= MAX_EVALUATIONS

    def _store(self, op: ir.OpView) -> None:
        if size_of(op.result) and (found := dense_source(op.result, self.stored.__contains__)):
            source, start = found
            # A part of a view is no reason to store the whole of it.
            if size_of(source) == size_of(op.result) or not _is_free(build.producer(source)):
                self.stored.add(source)
                self.aliases.append((op, source, start))
                return
        if isinstance(op, Masked) and (group := self.attentions.get(attention_key(op))):
            group.siblings.append(op)
            group.ops.append(op)
            return
        shape = shape_of(_computed(op))
        rows, columns = shared_variable("row", math.prod(shape[:-1])), shared_variable("column", math.prod(shape[-1:]))
        group = Group(op, Index.of(rows) * columns.extent + Index.of(columns))
        self.groups.append(group)
        if isinstance(op, Masked):
            self.attentions[attention_key(op)] = group
        position = unflatten(group.offset, shape) if size_of(op.result) else (Index(),) * len(shape)
        self._inline(op, Use(group, position, (rows, columns)))

    def _inline(self, op: ir.OpView, use: Use) -> None:
        group = use.group
        if not group.ops or group.ops[-1] != op:
            group.ops.append(op)
            group.operands.discard(op.result)
            group.operands.update(op.operands)
        if isinstance(op, MATMULS):
            group.kind = "matmul"
            self._read_factors(op, group)
        elif type(op) in OWN_LOOPS:
            group.kind = OWN_LOOPS[type(op)]
            self._read_whole(op, group)
        else:
            group.reduces |= isinstance(op, placed.ReduceOp)
            self._read(op, use)

    def _read(self, op: ir.OpView, use: Use) -> None:
        level = use.level
        is_barrier = isinstance(op, placed.ConcatOp | placed.GatherOp | placed.DynamicSliceOp)
        floor, is_indirect = (level, True) if is_barrier else (use.floor, use.is_indirect)
        for operand, position, added, share in reads(op, use.position):
            loops = use.loops[:level] + added if added else use.loops
            # Equal reads are one read, whatever loops lie inside the level at which it is made.
            loops = loops[: _level(position, loops, floor)]
            inner = Use(
                use.group, position, loops, floor, use.share * share, is_indirect, use.views_only, use.depth + 1
            )
            self.uses[operand][inner] = None

    def _read_factors(self, op: placed.MatmulOp | placed.PackedMatmulOp, group: Group) -> None:
        """A CPU kernel reads panels and long runs, a library evenly spaced elements, and a GPU kernel any view."""
        if op.groups is not None:
            self._read_operand(op.groups, group)
        if isinstance(op, placed.PackedMatmulOp):
            left = left_of(op)
            self.opaque.add(left.source if is_worth_reading(op, left) else op.lhs)
            self._read_operand(op.lhs, group)
            self.stored.add(op.rhs)
        elif suits_library(op):
            self.stored.update(epilogue_inputs(op, group.root.result) or ())
            for operand, matrix in zip(op.operands, as_matrices(op), strict=True):
                if matrix is None:
                    self.stored.add(operand)
                else:
                    self._read_operand(operand, group)
        elif is_tiled(op):
            for factor in factors_of(op):
                self.opaque.add(factor.source if factor.is_worth_reading else factor.value)
                self._read_operand(factor.value, group, views_only=factor.narrow == factor.value)
        else:  # with few rows it reads the right operand once, and so can widen a narrow weight on the way
            self._read_operand(op.lhs, group)
            self._read_operand(op.rhs, group, views_only=upper(extents_of(op)[1]) > FEW_ROWS)

    def _read_operand(self, operand: ir.Value, group: Group, views_only: bool = True) -> None:
        group.whole_reads += 1
        loops = tuple(shared_variable((group.whole_reads, dim), size) for dim, size in enumerate(shape_of(operand)))
        self.uses[operand][Use(group, tuple(map(Index.of, loops)), loops, views_only=views_only)] = None

    def _read_whole(self, op: ir.OpView, group: Group) -> None:
        for position, operand in enumerate(op.operands):
            if isinstance(op, placed.ScatterOp) and position == 0:
                self.stored.add(operand)
            elif (self.is_on_gpu and isinstance(op, placed.ScanOp)) or (GROUPED in op.attributes and position == 1):
                self._read_operand(operand, group, views_only=False)  # the generator reads each element once
            elif self.is_on_gpu and position in (1, 2) and reads_cache(op):
                self._read_operand(operand, group, views_only=not build.is_cast(build.producer(operand)))
            else:
                self._read_operand(operand, group)

    def _rewrite(self) -> None:
        """Builds all kernels from the old ops first, and only then points everything at the new values."""
        new: list[tuple[ir.Value, ir.Value]] = []
        for group in self.groups:
            anchor = next((op for op in group.ops if isinstance(op, MATMULS)), group.root)
            roots = [*reversed(group.siblings), group.root]
            with before(roots[0]), anchor.location:
                stored = [root.result for root in roots]
                kind = kind_for(group.root) if group.kind == "rows" else group.kind
                new += zip(stored, new_kernel(kind, group.ops[::-1], stored).results, strict=True)
        for op, source, start in self.aliases:
            with before(op):
                new.append((op.result, placed.AliasOp(op.result.type, source, start).result))
        for old, value in new:
            old.replace_all_uses_with(value)
