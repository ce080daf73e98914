"""Which ranks a process runs, and how it meets the others. Here it runs them all; see `mpi.world` for the rest."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import numpy as np

from placedc import arrays
from placedc.compiled import Plan
from placedc.errors import InputError
from placedc.layout.global_tensor import GlobalTensor
from placedc.plan.file import PathLike
from placedc.plan.manifest import Manifest, PlacedTensor
from placedc.plan.program import Program
from placedc.plan.weights import Stored
from placedc.runtime.capacity import available_cores
from placedc.runtime.ports import Port, Reserve
from placedc.runtime.schedule import Binding, Processors, Schedule
from placedc.runtime.thread_schedule import ThreadSchedule

T = TypeVar("T")


class World:
    has_peers = False

    def holds(self, rank: int) -> bool:
        return True

    def held_shards(self, manifest: Manifest) -> list[int]:
        """The numbers of the stored shards that this process needs."""
        return list(range(len(manifest.shards)))

    def open(self, plan: Plan | PathLike) -> Plan:
        """The plan, with the held shards at least."""
        return plan if isinstance(plan, Plan) else Plan.open(plan)

    def default_threads(self) -> int:
        return available_cores()

    def port(self, tensor: PlacedTensor, is_written: bool, reserve: Reserve = arrays.reserve) -> Port:
        return Port(tensor, is_written, tensor.layout.placement.ranks, reserve)

    def link(self, programs: Sequence[Program], bindings: Mapping[int, Binding], processors: Processors) -> Schedule:
        """`programs` are those of all workers, and `bindings` those of the held ones."""
        return ThreadSchedule(bindings, processors)

    def operation(self) -> AbstractContextManager[None]:
        """Encloses work that all processes do in step. If one drops out of it, the others are told."""
        return nullcontext()

    def together(self, purpose: str, work: Callable[[], T], describe: Callable[[T], str] | None = None) -> T:
        """Does work that involves no other process. If it fails in any, or their purposes differ, it fails in all.

        `describe` adds to the purpose what only the result tells.
        """
        return work()

    def first(self, value: int) -> int:
        """The first process's value."""
        return value

    def announced(self, text: str) -> str:
        """The text of the one process that has any."""
        return text

    def swap(self, sent: Sequence[tuple[int, np.ndarray]], received: Sequence[tuple[int, np.ndarray]]) -> None:
        """Sends bytes to the ranks of other processes, and receives theirs. Between two ranks they arrive in order."""

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        """For work that other processes have a part in."""
        while not is_done():
            pass

    def share_verdict(self, failure: str | None) -> None:
        """Raises InputError everywhere, if a check has failed in any process."""
        if failure:
            raise InputError(failure)

    def whole_weight(self, key: str, manifest: Manifest, stored: Stored) -> Stored:
        """`stored`, with every shard of this weight."""
        return stored

    def complete(self, tensor: GlobalTensor) -> GlobalTensor:
        """The tensor, with shards enough for its whole value."""
        return tensor

    def leave(self, error: BaseException | None) -> None:
        """The last thing that a runner does, perhaps because of `error`."""
