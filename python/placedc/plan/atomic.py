"""Writing a file so that it is either all there or untouched."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from placedc.errors import PlacedError
from placedc.plan.paths import PathLike, as_path, explained


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on disk. Whoever has the old one open keeps it."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():  # a device or a pipe is written to, never replaced
        with target.open("wb") as file:
            yield file
        return
    temporary = target.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                temporary.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def saving(path: PathLike, error: type[PlacedError]) -> Iterator[BinaryIO]:
    """`replacing`, for a file that the user named."""
    with explained(f"write {path}", error), replacing(as_path(path, "a file", error)) as file:
        yield file


def sync(path: Path) -> None:
    """Waits until a file, or the names in a folder, are on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
