"""Checks the options of `pc.compile` that the passes take. `placedc-opt` needs them too, and imports no torch."""

import re
from collections.abc import Sequence
from numbers import Integral, Real

from placedc import layout
from placedc.errors import CompileError
from placedc.passes.options import Options
from placedc.plan.encoding import PRECISIONS, Precision
from placedc.targets.cpu.target import CpuTarget

Where = layout.Placement | str

# Each one is unrolled, so compile time grows with their number.
MAX_MICROBATCHES = 1024
_PRECISIONS: dict[str | None, Precision | None] = {None: None, **{name: name for name in PRECISIONS}}
_SIZE = re.compile(r"(\d+(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?")


def pass_options(
    placement: Where | None,
    cpu: str,
    stages: Sequence[Where] | None,
    microbatches: int,
    memory_limit: float | str | None,
    precision: str | None,
) -> Options:
    if stages is not None and not (isinstance(stages, list | tuple) and stages):
        raise CompileError(f"`stages` must be a list with a placement for each stage, not {stages!r}")
    if not isinstance(microbatches, Integral) or not 1 <= microbatches <= MAX_MICROBATCHES:
        raise CompileError(f"`microbatches` must be a whole number from 1 to {MAX_MICROBATCHES}, not {microbatches!r}")
    if not isinstance(precision, str | None) or precision not in _PRECISIONS:
        names = ", ".join(map(repr, PRECISIONS))
        raise CompileError(f"`precision` must be one of {names}, or None for the model's own, not {precision!r}")
    meshes = tuple(map(layout.placement, stages or ()))
    default = layout.placement(placement if placement is not None else meshes[0] if meshes else "cpu:0")
    limit = None if memory_limit is None else _bytes(memory_limit)
    return Options(default, CpuTarget.named(cpu), meshes, int(microbatches), limit, _PRECISIONS[precision])


def _bytes(size: float | str) -> int:
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().lower())):
        size = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    if not isinstance(size, Real) or not 1 <= size < 2**63:
        raise CompileError(f"`memory_limit` must be a number of bytes, or text such as '2GiB', not {size!r}")
    return int(size)
