"""Checks the arguments of `pc.compile`, and turns them into what the front end and the passes take."""

import re
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from placedc import layout
from placedc.errors import CompileError
from placedc.frontend.capture.models import Example
from placedc.passes.options import Options
from placedc.plan.encoding import Precision
from placedc.targets.cpu.target import CpuTarget

Where = layout.Placement | str

# Each one is unrolled, so compile time grows with their number.
MAX_MICROBATCHES = 1024
_PRECISIONS: dict[str | None, Precision | None] = {None: None, "bf16": "bf16", "int8": "int8"}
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
        raise CompileError(f"`precision` must be 'bf16' or 'int8', or None for the model's own, not {precision!r}")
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


def entry_examples(
    args: Any,
    kwargs: Mapping[str, Any] | None,
    entries: Mapping[str, Any] | None,
    dynamic_shapes: object = None,
    max_sizes: Mapping[str, int] | None = None,
) -> dict[str, Example]:
    if not isinstance(max_sizes, Mapping | None):
        raise CompileError(f"`max_sizes` must map the names of sizes to their bounds, not be {max_sizes!r}")
    if entries is None:
        return {"main": _example(args, kwargs, dynamic_shapes)._replace(max_sizes=max_sizes)}
    if not isinstance(args, tuple) or args or kwargs:
        raise CompileError("give either `entries` or `args` and `kwargs`, not both")
    if dynamic_shapes is not None or max_sizes:
        raise CompileError("with `entries`, each entry has its own dynamic shapes: (args, kwargs, dynamic_shapes)")
    if not isinstance(entries, Mapping) or not entries:
        raise CompileError("`entries` must map one or more names to (args, kwargs)")
    for name, given in entries.items():
        if not (name and isinstance(name, str) and isinstance(given, tuple | list) and len(given) in (2, 3)):
            raise CompileError(
                f"the entry {name!r} must have text for a name, and be a pair (args, kwargs) or have dynamic shapes too"
            )
    # An entry of an exported program has the example's sizes, unless it says otherwise.
    return {name: _example(*(*given, {})[:3]) for name, given in entries.items()}


def _example(args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: object) -> Example:
    if not isinstance(kwargs, Mapping | None):
        raise CompileError(f"`kwargs` must be a dict of keyword arguments, not a {type(kwargs).__name__}")
    return Example(tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {}), dynamic_shapes)
