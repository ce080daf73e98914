"""Compiles a sample once with sizes that vary, and compares it with eager PyTorch at 1, at the bounds and between."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from conformance.checks import Case, Outcome, Settings, cases_of, compare, exact_gradients, refusal
from conformance.programs import (
    Inference,
    compile_gradients,
    compile_results,
    dynamic_shapes,
    eager_gradients,
    eager_results,
)
from conformance.samples import Sample
from conformance.subjects import Subject
from placedc.errors import CompileError, InputError

PRIMES = (2, 3, 7, 13)
# The bound of a size is this much more than it is in the sample. Larger ones make the largest call slow.
HEADROOM = 12
MOST_VARYING = 3
_EAGER_ERRORS = (RuntimeError, AssertionError, ValueError, IndexError)
_WORST_FIRST = ("wrong", "crash", "refused", "passed", "untested")


def check_dynamic(subject: Subject, settings: Settings, training: bool) -> Outcome:
    """Refused counts only what torch.export can trace with the same sizes, and what compiles with constant ones."""
    cases = cases_of(subject, settings, eager_gradients if training else eager_results, training)
    outcomes = [
        _check(case, number, settings, training) for number, case in enumerate(cases) if case.expected is not None
    ]
    return min(outcomes or [Outcome("untested")], key=lambda x: (_WORST_FIRST.index(x.status), not x.detail))


def _check(case: Case, number: int, settings: Settings, training: bool) -> Outcome:
    # A permutation that sorts a tensor is no longer one after resizing.
    sizes = [] if case.sample.arguments(case.sample.tensors)[1].get("sorter") is not None else _free_sizes(case.sample)
    if not sizes or (training and not case.expected):
        return Outcome("untested")
    sample = case.sample.with_varying(sizes)
    if settings.splits and not settings.interpret and (rank := sample.tensors[0].ndim):
        sample = replace(sample, dim=number % rank)
    largest = sample.resized({size: size + HEADROOM for size in sizes})
    compiled = compile_gradients if training else compile_results
    try:
        program = compiled([sample], [largest], settings.interpret)
    except CompileError as error:
        if not (_succeeds(lambda: compiled([case.sample], [case.sample], True)) and _exports(sample, largest)):
            return Outcome("untested")
        return replace(outcome := refusal(error), detail=f"{sample}: {outcome.detail}")
    except Exception:
        return Outcome("crash", f"{sample}: {traceback.format_exc(limit=-4)}")
    declined = []
    for call in _calls(sample, sizes):
        try:
            expected = eager_gradients(call, largest) if training else eager_results(call)
        except _EAGER_ERRORS:
            continue
        if _has_empty_window(call):
            continue
        try:
            exact = exact_gradients(call, largest) if training else None
            compare(program([call])[0], Case(call, expected, case.has_fixed_values, exact, case.expected))
        except InputError:
            declined.append(call)
        except AssertionError as error:
            return Outcome("wrong", f"{call}: {error}")
        except Exception:
            return Outcome("crash", f"{call}: {traceback.format_exc(limit=-4)}")
    if any(call is sample for call in declined):
        return Outcome("wrong", f"{sample}: the plan does not take its own example")
    return Outcome("passed", f"but not for {len(declined)} of the calls, such as {declined[0]}" if declined else "")


def _has_empty_window(call: Sample) -> bool:
    """A dilated window can hold nothing but padding. PyTorch's gradient then goes to an element outside it."""
    _, options = call.arguments(call.tensors)
    is_dilated_pool = "return_indices" in options and options.get("dilation", 1) != 1
    return is_dilated_pool and 1 in call.tensors[0].shape[-3:]


def _free_sizes(sample: Sample) -> list[int]:
    """The sizes of the sample that eager PyTorch lets vary: others are tied to weights, or to other arguments."""
    free: list[int] = []
    for size in dict.fromkeys(size for x in sample.tensors for size in x.shape if size > 1):
        tried = sample.with_varying([*free, size])
        grown = (tried.resized({each: each + more for each in (*free, size)}) for more in (1, HEADROOM))
        if len(free) < MOST_VARYING and _succeeds(lambda grown=grown: list(map(eager_results, grown))):
            free.append(size)
    return free


def _calls(sample: Sample, sizes: list[int]) -> Iterator[Sample]:
    yield sample.resized({size: size + HEADROOM for size in sizes})
    yield sample
    yield sample.resized(dict.fromkeys(sizes, 1))
    for only in sizes[: len(sizes) * (len(sizes) > 1)]:
        yield sample.resized({size: 1 if size == only else size for size in sizes})
    for start in range(len(PRIMES)):
        yield sample.resized({size: PRIMES[(start + step) % len(PRIMES)] for step, size in enumerate(sizes)})


def _exports(sample: Sample, largest: Sample) -> bool:
    """Export may narrow the ranges, but not fix a size."""
    spec = dynamic_shapes([largest])
    spec["inputs"] = [[dict.fromkeys(dims, torch.export.Dim.DYNAMIC) for dims in spec["inputs"][0]]]
    return _succeeds(lambda: torch.export.export(Inference([sample]), ([sample.copies()],), dynamic_shapes=spec))


def _succeeds(task: Callable[[], Any]) -> bool:
    with contextlib.suppress(Exception):
        task()
        return True
    return False
