"""The memory and the cores that this process can have: its machine's, or less in a container or under a scheduler."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

from placedc.errors import PlanError
from placedc.formatting import size_text

MEMBERSHIPS, CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class Capacity(NamedTuple):
    size: int
    source: str


def memory_capacity() -> Capacity:
    limits = [Capacity(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "this machine's")]
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(Capacity(address_space, "the limit of `ulimit -v`"))
    settings = [*_settings("", "memory.max"), *_settings("memory", "memory.limit_in_bytes")]
    return min(limits + [Capacity(size, "the limit of this container or job") for (size,) in settings])


def require_memory(size: int) -> None:
    if size > (limit := memory_capacity()).size:
        raise PlanError(f"the plan needs {size_text(size)} of memory, and {limit.source} is {size_text(limit.size)}")


def available_cores(sharers: int = 1) -> int:
    """Those that it may run on, and has the CPU quota to keep busy. `sharers` processes draw on that quota."""
    quotas = [*_settings("", "cpu.max"), *_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    whole_cores = [quota // period // sharers for quota, period in quotas if quota > 0]
    return max(1, min([len(os.sched_getaffinity(0)), *whole_cores]))


def default_threads(cores: int) -> int:
    """One for each core, or fewer if OMP_NUM_THREADS says so."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(outermost) or cores) if outermost.isdecimal() else cores


def _settings(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for our control group and each one above it. Version 2 has no controller's name."""
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        group = PurePath(path.lstrip("/"))
        for mount in {controller, controllers} if controller in controllers.split(",") else ():
            for folder in (CONTROL_GROUPS / mount / name for name in (group, *group.parents)):
                with suppress(OSError, ValueError):  # a container sees no group above it, and `max` is no limit
                    yield [int(word) for file in files for word in (folder / file).read_text().split()]
