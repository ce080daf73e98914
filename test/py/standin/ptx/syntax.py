"""Reads the PTX that LLVM writes."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import ml_dtypes
import numpy as np

# By PTX type, that of its elements. A name that ends in x2 has two of them.
TYPES = {
    **{f"{kind}{8 * n}": np.dtype(f"{code}{n}") for kind, code in zip("bus", "uui", strict=True) for n in (1, 2, 4, 8)},
    **dict.fromkeys(("f16", "f16x2"), np.dtype("f2")),
    **dict.fromkeys(("bf16", "bf16x2"), np.dtype(ml_dtypes.bfloat16)),
    **{"f32": np.dtype("f4"), "f64": np.dtype("f8"), "pred": np.dtype(bool)},
}
BITS = {name: np.dtype(f"u{x.itemsize * (2 if name.endswith('x2') else 1)}") for name, x in TYPES.items()}
BITS["pred"] = np.dtype(bool)

_FUNCTION = re.compile(r"\.(entry|func)\s+(?:\(([^)]*)\)\s*)?([\w$]+)\s*\(([^)]*)\)([^{;]*)\{(.*?)^\}$", re.S | re.M)
_VARIABLE = re.compile(
    r"\.(global|const|shared|local|param) (?:\.align \d+ )?\.(\w+) ([\w$]+)(?:\[(\d*)\])?(?: = \{?([^};]*))?"
)
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")


class Register(NamedTuple):
    name: str
    function: str
    bits: np.dtype


class Address(NamedTuple):
    base: object
    offset: int


class Not(NamedTuple):
    predicate: Register


class Variable(NamedTuple):
    space: str
    size: int
    values: np.ndarray  # its first bytes


@dataclass
class Instruction:
    """An operand is a Register, an Address, a Not, the bits of a number, a name, or a list of those."""

    text: str
    guard: Register | Not | None
    opcode: str
    modifiers: list[str]
    operands: list

    def __post_init__(self):
        self.types = [x for x in self.modifiers if x in TYPES]
        self.type = self.types[-1] if self.types else None

    def __contains__(self, modifier):
        return modifier in self.modifiers

    def one_of(self, choices, default=None):
        return next((x for x in self.modifiers if x in choices), default)


@dataclass
class Function:
    name: str
    is_kernel: bool
    results: list[str]
    parameters: list[str]
    max_threads: int
    variables: dict[str, Variable]  # its own, and the module's that it names
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    jump_tables: dict[str, list[str]] = field(default_factory=dict)


def parse(text):
    """The functions by name."""
    text = re.sub(r"[ \t]+", " ", re.sub(r"[ \t]*//.*", "", text))
    outer = _variables(_FUNCTION.sub("", text))
    functions = {}
    for kind, results, name, parameters, bounds, body in _FUNCTION.findall(text):
        variables = {key: x for key, x in outer.items() if x.space != "param" and re.search(rf"\b{key}\b", body)}
        names = [re.findall(r"([\w$]+)(?:\[\d+\])?\s*(?:,|$)", x) for x in (results, parameters)]
        limit = int((re.search(r"\.(?:max|req)ntid (\d+)", bounds) or [0, 1024])[1])
        functions[name] = Function(name, kind == "entry", *names, limit, variables | _variables(body))
        _read_body(functions[name], body)
    return functions


def _variables(text):
    found = {}
    for space, type_, name, count, values in _VARIABLE.findall(text):
        first = np.array([_number(x) for x in values.split(",") if x.strip()], np.uint64).astype(BITS[type_])
        found[name] = Variable(space, int(count or 1) * BITS[type_].itemsize, first.view(np.uint8))
    return found


def _number(text):
    return int(re.sub(r"^0[fdFD]", "0x", text.strip()).removesuffix("U"), 0) % 2**64


def _read_body(function, body):
    declared = {}

    def operand(text):
        text = text.strip()
        if text[0] in "{(" or "|" in text:
            return [operand(part) for part in re.split("[,|]", text.strip("{}()")) if part.strip()]
        if text[0] == "[":
            base, _, offset = text.strip("[] ").partition("+")
            return Address(operand(base), int(offset or 0))
        if text[0] == "!":
            return Not(operand(text[1:]))
        if text[0] in "-0123456789":
            return _number(text)
        bits = declared.get(text, declared.get(text.rstrip("0123456789") + "<>"))
        return text if bits is None else Register(text, function.name, bits)

    for statement in body.split(";"):
        statement = " ".join(statement.split()).lstrip("{} ")
        while label := re.match(r"([\w$]+):(?!:)[{} ]*", statement):
            function.labels[label[1]], statement = len(function.instructions), statement[label.end() :]
        if registers := re.match(r"\.reg ?\.(\w+) (.*)", statement):
            declared |= {re.sub(r"<\d+>", "<>", x.strip()): BITS[registers[1]] for x in registers[2].split(",")}
        elif statement.startswith(".branchtargets"):
            function.jump_tables[next(reversed(function.labels))] = re.findall(r"[\w$]+", statement)[1:]
        elif statement and not statement.startswith("."):
            guard, name, rest = re.match(r"(?:@(\S+) )?(\S+) ?(.*)", statement).groups()
            opcode, *modifiers = re.sub(r"shared::cta", "shared", name).split(".")
            operands = list(map(operand, _OPERAND.findall(rest)))
            function.instructions.append(Instruction(statement, guard and operand(guard), opcode, modifiers, operands))
