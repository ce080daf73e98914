"""The version of a file format."""

from placedc.errors import PlanError
from placedc.plan.paths import PathLike


def require_version(path: PathLike, kind: str, found: int, newest: int) -> None:
    if found > newest:
        raise PlanError(f"{path} has {kind} version {found}, and this placedc reads up to {newest}: upgrade placedc")
    if found < 1:
        raise PlanError(f"{path} is damaged: there is no {kind} version {found}")
