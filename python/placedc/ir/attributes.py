"""Every `placed.*` attribute that an op's definition does not have: its holder, its type, and how long it lives.

An attribute may exist from the phase that makes it to the phase that removes it. The verifiers refuse any other.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

from mlir import ir

PhaseName = Literal["import", "prepare", "place", "pipeline", "shard", "local", "link"]
PHASE_NAMES: tuple[PhaseName, ...] = get_args(PhaseName)


class Lifetime(NamedTuple):
    made_in: PhaseName
    removed_in: PhaseName | None = None

    def outlasts(self, phase: PhaseName) -> bool:
        """Whether it may exist when `phase` has ended."""
        order = PHASE_NAMES.index
        return order(self.made_in) <= order(phase) and not (self.removed_in and order(self.removed_in) <= order(phase))


class Kind(NamedTuple):
    description: str
    accepts: Callable[[ir.Attribute], bool]


class Declaration(NamedTuple):
    kind: Kind
    lifetime: Lifetime
    meaning: str


# By holder and name. A holder is "module", "function", "port" (an argument or a result), "op" (any), or an op's name.
DECLARATIONS: dict[tuple[str, str], Declaration] = {}


def _declare(name: str, holder: str, kind: Kind, lifetime: Lifetime, meaning: str) -> str:
    DECLARATIONS[holder, f"placed.{name}"] = Declaration(kind, lifetime, meaning)
    return f"placed.{name}"


def _builtin(description: str, kind: type) -> Kind:
    return Kind(description, lambda attribute: isinstance(attribute, kind))


def _own(mnemonic: str) -> Kind:
    return Kind(f"a #placed.{mnemonic}", lambda attribute: str(attribute).startswith(f"#placed.{mnemonic}<"))


def _word(*words: str) -> Kind:
    return Kind(f"one of {', '.join(words)}", lambda x: isinstance(x, ir.StringAttr) and x.value in words)


def _array(description: str, item: Kind) -> Kind:
    return Kind(description, lambda x: isinstance(x, ir.ArrayAttr) and all(map(item.accepts, x)))


_FLAG = _builtin("a unit attribute", ir.UnitAttr)
_INTEGER = _builtin("an integer", ir.IntegerAttr)
_INTEGERS = _builtin("an array<i64>", ir.DenseI64ArrayAttr)
_STRING = _builtin("a string", ir.StringAttr)
_STRINGS = _array("an array of strings", _STRING)
_TABLE = _builtin("a dictionary", ir.DictAttr)

# ---- From the front end

_ALWAYS = Lifetime("import")
INPUT = _declare("input", "port", _STRING, _ALWAYS, "The name of an input. On a result, the input's new value")
STATE = _declare("state", "port", _STRING, _ALWAYS, "The name of a state. On a result, the state's next value")
OUTPUT = _declare("output", "port", _STRING, _ALWAYS, "The name of an output")
ASKED_SBP = _declare("sbp", "port", _own("sbp"), Lifetime("import", "local"), "The SBP that the user asked for")
ASKED_PLACEMENT = _declare(
    "placement", "port", _own("placement"), Lifetime("import", "local"), "The placement of a GlobalTensor"
)
CONDITIONS = _declare(
    "conditions", "function", _STRINGS, Lifetime("import", "local"), "What the sizes of a call's inputs must satisfy"
)

_UNPLACED = Lifetime("import", "place")
STAGE = _declare("stage", "op", _INTEGER, _UNPLACED, "The pipeline stage that claims the op")
STAGE_PLACEMENT = _declare("placement", "op", _own("placement"), _UNPLACED, "The placement of that stage")

# ---- From the front end, in a training step

SCHEDULE = _declare("schedule", "function", _STRING, _ALWAYS, "The pipeline schedule. Only a training step has one")
MATMUL_TYPE = _declare("matmuls", "function", _word("bf16"), _ALWAYS, "The type to which matmuls' factors are rounded")
REGION = _declare(
    "region", "op", _INTEGER, Lifetime("import", "prepare"), "The call of a checkpointed module that the op belongs to"
)

_UNORDERED = Lifetime("import", "pipeline")
TASK = _declare("task", "op", _word("forward", "backward", "update"), _UNORDERED, "The op's part of the step")
TASK_STAGE = _declare("task_stage", "op", _INTEGER, _UNORDERED, "The stage whose task that is")
GATHERS = _declare("gathers", "to_global", _FLAG, _UNORDERED, "It gathers a parameter for each task that reads it")
SCATTERS = _declare("scatters", "to_global", _FLAG, _UNORDERED, "It scatters each microbatch's part of a gradient")
ZERO_SPLIT = _declare(
    "zero_split", "to_global", _FLAG, Lifetime("import", "shard"), "For ZeRO, a search must split it on every mesh axis"
)
ZERO_STATES = _declare(
    "zero_states", "function", _STRINGS, Lifetime("import", "local"), "The states that a search must split likewise"
)
ORIGIN = _declare(
    "origin", "op", _INTEGER, Lifetime("import", "import"), "The op's FX node, while the forward pass is laid out alone"
)

# ---- From the passes on the whole program

ENCODINGS = _declare("encodings", "module", _TABLE, Lifetime("prepare"), "How each narrowed weight is stored")
GUARD = _declare("guard", "check", _FLAG, Lifetime("prepare", "shard"), "Every change of state already depends on it")
MICROBATCH = _declare("microbatch", "op", _INTEGER, Lifetime("pipeline", "pipeline"), "The op's microbatch")
MICROBATCHES = _declare(
    "microbatches", "function", _INTEGER, Lifetime("pipeline", "local"), "How many the batch was split into"
)
CHOSEN_TENSORS = _declare("chosen_tensors", "module", _TABLE, Lifetime("shard"), "[tensors] of the layout file")
CHOSEN_OPS = _declare("chosen_ops", "module", _TABLE, Lifetime("shard"), "[ops] of the layout file")
NEEDS = _declare(
    "needs", "op", _array("an array of layouts", _own("layout")), Lifetime("shard", "shard"), "Its operands' layouts"
)

# ---- From the passes on what each worker runs

_PARTITIONED = Lifetime("local")
WORKER_NAMES = _declare("workers", "module", _STRINGS, _PARTITIONED, "All workers")
CLASS = _declare("workers", "function", _INTEGERS, _PARTITIONED, "The workers that run it, as positions in that list")
DEVICE = _declare("device", "function", _word("cpu", "cuda"), _PARTITIONED, "Their device type")
ENTRY = _declare("entry", "function", _STRING, _PARTITIONED, "Its entry. An init function has none")
INIT = _declare("init", "function", _builtin("a symbol", ir.FlatSymbolRefAttr), _PARTITIONED, "Its init function")
GLOBAL_TYPE = _declare(
    "global", "parameter", _builtin("a type", ir.TypeAttr), _PARTITIONED, "The whole weight's type, with its layout"
)
CONTROL = _declare("control", "module", _TABLE, _PARTITIONED, "For each entry with loops, the order of its blocks")
VARIABLES = _declare("variables", "module", _TABLE, _PARTITIONED, "For each, the types of what passes between blocks")
SORTED = _declare("sorted", "sort", _INTEGER, _PARTITIONED, "Only this many of its first positions are read")
SORTED_RUNS = _declare("sorted_runs", "sort", _INTEGER, _PARTITIONED, "Each run of this many elements is in order")
GROUPED = _declare("grouped", "scatter", _FLAG, _PARTITIONED, "Picks that have the same indices are adjacent")

_LINKED = Lifetime("link")
ARENA = _declare("arena", "function", _INTEGER, _LINKED, "The size of its arena in bytes")
RESULT = _declare("result", "kernel", _INTEGERS, _LINKED, "The function's result that each of its own goes to, or -1")
OFFSET = _declare("offset", "kernel", _INTEGERS, _LINKED, "Where in the arena each of its results goes, or -1")
SIZES = _declare("sizes", "kernel", _STRINGS, _LINKED, "The size symbols whose values are its last inputs")
IN_PLACE = _declare("in_place", "kernel", _FLAG, _LINKED, "It reads what it overwrites, and may store no element twice")
STREAMED = _declare("streamed", "kernel", _FLAG, _LINKED, "It writes past its own caches, for other cores to read")

_PLANNED = Lifetime("link", "link")
RECLAIMS = _declare("reclaims", "exchange", _INTEGERS, _PLANNED, "Earlier ones, whose pieces may now be overwritten")
RECEIVE_OFFSETS = _declare(
    "receive_offsets", "exchange", _INTEGERS, _PLANNED, "In a plan with a GPU, where in the arena each piece arrives"
)
