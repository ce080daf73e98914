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
