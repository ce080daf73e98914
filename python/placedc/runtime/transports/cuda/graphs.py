"""The actions of a call, and how those that only give the GPUs work become CUDA graphs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import cast

from placedc.runtime.transports.cuda.gpu import Gpu
from placedc.runtime.transports.cuda.library import CudaError

Action = Callable[[], str | None]  # one that runs cpu workers gives the message of a check that failed
MAX_REFUSALS = 3  # of a capture, which another thread can spoil by waiting for the whole GPU


class GpuWork:
    """An action that only adds to the streams of `gpus`, so that a graph can hold it."""

    gpus: Sequence[Gpu]

    def __call__(self) -> None:
        raise NotImplementedError


class Segment(GpuWork):
    """Steps that stay on one GPU."""

    def __init__(self, gpu: Gpu, steps: Sequence[Callable[[], None]]) -> None:
        self.gpus, self._steps = [gpu], steps

    def __call__(self) -> None:
        with self.gpus[0]:
            for step in self._steps:
                step()


class Graph:
    """The first GPU's stream captures and launches it. The others' streams branch off from that, and join it again."""

    def __init__(self, work: Sequence[GpuWork]) -> None:
        self._first, *self._others = dict.fromkeys(gpu for action in work for gpu in action.gpus)

        def issue() -> None:
            self._fork()
            for action in work:
                action()
            self._join()

        self._handle = self._first.capture(issue)

    def __call__(self) -> None:
        self._join()
        self._first.replay(self._handle)
        self._fork()

    def _fork(self) -> None:
        for gpu in self._others:
            gpu.follow(self._first)

    def _join(self) -> None:
        for gpu in self._others:
            self._first.follow(gpu)


def in_graphs(actions: Sequence[Action]) -> list[Action]:
    """With one graph for all the work between two actions of the host. Raises CudaError if the driver refuses one."""
    captured: list[Action] = []
    for is_work, group in groupby(actions, lambda action: isinstance(action, GpuWork)):
        run = list(group)
        captured += [Graph(cast(list[GpuWork], run))] if is_work else run
    return captured


def in_segment_graphs(actions: Sequence[Action]) -> list[Action]:
    """The fallback: exchanges are issued, between graphs that each stay on one GPU."""
    return [_Capturing(action) if isinstance(action, Segment) else action for action in actions]


class _Capturing:
    """Issues a segment for as long as the driver refuses to capture it."""

    def __init__(self, segment: Segment) -> None:
        self._segment, self._tries = segment, MAX_REFUSALS
        self._graph: Graph | None = None

    def __call__(self) -> None:
        if self._tries and not self._graph:
            self._tries -= 1
            with suppress(CudaError):
                self._graph = Graph([self._segment])
        (self._graph or self._segment)()
