from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar, Generic, Literal, Self, overload

from mlir.ir import (
    Attribute,
    DiagnosticInfo,
    Operation,
    OpView,
    Region,
    Type,
    WalkOrder,
    WalkResult,
)
from typing_extensions import TypeVar

_T = TypeVar("_T", bound=Type, default=Type, covariant=True)

class MLIRError(Exception):
    message: str
    error_diagnostics: list[DiagnosticInfo]

class Context:
    current: ClassVar[Context | None]
    def __init__(self, load_on_create_dialects: Sequence[str] | None = None) -> None: ...
    def __enter__(self) -> Self: ...

class Location:
    current: ClassVar[Location | None]
    def __enter__(self) -> Self: ...

class Block:
    @staticmethod
    def create_at_start(
        parent: Region, arg_types: Sequence[Type] = ..., arg_locs: Sequence[Location] = ...
    ) -> Block: ...

class Value(Generic[_T]):
    @property
    def owner(self) -> OpView | Block: ...
    @property
    def type(self) -> _T: ...
    def set_type(self, type: Type) -> None: ...

class _OperationBase:
    @overload
    def get_asm(self, binary: Literal[False] = False, **options: bool | int | None) -> str: ...
    @overload
    def get_asm(self, binary: Literal[True], **options: bool | int | None) -> bytes: ...
    def walk(self, callback: Callable[[Operation], WalkResult], walk_order: WalkOrder = ...) -> None: ...

class OpAttributeMap:
    def __iter__(self) -> Iterator[str]: ...
    def keys(self) -> list[str]: ...
    def values(self) -> list[Attribute]: ...
    def items(self) -> list[tuple[str, Attribute]]: ...

class ArrayAttr:
    @staticmethod
    def get(attributes: Sequence[Attribute], context: Context | None = None) -> ArrayAttr: ...

class DictAttr:
    @staticmethod
    def get(value: Mapping[str, Attribute] = ..., context: Context | None = None) -> DictAttr: ...

class FunctionType:
    @property
    def inputs(self) -> list[Type]: ...
    @property
    def results(self) -> list[Type]: ...
