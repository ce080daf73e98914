"""A process that runs one rank of a plan, and the checks that keep it in step with the others."""

import atexit
import os
import sys
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, NoReturn, TypeVar

import numpy as np
from mpi4py import MPI

from placedc import arrays
from placedc.compiled import Plan
from placedc.errors import InputError, PlacedError, PlanError, RankError
from placedc.layout.global_tensor import GlobalTensor
from placedc.plan.file import PathLike, PlanFile
from placedc.plan.manifest import Manifest, PlacedTensor
from placedc.plan.program import Check, Program
from placedc.plan.weights import Stored
from placedc.runtime.mpi.group import Group
from placedc.runtime.mpi.ports import MpiPort, gather_shards
from placedc.runtime.mpi.schedule import MpiSchedule
from placedc.runtime.mpi.watchdog import ranks_text
from placedc.runtime.ports import Port, Reserve
from placedc.runtime.schedule import Binding, Processors, Schedule
from placedc.runtime.world import World

T = TypeVar("T")

CLOSE = "closes the runner"
# A process that has raised waits this long for the others to close too, as they will if they have raised as well.
GRACE_SECONDS = 5.0
SHARED_ERRORS: Mapping[str, type[PlacedError]] = {kind.__name__: kind for kind in (InputError, PlanError)}


class Report(NamedTuple):
    """What one process is doing, and what went wrong."""

    purpose: str
    error: str = ""  # the name of its class
    message: str = ""


class MpiWorld(World):
    has_peers = True

    def __init__(self, comm: object, timeout: float) -> None:
        if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
            raise InputError(f"`comm` must be an mpi4py communicator such as MPI.COMM_WORLD, not {comm!r}")
        self._group = Group(comm, timeout)
        self._watchdog, self._process = self._group.watchdog, os.getpid()
        self._ranks: list[int] = []  # of each worker
        self._shared: PlacedError | None = None  # the latest error that all processes raised
        atexit.register(self._leave_at_exit)

    def holds(self, rank: int) -> bool:
        return rank == self._group.rank

    def held_shards(self, manifest: Manifest) -> list[int]:
        """What this rank's kernels read, its states' first values, and its share of what only `state_dict` needs."""
        held = {
            numbers[position]
            for entry in manifest.entries
            for program in entry.programs
            for position, worker in enumerate(program.workers)
            if self.holds(manifest.workers[worker].rank)
            for part in filter(None, (program, program.init))
            for numbers in part.parameters
        }
        states = {key for key, state in manifest.states.items() if self._group.rank in state.layout.placement.ranks}
        return [
            number
            for number, shard in enumerate(manifest.shards)
            if number in held or shard.tensor.name in states or self.holds(shard.rank % self._group.size)
        ]

    def open(self, plan: Plan | PathLike) -> Plan:
        def read() -> tuple[Plan, str]:
            if isinstance(plan, Plan):
                return plan, plan.fingerprint()
            file = PlanFile(plan)
            return Plan.read(file, self.held_shards(file.manifest)), file.fingerprint

        opened, _ = self._together("opens", read, lambda found: f"the plan {found[1]}", PlanError)
        self._ranks = [worker.rank for worker in opened.manifest.workers]
        if (needed := max(self._ranks) + 1) != self._group.size:
            problem = (
                f"the plan is for {needed} processes, one for each rank, and the communicator has {self._group.size}"
            )
            self._raise_in_all(PlanError(problem))
        return opened

    def default_threads(self) -> int:
        """Processes on one host that may use the same core each count their share of it."""
        host, cores = MPI.Get_processor_name(), sorted(os.sched_getaffinity(0))
        everyone = self._group.gather((host, cores), tuple[str, list[int]])
        users = Counter(core for name, theirs in everyone if name == host for core in theirs)
        return max(1, int(sum(1 / users[core] for core in cores) + 1e-6))

    def port(self, tensor: PlacedTensor, is_written: bool, reserve: Reserve = arrays.reserve) -> Port:
        return MpiPort(tensor, is_written, self._group, reserve)

    def link(self, programs: Sequence[Program], bindings: Mapping[int, Binding], processors: Processors) -> Schedule:
        has_checks = any(isinstance(step, Check) for program in programs for step in program.steps)
        return MpiSchedule(bindings, processors, self._group, self._ranks, self.share_verdict if has_checks else None)

    @contextmanager
    def operation(self) -> Iterator[None]:
        self._watchdog.require_health()
        try:
            yield
        except BaseException as error:
            if error is not self._shared:
                self._watchdog.condemn(f"rank {self._group.rank} {_raised(error)}")
            raise

    def together(self, purpose: str, work: Callable[[], T], describe: Callable[[T], str] | None = None) -> T:
        return self._together(purpose, work, describe, InputError)

    def first(self, value: int) -> int:
        return self._group.gather(value, int)[0]

    def announced(self, text: str) -> str:
        return max(self._group.gather(text, str))

    def swap(self, sent: Sequence[tuple[int, np.ndarray]], received: Sequence[tuple[int, np.ndarray]]) -> None:
        self._group.swap(sent, received)

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        self._group.wait_until(is_done)

    def whole_weight(self, key: str, manifest: Manifest, stored: Stored) -> Stored:
        whole, parts = list(stored), []
        for number, shard in enumerate(manifest.shards):
            if shard.tensor.name == key:
                owner, memory = shard.rank % self._group.size, stored[number]
                if memory is None or not self.holds(owner):
                    memory = whole[number] = np.empty(shard.stored_bytes, np.uint8)
                parts.append(([owner], memory))
        self._group.spread(parts)
        return whole

    def complete(self, tensor: GlobalTensor) -> GlobalTensor:
        def own_shard() -> np.ndarray | None:
            if outside := [rank for rank in tensor.placement.ranks if rank >= self._group.size]:
                raise InputError(f"a GlobalTensor is on {tensor.placement}, but the job has no {ranks_text(outside)}")
            return tensor.to_local(self._group.rank) if self._group.rank in tensor.placement.ranks else None

        own = self.together(f"gathers a {tensor.dtype}{list(tensor.shape)} from {tensor.layout}", own_shard)
        described = PlacedTensor.of("", tensor.shape, tensor.dtype, tensor.layout)
        shards = gather_shards(self._group, described, tensor.layout.replicas(tensor.shape), own)
        return GlobalTensor(shards, tensor.layout, tensor.shape, tensor.dtype)

    def leave(self, error: BaseException | None) -> None:
        atexit.unregister(self._leave_at_exit)
        if self._watchdog.verdict or MPI.Is_finalized():
            return
        if error is None or error is self._shared or (isinstance(error, SystemExit) and not error.code):
            with self.operation():
                self._close(_raised(error) if error else "closed the runner")
        else:
            # This process's own error says more than that the others are still at work.
            with (
                suppress(RankError),
                self._watchdog.hurried(GRACE_SECONDS, f"rank {self._group.rank} {_raised(error)}"),
            ):
                self._close(_raised(error))

    def _leave_at_exit(self) -> None:
        if os.getpid() == self._process:
            self.leave(getattr(sys, "last_value", None))

    def _close(self, reason: str) -> None:
        self._group.settle()
        if not self._group.is_unanimous(CLOSE):
            self._resolve(Report(CLOSE, message=reason), InputError)
        self._group.free()

    def _together(
        self, purpose: str, work: Callable[[], T], describe: Callable[[T], str] | None, mismatch: type[PlacedError]
    ) -> T:
        try:
            result = work()
        except (InputError, PlanError) as error:
            self._group.is_unanimous(f"rank {self._group.rank} failed")  # the others find that it is not
            self._resolve(Report(purpose, type(error).__name__, str(error)), mismatch)
        purpose = f"{purpose} {describe(result)}" if describe else purpose
        if not self._group.is_unanimous(purpose):
            self._resolve(Report(purpose), mismatch)
        return result

    def _resolve(self, mine: Report, mismatch: type[PlacedError]) -> NoReturn:
        """The processes disagree. They learn how, and all raise the same error."""
        reports = self._group.gather(mine, Report)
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

    def share_verdict(self, failure: str | None) -> None:
        """Of several failures the lowest rank's is reported, as in one process."""
        if not self._group.is_unanimous(failure or ""):
            failure = next(filter(None, self._group.gather(failure or "", str)))
        if failure:
            self._raise_in_all(InputError(failure))

    def _raise_in_all(self, error: PlacedError) -> NoReturn:
        self._shared = error
        raise error from None


def _raised(error: BaseException) -> str:
    return f"raised {traceback.format_exception_only(error)[0].strip()}"
