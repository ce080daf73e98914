"""Puts what tracing has assumed of the data into the user's terms."""

import ast
import re

_GENERATED = re.compile(r"Runtime assertion failed for expression (.*) on node '.*'")
_RELATIONS = {"Eq": ast.Eq, "Ne": ast.NotEq}
_SYMBOL = re.compile(r"\b(?:u|s|zuf|zf)\d+\b")  # those with a `u` stand for data


def readable(message: str) -> str:
    """A message that the model gave stays as it is."""
    if (generated := _GENERATED.fullmatch(message)) is None:
        return message
    claim = ast.unparse(_Operators().visit(ast.parse(generated[1])))
    symbols = dict.fromkeys(_SYMBOL.findall(claim))
    names = {symbol: f"n{number}" if len(symbols) > 1 else "n" for number, symbol in enumerate(symbols, 1)}
    meanings = (
        f"{name} is {'a count or a value from the data' if 'u' in symbol else 'a size of an input'}"
        for symbol, name in names.items()
    )
    return f"the plan needs {_SYMBOL.sub(lambda found: names[found[0]], claim)}, where {' and '.join(meanings)}"


class _Operators(ast.NodeTransformer):
    """From SymPy's spelling to Python's."""

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        name = ast.unparse(node.func)
        if name in _RELATIONS:
            return ast.Compare(node.args[0], [_RELATIONS[name]()], node.args[1:])
        if name in ("Mod", "PythonMod"):
            return ast.BinOp(node.args[0], ast.Mod(), node.args[1])
        return ast.Call(ast.Name(name.lower()), node.args, []) if name in ("Min", "Max", "Abs") else node
