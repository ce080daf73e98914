"""Runs a model's imported IR in the reference interpreter. It tells a fault of the front end from one of the passes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from mlir.dialects import func

from placedc.arrays import torch_to_numpy
from placedc.frontend.conditions import conditions_of
from placedc.frontend.importer import import_model
from placedc.frontend.tensors import from_numpy
from placedc.ir.dialect import new_context
from placedc.ir.functions import argument_ports, functions, result_ports
from placedc.ir.interpreter import interpret
from placedc.ir.types import dtype_of, shape_of
from placedc.layout import Layout, placement
from placedc.plan.call_sizes import sizes_of_call
from placedc.plan.manifest import Entry, PlacedTensor
from placedc.plan.signature import SIZE_OUTPUT


class Interpreted:
    """Called like the model, with torch tensors. It keeps its state between calls, and mutates what the model does."""

    def __init__(
        self,
        model: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
        dynamic_shapes: object = None,
    ) -> None:
        with new_context():
            self.imported = import_model(model, {"main": (args, dict(kwargs or {}), dynamic_shapes)}, {})
        (self.function,) = functions(self.imported.module)
        self.weights = {key: np.array(weight.value) for key, weight in self.imported.weights.items()}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        signature = self.imported.signatures["main"]
        inputs = dict(zip(signature.input_names, signature.flatten(args, kwargs), strict=True))
        arguments = [
            torch_to_numpy(inputs[port.name]) if port.role == "input" else self.weights[port.name]
            for port in argument_ports(self.function)
        ]
        outputs: list[torch.Tensor] = []
        results = interpret(self.function, arguments, self.weights, call_sizes(self.function, arguments))
        for port, result in zip(result_ports(self.function), results, strict=True):
            if port.name.startswith(SIZE_OUTPUT):
                continue
            if port.role == "output":
                outputs.append(from_numpy(result))
            elif port.role == "input":
                inputs[port.name].copy_(from_numpy(result))
            else:
                self.weights[port.name] = result
        return signature.unflatten(outputs)


def call_sizes(function: func.FuncOp, arguments: Sequence[np.ndarray]) -> dict[str, int]:
    """The value of each size symbol. Raises InputError where a plan would."""
    anywhere, ports = (
        Layout.replicated(placement("cpu:0")),
        zip(argument_ports(function), function.arguments, strict=True),
    )
    tensors = [PlacedTensor.of(port.name, shape_of(x), dtype_of(x), anywhere) for port, x in ports]
    entry = Entry(function.name.value, {}, [], [], [], conditions=conditions_of(function))
    return sizes_of_call(entry, tensors, [x.shape for x in arguments])
