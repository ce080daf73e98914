"""mypy knows the fields of MLIR's classes and of our ops."""

import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# A line that ends in an error's code must get that error, and the others none.
PROGRAM = """
from mlir import ir
from mlir.dialects import arith, func

from placedc.ir.dialect import placed


def use(ours: placed.SliceOp, op: ir.OpView, value: ir.Value, function: func.FuncOp) -> None:
    ours.no_such_field  # attr-defined
    op.no_such_field  # attr-defined
    value.no_such_field  # attr-defined
    function.no_such_field  # attr-defined
    ours.input.type.shape[ours.dim.value] + 1
    ours.dim.value + "1"  # operator
    op.input  # attr-defined
    op.operands[0].no_such_field  # attr-defined
    op.attributes["name"].value  # attr-defined
    value.owner.operands  # union-attr
    function.entry_block.operations[0].no_such_field  # attr-defined
    placed.TransposeOp(value.type, value, [1, 0]).result.no_such_field  # attr-defined
    placed.TransposeOp(value, value, [1, 0])  # arg-type
    placed.TransposeOp(value.type, value)  # call-arg
    placed.NoSuchOp  # attr-defined
    arith.addi(value, value).no_such_field  # attr-defined
    arith.addi(value, 1)  # arg-type
"""


def test_a_field_that_does_not_exist_fails_mypy(tmp_path):
    (file := tmp_path / "program.py").write_text(PROGRAM)
    output = subprocess.run([sys.executable, "-m", "mypy", file], cwd=ROOT, capture_output=True, text=True)
    found = re.findall(r"program\.py:(\d+): error: .* \[([\w-]+)\]$", output.stdout, re.MULTILINE)
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == [(str(n), line.partition("# ")[2]) for n, line in lines if "# " in line], output.stderr


@pytest.mark.parametrize("path", sorted(ROOT.glob("stubs/corrections/*.pyi")), ids=lambda path: path.stem)
def test_the_corrections_name_only_what_the_bindings_have(path):
    module = importlib.import_module("mlir._mlir_libs._mlir.ir" if path.stem == "ir" else f"mlir.dialects.{path.stem}")
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            methods = {member.name for member in node.body if isinstance(member, ast.FunctionDef)}
            assert methods <= set(dir(getattr(module, node.name)))
