"""The GPUs of this process, and which rank runs on which."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import numpy as np

from placedc.compiled import Plan
from placedc.errors import InputError, PlanError
from placedc.runtime.cuda.driver import Driver
from placedc.runtime.cuda.gpu import Gpu
from placedc.runtime.cuda.kernels import Kernels
from placedc.runtime.cuda.nccl import Nccl
from placedc.runtime.world import World


class Devices:
    def __init__(self, world: World) -> None:
        self._world, self._driver = world, Driver()
        self._open: dict[int, Gpu] = {}
        self._is_healthy = True
        self.of_rank: dict[int, Gpu] = {}
        self.kernels: dict[Gpu, Kernels] = {}
        self.nccl: Nccl | None = None

    def assign(self, plan: Plan, wanted: object) -> None:
        """Gives each cuda rank in this process a GPU with the plan's code on it."""
        ranks = sorted(worker.rank for worker in plan.manifest.workers if worker.device == "cuda")
        held = [rank for rank in ranks if self._world.holds(rank)]
        self.of_rank = {rank: self.open(_ordinal(wanted, rank, self._driver.gpu_count)) for rank in held}
        assert plan.manifest.cuda is not None
        self.kernels = {gpu: Kernels(gpu, plan.manifest.cuda, plan.images) for gpu in self._open.values()}
        for gpu, peer in itertools.permutations(self.kernels, 2):
            gpu.connect(peer)
        if 0 < len(held) < len(ranks):
            self.nccl = Nccl(self.of_rank[held[0]], ranks, held[0])

    def connect(self) -> None:
        """All processes do this together, those without a GPU too."""
        invitation = self._world.announced(self.nccl.invitation().hex() if self.nccl else "")
        if self.nccl:
            self.nccl.join(bytes.fromhex(invitation))

    def open(self, ordinal: int) -> Gpu:
        if ordinal not in self._open:
            self._open[ordinal] = Gpu(self._driver, ordinal)
        return self._open[ordinal]

    @property
    def are_several(self) -> bool:
        return len(self._open) > 1

    def synchronize(self) -> None:
        """With NCCL, that depends on other processes, which may have failed."""
        self._is_healthy = False
        for gpu in self._open.values():
            if self.nccl:
                self._world.wait_until(gpu.is_idle)
            else:
                gpu.synchronize()
        self._is_healthy = True

    def abandon(self) -> None:
        """After a failure. What NCCL has under way may never end, so that is left for `close` to abort."""
        if self.nccl:
            self._is_healthy = (
                self._is_healthy and self.nccl.is_idle() and all(x.is_idle() for x in self._open.values())
            )
        else:
            self.synchronize()

    def close(self) -> None:
        with ExitStack() as stack:
            for gpu in self._open.values():
                stack.callback(gpu.close)
            if self.nccl:
                self.nccl.close(self._is_healthy)


def _ordinal(wanted: object, rank: int, count: int) -> int:
    """By default ranks take the GPUs in turn."""
    if wanted is None:
        return rank % count
    if isinstance(wanted, Sequence) and not isinstance(wanted, str):
        wanted = dict(enumerate(wanted))
    if not isinstance(wanted, Mapping):
        raise InputError(f"`devices` must map cuda ranks to GPUs, as in {{0: 0, 1: 0}}, not be {wanted!r}")
    if not isinstance(wanted.get(rank), int | np.integer):
        raise InputError(f"`devices` must give the number of a GPU for rank {rank}, not {wanted.get(rank)!r}")
    if not 0 <= wanted[rank] < count:
        raise PlanError(f"rank {rank} is to run on GPU {wanted[rank]}, and this machine has GPUs 0 to {count - 1}")
    return int(wanted[rank])
