"""A plan makes the same call every time. This checks that the model would."""

import contextlib
import sys
from collections.abc import Callable, Hashable, Sequence
from types import FrameType
from typing import Any

import torch
from mlir import ir

from placedc.errors import CompileError
from placedc.frontend.capture.call import Call, Job, Leftovers
from placedc.frontend.capture.randomness import DRAW_WITH_TORCH
from placedc.frontend.capture.recorder import untraced
from placedc.frontend.capture.snapshot import Place, Snapshot, differences, is_same, summary
from placedc.frontend.capture.state import AssignmentError
from placedc.frontend.capture.symbols import hint_of
from placedc.frontend.frames import is_users
from placedc.ir import source

_KEEP_IT = (
    "A plan cannot hold Python's objects. Keep it in a buffer of fixed shape and dtype, or do not keep it. "
    "If it is a cache that only grows, call the model once on the largest input first."
)


def repeatable_call(job: Job, start: Snapshot) -> Call:
    try:
        call = Call(job, start, Leftovers())
    except AssignmentError as error:
        raise source.SourceError(_location(start.places.get(error.name), job, start), str(error)) from None
    _require_repeatable(call, start)
    return call


def _require_repeatable(first: Call, start: Snapshot) -> None:
    """If a call changed more than the plan's state, the next must compute the same, and leave the same behind.

    That holds for a cache, and for a result that is kept only to be looked at. It does not for a counter.
    """
    names = [*first.changed, *first.toggled()]
    if not names and not start.may_vary:
        return
    results, left = first.fingerprint()
    if (second := _next_call(first.job, first, first.changing())) is not None:
        results_again, left_again = second.fingerprint()
        if not (moving := differences(left, left_again)) and results == results_again:
            return
        names = moving or [x for x in names if second.has_read(first.after.values.get(x))] or names
    raise _refusal(names, first.job, start, first.after)


def require_independent(calls: Sequence[Call], start: Snapshot) -> None:
    """What one entry leaves in Python's objects must not change what another computes."""
    changers = [call for call in calls if call.changed or call.toggled()]
    if len(calls) == 1 or not changers:
        return
    changing: set[Hashable] = set().union(*(call.changing() for call in calls))
    for order in (calls, calls[::-1]):
        start.restore()
        previous = Call(order[0].job, start, Leftovers())
        for alone in order[1:]:
            call = _next_call(alone.job, previous, changing)
            if call is None or call.fingerprint()[0] != alone.fingerprint()[0]:
                culprit = changers[0]
                raise _refusal([*culprit.changed, *culprit.toggled()], culprit.job, start, culprit.after)
            previous = call


def _next_call(job: Job, previous: Call, changing: set[Hashable]) -> Call | None:
    try:
        _forget_symbols(previous.after)
        return Call(job, previous.after, previous.leftovers(changing))
    except Exception:  # it did not fail before, so what the previous call left is the cause
        return None


def _forget_symbols(left: Snapshot) -> None:
    """A size that one call has kept is only a number to the next, whose own sizes may differ."""
    for place in left.places.values():
        value = place.get()
        sizes = value if isinstance(value, torch.Size) else [value]
        if place.set is not None and any(isinstance(size, torch.SymInt) for size in sizes):
            place.set(torch.Size(map(hint_of, value)) if sizes is value else hint_of(value))


def _refusal(names: Sequence[str], job: Job, start: Snapshot, after: Snapshot) -> CompileError:
    if not names:
        message = "forward computes something else on each call, from the clock or from a random generator"
        return CompileError(f"{message}.\n{DRAW_WITH_TORCH}")
    name = names[0].partition(" at[")[0].removesuffix(".__self__")  # how an iterator keeps its position is no matter
    location, name = _location(after.places.get(name), job, start), name.rstrip("'")
    return source.SourceError(location, f"forward changes `{name}`, so each call differs from the last", _KEEP_IT)


def _location(place: Place | None, job: Job, start: Snapshot) -> ir.Location:
    start.restore()
    line = _line_that_changes(place.get, lambda: Call(job, start, Leftovers())) if place else None
    return source.location(type(job.model).__name__, *line or (None,))


def _line_that_changes(get: Callable[[], Any], run: Callable[[], object]) -> tuple[str, int] | None:
    """Runs the model once more, and looks at a value after each of the user's lines."""

    def look() -> Any:
        with untraced():
            try:
                return summary(get())
            except (LookupError, TypeError):
                return None

    first, lines, found = look(), list[tuple[str, int]](), list[tuple[str, int]]()

    def step(frame: FrameType, event: str, argument: object) -> Any:
        if found or not is_users(frame.f_code.co_filename):
            return None
        if lines and not is_same(first, look()):
            found.append(lines[-1])
        elif event == "line":
            lines[:] = [(frame.f_code.co_filename, frame.f_lineno)]
        elif event == "return" and (caller := _calling_user(frame)):
            lines[:] = [(caller.f_code.co_filename, caller.f_lineno)]
        return step

    debugger = sys.gettrace()
    sys.settrace(step)
    try:
        with contextlib.suppress(AssignmentError):
            run()
    finally:
        sys.settrace(debugger)
    return found[0] if found else None


def _calling_user(frame: FrameType) -> FrameType | None:
    caller = frame.f_back
    while caller is not None and not is_users(caller.f_code.co_filename):
        caller = caller.f_back
    return caller
