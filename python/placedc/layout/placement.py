"""A device type and a mesh of ranks."""

import re
import reprlib
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np

from placedc.errors import LayoutError
from placedc.layout.limits import MAX_MESH_AXES, MAX_RANKS

DEVICES = ("cpu", "cuda")
_MAX_TEXT = 64 * MAX_RANKS  # characters


class Worker(NamedTuple):
    """One rank's host or GPU."""

    device: str
    rank: int

    def __str__(self) -> str:
        return f"{self.device}:{self.rank}"


@dataclass(frozen=True, repr=False)
class Placement:
    """A device type, and ranks arranged in the shape `mesh`. `pc.placement` makes one."""

    device: str
    mesh: tuple[int, ...]
    ranks: tuple[int, ...]  # in row-major order of the mesh

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(self.ranks)

    @cached_property
    def coordinates(self) -> dict[int, tuple[int, ...]]:
        return dict(zip(self.ranks, np.ndindex(self.mesh), strict=True))

    @cached_property
    def workers(self) -> tuple[Worker, ...]:
        return tuple(Worker(self.device, rank) for rank in self.ranks)

    def __contains__(self, worker: Worker) -> bool:
        return worker.device == self.device and worker.rank in self.coordinates

    def nested(self) -> list[Any]:
        return np.reshape(self.ranks, self.mesh).tolist()

    def __str__(self) -> str:
        # Slashes cannot show an outer axis of size 1, so such a mesh is written in brackets.
        if len(self.mesh) > 1 and self.mesh[0] == 1:
            return f"{self.device}:{self.nested()}".replace(" ", "")
        return f"{self.device}:{_mesh_text(self.nested(), len(self.mesh))}"

    def __repr__(self) -> str:
        return f"placement({self.device!r}, {self.nested()})"


def placement(device: str | Placement, ranks: Any = None) -> Placement:
    """`placement("cpu", [[0, 1], [2, 3]])`, or the same from text: `placement("cpu:0,1/2,3")`."""
    if ranks is None:
        if isinstance(device, Placement):
            return device
        return _from_text(str(device))
    name = str(device).strip().lower()
    if name not in DEVICES:
        raise LayoutError(f"unknown device type {reprlib.repr(device)}: expected 'cpu' or 'cuda'")
    if isinstance(ranks, range) and ranks[MAX_RANKS:]:
        raise LayoutError(f"a placement has at most {MAX_RANKS} ranks, not {ranks}")
    try:
        mesh = np.atleast_1d(np.asarray(ranks))
    except ValueError:
        raise LayoutError(f"the rows of a mesh must have one shape: {reprlib.repr(ranks)}") from None
    if mesh.size == 0 or mesh.dtype.kind not in "iu" or mesh.min() < 0 or mesh.max() >= MAX_RANKS:
        raise LayoutError(
            f"a placement needs one or more ranks, whole numbers from 0 to {MAX_RANKS - 1}: {reprlib.repr(ranks)}"
        )
    if mesh.ndim > MAX_MESH_AXES:
        raise LayoutError(f"a mesh has at most {MAX_MESH_AXES} axes, not {mesh.ndim}")
    if mesh.size > MAX_RANKS or len(set(mesh.flat)) != mesh.size:
        raise LayoutError(f"a placement lists each rank once: {reprlib.repr(mesh.tolist())}")
    return Placement(name, mesh.shape, tuple(mesh.ravel().tolist()))


@lru_cache(maxsize=256)
def _from_text(text: str) -> Placement:
    device, _, ranks = text.partition(":")
    unreadable = f"cannot read the placement {reprlib.repr(text)}: expected text like 'cpu:0,1' or 'cuda:0,1/2,3'"
    if len(text) > _MAX_TEXT or not re.fullmatch(r"[-\d\s,/\[\]]+", ranks):
        raise LayoutError(unreadable)
    if "/" * MAX_MESH_AXES in (ranks := "/".join(part.strip() for part in ranks.split("/"))):
        raise LayoutError(f"a mesh has at most {MAX_MESH_AXES} axes: {reprlib.repr(text)}")
    try:
        mesh = msgspec.json.decode(ranks) if "[" in ranks else _parse_mesh(ranks)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise LayoutError(unreadable) from None
    return placement(device, mesh)


def _parse_mesh(text: str) -> list[Any]:
    """Commas separate the last axis, one slash the axis before it, two slashes the one before that."""
    separator = max(re.findall("/+", text), key=len, default=None)
    if separator is None:
        return [int(rank) for rank in text.split(",")]
    rows = [_parse_mesh(row) for row in text.split(separator)]
    while np.ndim(rows[0]) < len(separator):
        rows = [[row] for row in rows]
    return rows


def _mesh_text(rows: list[Any], axes: int) -> str:
    if axes == 1:
        return ",".join(map(str, rows))
    return ("/" * (axes - 1)).join(_mesh_text(row, axes - 1) for row in rows)
