"""Turns whatever tracing raises into one error that has the cause, the user's line and the way out."""

import contextlib
import logging
import threading
from collections.abc import Iterator

from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from placedc.errors import PlacedError
from placedc.frontend.frames import error_location
from placedc.ir.source import SourceError

_NEEDS_DATA = (
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
_HINTS_OF_FAKES = ("FakeTensor", "FunctionalTensor", "tensor subclass", "is not allocated")
_LOGGERS = (
    "torch._subclasses.fake_tensor",
    "torch.export",
    "torch.fx.experimental.recording",
    "torch.fx.experimental.symbolic_shapes",
)


def is_from_tracing(error: Exception) -> bool:
    """Whether an eager call would have gone on."""
    kinds = (PlacedError, NotImplementedError, fake_tensor.UnsupportedOperatorException, *_NEEDS_DATA)
    return isinstance(error, kinds) or any(hint in str(error) for hint in _HINTS_OF_FAKES)


@contextlib.contextmanager
def explained(model: str, entry: str | None) -> Iterator[None]:
    """Tracing runs the user's code, so it can raise anything."""
    try:
        with quiet():
            yield
    except SourceError:
        raise
    except Exception as error:
        location, of_entry = error_location(error, model), f" of the entry {entry!r}" if entry else ""
        if isinstance(error, PlacedError):
            raise SourceError(location, str(error)) from error
        if isinstance(error, _NEEDS_DATA):
            message = f"tracing{of_entry} failed: this needs a value or a size that depends on the data"
            advice = "A plan runs the same ops on every call. Compute both ways, and choose with torch.where or a mask."
        elif isinstance(error, fake_tensor.UnsupportedOperatorException):
            message = f"{error.func}: this op has no lowering"
            advice = "Write it with the ops that placedc supports."
        else:
            # What follows the first line is for debugging PyTorch.
            cause = str(error).strip().partition("\n")[0]
            message = f"tracing{of_entry} failed: {type(error).__name__}: {cause}"
            advice = "Does the model run eagerly on these inputs? If so, this line needs data that tracing lacks."
        raise SourceError(location, message, advice) from error


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """PyTorch logs errors that it also raises. Only this thread's records are dropped."""
    thread = threading.get_ident()

    def is_others(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGERS):
            logger.addFilter(is_others)
            stack.callback(logger.removeFilter, is_others)
        yield
