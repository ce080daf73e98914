"""Shows how far a compile is, and writes out the IR as it goes."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mlir import ir
from tqdm import tqdm

from placedc.errors import CompileError
from placedc.plan.paths import as_path, explained
from placedc.plan.storing import Pieces, Watch

QUIET_SECONDS = 2  # a compile that is over by then shows nothing


class _Bar(tqdm):
    monitor_interval = 0  # or else tqdm starts a thread that outlives the compile


def _bar(total: int, show: bool | None, **options: Any) -> _Bar:
    return _Bar(total=total, delay=QUIET_SECONDS, leave=False, disable=None if show is None else not show, **options)


def watching(show: bool | None) -> Watch:
    """A bar for weights on their way from a checkpoint."""

    def watch(pieces: Pieces, size: int) -> Pieces:
        with _bar(size, show, desc="weights", unit="B", unit_scale=True, unit_divisor=1024) as bar:
            for number, piece in pieces:
                yield number, piece
                bar.update(piece.size)

    return watch


class Progress:
    def __init__(self, steps: int, show: bool | None, folder: str | os.PathLike[str] | None) -> None:
        self._bar = _bar(steps, show, miniters=0, bar_format="compiling: {desc:18} |{bar:20}| {n}/{total} {elapsed}")
        self._folder = None if folder is None else as_path(folder, "a folder for the IR", CompileError)
        self._name, self._dumps = "", 0
        self._done = threading.Event()
        self._clock = threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> "Progress":
        self._clock.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._clock.join()
        self._bar.close()

    def _tick(self) -> None:
        """The longest step, tracing, reports nothing on its way."""
        while not self._done.wait(0.5):
            self._bar.update(0)

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        self._name = name
        self._bar.set_description_str(name, refresh=False)
        yield
        self._bar.update()

    def dump(self, module: ir.Module) -> None:
        if self._folder is None:
            return
        with explained(f"write the IR to {self._folder}", CompileError):
            self._folder.mkdir(parents=True, exist_ok=True)
            path = self._folder / f"{self._dumps:02}-{self._name}.mlir"
            path.write_text(module.operation.get_asm(enable_debug_info=True), encoding="utf-8")
        self._dumps += 1
