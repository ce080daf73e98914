"""An ahead-of-time compiler for placed tensor programs.

Importing this package loads neither torch nor MLIR. The compiler's names bring them in when they are first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from placedc.compiled import Plan
from placedc.errors import CompileError, InputError, PlacedError, PlanError, RankError, not_installed
from placedc.layout import Layout, Partial, Placement, broadcast, partial_sum, placement, split
from placedc.layout.global_tensor import GlobalTensor
from placedc.runtime.global_tensors import from_local, global_tensor
from placedc.runtime.load import load
from placedc.runtime.runner import Runner

if TYPE_CHECKING:
    from placedc.driver.compile import compile
    from placedc.driver.compile_training import compile_training
    from placedc.driver.generator import compile_generator
    from placedc.frontend.annotations import local_map, to_global
    from placedc.frontend.marks import set_checkpointing, set_stage
    from placedc.text.generator import Generator, load_generator
    from placedc.text.sampling import Sampling
    from placedc.training.batches import global_batches

__all__ = [
    "CompileError",
    "Generator",
    "GlobalTensor",
    "InputError",
    "Layout",
    "Partial",
    "PlacedError",
    "Placement",
    "Plan",
    "PlanError",
    "RankError",
    "Runner",
    "Sampling",
    "broadcast",
    "compile",
    "compile_generator",
    "compile_training",
    "from_local",
    "global_batches",
    "global_tensor",
    "load",
    "load_generator",
    "local_map",
    "partial_sum",
    "placement",
    "set_checkpointing",
    "set_stage",
    "split",
    "to_global",
]

_LAZY_NAMES = {
    "compile": "placedc.driver.compile",
    "compile_generator": "placedc.driver.generator",
    "compile_training": "placedc.driver.compile_training",
    "global_batches": "placedc.training.batches",
    "local_map": "placedc.frontend.annotations",
    "set_checkpointing": "placedc.frontend.marks",
    "set_stage": "placedc.frontend.marks",
    "to_global": "placedc.frontend.annotations",
    # These need no compiler, but would slow the start of every other plan.
    "Generator": "placedc.text.generator",
    "load_generator": "placedc.text.generator",
    "Sampling": "placedc.text.sampling",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module 'placedc' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(_LAZY_NAMES[name]), name)
    except ModuleNotFoundError as error:
        raise CompileError(not_installed(f"pc.{name}", error)) from error
