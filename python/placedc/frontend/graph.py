"""Lowers the nodes of an FX graph, and collects the ones that cannot be."""

import operator
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from typing import Any

import torch
from mlir import ir
from torch.fx import Node
from torch.utils import _pytree as pytree

from placedc import dtypes
from placedc.errors import CompileError, LayoutError
from placedc.frontend.aten import lowering_of
from placedc.frontend.aten.table import Call, Lowering, RandomStream, Unsupported
from placedc.frontend.capture.dataflow import DRAW
from placedc.frontend.capture.symbols import NO_BOUND, traced_shape, traced_size
from placedc.frontend.data_sizes import DataSizes
from placedc.frontend.frames import node_location
from placedc.frontend.tensors import dtype_from
from placedc.frontend.value import Value, as_value
from placedc.ir import source
from placedc.ir.rewrite import marked
from placedc.layout import Shape
from placedc.layout.limits import shape_problem
from placedc.sizes import Size, SizeError, is_static, upper

Marks = Callable[[Node], Mapping[str, ir.Attribute]]  # the attributes for the ops that a node gives

# The result's type already says what these ask for, or they mean nothing here.
_IGNORED = frozenset(
    ["dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad", "implicit"]
)
# A number that comes from a tensor's data is a tensor without dimensions.
_NUMBERS = {torch.SymInt: dtypes.INT64, torch.SymFloat: dtypes.FLOAT64, torch.SymBool: dtypes.BOOL}
_NUMBERS |= {int: dtypes.INT64, float: dtypes.FLOAT64, bool: dtypes.BOOL}
_QUERIES = tuple(getattr(torch.ops.aten, f"sym_{name}") for name in ("size", "numel", "stride", "storage_offset"))
_REFUSED = object()


class Refusals:
    """Everything that is not supported, so that one error can list it all."""

    def __init__(self) -> None:
        self._lines: dict[str, None] = {}

    def add(self, node: Node, reason: str) -> None:
        self._lines[source.describe(node_location(node), f"{_name_of(node)}: {reason}")] = None

    def __bool__(self) -> bool:
        return bool(self._lines)

    def raise_any(self) -> None:
        if self._lines:
            raise CompileError("\n".join(["the model uses what placedc does not support:", *self._lines]))


def lower_graph(
    graph: torch.fx.Graph,
    bound: dict[str, Any],
    random: RandomStream,
    refusals: Refusals,
    marks: Marks,
    skipped: Container[Node] = (),
) -> list[Any]:
    """The graph's outputs, given a value for each placeholder. They mean nothing if something was refused."""
    values, sizes = dict(bound), DataSizes()
    for node in graph.nodes:
        if node.op == "call_function" and node not in skipped:
            try:
                with marked(marks(node)), random.at(node.meta.get(DRAW)):
                    values[node.name] = _lower(node, values, random, sizes)
            except (Unsupported, SizeError) as reason:
                refusals.add(node, str(reason))
                values[node.name] = _REFUSED
    return list(torch.fx.map_arg(graph.output_node().args[0], lambda node: _as_operand(node, values.get(node.name))))


def _lower(node: Node, values: dict[str, Any], random: RandomStream, sizes: DataSizes) -> Any:
    if node.target is operator.getitem:
        results = values[node.args[0].name]
        result = results if results is _REFUSED else results[node.args[1]]
        if result is None and node.users:
            raise Unsupported(f"result {node.args[1]} of {node.args[0].target}")
        return result
    lowering, example = lowering_of(node.target), node.meta.get("val")
    # The op that first gave a bad value is the one to blame, unless this one is unknown in its own right.
    after_refusal = any(values.get(operand.name) is _REFUSED for operand in node.all_input_nodes)
    if after_refusal and (lowering is not None or type(example) in _NUMBERS):
        return _REFUSED
    is_read = node.target is torch.ops.aten._local_scalar_dense.default
    if not is_read and (known := _from_sizes(node, sizes)) is not None:
        return known
    types = [_type_of(result) for result in pytree.tree_leaves(example)]
    if lowering is None:
        raise Unsupported("this op has no lowering")
    with node_location(node) as location:
        args, kwargs = _arguments(node, lowering, values)
        try:
            results = lowering.function(Call(node, types, random, sizes), *args, **kwargs)
            if isinstance(example, tuple | list):
                return [_fitted(result, type_) for result, type_ in zip(results, types, strict=True)]
            if is_read and type(example) in (int, torch.SymInt) and (size := _size_or_none(example)) is not None:
                sizes.settle(size, results)
                return size
            return _fitted(results, types[0])
        except LayoutError as error:
            raise source.SourceError(location, str(error)) from None
        except (ArithmeticError, LookupError, ValueError, ir.MLIRError) as error:
            # Tracing has no data, and lets through some calls that eager PyTorch would reject.
            operands = [f"{x.dtype}{list(x.shape)}" for x in pytree.tree_leaves(args) if isinstance(x, Value)]
            cause = error.error_diagnostics[0].message if isinstance(error, ir.MLIRError) else error
            message = f"cannot lower {_name_of(node)} of {', '.join(operands) or 'no tensor'}: {cause}"
            raise source.SourceError(location, message, "Does the model run eagerly on these inputs?") from error


def _from_sizes(node: Node, sizes: DataSizes) -> Size | None:
    """A whole number that follows from sizes, or True for a claim that their bounds prove. Neither needs an op."""
    example = node.meta.get("val")
    if isinstance(example, torch.SymBool) and example.node.expr.free_symbols:
        with suppress(SizeError):
            return example.node.shape_env.proves(example.node.expr) or None
    is_query = getattr(node.target, "overloadpacket", None) in _QUERIES
    if isinstance(example, torch.SymInt) or (is_query and type(example) is int):
        size = traced_size(example) if is_query else _size_or_none(example)
        return None if size is None or sizes.unknown(size) else size
    return None


def _size_or_none(number: int | torch.SymInt) -> Size | None:
    with suppress(SizeError):
        return traced_size(number)
    return None


def _as_operand(node: Node, value: Any) -> Any:
    """A size as a tensor without dimensions, like every other number that is no constant."""
    is_size = not isinstance(value, Value) and value not in (None, _REFUSED) and type(node.meta.get("val")) in _NUMBERS
    return as_value(value, _NUMBERS[type(node.meta["val"])]) if is_size else value


def _type_of(example: object) -> tuple[Shape, dtypes.DType] | None:
    if not isinstance(example, torch.Tensor):
        return ((), _NUMBERS[type(example)]) if type(example) in _NUMBERS else None
    dtype = dtype_from(example.dtype)
    if dtype is None:
        raise Unsupported(f"the dtype {example.dtype}")
    if example.layout != torch.strided:
        raise Unsupported("sparse tensors")
    shape = traced_shape(example)
    if not is_static(*shape) and max(map(upper, shape)) > NO_BOUND // 2**8:
        raise Unsupported(
            "the shape of its result depends on the data, and has no bound. State one, as in torch._check(n <= 100)"
        )
    if problem := shape_problem(list(map(upper, shape))):
        raise Unsupported(f"its result {problem}")
    return shape, dtype


def _arguments(node: Node, lowering: Lowering, values: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Every argument of the op's schema, with defaults filled in. One that the schema calls an integer is a Size."""

    def lowered(given: Any, takes_sizes: bool = False) -> Any:
        def value_of(operand: Node) -> Any:
            value = values[operand.name]
            if type(operand.meta.get("val")) not in _NUMBERS or (takes_sizes and not isinstance(value, Value)):
                return value
            if value is True and node.target is torch.ops.aten._assert_scalar.default:
                return value
            if not lowering.takes_numbers:
                raise Unsupported("an argument that must be a constant depends on the data, or on a size that varies")
            return _as_operand(operand, value)

        return torch.fx.map_arg(given, value_of)

    if not isinstance(node.target, torch._ops.OpOverload):
        return lowered(node.args), lowered(node.kwargs)
    args, kwargs = [], {}
    for position, formal in enumerate(node.target._schema.arguments):
        given = node.args[position] if position < len(node.args) else node.kwargs.get(formal.name, formal.default_value)
        if isinstance(given, complex):
            raise Unsupported("complex numbers")
        if formal.name == "generator":
            if given is not None:
                raise Unsupported("a generator of its own; seed the plan with pc.load(seed=...)")
        elif formal.name in _IGNORED:
            continue
        elif formal.kwarg_only:
            kwargs[formal.name] = lowered(given, "int" in str(formal.type))
        else:
            args.append(lowered(given, "int" in str(formal.type)))
    return tuple(args), kwargs


def _fitted(result: Value | None, type_: tuple[Shape, dtypes.DType] | None) -> Value | None:
    """Lowerings may leave to this the last rounding, dimensions of size 1, and how a size that varies is spelt."""
    if result is None or type_ is None:
        return None
    shape, dtype = type_
    own, wanted = ([size for size in sizes if size != 1] for sizes in (result.shape, shape))
    if own != wanted and len(own) == len(wanted):
        result = result.reshape(own).spelt(wanted)
        own = [size for size in result.shape if size != 1]
    if own != wanted and (len(own) == len(wanted) or is_static(*own, *wanted)):
        raise ValueError(f"the result has the shape {list(result.shape)}, not {list(shape)}")
    return result.cast(dtype).reshape(shape)


def _op_of(node: Node) -> Any:
    """Sees through the wrappers that export puts around ops with side effects."""
    wrapped = (arg for arg in node.args if isinstance(arg, torch._ops.OpOverload))
    return next(wrapped, node.target)


def _name_of(node: Node) -> str:
    op = _op_of(node)
    if isinstance(op, torch._ops.HigherOrderOperator):
        return f"torch.{op.name()}"
    return str(op) if isinstance(op, torch._ops.OpOverload) else op.__name__
