"""The most memory that this process can have: its machine's, or less in a container or under a scheduler."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

MEMBERSHIPS, CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which version 2 of control groups leaves empty.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


class Capacity(NamedTuple):
    size: int
    source: str


def memory_capacity() -> Capacity:
    limits = [Capacity(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "this machine's")]
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(Capacity(address_space, "the limit of `ulimit -v`"))
    return min(limits + [Capacity(size, "the limit of this container or job") for size in _group_limits()])


def _group_limits() -> Iterator[int]:
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controller, path = line.split(":", 2)
        group = PurePath(path.lstrip("/"))
        for folder in (group, *group.parents) if controller in _LIMIT_FILES else ():
            with suppress(OSError, ValueError):  # a container does not see the groups above it, and `max` is no limit
                yield int((CONTROL_GROUPS / controller / folder / _LIMIT_FILES[controller]).read_text())
