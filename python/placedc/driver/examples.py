"""Checks the example calls that `pc.compile` is given."""

from collections.abc import Mapping
from typing import Any

from placedc.errors import CompileError
from placedc.frontend.capture.global_tensors import global_tensors_in
from placedc.frontend.capture.models import Example
from placedc.layout import Placement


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


def example_placement(examples: Mapping[str, Example], has_mesh: bool) -> Placement | str | None:
    """That of the first GlobalTensor, or only its device type if the meshes are to be searched for."""
    tensors = (x for example in examples.values() for x in global_tensors_in((example.args, example.kwargs)))
    return next((x.placement if has_mesh else x.placement.device for x in tensors), None)


def _example(args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: object) -> Example:
    if not isinstance(kwargs, Mapping | None):
        raise CompileError(f"`kwargs` must be a dict of keyword arguments, not a {type(kwargs).__name__}")
    return Example(tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {}), dynamic_shapes)
