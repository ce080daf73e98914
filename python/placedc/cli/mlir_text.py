"""Reads a .mlir file, and refuses the text on which MLIR or its bindings would end the process."""

import re
import sys
from pathlib import Path

from placedc.errors import CompileError

MAX_NESTING = 100  # the parser recurses, with no limit of its own
_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*"|//.*|->|[][(){}<>]')
_ESCAPE = re.compile(rb"\\(?:([0-9a-fA-F]{2})|.)")


def read_mlir(file: str) -> str:
    """`-` is the standard input."""
    try:
        text = (sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()).decode("utf-8-sig")
    except OSError as error:
        raise CompileError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeError:
        raise CompileError(f"{file} is not UTF-8 text") from None
    depth = 0
    for match in _TOKEN.finditer(text := text.replace("\r\n", "\n")):
        token = match[0]
        depth = max(0, depth + (token in "[({<") - (token in "])}>"))
        if depth > MAX_NESTING or (token.startswith('"') and not _is_text(token)):
            problem = f"brackets nest deeper than {MAX_NESTING}" if depth > MAX_NESTING else "a string is not UTF-8"
            line = text.count("\n", 0, match.start()) + 1
            raise CompileError(f"{file}:{line}: {problem}")
    return text


def _is_text(literal: str) -> bool:
    data = _ESCAPE.sub(lambda escape: bytes.fromhex((escape[1] or b"20").decode()), literal.encode())
    return data.decode(errors="ignore").encode() == data
