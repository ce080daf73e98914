"""Paths that users give, and errors that say what is wrong with them."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from placedc.errors import PlacedError

PathLike = str | os.PathLike[str]
GGUF_MAGIC = b"GGUF"

_NO_RIGHTS = "Check its permissions, or choose another place"
_NO_ROOM = "Make room, or choose another place"
_ADVICE = {
    errno.ENOENT: "Check the path, and that its folder exists",
    errno.EISDIR: "Name a file, not a folder",
    errno.EEXIST: "A file is in the way: choose another name",
    errno.ENOTDIR: "A part of the path is a file, where a folder is needed",
    errno.EACCES: _NO_RIGHTS,
    errno.EPERM: _NO_RIGHTS,
    errno.EROFS: _NO_RIGHTS,
    errno.ENOSPC: _NO_ROOM,
    errno.EDQUOT: _NO_ROOM,
}


def as_path(given: object, of_what: str, error: type[PlacedError]) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise error(f"expected the path of {of_what}, not a {type(given).__name__}: give a str or a pathlib.Path")
    try:
        name = os.fsencode(given)
    except (TypeError, UnicodeError):
        name = b""
    if not name or b"\0" in name:
        raise error(f"expected the path of {of_what}, and {given!r} cannot name one")
    return Path(os.fsdecode(name))


@contextmanager
def explained(action: str, error: type[PlacedError]) -> Iterator[None]:
    """Turns an OSError into `error`. `action` is such as "read the plan model.plan"."""
    try:
        yield
    except OSError as cause:
        advice = _ADVICE.get(cause.errno or 0, "Check the path")
        raise error(f"cannot {action}: {cause.strerror or cause}. {advice}") from None


def is_gguf(name: object) -> bool:
    """By its name, or else by how it starts: some tools keep such files under a hash."""
    if not isinstance(name, str | os.PathLike):
        return False
    if os.fspath(name).lower().endswith(".gguf"):
        return True
    if not (os.path.isfile(name) and os.access(name, os.R_OK)):
        return False
    with open(name, "rb") as file:
        return file.read(len(GGUF_MAGIC)) == GGUF_MAGIC
