"""Which ranks a process runs, and how it meets the others. Here it runs them all; see `transports.mpi` for the rest."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from placedc.errors import InputError
from placedc.plan.manifest import Manifest
from placedc.runtime.buffers import Binding
from placedc.runtime.schedule import Transport
from placedc.runtime.transports.threads import ThreadTransport

if TYPE_CHECKING:
    from placedc.runtime.transports.mpi.world import MpiWorld


class World:
    job: "MpiWorld | None" = None  # for what only a job of several processes needs

    def holds(self, rank: int) -> bool:
        return True

    def held_shards(self, manifest: Manifest) -> list[int]:
        return list(range(len(manifest.shards)))

    def place_on_host(self, rank: int) -> int:
        """How many lower ranks run on the same host."""
        return rank

    def transport(self, bindings: Sequence[Binding]) -> Transport:
        return ThreadTransport(bindings)

    def operation(self) -> AbstractContextManager[None]:
        """Encloses work that all processes do in step. If one drops out of it, the others are told."""
        return nullcontext()

    def together[T](self, purpose: str, work: Callable[[], T], describe: Callable[[T], str] | None = None) -> T:
        """Does work that involves no other process. If it fails in any, or their purposes differ, it fails in all.

        `describe` adds to the purpose what only the result tells.
        """
        return work()

    def first(self, value: int) -> int:
        """The first process's value."""
        return value

    def share_failure(self, failure: str | None) -> None:
        """Raises InputError everywhere, if a check has failed in any process."""
        if failure:
            raise InputError(failure)

    def leave(self, error: BaseException | None) -> None:
        """The last thing that a runner does, perhaps because of `error`."""
