"""Streams, events and graphs.

Work on a stream is done as late as the rules allow, so a wait that the runtime leaves out gives a wrong result.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field

MISUSE = 999


class Failure(Exception):
    def __init__(self, message, status=MISUSE):
        super().__init__(message)
        self.status = status


def require(condition, message):
    if not condition:
        raise Failure(message)


@dataclass(eq=False)
class Stream:
    gpu: int
    pending: deque = field(default_factory=deque)
    done: int = 0
    capture: "Capture | None" = None

    def add(self, work, is_urgent=False):
        """Urgent work is done at once, with all that it waits for."""
        if self.capture:
            self.capture.note(self, lambda stream, marks: stream.add(work, is_urgent), is_work=True)
            return
        self.pending.append(work)
        if is_urgent:
            self.mark()()

    def mark(self):
        """A function that does all that has been issued so far."""
        require(not self.capture, "the stream is being captured")
        count = self.done + len(self.pending)

        def catch_up():
            while self.done < count:
                self.done += 1
                self.pending.popleft()()

        return catch_up

    def record(self):
        """What an event holds."""
        return self.capture.record(self) if self.capture else self.mark()

    def wait(self, recorded):
        if isinstance(recorded, CapturedMark):
            recorded.capture.wait(self, recorded)
        else:
            require(not self.capture, "a graph waits for work outside it")
            self.add(recorded)


@dataclass(eq=False)
class CapturedMark:
    capture: "Capture"
    follows: frozenset


class Capture:
    """A stream that waits for one in a capture joins it, and the first stream must in the end wait for all of them."""

    def __init__(self, origin):
        require(not origin.capture, "the stream is being captured")
        self._origin, self._operations, origin.capture = origin, [], self
        self._follows = {origin: frozenset()}  # by stream, the work that its next would wait for

    def note(self, stream, operation, is_work=False):
        self._operations.append((stream, operation))
        self._follows[stream] |= {len(self._operations)} if is_work else set()

    def record(self, stream):
        mark = CapturedMark(self, self._follows[stream])
        self.note(stream, lambda stream, marks: marks.update({mark: stream.mark()}))
        return mark

    def wait(self, stream, mark):
        require(self._origin.capture is self and stream.capture in (self, None), "the event is from another capture")
        stream.capture, self._follows[stream] = self, self._follows.get(stream, frozenset()) | mark.follows
        self.note(stream, lambda stream, marks: stream.add(marks[mark]))

    def end(self, origin):
        require(origin is self._origin, "the capture began on another stream")
        for stream in self._follows:
            stream.capture = None
        require(all(x <= self._follows[origin] for x in self._follows.values()), "a stream has not joined the first")

    def launch(self, on):
        """Its branches wait for nothing but `on`, whatever else their GPUs have been given."""
        streams, marks = defaultdict(lambda: Stream(on.gpu), {self._origin: on}), {}
        for stream, operation in self._operations:
            operation(streams[stream], marks)
