"""Which of a model's tensors a call gave new values, in place or by assignment. Those are the plan's state."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from placedc.arrays import torch_to_numpy
from placedc.errors import CompileError
from placedc.frontend.capture.fakes import Base, Fakes, Held
from placedc.frontend.capture.recorder import is_real, untraced
from placedc.frontend.capture.snapshot import Snapshot
from placedc.frontend.tensors import memory_of, storage_of, type_text


class AssignmentError(CompileError):
    """It is found after the call, so the line that assigned to `name` has yet to be looked for."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


def next_values(fakes: Fakes, held: Held, before: Snapshot, after: Snapshot) -> dict[Hashable, Any]:
    """For the memory of each tensor that the call used, the value that the next call finds there."""
    found = _take_assignments(fakes, held, before, after)
    return {memory: _next_value(fakes, held, base, found[memory], before) for memory, base in fakes.bases.items()}


def _take_assignments(fakes: Fakes, held: Held, before: Snapshot, after: Snapshot) -> dict[Hashable, dict[str, Any]]:
    """By memory, what each of its names holds now. The model, and `after`, get back the tensors that were replaced.

    An attribute that is assigned without being read or moved is no state, and neither is one that changes its type.
    """
    moved = (x for name, x in after.tensors().items() if x is not before.values.get(name))
    used = {*fakes.pairs, *map(id, moved)}
    found: dict[Hashable, dict[str, Any]] = defaultdict(dict)
    for name, old in before.tensors().items():
        new, place = after.values.get(name), after.places.get(name)
        is_assigned = new is not old
        if not is_real(old) or not (id(old) in used or (is_assigned and name in held.registered)):
            continue
        if is_assigned:
            has_old_type = isinstance(new, torch.Tensor) and type_text(new) == type_text(old)
            if not has_old_type and name in held.saved:
                raise type_change(name, old, new)
            if not has_old_type or place is None or place.set is None:
                continue
            place.set(old)
            after.values[name] = old
        found[memory_of(fakes.base_of(old).tensor)][name] = fakes.traced(new)
    return found


def _next_value(fakes: Fakes, held: Held, base: Base, values: Mapping[str, Any], before: Snapshot) -> Any:
    """If one name was given another tensor, all names of that memory must have been."""
    wholes = [name for name in values if memory_of(before.values[name]) == memory_of(base.tensor)]

    def is_replaced(name: str) -> bool:
        if name in wholes:
            return fakes.node_of(values[name]) is not fakes.node_of(base.fake)
        return storage_of(values[name].elem) != storage_of(base.fake.elem)

    if (replaced := next(filter(is_replaced, values), None)) is None:
        return base.fake
    saved = (name for name, x in held.saved.items() if memory_of(x) == memory_of(base.tensor) and name in before.places)
    for other in (*values, *saved):
        if other not in wholes or fakes.node_of(values[other]) is not fakes.node_of(values[replaced]):
            raise AssignmentError(
                replaced,
                f"forward replaces `{replaced}`, which then no longer shares its memory with "
                f"`{held.name_of(base.tensor) if other == replaced else other}`. "
                "Write to it in place, with copy_, or give it memory of its own, with clone.",
            )
    return values[replaced]


def require_unshared(values: Mapping[Hashable, Any], trained: Collection[Hashable], fakes: Fakes, held: Held) -> None:
    """Each state has memory of its own in a plan, so a write to one would not show through another."""
    sharers: dict[int, list[Hashable]] = defaultdict(list)
    for memory, value in values.items():
        sharers[storage_of(value.elem)].append(memory)
    written_in_place = {x for x, base in fakes.bases.items() if fakes.node_of(base.fake) is not base.placeholder}
    for memories in sharers.values():
        if len(memories) > 1 and any(x in written_in_place or x in trained for x in memories):
            first, second, *_ = (held.name_of(fakes.bases[x].tensor) for x in memories)
            raise CompileError(
                f"forward leaves `{first}` and `{second}` sharing their memory, and one of them is written in place. "
                "Assign a clone."
            )


def require_constant_arrays(
    lifted: Iterable[tuple[torch.Tensor, Any]], fakes: Fakes, held: Held, before: Snapshot
) -> None:
    """`lifted` has the tensors that forward made from arrays, and their fakes. The plan holds each as a constant."""
    for tensor, fake in lifted:
        with untraced():
            held.require_apart(tensor)
            names = [name for name, x in before.arrays.items() if np.may_share_memory(x, torch_to_numpy(tensor))]
        if names and fakes.node_of(fake).target is not torch.ops.aten.lift_fresh_copy.default:
            raise CompileError(f"forward writes to the array `{names[0]}`, which a plan cannot keep. Make it a buffer.")


def type_change(name: str, old: torch.Tensor, new: object) -> CompileError:
    return AssignmentError(
        name,
        f"forward changes `{name}` from {type_text(old)} to "
        f"{type_text(new) if isinstance(new, torch.Tensor) else 'no tensor'}, and a plan's tensors keep their type. "
        "Create it with the shape and dtype that it will have.",
    )
