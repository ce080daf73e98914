"""Notices that a job cannot go on, finds out which rank is the cause, and sees that the job ends.

The rank that one waits for is often waiting for another itself. So the first to run out of patience calls the roll.
Every rank that is inside the runtime answers, with whom it waits for, and whoever keeps silent is the cause.
"""

import atexit
import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from typing import NoReturn

import mpi4py.run
import msgspec
from mpi4py import MPI

from placedc.errors import RankError
from placedc.runtime.transports.mpi.crash_reporter import CrashReporter

# Until the communicator is duplicated, notices travel on the user's. This is the last tag that every MPI allows.
NOTICE_TAG = 32767
# Ranks that are inside the runtime look for notices ten times a second.
ROLL_CALL_SECONDS = 2.0
# The first process to abort ends all, so it leaves them this long to print their errors.
LINGER_SECONDS = 1.0


class Notice(msgspec.Struct):
    """The verdict, or else an answer to the roll call."""

    verdict: str | None = None
    waits_for: list[int] = []


class Watchdog:
    def __init__(self, comm: MPI.Intracomm, timeout: float) -> None:
        self.comm, self.timeout = comm, timeout
        self.verdict: str | None = None  # once there is one, the communicator is of no more use
        self._peers = [rank for rank in range(comm.size) if rank != comm.rank]
        self._in_flight: list[object] = []
        self._own_failure: tuple[float, str] | None = None
        self._crash_reporter, self._process = CrashReporter(comm.rank), os.getpid()
        atexit.register(self._linger)

    def dismiss(self) -> None:
        atexit.unregister(self._linger)
        self._crash_reporter.dismiss()
        self._in_flight.clear()

    def require_health(self) -> None:
        if self.verdict:
            raise RankError(self.verdict)

    def watch(self, waited: float, waits_for: Iterable[int]) -> None:
        """To be called often by a rank that waits or works. Raises RankError if the job cannot go on."""
        answers = self._read_notices()
        if self._own_failure and (answers or waited > min(self._own_failure[0], self.timeout)):
            self.fail(self._own_failure[1])
        if answers or waited > self.timeout:
            self._call_roll({**answers, self.comm.rank: list(waits_for)})

    @contextlib.contextmanager
    def hurried(self, seconds: float, verdict: str) -> Iterator[None]:
        """For a rank that knows itself to be the cause: a wait of this length ends with this verdict."""
        self._own_failure = seconds, verdict
        try:
            yield
        finally:
            self._own_failure = None

    def fail(self, verdict: str) -> NoReturn:
        self.condemn(verdict)
        raise RankError(verdict)

    def condemn(self, verdict: str) -> None:
        """Tells the others, and makes this process abort the job when it exits."""
        if not self.verdict:
            self._settle(verdict)
            self._announce(Notice(verdict))

    def keep(self, *in_flight: object) -> None:
        """Memory that an abandoned message may still be read from or written to."""
        self._in_flight += in_flight

    def _call_roll(self, answers: dict[int, list[int]]) -> NoReturn:
        self._announce(Notice(waits_for=answers[self.comm.rank]))
        deadline = time.monotonic() + ROLL_CALL_SECONDS
        while len(answers) < self.comm.size and time.monotonic() < deadline:
            time.sleep(0.01)
            answers |= self._read_notices()
        limit = f"the timeout of {self.timeout:g} s"
        awaited = {rank for ranks in answers.values() for rank in ranks}
        if silent := set(self._peers) - set(answers):
            # One that nobody waits for may simply have finished the call.
            self.fail(f"{ranks_text(silent & awaited or silent)} stalled or died: no answer within {limit}")
        busy = {rank for rank, ranks in answers.items() if not ranks}
        self.fail(f"{ranks_text(busy or awaited)} kept the others waiting for longer than {limit}")

    def _read_notices(self) -> dict[int, list[int]]:
        answers, status = {}, MPI.Status()
        # One probe need not bring in what has arrived.
        for _ in range(4):
            while message := self.comm.Improbe(MPI.ANY_SOURCE, NOTICE_TAG, status):
                message.Recv(text := bytearray(status.count))
                notice = msgspec.json.decode(text, type=Notice)
                if notice.verdict:
                    self._settle(notice.verdict)
                    raise RankError(notice.verdict)
                answers[status.source] = notice.waits_for
        return answers

    def _announce(self, notice: Notice) -> None:
        text = msgspec.json.encode(notice)
        for peer in self._peers:
            with contextlib.suppress(MPI.Exception):  # the peer is dead
                self.keep(request := self.comm.Isend(text, peer, NOTICE_TAG))
                request.Test()

    def _settle(self, verdict: str) -> None:
        self.verdict = verdict
        # MPI_Finalize would wait for the failed rank for ever.
        mpi4py.run.set_abort_status(1)

    def _linger(self) -> None:
        if os.getpid() != self._process:  # a forked child is no rank
            return
        self._crash_reporter.dismiss()
        deadline = time.monotonic() + LINGER_SECONDS
        while self.verdict and time.monotonic() < deadline and not MPI.Is_finalized():
            self.comm.Iprobe()  # helps our notices on their way
            time.sleep(0.01)


def ranks_text(ranks: Iterable[int]) -> str:
    numbers = sorted(set(ranks))
    return f"{'ranks' if len(numbers) > 1 else 'rank'} {', '.join(map(str, numbers))}"
