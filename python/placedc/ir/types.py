"""The edge between MLIR's types and attributes and their Python values."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from mlir import ir

from placedc import dtypes
from placedc.dtypes import DType
from placedc.ir.downcast import downcast
from placedc.ir.memo import memoized
from placedc.ir.source import SourceError
from placedc.layout import Layout, Placement, Sbp, Shape, as_sbp, placement, sbp_text
from placedc.sizes import Extent, Size, is_static, parse_size, product, size_text, static_shape

_DYNAMIC = ir.ShapedType.get_dynamic_size()
_EXTENTS = "#placed.extents<"

_FLOAT_DTYPES: dict[Any, DType] = {
    ir.F64Type: dtypes.FLOAT64,
    ir.F32Type: dtypes.FLOAT32,
    ir.BF16Type: dtypes.BFLOAT16,
    ir.F16Type: dtypes.FLOAT16,
}
_SIGNLESS_DTYPES: dict[int, DType] = {
    64: dtypes.INT64,
    32: dtypes.INT32,
    16: dtypes.INT16,
    8: dtypes.INT8,
    1: dtypes.BOOL,
}
_FLOAT_TYPES = {dtype: kind for kind, dtype in _FLOAT_DTYPES.items()}
_WIDTHS = {dtype: width for width, dtype in _SIGNLESS_DTYPES.items()}


def element_type(dtype: DType) -> ir.Type:
    if dtype in _FLOAT_TYPES:
        return _FLOAT_TYPES[dtype].get()
    return ir.IntegerType.get_unsigned(8) if dtype == dtypes.UINT8 else ir.IntegerType.get_signless(_WIDTHS[dtype])


def tensor_type(shape: Sequence[Size], dtype: DType, where: Layout | Placement | None = None) -> ir.Type:
    return _tensor_type(ir.Context.current, tuple(shape), dtype, where)


@memoized
def _tensor_type(context: ir.Context | None, shape: Shape, dtype: DType, where: Layout | Placement | None) -> ir.Type:
    if is_static(*shape):
        return ir.RankedTensorType.get(
            static_shape(shape), element_type(dtype), None if where is None else to_attribute(where)
        )
    extents = ", ".join(f'"{size_text(size)}"' for size in shape if not is_static(size))
    encoding = ir.Attribute.parse(f"{_EXTENTS}[{extents}]{'' if where is None else ', ' + _syntax(where)}>")
    dims = [_DYNAMIC if isinstance(size, Extent) else size for size in shape]
    return ir.RankedTensorType.get(dims, element_type(dtype), encoding)


def tensor_type_of(value: ir.Value) -> ir.RankedTensorType:
    return downcast(value.type, ir.RankedTensorType)


def shape_of(value: ir.Value) -> Shape:
    return shape_in(value.type)


@memoized
def shape_in(type_: ir.Type) -> Shape:
    tensor = downcast(type_, ir.RankedTensorType)
    if _DYNAMIC not in (dims := tensor.shape):
        return tuple(dims)
    extents = iter(_extents(str(tensor.encoding))[0])
    return tuple(next(extents) if size == _DYNAMIC else size for size in dims)


def dtype_of(value: ir.Value) -> DType:
    return dtype_in(value.type)


@memoized
def dtype_in(type_: ir.Type) -> DType:
    element = downcast(type_, ir.RankedTensorType).element_type
    if isinstance(element, ir.IntegerType):
        return dtypes.UINT8 if element.is_unsigned else _SIGNLESS_DTYPES[element.width]
    return _FLOAT_DTYPES[type(element)]


def size_of(value: ir.Value) -> Size:
    return _size_in(value.type)


@memoized
def _size_in(type_: ir.Type) -> Size:
    return product(shape_in(type_))


def bytes_of(value: ir.Value) -> Size:
    return size_of(value) * dtype_of(value).itemsize


def where_of(value: ir.Value) -> Layout | Placement | None:
    """What is known so far of where a value lives."""
    return _where_in(value.type)


@memoized
def _where_in(type_: ir.Type) -> Layout | Placement | None:
    encoding = downcast(type_, ir.RankedTensorType).encoding
    return None if encoding is None else _where(str(encoding))


def layout_of(value: ir.Value) -> Layout:
    return layout_in(value.type)


def placement_of(value: ir.Value) -> Placement:
    where = where_of(value)
    if not isinstance(where, Placement):
        raise SourceError(value.location, "infer-sbp needs values that have a placement and no layout yet")
    return where


def set_where(value: ir.Value, where: Layout | Placement | None) -> None:
    value.set_type(tensor_type(shape_of(value), dtype_of(value), where))


def to_attribute(value: Layout | Placement | tuple[Sbp, ...]) -> ir.Attribute:
    return _attribute(ir.Context.current, value)


@memoized
def _attribute(context: ir.Context | None, value: Layout | Placement | tuple[Sbp, ...]) -> ir.Attribute:
    # The bindings have no constructors for a dialect's own attributes; their syntax is the interface.
    return ir.Attribute.parse(_syntax(value))


@memoized
def layout_from(attribute: ir.Attribute) -> Layout:
    return _layout(str(attribute))


def layout_in(type_: ir.Type) -> Layout:
    return downcast(_where_in(type_), Layout)


@memoized
def placement_from(attribute: ir.Attribute) -> Placement:
    return _placement(str(attribute))


@memoized
def sbp_from(attribute: ir.Attribute) -> tuple[Sbp, ...]:
    return as_sbp(str(attribute).removeprefix("#placed.sbp<").removesuffix(">"))


def string_from(attribute: ir.Attribute) -> str:
    return downcast(attribute, ir.StringAttr).value


def symbol_from(attribute: ir.Attribute) -> str:
    return downcast(attribute, ir.FlatSymbolRefAttr).value


def integer_from(attribute: ir.Attribute) -> int:
    return downcast(attribute, ir.IntegerAttr).value


def size_from(attribute: ir.Attribute) -> Size:
    return parse_size(attribute.value) if isinstance(attribute, ir.StringAttr) else integer_from(attribute)


def integers_from(attribute: ir.Attribute) -> list[int]:
    return list(downcast(attribute, ir.DenseI64ArrayAttr))


def items_from(attribute: ir.Attribute) -> list[ir.Attribute]:
    return list(downcast(attribute, ir.ArrayAttr))


def entries_from(attribute: ir.Attribute) -> dict[str, ir.Attribute]:
    entries = downcast(attribute, ir.DictAttr)
    return {entry.name: entry.attr for entry in map(entries.__getitem__, range(len(entries)))}


def integer(value: int) -> ir.IntegerAttr:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)


def size_attribute(size: Size) -> ir.Attribute:
    return ir.StringAttr.get(size_text(size)) if isinstance(size, Extent) else integer(size)


def integers(values: Iterable[int]) -> ir.DenseI64ArrayAttr:
    return ir.DenseI64ArrayAttr.get(list(values))


@lru_cache(maxsize=4096)
def _syntax(value: Layout | Placement | tuple[Sbp, ...]) -> str:
    if isinstance(value, Layout):
        return f"#placed.layout<{_syntax(value.placement)}, [{sbp_text(value.sbp)}]>"
    if isinstance(value, Placement):
        return f"#placed.placement<{value.device}, {value.nested()}>"
    return f"#placed.sbp<[{sbp_text(value)}]>"


@lru_cache(maxsize=4096)
def _extents(text: str) -> tuple[list[Size], str]:
    """With the text of the placement or the layout that follows them."""
    extents, _, where = text.removesuffix(">").partition('"]')
    return [parse_size(extent) for extent in extents.split('"')[1::2]], where.removeprefix(", ")


def _where(text: str) -> Layout | Placement | None:
    if text.startswith(_EXTENTS):
        text = _extents(text)[1]
    return _layout(text) if text.startswith("#placed.layout") else _placement(text) if text else None


@lru_cache(maxsize=4096)
def _placement(text: str) -> Placement:
    return placement(re.sub(r"#placed\.placement<(\w+), (.*)>", r"\1:\2", text))


@lru_cache(maxsize=4096)
def _layout(text: str) -> Layout:
    where, _, sbp = text.removeprefix("#placed.layout<").removesuffix(">").partition(">, ")
    return Layout(_placement(where + ">"), as_sbp(sbp))
