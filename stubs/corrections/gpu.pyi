from collections.abc import Sequence

from mlir import ir

class GPUFuncOp(ir.OpView):
    def __init__(
        self,
        function_type: ir.FunctionType | ir.TypeAttr,
        sym_name: str | ir.StringAttr | None = None,
        *,
        kernel: bool | None = None,
        known_block_size: Sequence[int] | None = None,
    ) -> None: ...
    def add_entry_block(self) -> ir.Block: ...
    @property
    def entry_block(self) -> ir.Block: ...
