"""`run.stream`: several calls at once, so that each stage of a pipeline can be on a batch of its own."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from placedc.errors import InputError
from placedc.plan.manifest import Manifest
from placedc.plan.signature import RANDOM_STATE
from placedc.runtime.call import Call, new_call
from placedc.runtime.dispatch import dispatch
from placedc.runtime.machine import Machine
from placedc.runtime.schedule import Schedule

QUEUE = 64  # the most calls that the executor can have unfinished
Turn = Callable[[], AbstractContextManager[None]]


def stream(
    batches: Any, run: Callable[..., Any], machine: Machine, turn: Turn, calls: Callable[[], list[Call]]
) -> Iterator[Any]:
    """`turn` locks the runner, which is free while the caller's code runs. `calls` gives one for each entry."""
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise InputError(f"`batches` must be an iterable of argument tuples, not a {type(batches).__name__}")
    arguments = (batch if isinstance(batch, tuple | list) else (batch,) for batch in batches)
    if (depth := _calls_in_flight(machine.manifest)) == 1:
        return (run(*args) for args in arguments)
    return _Pipeline(machine, turn, calls).results(arguments, depth)


def _calls_in_flight(manifest: Manifest) -> int:
    """One for each stage, and one that is ready for the first.

    A stream reads ahead, so calls that change a state or an input go one at a time: whoever stops early, or meets a bad
    batch, would find the changes of batches whose results they never saw.
    """
    changed = (x for entry in manifest.entries for role, x in entry.results if role != "output")
    stages = max(len(entry.stages) for entry in manifest.entries)
    is_native = not manifest.cuda and not any(entry.control for entry in manifest.entries)
    if stages < 2 or not is_native or any(tensor.name != RANDOM_STATE for tensor in changed):
        return 1
    return min(stages + 1, QUEUE)


class _Pipeline:
    """If it is left with calls in flight, the executor keeps them, and the runner's next use finishes them."""

    def __init__(self, machine: Machine, turn: Turn, calls: Callable[[], list[Call]]) -> None:
        self._machine, self._turn, self._calls = machine, turn, calls
        self._series: dict[str, deque[Call]] = defaultdict(deque)  # by entry, with the least recently started first
        self._in_flight: dict[Call, tuple[Schedule, Sequence[Any], Sequence[Any]]] = {}  # the oldest first

    def results(self, batches: Iterator[Sequence[Any]], depth: int) -> Iterator[Any]:
        """As from a loop of calls, a batch that cannot be made or taken raises after the results before it."""
        try:
            while not (failure := self._start_next(batches)):
                if len(self._in_flight) == depth:
                    yield self._finish_oldest()
            while self._in_flight:
                yield self._finish_oldest()
            if not isinstance(failure, StopIteration):
                raise failure
        finally:
            failure = None  # its traceback refers to this frame, and with it to the calls' memory

    def _start_next(self, batches: Iterator[Sequence[Any]]) -> Exception | None:
        """Gives what ended the stream, if anything did."""
        try:
            args = next(batches)
        except Exception as failure:
            try:
                with self._turn():
                    self._machine.world.together("ends a stream", lambda: None)
            except InputError as disagreement:
                if isinstance(failure, StopIteration):
                    return disagreement
            return failure
        with self._turn():
            try:
                fitting, given, values = dispatch(self._machine.world, "streams", self._calls(), args, {})
                series = self._series[fitting.entry.name]
                if not series or series[0] in self._in_flight:
                    series.appendleft(new_call(fitting.entry, self._machine, overlaps=True))
                (call := series[0]).feed(values, sharded=False)
            except InputError as refusal:
                return refusal
            assert isinstance(call.schedule, Schedule)
            series.rotate(-1)
            self._in_flight[call] = call.schedule, given, values
            call.schedule.start(series)
        return None

    def _finish_oldest(self) -> Any:
        with self._turn():
            # A process whose signal handler is saving must find the others here, and not in the gathering.
            self._machine.world.together("takes a result of a stream", lambda: None)
            schedule, given, values = self._in_flight.pop(call := next(iter(self._in_flight)))
            return call.results(schedule.finish(), given, values, sharded=False)
