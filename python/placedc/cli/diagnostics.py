"""Errors in a .mlir file, and the comments in it that expect them.

`// expected-error {{text}}` expects an error on its own line that contains the text. `expected-error@+2`, `@-1`,
`@below` and `@above` expect it on another line.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlir import ir

from placedc.errors import PlacedError
from placedc.ir.source import SourceError, describe, file_and_line

_PARSED_TEXT = "-"  # the file name in the locations of a module that was parsed from a string
_EXPECTATION = re.compile(r"//\s*expected-error\s*(?:@(below|above|[+-]\d+))?\s*\{\{(.*)\}\}")
_DIRECTIONS = {"below": 1, "above": -1}


class Diagnostic(NamedTuple):
    line: int | None
    message: str

    def format(self, file: str) -> str:
        return f"{file}{'' if self.line is None else f':{self.line}'}: error: {self.message}"


def diagnostics_of(error: ir.MLIRError | PlacedError) -> list[Diagnostic]:
    if isinstance(error, ir.MLIRError):
        found = [_at(file_and_line(d.location), describe(d.location, d.message)) for d in error.error_diagnostics]
        return found or [Diagnostic(None, error.message)]
    return [_at(error.place if isinstance(error, SourceError) else None, str(error))]


def _at(place: tuple[str, int] | None, described: str) -> Diagnostic:
    """An op from a dump points into the user's model, and its description says so already."""
    if place is None or place[0] != _PARSED_TEXT:
        return Diagnostic(None, described)
    return Diagnostic(place[1], described.removeprefix(f"{_PARSED_TEXT}:{place[1]}: "))


def mismatches(text: str, found: Sequence[Diagnostic]) -> list[Diagnostic]:
    """The errors that `text` does not expect, and those that it expects in vain."""
    unexpected, missing = list(found), []
    for line, wanted in _expectations(text):
        match = next((error for error in unexpected if error.line == line and wanted in error.message), None)
        if match is None:
            missing.append(Diagnostic(line, f'the expected error "{wanted}" did not occur'))
        else:
            unexpected.remove(match)
    return [*(Diagnostic(line, f"unexpected error: {message}") for line, message in unexpected), *missing]


def _expectations(text: str) -> Iterator[Diagnostic]:
    for number, line in enumerate(text.split("\n"), 1):
        if match := _EXPECTATION.search(line):
            yield Diagnostic(number + (_DIRECTIONS.get(match[1]) or int(match[1] or 0)), match[2])
