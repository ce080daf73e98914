"""Brings the conditions of the checks that GPUs make to the host."""

from collections.abc import Callable

from placedc.runtime.buffers import Buffer
from placedc.runtime.transports.cuda.gpu import Gpu

SPAN = 4096  # bytes, within which one copy brings the conditions of checks that follow each other


class _Download:
    def __init__(self, gpu: Gpu, buffer: Buffer, offset: int) -> None:
        self._gpu, self.buffer, self.first, self.last = gpu, buffer, offset, offset
        self._memory = gpu.allocate_pinned(SPAN)

    def __call__(self) -> None:
        self._gpu.download(self._memory[: self.last - self.first + 1], self.buffer.address + self.first)

    def __getitem__(self, offset: int) -> int:
        return self._memory[offset - self.first]

    def take_in(self, buffer: Buffer, offset: int) -> bool:
        first, last = min(self.first, offset), max(self.last, offset)
        if is_near := buffer is self.buffer and last - first < SPAN:
            self.first, self.last = first, last
        return is_near


class Checks:
    def __init__(self) -> None:
        self._conditions: list[tuple[_Download, int, str]] = []

    def add(self, gpu: Gpu, buffer: Buffer, offset: int, message: str, steps: list[Callable[[], None]]) -> None:
        """For a check that comes after these steps of the GPU's."""
        download = steps[-1] if steps else None
        if not (isinstance(download, _Download) and download.take_in(buffer, offset)):
            steps.append(download := _Download(gpu, buffer, offset))
        self._conditions.append((download, offset, message))

    def failure(self) -> str | None:
        """Once the GPUs are done, the message of the first check that failed."""
        for download, offset, message in self._conditions:
            if not download[offset]:
                return message
        return None
