"""A process that runs one rank of a plan, and the checks that keep it in step with the others."""

import atexit
import functools
import os
import sys
import threading
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

import numpy as np
from mpi4py import MPI

from placedc.compiled import Plan
from placedc.errors import InputError, PlacedError, PlanError, RankError
from placedc.layout.redistribute import Bytes
from placedc.layout.shards import shard_index
from placedc.plan.checkpoint_file import saved_weights, writers
from placedc.plan.file import PlanFile
from placedc.plan.manifest import Manifest, PlacedTensor
from placedc.plan.weights import shards_covering
from placedc.runtime.affinity import fair_share
from placedc.runtime.buffers import Binding
from placedc.runtime.capacity import available_cores
from placedc.runtime.executor import Executor
from placedc.runtime.transports.mpi import Communicator, open_worlds
from placedc.runtime.transports.mpi.group import SPREAD_TAG, Group
from placedc.runtime.transports.mpi.thread_level import require_threads_allowed, using_mpi
from placedc.runtime.transports.mpi.transport import Functions, MpiTransport
from placedc.runtime.transports.mpi.watchdog import ranks_text
from placedc.runtime.world import World
from placedc.signals import Postponed

CLOSE, SAVE = "closes the runner", "saves"  # how these purposes start
# How long a process waits for what has happened to another to happen to it too: an exception, or a signal.
GRACE_SECONDS = 5.0
SHARED_ERRORS: dict[str, type[PlacedError]] = {kind.__name__: kind for kind in (InputError, PlanError)}


class Report(NamedTuple):
    """What one process is doing, and what went wrong."""

    purpose: str
    error: str = ""  # the name of its class
    message: str = ""
    can_wait: bool = False  # for a signal, whose handler may save


class MpiWorld(World):
    def __init__(self, comm: MPI.Intracomm, timeout: float, has_runner: bool = True) -> None:
        with using_mpi():
            self.group = Group(comm, timeout)
        self.job, self.rank, self._watchdog, self._process = self, comm.rank, self.group.watchdog, os.getpid()
        self._functions, self._replicas = Functions.of(self.group.comm), functools.cache(_replicas)
        self._shared: BaseException | None = None  # the latest error that all processes raised
        self.communicator: Communicator = Communicator(comm, timeout)
        self.size, self.has_runner = comm.size, has_runner
        self._lock = threading.RLock()  # GlobalTensors come here without the runner's
        open_worlds.append(self)
        atexit.register(self._leave_at_exit)

    def holds(self, rank: int) -> bool:
        return rank == self.rank

    def admit(self, plan: Plan | PlanFile) -> int:
        """Checks that the plan is the job's. Gives this process's share of the cores that those on its host may use."""
        fingerprint = plan.fingerprint() if isinstance(plan, Plan) else plan.fingerprint
        self._agree(f"opens the plan {fingerprint}", PlanError)
        self._workers = plan.manifest.workers
        if (needed := max(worker.rank for worker in self._workers) + 1) != self.group.size:
            problem = f"the plan is for {needed} processes, one for each rank"
            self._raise_in_all(PlanError(f"{problem}, and the communicator has {self.group.size}"))
        host, cores = MPI.Get_processor_name(), sorted(os.sched_getaffinity(0))
        everyone = self.group.gather((host, cores), tuple[str, list[int]])
        self._hosts, here = [name for name, _ in everyone], [theirs for name, theirs in everyone if name == host]
        users = Counter(core for theirs in here for core in theirs)
        self.neighbours = [rank for rank, name in enumerate(self._hosts) if name == host]
        self.core_sharers = [rank for rank in self.neighbours if everyone[rank][1] == cores]  # no launcher parts them
        return min(fair_share(cores, users), available_cores(len(here)))

    def place_on_host(self, rank: int) -> int:
        return self._hosts[:rank].count(self._hosts[rank])

    def adopt(self, executor: Executor, threads: int) -> None:
        require_threads_allowed(threads)
        self.group.executor, executor.watch = executor, self._watch

    def held_shards(self, manifest: Manifest) -> list[int]:
        """What this rank's kernels read, its states' first values, and its share of a state_dict or a checkpoint."""
        held = {number for number, shard in enumerate(manifest.shards) if self.holds(shard.rank % self.group.size)}
        for program in manifest.programs:
            for position, worker in enumerate(program.workers):
                if self.holds(manifest.workers[worker].rank):
                    held.update(numbers[position] for numbers in program.parameters)
        for tensor in (*manifest.states.values(), *saved_weights(manifest).values()):
            ranks = tensor.layout.placement.ranks if tensor.name in manifest.states else writers(tensor)
            if self.rank in ranks and tensor.name not in manifest.encodings:
                held.update(shards_covering(manifest, tensor, self.rank))
        return sorted(held)

    def transport(self, bindings: Sequence[Binding]) -> MpiTransport:
        return MpiTransport(bindings, self._functions, self._workers)

    def _watch(self) -> None:
        state = self._functions
        if state.error:
            self._watchdog.fail(f"rank {state.peer} cannot be reached: MPI gave the error code {state.error}")
        if state.waiting_since:
            self._watchdog.watch((time.monotonic_ns() - state.waiting_since) / 1e9, [state.peer])
        else:
            self._watchdog.watch(0, [])

    @contextmanager
    def operation(self) -> Iterator[None]:
        self._watchdog.require_health()
        with self._lock, using_mpi():
            try:
                yield
            except BaseException as error:
                if error is not self._shared:
                    self._watchdog.keep(error)  # its frames have the memory of the messages that are abandoned
                    self._watchdog.condemn(f"rank {self.rank} {_raised(error)}")
                raise

    def together[T](self, purpose: str, work: Callable[[], T], describe: Callable[[T], str] | None = None) -> T:
        try:
            result = work()
        except (InputError, PlanError) as error:
            self.group.is_unanimous(f"rank {self.rank} failed")  # the others find that it is not
            self._resolve(self.group.gather(Report(purpose, type(error).__name__, str(error)), Report), InputError)
        self._agree(f"{purpose} {describe(result)}" if describe else purpose, InputError)
        return result

    def first(self, value: int) -> int:
        return self.group.gather(value, int)[0]

    def share_failure(self, failure: str | None) -> None:
        """Of several failures the lowest rank's is reported, as in one process."""
        if not self.group.is_unanimous(failure or ""):
            failure = next(filter(None, self.group.gather(failure or "", str)))
        if failure:
            self._raise_in_all(InputError(failure))

    def fill_in(self, whole: np.ndarray, tensor: PlacedTensor) -> None:
        """Adds the other processes' shards to an array that has ours. One that is dense there arrives in place."""
        parts = [
            (ranks, region, np.require(whole[region], requirements="C")) for ranks, region in self._replicas(tensor)
        ]
        self.group.spread((ranks, part) for ranks, _, part in parts)
        for ranks, region, part in parts:
            if self.rank not in ranks and not np.may_share_memory(part, whole):
                whole[region] = part

    def swap(self, sent: Sequence[Bytes], received: Sequence[Bytes]) -> None:
        self.group.swap(sent, received, SPREAD_TAG)

    def whole_weight(self, key: str, manifest: Manifest, held: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        """By number, every stored shard of this weight."""
        owners = {number: manifest.shards[number].rank % self.group.size for number in manifest.shards_of[key]}
        shards = {
            number: held[number] if self.holds(owner) else np.empty(manifest.shards[number].stored_bytes, np.uint8)
            for number, owner in owners.items()
        }
        self.group.spread(([owner], shards[number]) for number, owner in owners.items())
        return shards

    def leave(self, error: BaseException | None) -> None:
        self._watchdog.keep(self.group.executor and self.group.executor.series)  # a stream's messages may never end
        if self._watchdog.verdict or MPI.Is_finalized():
            return
        with self.operation():
            atexit.unregister(self._leave_at_exit)
            if error is None or error is self._shared or (isinstance(error, SystemExit) and not error.code):
                self._close(_raised(error) if error else "closed the runner")
                return
            # This process's own error says more than that the others are still at work.
            with suppress(RankError), self._watchdog.hurried(GRACE_SECONDS, f"rank {self.rank} {_raised(error)}"):
                self._close(_raised(error))

    def _leave_at_exit(self) -> None:
        error = getattr(sys, "last_value", None)
        # Without a runner there is nothing to close, and the others may work on by themselves for as long as they like.
        if os.getpid() == self._process and (self.has_runner or error):
            self.leave(error)

    def _close(self, reason: str) -> None:
        if self.group.executor and self.group.executor.series:  # the others count on our part of a stream's calls
            self.group.executor.settle()
        if not self.group.is_unanimous(CLOSE):
            self._resolve(self.group.gather(Report(CLOSE, message=reason), Report), InputError)
        self._watchdog.dismiss()
        open_worlds.remove(self)
        self.group.comm.Free()

    def _agree(self, purpose: str, mismatch: type[PlacedError]) -> None:
        """A signal finds processes at different points. If some then save, the others wait to run their handlers."""
        has_waited = False
        while not self.group.is_unanimous(purpose):
            postponed = None if has_waited or purpose.startswith(SAVE) else Postponed.current()
            reports = self.group.gather(Report(purpose, can_wait=bool(postponed)), Report)
            others = [report for report in reports if not report.can_wait]
            if not 0 < len(others) < len(reports) or any(x.error or not x.purpose.startswith(SAVE) for x in others):
                self._resolve(reports, mismatch)
            if postponed:
                self._run_handlers(postponed)
                has_waited = True

    def _run_handlers(self, postponed: Postponed) -> None:
        try:
            postponed.deliver(patience=GRACE_SECONDS)
            if self.group.comm == MPI.COMM_NULL:
                raise PlanError("this runner is closed")
        except BaseException as error:
            self._shared = error  # the others' handlers will have done the same
            raise

    def _resolve(self, reports: list[Report], mismatch: type[PlacedError]) -> NoReturn:
        """The processes disagree, and all raise the same error."""
        for rank, report in enumerate(reports):
            if report.purpose == CLOSE:
                self._watchdog.fail(f"rank {rank} {report.message}, while other ranks went on")
        for report in reports:
            if report.error:
                ranks = [rank for rank, other in enumerate(reports) if other == report]
                where = f"on {ranks_text(ranks)}: " if len(ranks) < len(reports) else ""
                self._raise_in_all(SHARED_ERRORS[report.error](where + report.message))
        purposes = defaultdict(list)
        for rank, report in enumerate(reports):
            purposes[report.purpose].append(rank)
        doing = "; ".join(f"{ranks_text(ranks)}: {purpose}" for purpose, ranks in purposes.items())
        self._raise_in_all(mismatch(f"every process must do the same, but they differ ({doing})"))

    def _raise_in_all(self, error: PlacedError) -> NoReturn:
        self._shared = error
        raise error from None


def _replicas(tensor: PlacedTensor) -> list[tuple[list[int], tuple[Any, ...]]]:
    """The ranks that hold each distinct shard, and where it lies in the whole."""
    layout, shape = tensor.layout, tensor.shape
    return [(ranks, shard_index(layout, shape, ranks[0])) for ranks in layout.replicas(shape)]


def _raised(error: BaseException) -> str:
    return f"raised {traceback.format_exception_only(error)[0].strip()}"
