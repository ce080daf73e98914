"""The functions of a module, and the names and roles of their arguments and results.

Each entry point is a function. An argument is an `input` or a `state`. A result is an `output`, the next value of the
`state` of the same name, or the new value of an `input` that the model mutates.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import func

from placedc.ir.attributes import ASKED_PLACEMENT, ASKED_SBP, CLASS, DEVICE, ENTRY, INPUT, OUTPUT, STATE, WORKER_NAMES
from placedc.ir.memo import memoized
from placedc.ir.types import (
    entries_from,
    integers,
    integers_from,
    items_from,
    placement_from,
    sbp_from,
    string_from,
    to_attribute,
)
from placedc.layout import Placement, Sbp, Worker, placement
from placedc.plan.program import Role

_ROLES: dict[Role, str] = {"input": INPUT, "state": STATE, "output": OUTPUT}


@dataclass(frozen=True)
class Port:
    """An argument or a result. It prints as `{placed.input = "ids", placed.sbp = #placed.sbp<[S(0)]>}`."""

    role: Role
    name: str
    sbp: tuple[Sbp, ...] | None = None  # what the user asked for
    placement: Placement | None = None  # likewise

    def to_attribute(self) -> ir.Attribute:
        asked = {} if self.sbp is None else {ASKED_SBP: to_attribute(self.sbp)}
        asked |= {} if self.placement is None else {ASKED_PLACEMENT: to_attribute(self.placement)}
        return ir.DictAttr.get({_ROLES[self.role]: ir.StringAttr.get(self.name), **asked})


def functions(module: ir.Module) -> list[func.FuncOp]:
    return [op for op in module.body.operations if isinstance(op, func.FuncOp)]


def is_on_gpu(function: func.FuncOp) -> bool:
    return DEVICE in function.attributes and device_of(function) == "cuda"


def cuda_functions(module: ir.Module) -> list[func.FuncOp]:
    return list(filter(is_on_gpu, functions(module)))


def body_ops(function: func.FuncOp) -> list[ir.OpView]:
    """The ops before the return."""
    return list(function.entry_block.operations)[:-1]


def values_by_type(function: func.FuncOp) -> list[ir.Value]:
    """The first value of each type."""
    values = [*function.arguments, *(result for op in body_ops(function) for result in op.results)]
    return list({value.type: value for value in reversed(values)}.values())[::-1]


def terminator(op: ir.OpView) -> ir.OpView:
    """The last op in the body of a function or a kernel."""
    return op.regions[0].blocks[0].operations[-1]


def argument_ports(function: func.FuncOp) -> list[Port]:
    return list(_ports(function, "arg_attrs", len(function.arguments), "input"))


def arguments_of(function: func.FuncOp) -> list[tuple[ir.Value, Port]]:
    return list(zip(function.arguments, argument_ports(function), strict=True))


def result_ports(function: func.FuncOp) -> list[Port]:
    return list(_ports(function, "res_attrs", len(function.type.results), "output"))


def written_back(function: func.FuncOp) -> list[tuple[Port, ir.Value, ir.Value]]:
    """Each state or input that the function changes: the port of its result, its old value and its new one."""
    arguments = {(port.role, port.name): argument for argument, port in arguments_of(function)}
    results = zip(result_ports(function), terminator(function).operands, strict=True)
    return [(port, arguments[key], new) for port, new in results if (key := (port.role, port.name)) in arguments]


def new_function(name: str, arguments: Sequence[tuple[Port, ir.Type]]) -> func.FuncOp:
    """A function with an empty body, to be ended with `finish_function`."""
    function = func.FuncOp(name, ([type_ for _, type_ in arguments], []))
    function.add_entry_block()
    set_argument_ports(function, [port for port, _ in arguments])
    return function


def set_argument_ports(function: func.FuncOp, ports: Sequence[Port]) -> None:
    function.attributes["arg_attrs"] = ir.ArrayAttr.get([port.to_attribute() for port in ports])


def finish_function(function: func.FuncOp, results: Sequence[tuple[Port, ir.Value]]) -> None:
    with ir.InsertionPoint(function.entry_block):
        func.ReturnOp([value for _, value in results])
    function.attributes["res_attrs"] = ir.ArrayAttr.get([port.to_attribute() for port, _ in results])
    update_type(function)


def update_type(function: func.FuncOp) -> None:
    """Makes the function's type agree with its arguments and with what it returns."""
    inputs, results = (
        [value.type for value in values] for values in (function.arguments, terminator(function).operands)
    )
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, results))


def _ports(function: func.FuncOp, key: str, count: int, default: Role) -> tuple[Port, ...]:
    if key not in function.attributes:
        return tuple(Port(default, str(position)) for position in range(count))
    return _ports_from(function.attributes[key], default)


@memoized
def _ports_from(array: ir.Attribute, default: Role) -> tuple[Port, ...]:
    ports = []
    for position, attributes in enumerate(map(entries_from, items_from(array))):
        sbp = sbp_from(attributes[ASKED_SBP]) if ASKED_SBP in attributes else None
        role = next((role for role in _ROLES if _ROLES[role] in attributes), None)
        where = placement_from(attributes[ASKED_PLACEMENT]) if ASKED_PLACEMENT in attributes else None
        name = string_from(attributes[_ROLES[role]]) if role else str(position)
        ports.append(Port(role or default, name, sbp, where))
    return tuple(ports)


# After `partition`, the module lists its workers, and each function the entry and the workers that it is for.


def workers_of(module: ir.Module) -> list[Worker]:
    names = items_from(module.operation.attributes[WORKER_NAMES])
    return [placement(string_from(name)).workers[0] for name in names]


def class_of(function: func.FuncOp) -> list[int]:
    """The workers that run a function, as positions in `workers_of`."""
    return integers_from(function.attributes[CLASS])


def device_of(function: func.FuncOp) -> str:
    return string_from(function.attributes[DEVICE])


def set_class(function: func.FuncOp, device: str, workers: Sequence[int]) -> None:
    function.attributes[DEVICE] = ir.StringAttr.get(device)
    function.attributes[CLASS] = integers(workers)


def entry_of(function: func.FuncOp) -> str | None:
    """None for an init function."""
    return string_from(function.attributes[ENTRY]) if ENTRY in function.attributes else None
