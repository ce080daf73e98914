"""The checked cast from MLIR's general classes, such as `ir.Attribute` and `ir.OpView`, to the one that is expected."""


def downcast[Kind](item: object, kind: type[Kind]) -> Kind:
    """Like `llvm::cast`, it is for what the IR's invariants guarantee. Use `isinstance` to ask."""
    if not isinstance(item, kind):
        raise TypeError(f"expected {kind.__name__}, and found {type(item).__name__}: {item}")
    return item
