from collections.abc import Sequence

from mlir import ir

class PointerType(ir.Type):
    @staticmethod
    def get(address_space: int | None = None) -> PointerType: ...

class StructType(ir.Type):
    @staticmethod
    def get_literal(elements: Sequence[ir.Type], *, packed: bool = False) -> StructType: ...

def translate_module_to_llvmir(module: ir.Operation) -> str: ...
