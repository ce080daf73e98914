"""layout.toml: all that it takes to compile the same layout again, without a search."""

from msgspec import Struct

from placedc.errors import CompileError
from placedc.plan.hardware import BUILT_IN, Hardware
from placedc.plan.paths import PathLike
from placedc.plan.toml_file import read_toml, write_toml

_HEADING = """\
A layout for `placedc compile --layout`. In a name, * stands for every layer's number.
[sbp] is what was asked for, and [tensors] what the search chose for the other weights and inputs.
[ops] has those ops whose layouts do not follow from their operands', as "operand; operand -> result".
Whatever is left out is inferred."""


class LayoutFile(Struct, omit_defaults=True):
    placement: str = ""
    stages: list[str] = []
    microbatches: int = 1
    memory_limit: int | str = 0  # this and the hardware decide where stages are cut
    stage_of: dict[str, int] = {}
    sbp: dict[str, str] = {}
    tensors: dict[str, str] = {}
    ops: dict[str, str] = {}
    hardware: Hardware = BUILT_IN

    @staticmethod
    def read(path: PathLike) -> "LayoutFile":
        if (file := read_toml(path, LayoutFile)) == LayoutFile():
            raise CompileError(f"{path} holds no layout")
        return file

    def save(self, path: PathLike) -> None:
        write_toml(path, self, _HEADING)
