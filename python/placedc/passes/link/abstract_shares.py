"""Give a share of a run-time size a symbol of its own, so that the kernels of all microbatches are equal.

Before:  kernel rows (%a) : tensor<(n + 1) // 2>;  kernel rows (%b) : tensor<n // 2>
After:   set_size "share" = (n + 1) // 2;  kernel rows (alias %a) : tensor<share>
         set_size "share" = n // 2;        kernel rows (alias %b) : tensor<share>

Equal kernels compile once. One that also names n itself stays as it is: its indices may depend on how the two relate.
Each layer's number of blocks, from `sort-groups`, gives way to one symbol likewise.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from mlir import ir
from mlir.dialects import func

from placedc import dtypes
from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.functions import body_ops, functions
from placedc.ir.rewrite import before, users
from placedc.ir.symbols import BLOCK_COUNT, sizes_named_by
from placedc.ir.types import dtype_of, shape_of, size_attribute, size_from, tensor_type
from placedc.passes.options import Options
from placedc.passes.verification import nested_ops
from placedc.sizes import Extent, Size, SizeError, lower, symbol, symbols_in
from placedc.sizes.arithmetic import substitute
from placedc.sizes.extent import Atom, Floor, terms_of


def abstract_shares(module: ir.Module, options: Options) -> None:
    named = list(map(_varying_kernels, functions(module)))
    shares = _shares(size for kernels in named for _, sizes in kernels for size in sizes)
    for function, kernels in zip(functions(module), named, strict=True):
        computed = _block_counts(function)
        wanted = computed.keys() | shares
        for kernel, sizes in kernels if wanted else ():
            atoms: list[Atom] = [*symbols_in(sizes), *_quotients(sizes)]
            share = next((x for x in atoms if x in wanted and _can_abstract(x, sizes)), None)
            if share is not None:
                with before(kernel):
                    if share not in computed:
                        computed[share] = _compute(Extent.of(share))
                    build.set_size(_symbol_for(share), computed[share])
                    _rewrite(kernel, functools.partial(substitute, atoms={share: _symbol_for(share)}))


def _block_counts(function: func.FuncOp) -> dict[Atom, ir.Value]:
    setters = (op for op in body_ops(function) if isinstance(op, placed.SetSizeOp))
    return {x: op.value for op in setters for x in symbols_in([size_from(op.symbol)]) if x.name.startswith(BLOCK_COUNT)}


def _varying_kernels(function: func.FuncOp) -> list[tuple[placed.KernelOp, list[Extent]]]:
    kernels = (op for op in body_ops(function) if isinstance(op, placed.KernelOp))
    return [(op, list({x: None for x in sizes_named_by(op) if isinstance(x, Extent)})) for op in kernels]


def _quotients(sizes: Iterable[Size]) -> Iterator[Floor]:
    for atom in (atom for size in sizes if isinstance(size, Extent) for atom in size.atoms):
        if isinstance(atom, Floor):
            yield atom
            yield from _quotients([atom.dividend])


def _shares(sizes: Iterable[Extent]) -> set[Floor]:
    """The quotients that differ from another only in how they round."""
    families: dict[tuple[Size, Size], set[Floor]] = defaultdict(set)
    for quotient in _quotients(set(sizes)):
        families[quotient.dividend - terms_of(quotient.dividend).get((), 0), quotient.divisor].add(quotient)
    return {share for family in families.values() if len(family) > 1 for share in family if share.bounds[0] >= 0}


def _symbol_for(share: Atom) -> Extent:
    return downcast(symbol("placedc_share", 0, share.bounds[1]), Extent)


def _can_abstract(share: Atom, sizes: list[Extent]) -> bool:
    """The symbol may be 0 where the share cannot, and no size or divisor may then seem negative."""
    try:
        new = [substitute(size, {share: _symbol_for(share)}) for size in sizes]
    except SizeError:
        return False
    keeps_signs = all(lower(after) >= 0 for size, after in zip(sizes, new, strict=True) if lower(size) >= 0)
    return keeps_signs and set(symbols_in(new)).isdisjoint(symbols_in([Extent.of(share)]))


def _compute(size: Size) -> ir.Value:
    type_ = tensor_type((), dtypes.INT64)
    kernel = placed.KernelOp([type_], ir.StringAttr.get("rows"), [])
    with ir.InsertionPoint(ir.Block.create_at_start(kernel.body, [])):
        placed.YieldOp([build.constant(size, dtypes.INT64)])
    return kernel.result


def _rewrite(kernel: placed.KernelOp, new: Callable[[Size], Size]) -> None:
    """Aliases lead to the new types and back, so that pieces and results keep sizes that the runtime knows."""
    for position, operand in enumerate(kernel.operands):
        if (type_ := _type(operand, new)) != operand.type:
            kernel.operands[position] = placed.AliasOp(type_, operand, 0).result
    outside = [(result, result.type, users(result)) for result in kernel.results]
    _retype(kernel, new)
    with ir.InsertionPoint.after(kernel):
        for result, type_, readers in outside:
            alias = result if type_ == result.type else placed.AliasOp(type_, result, 0).result
            for reader, position in readers:
                reader.operands[position] = alias


def _retype(op: ir.OpView, new: Callable[[Size], Size]) -> None:
    arguments = (argument for region in op.regions for block in region.blocks for argument in block.arguments)
    for value in (*arguments, *op.results):
        value.set_type(_type(value, new))
    if isinstance(op, placed.SizeOp | placed.SliceOp):
        name = "extent" if isinstance(op, placed.SizeOp) else "start"
        op.attributes[name] = size_attribute(new(size_from(op.attributes[name])))
    for inner in nested_ops(op):
        _retype(inner, new)


def _type(value: ir.Value, new: Callable[[Size], Size]) -> ir.Type:
    return tensor_type(list(map(new, shape_of(value))), dtype_of(value))
