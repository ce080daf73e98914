"""The user's `sbp` argument: which globs name which weights and inputs."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

from placedc.errors import CompileError, LayoutError
from placedc.layout import Layout, Sbp, sbp_text
from placedc.layout.layout import fit_sbp
from placedc.sizes import Size


class SbpGlobs:
    def __init__(self, globs: Mapping[str, object], names: Collection[str]) -> None:
        self._globs = globs
        for glob in globs:
            require_match(glob, names, "sbp", "parameter, buffer or input")

    def sbp_of(self, names: Sequence[str], shape: Sequence[Size]) -> tuple[Sbp, ...] | None:
        """What the globs ask for the one tensor that has these names."""
        asked = [
            (self._fit(glob, name, shape), glob, name)
            for glob in self._globs
            for name in names
            if fnmatchcase(name, glob)
        ]
        if not asked:
            return None
        sbp, glob, name = asked[0]
        for other_sbp, other_glob, other_name in asked:
            if other_sbp != sbp:
                subject = f"`{name}`" if name == other_name else f"`{name}` and `{other_name}`, which are tied"
                raise CompileError(
                    f"two sbp globs disagree on {subject}: "
                    f"{glob!r} says {sbp_text(sbp)} and {other_glob!r} says {sbp_text(other_sbp)}"
                )
        return sbp

    def require_agreement(self, names: Sequence[str], shape: Sequence[Size], layout: Layout) -> None:
        """For a tensor that is a GlobalTensor, and so has a layout already."""
        if (asked := self.sbp_of(names, shape)) not in (None, layout.sbp):
            raise CompileError(
                f"`{names[0]}` is a GlobalTensor in {layout}, and `sbp` gives it {sbp_text(asked or ())}: "
                "leave out one of the two"
            )

    def _fit(self, glob: str, name: str, shape: Sequence[Size]) -> tuple[Sbp, ...]:
        try:
            return fit_sbp(self._globs[glob], shape)
        except LayoutError as error:
            raise LayoutError(f"the sbp glob {glob!r} does not fit `{name}`: {error}") from None


def require_match(glob: object, names: Collection[str], option: str, things: str) -> None:
    if not isinstance(glob, str):
        raise CompileError(f"the keys of `{option}` are globs over names, not {type(glob).__name__}s")
    if not any(fnmatchcase(name, glob) for name in names):
        raise CompileError(f"the {option} glob {glob!r} matches no {things}{_hint(glob, names)}")


def _hint(glob: str, names: Collection[str]) -> str:
    close = difflib.get_close_matches(glob, names, n=3, cutoff=0)
    return f". The closest names are {', '.join(close)}" if close else ""
