"""A traced size as text. Its digits could choose a path, as a key or in a comparison, so they fix the size.

A message is spared, and has the symbol's name. Text cannot be followed, so its own line must show that it is one.
"""

import ast
import contextlib
import inspect
import itertools
import linecache
import logging
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch

from placedc.frontend.frames import is_ours_or_torchs, is_standard

_PLAIN = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_REPORTERS = (print, torch.profiler.record_function)


@contextlib.contextmanager
def sizes_as_text() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in _PLAIN:
            stack.enter_context(patch.object(kind, "__repr__", _text_of(kind.__repr__, _PLAIN[kind])))
        yield


def _text_of(symbolic: Callable[[Any], str], plain: Callable[[Any], object]) -> Callable[[Any], str]:
    def text(size: Any) -> str:
        return symbolic(size) if _is_harmless(sys._getframe(1)) else repr(plain(size))

    return text


def _is_harmless(innermost: FrameType) -> bool:
    for frame, _ in traceback.walk_stack(innermost):
        file = frame.f_code.co_filename
        if file == logging.__file__ or is_ours_or_torchs(file):
            return True
        if not is_standard(file) and frame.f_code.co_name != "__repr__":  # those pass the text on
            return _writes_message(frame)
    return False


def _writes_message(frame: FrameType) -> bool:
    """Whether the running instruction is in a `raise`, in an `assert`'s message, or in a call that reports."""
    line, end_line, column, end_column = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    if line is None or end_line is None or column is None or end_column is None:
        return False

    def holds(node: ast.expr | ast.stmt | None) -> bool:
        if node is None or node.end_lineno is None or node.end_col_offset is None:
            return False
        starts_before = (node.lineno, node.col_offset) <= (line, column)
        return starts_before and (end_line, end_column) <= (node.end_lineno, node.end_col_offset)

    with contextlib.suppress(SyntaxError):  # the file has changed since it was imported
        for node in ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))):
            match node:
                case ast.Raise() if holds(node):
                    return True
                case ast.Assert(msg=message) if holds(message):
                    return True
                case ast.Call() if holds(node) and any(map(holds, _messages(node, frame))):
                    return True
    return False


def _messages(call: ast.Call, frame: FrameType) -> list[ast.expr]:
    """All of a call to `print` or to a logger. Of another, the argument that is called `msg` or `message`."""
    callee = _value_of(call.func, frame)
    is_logger = isinstance(getattr(callee, "__self__", None), logging.Logger)
    if is_logger or getattr(callee, "__module__", None) == "logging" or any(callee is x for x in _REPORTERS):
        return [call]
    try:
        bound = inspect.signature(callee).bind_partial(*call.args, **{x.arg: x.value for x in call.keywords if x.arg})
    except (TypeError, ValueError):
        return []
    return [x for name, x in bound.arguments.items() if name in ("msg", "message") and isinstance(x, ast.expr)]


def _value_of(name: ast.expr, frame: FrameType) -> Any:
    match name:
        case ast.Name(id=word):
            return next((x[word] for x in (frame.f_locals, frame.f_globals, frame.f_builtins) if word in x), None)
        case ast.Attribute(value=owner, attr=word):
            return getattr(_value_of(owner, frame), word, None)
        case ast.Call(func=function) if _value_of(function, frame) is logging.getLogger:
            return logging.root
    return None
