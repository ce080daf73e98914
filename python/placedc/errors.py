"""The errors that users see."""

from collections.abc import Iterable


class PlacedError(Exception):
    """The base of every error that placedc raises on purpose."""


class CompileError(PlacedError):
    """The program or its options cannot be compiled."""


class LayoutError(CompileError, ValueError):
    """A placement or an SBP is malformed, or does not fit its tensor."""


class PlanError(PlacedError):
    """A plan or its weights are damaged, or this machine cannot run them."""


class InputError(PlacedError):
    """A call's arguments do not fit the plan, or failed one of the program's checks."""


class OutOfRangeError(InputError, IndexError):
    """An index lies outside a GlobalTensor."""


class RankError(PlacedError):
    """A rank failed or timed out."""


def suggestion(word: str, known: Iterable[str], sentence: str = "Did you mean `{}`?") -> str:
    """A sentence to end a message with, if a known name is like `word`."""
    import difflib  # only a mistake pays for it

    return "".join(" " + sentence.format(close) for close in difflib.get_close_matches(word, list(known), 1, 0.4))


def not_installed(user: str, error: ModuleNotFoundError) -> str:
    """An install of the runtime alone has the compiler's code, but not the packages that it imports."""
    return f"{user} needs `{error.name}`, which is not installed: `placedc doctor` says how to get it"
