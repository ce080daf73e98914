"""The errors that users see."""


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


class RankError(PlacedError):
    """A rank failed or timed out."""


def not_installed(user: str, error: ModuleNotFoundError) -> str:
    """An install of the runtime alone has the compiler's code, but not the packages that it imports."""
    return f"{user} needs `{error.name}`, which is not installed: `placedc doctor` says how to get it"
