"""Finding the user's line among the frames of a trace."""

import inspect
import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

import torch
from mlir import ir

from placedc.ir import source

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_PACKAGES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_GENERATED = ("<eval_with_key>", "<string>", "<frozen")
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}/"


def node_location(node: torch.fx.Node) -> ir.Location:
    return trace_location(node.meta.get("stack_trace") or "", module_path(node))


def trace_location(stack_trace: str, module: str = "forward") -> ir.Location:
    return _innermost(module, [(file, int(line)) for file, line in _FRAME.findall(stack_trace)])


def module_path(node: torch.fx.Node) -> str:
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    return modules[-1][0] if modules else ""


def is_users(file: str) -> bool:
    return not (is_standard(file) or is_ours_or_torchs(file) or file.startswith(_GENERATED))


def is_standard(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file


def is_ours_or_torchs(file: str) -> bool:
    return file.startswith(_PACKAGES)


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Outwards. Unlike `traceback.walk_stack`, this does not work out each one's line."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def calling_frame() -> str:
    """The innermost of the user's frames on the stack, as a stack trace."""
    for frame in frames_from(inspect.currentframe()):
        if is_users(frame.f_code.co_filename):
            return f'File "{frame.f_code.co_filename}", line {frame.f_lineno}, in {frame.f_code.co_name}\n'
    return ""


def error_location(error: BaseException, model: str) -> ir.Location:
    """Where tracing failed. `model` stands in if that was in none of the user's code."""
    frames = [(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)]
    return _innermost(model, frames)


def _innermost(module: str, frames: Iterable[tuple[str, int]]) -> ir.Location:
    users = [frame for frame in frames if is_users(frame[0])]
    return source.location(module, *users[-1]) if users else source.location(module, None)
