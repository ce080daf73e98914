"""Work that stays on one GPU, replayed as a CUDA graph."""

from collections.abc import Callable, Sequence

from placedc.runtime.buffers import Buffer
from placedc.runtime.transports.cuda.gpu import Gpu

MAX_GRAPHS = 16


class Segment:
    """A graph holds addresses, so there is one for each set of the caller's arrays that comes again.

    The first run on any set issues the steps one by one, which also lets libraries set themselves up.
    """

    def __init__(self, gpu: Gpu, steps: Sequence[Callable[[], None]], movable: Sequence[Buffer]) -> None:
        self._gpu, self._steps, self._movable = gpu, steps, movable
        self._graphs: dict[tuple[int, ...], int | None] = {}  # least recently used first

    def __call__(self) -> None:
        gpu, graphs, addresses = self._gpu, self._graphs, tuple([buffer.address for buffer in self._movable])
        with gpu:
            if addresses in graphs:
                graph = graphs[addresses] = graphs.pop(addresses) or gpu.capture(self._issue)
                gpu.driver.cuGraphLaunch(graph, gpu.stream)
                return
            if len(graphs) == MAX_GRAPHS and (oldest := graphs.pop(next(iter(graphs)))):
                gpu.drop_graph(oldest)
            graphs[addresses] = None
            self._issue()

    def _issue(self) -> None:
        for step in self._steps:
            step()
