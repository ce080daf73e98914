"""Which cores each cpu rank runs on: those that the user gives, or else those of a NUMA node."""

import itertools
import numbers
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from placedc.errors import InputError
from placedc.layout.layout import share

NODES, PROCESS = Path("/sys/devices/system/node"), Path("/proc/self")
UNBOUND = "any"
MAX_CORES = 8192  # as in lib/Runtime/affinity.h, and the most that Linux takes

CoreList = int | str | Iterable[int]
Cpus = Mapping[int, CoreList] | Sequence[CoreList] | str  # as a user gives them


class Affinity(NamedTuple):
    cores: frozenset[int]
    share: int  # how many of them it can count on, since other ranks may have them too
    node: int | None  # to keep its memory on


class Threads(NamedTuple):
    """Of all cpu ranks in a process. Either each has an affinity, or none has."""

    total: int
    affinities: Mapping[int, Affinity]

    def by_rank(self, ranks: Sequence[int]) -> list[int]:
        """In proportion to their cores."""
        if not self.affinities:
            return [len(share(self.total, len(ranks), position)) for position in range(len(ranks))]
        edges = list(itertools.accumulate((self.affinities[rank].share for rank in ranks), initial=0))
        return [stop - start for start, stop in itertools.pairwise(self.total * x // edges[-1] for x in edges)]


def dealt_affinities(ranks: Sequence[int]) -> dict[int, Affinity]:
    """For ranks that all have this process's cores. Those are listed node by node, and cut evenly."""
    nodes = _nodes()
    if len(nodes) < 2 or len(ranks) < 2:
        return {}
    homes = [node for node, cores in nodes.items() for _ in cores]
    affinities = {}
    for position, rank in enumerate(ranks):
        start, stop = (edge * len(homes) // len(ranks) for edge in (position, position + 1))
        cut = Counter(homes[start : max(stop, start + 1)])
        # A few more cores are not worth memory on two nodes. Within its nodes, the scheduler picks a rank's cores.
        kept = [node for node, count in cut.items() if 4 * count > min(cut.total(), len(nodes[node]))]
        cores = frozenset(core for node in kept for core in nodes[node])
        affinities[rank] = Affinity(cores, sum(cut[node] for node in kept), _memory_node(cores, nodes))
    return affinities


def given_affinities(
    cpus: Cpus, ranks: Sequence[int], on_host: Sequence[int], own: Sequence[int]
) -> dict[int, Affinity]:
    """Of the plan's cpu `ranks`, some are `on_host`, and some of those are this process's `own`."""
    lists = cpus.split("/") if isinstance(cpus, str) else cpus
    if isinstance(lists, Iterable) and not isinstance(lists, Mapping | Set) and len(lists := list(lists)) == len(ranks):
        lists = dict(zip(ranks, lists, strict=True))
    if not isinstance(lists, Mapping) or set(lists) != set(ranks):
        raise InputError(
            f"`cpus` must have the cores of each of the cpu ranks {list(ranks)}, as in [range(8), range(8, 16)] or "
            f"'0-7/8-15' for two, or be {UNBOUND!r}, not {cpus!r}"
        )
    cores = {rank: _cores(lists[rank], rank) for rank in on_host}
    allowed, nodes = os.sched_getaffinity(0), _nodes()
    for rank in own:
        if outside := cores[rank] - allowed:
            raise InputError(
                f"`cpus` gives rank {rank} the core {min(outside)}, which the machine lacks, or which taskset, a "
                f"container or MPI's launcher keeps from this process. It may use {_list_text(allowed)}"
            )
    users = Counter(core for theirs in cores.values() for core in theirs)
    return {
        rank: Affinity(cores[rank], fair_share(cores[rank], users), _memory_node(cores[rank], nodes)) for rank in own
    }


def fair_share(cores: Iterable[int], users: Mapping[int, int]) -> int:
    """How many whole cores these come to, given how many ranks use each."""
    return max(1, int(sum(1 / users[core] for core in cores) + 1e-6))


@contextmanager
def bound_to(cores: Iterable[int]) -> Iterator[None]:
    """This thread, and those that it starts. Linux puts a page on the node of the thread that first writes to it."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _nodes() -> dict[int, frozenset[int]]:
    """The cores that this process may use, by node. Nothing if the machine has one node, or does not say."""
    try:
        folders = {int(name[4:]): NODES / name for name in os.listdir(NODES) if name[4:].isdecimal()}
        listed = {node: (folders[node] / "cpulist").read_text() for node in sorted(folders) if len(folders) > 1}
    except OSError:
        return {}
    allowed = os.sched_getaffinity(0)
    return {node: cores for node, text in listed.items() if (cores := _parse_list(text) & allowed)}


def _memory_node(cores: frozenset[int], nodes: Mapping[int, frozenset[int]]) -> int | None:
    """That of all these cores, if the process may use its memory and `numactl` has not set another policy."""
    node = next((node for node, its_cores in nodes.items() if cores <= its_cores), None)
    if node is None:
        return None
    with suppress(OSError), (PROCESS / "numa_maps").open() as mappings:
        if mappings.readline().split()[1:2] not in (["default"], ["local"]):
            return None
    with suppress(OSError):
        if usable := re.search(r"Mems_allowed_list:(.*)", (PROCESS / "status").read_text()):
            return node if node in _parse_list(usable[1]) else None
    return node


def _cores(given: CoreList, rank: int) -> frozenset[int]:
    with suppress(TypeError, ValueError):
        listed = _parse_list(given) if isinstance(given, str) else given if isinstance(given, Iterable) else [given]
        cores = list(itertools.islice(listed, MAX_CORES))
        if cores and all(isinstance(core, numbers.Integral) and not isinstance(core, bool) for core in cores):
            return frozenset(map(int, cores))
    raise InputError(f"`cpus` must give rank {rank} one or more cores, as in [0, 1] or '0-3,8', not {given!r}")


def _parse_list(text: str) -> frozenset[int]:
    """As Linux writes cores and nodes: 0-3,8."""
    numbers_found = set[int]()
    for item in filter(str.strip, text.split(",")):
        first, last = map(int, item.split("-") if "-" in item else (item, item))
        if not first <= last < MAX_CORES:
            raise ValueError(item)
        numbers_found.update(range(first, last + 1))
    return frozenset(numbers_found)


def _list_text(cores: Set[int]) -> str:
    ends = zip(*(sorted(x for x in cores if x + step not in cores) for step in (-1, 1)), strict=True)
    return ",".join(f"{first}-{last}" if first < last else str(first) for first, last in ends)
