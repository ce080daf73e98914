"""Source locations: which module and line of the user's model an op came from."""

import linecache
import os

from mlir import ir

from placedc.errors import CompileError
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast


def location(module: str, file: str | None, line: int = 0) -> ir.Location:
    """`module` is a dotted path in the model, or the name of a parameter or input."""
    return ir.Location.name(module, ir.Location.file(file, line, 0) if file else ir.Location.unknown())


def current_location() -> ir.Location:
    return downcast(ir.Location.current, ir.Location)


def module_of(loc: ir.Location) -> str:
    return loc.name_str if loc.is_a_name() else ""


def kind_of(op: ir.OpView) -> str:
    """What a user would call the op: an elementwise one goes by its function."""
    return op.fn.value if isinstance(op, placed.ElementwiseOp) else op.name.partition(".")[2]


def file_and_line(loc: ir.Location) -> tuple[str, int] | None:
    if loc.is_a_name():
        return file_and_line(loc.child_loc)
    return (loc.filename, loc.start_line) if loc.is_a_file() else None


def source_of(loc: ir.Location) -> str:
    """`file:line`, or else the name that the location has."""
    place = file_and_line(loc)
    return f"{place[0]}:{place[1]}" if place else module_of(loc) or "<unknown>"


def portable_source(loc: ir.Location) -> str:
    """`source_of` without the file's folder: a plan tells nothing of its author's machine."""
    return os.path.basename(source_of(loc))


def describe(loc: ir.Location, message: str, advice: str = "", is_for_plan: bool = False) -> str:
    """The message after its place, then the line itself, then the way out."""
    source = portable_source(loc) if is_for_plan else source_of(loc)
    place = file_and_line(loc)
    quoted = linecache.getline(*place).strip() if place and _is_quotable(place[0]) else ""
    return "\n".join(filter(None, [f"{source}: {message}", quoted and f"    {quoted}", advice]))


def _is_quotable(file: str) -> bool:
    """A device or a pipe would be read for ever. A notebook's cell is no file at all, and `linecache` knows it."""
    return "\0" not in file and (os.path.isfile(file) or not os.path.exists(file))


class SourceError(CompileError):
    """A CompileError that points at an op."""

    def __init__(self, loc: ir.Location, message: str, advice: str = "") -> None:
        super().__init__(describe(loc, message, advice))
        self.place, self.message = file_and_line(loc), message
