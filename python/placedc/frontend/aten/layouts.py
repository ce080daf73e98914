"""The user's annotations, moves between devices, and the program's own assertions."""

import torch
from mlir import ir

import placedc.frontend.annotations  # noqa: F401 (defines the ops)
from placedc import dtypes
from placedc.frontend.assertions import readable
from placedc.frontend.aten.table import Call, aten, lowers, prims
from placedc.frontend.value import Operand, Value, as_value
from placedc.ir.dialect import placed
from placedc.ir.types import tensor_type, to_attribute
from placedc.layout import Layout
from placedc.layout import placement as as_placement
from placedc.layout.layout import fit_sbp
from placedc.layout.placement import DEVICES

annotation = torch.ops.placedc


@lowers(annotation.to_global)
def to_global(call: Call, x: Value, placement: str | None, sbp: str | None) -> Value:
    if placement is None and sbp is None:
        return x
    where, axes = None if placement is None else to_attribute(as_placement(placement)), None
    if sbp is not None:
        axes = to_attribute(Layout.of(placement, sbp, x.shape).sbp if placement else fit_sbp(sbp, x.shape))
    return Value(placed.ToGlobalOp(x.ir.type, x.ir, placement=where, sbp=axes).result)


@lowers(annotation.to_local)
def to_local(call: Call, x: Value, placement: str, sbp: str, rank: int) -> Value:
    layout = to_attribute(Layout.of(placement, sbp, x.shape))
    return Value(placed.ToLocalOp(tensor_type(call.shape, call.dtype), x.ir, layout, rank).result)


@lowers(annotation.from_local)
def from_local(call: Call, shards: list[Value], placement: str, sbp: str) -> Value:
    layout = to_attribute(Layout.of(placement, sbp, call.shape))
    return Value(placed.FromLocalOp(tensor_type(call.shape, call.dtype), [x.ir for x in shards], layout).result)


@lowers(aten._to_copy, prims.device_put)
def to_device(call: Call, x: Value) -> Value:
    source, target = call.example(0).device.type, call.node.meta["val"].device.type
    if source == target or source not in DEVICES or target not in DEVICES:
        return x
    return Value(placed.ToGlobalOp(x.ir.type, x.ir, device=ir.StringAttr.get(target)).result)


@lowers(aten._assert_async, aten._assert_scalar, takes_numbers=True)
def assertion(call: Call, condition: Operand, message: str = "") -> None:
    if condition is not True:
        call.check(as_value(condition, dtypes.BOOL), f"an assertion failed: {readable(message)}".removesuffix(": "))


@lowers(aten._assert_tensor_metadata, aten.sym_constrain_range, aten.sym_constrain_range_for_size, takes_numbers=True)
def hint(call: Call, *args: object, **kwargs: object) -> None:
    """These only inform tracing. A range that can be broken at run time has an assertion of its own."""
