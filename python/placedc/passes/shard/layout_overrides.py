"""The layouts that a search or a layout file chose, which the module holds by name until `infer-sbp` follows them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from mlir import ir

from placedc.errors import CompileError, LayoutError, suggestion
from placedc.formatting import any_layer
from placedc.ir.attributes import CHOSEN_OPS, CHOSEN_TENSORS
from placedc.ir.build import anchor_of
from placedc.ir.dialect import placed
from placedc.ir.factors import Factors, Signature, layouts_of
from placedc.ir.functions import arguments_of, body_ops, functions
from placedc.ir.source import SourceError, kind_of, module_of
from placedc.ir.types import entries_from, placement_of, shape_of, string_from
from placedc.layout import Layout, Placement, Sbp, Shape, sbp_text
from placedc.search.sites import is_move

_TABLES = (CHOSEN_TENSORS, CHOSEN_OPS)


class Chosen(NamedTuple):
    """As in a layout file."""

    tensors: dict[str, str]
    ops: dict[str, str]


def set_chosen(module: ir.Module, chosen: Chosen) -> None:
    for attribute, table in zip(_TABLES, chosen, strict=True):
        entries = {name: ir.StringAttr.get(text) for name, text in table.items()}
        module.operation.attributes[attribute] = ir.DictAttr.get(entries)


def take_chosen(module: ir.Module) -> Chosen:
    """Reads the tables and removes them."""
    attributes, chosen = module.operation.attributes, Chosen({}, {})
    for attribute, table in zip(_TABLES, chosen, strict=True):
        if attribute in attributes:
            table.update((name, string_from(text)) for name, text in entries_from(attributes[attribute]).items())
            del attributes[attribute]
    return chosen


def signature_text(layouts: Sequence[Layout]) -> str:
    *operands, result = (sbp_text(layout.sbp) for layout in layouts)
    return f"{'; '.join(operands)} -> {result}"


class Names:
    """A weight goes by its key, and an op by its module, its kind, and how many such the module has had before."""

    def __init__(self, module: ir.Module) -> None:
        self.tensors: dict[ir.Value, str] = {}
        self.ops: dict[ir.OpView, str] = {}
        keys, entries = {}, functions(module)
        for function in entries:
            entry, counts = f"{function.name.value}/" * (len(entries) > 1), Counter[str]()
            for argument, port in arguments_of(function):
                keys[argument] = port.name if port.role == "state" else entry + port.name
            for op in body_ops(function):
                if isinstance(op, placed.ParameterOp):
                    keys[op.result] = op.key.value
                elif op.operands and not isinstance(op, placed.BroadcastOp | placed.ToLocalOp | placed.FromLocalOp):
                    stem = f"{module_of(op.location)}.{kind_of(op)}".lstrip(".")
                    name = f"{entry}{stem}_{counts[stem]}"
                    if is_move(op):
                        self.tensors[op.result] = name
                    else:
                        self.ops[op] = name
                    counts[stem] += 1
        homes = Counter(key for key, _ in {(key, placement_of(value)) for value, key in keys.items()})
        self.tensors |= {x: f"{key}@{placement_of(x)}" if homes[key] > 1 else key for x, key in keys.items()}


class Overrides:
    """Hands the chosen layouts to inference, and leaves in the module those that it could not do without."""

    def __init__(self, module: ir.Module) -> None:
        self.module, self.chosen = module, take_chosen(module)
        self.overruled: dict[ir.OpView, str] = {}  # with their names
        self._decided = Chosen({}, {})
        self._tensors: dict[ir.Value, str] = {}
        self._ops: dict[ir.OpView, str] = {}
        if any(self.chosen):
            names = Names(module)
            self._tensors, self._ops = names.tensors, names.ops
            _require_known(self.chosen.tensors, set(self._tensors.values()), "tensor")
            _require_known(self.chosen.ops, set(self._ops.values()), "op")

    def sbp(self, value: ir.Value) -> tuple[Sbp, ...] | None:
        name = self._tensors.get(value, "")
        if (text := _look_up(self.chosen.tensors, name)) is None:
            return None
        try:
            layout = Layout.of(placement_of(value), text, shape_of(value))
        except LayoutError as error:
            raise LayoutError(f"the layout of `{name}` does not fit it: {error}") from None
        self._decided.tensors[name] = text
        return layout.sbp

    def signatures(self, op: ir.OpView, factors: Factors, inferred: list[Signature]) -> list[Signature]:
        if (name := self._ops.get(op)) is None:
            return inferred
        placement = placement_of(anchor_of(op))
        if (text := _look_up(self.chosen.ops, name)) is None:
            self._decided.ops[name] = signature_text(layouts_of(placement, inferred))
            return inferred
        try:
            chosen = _read(text, factors, placement, tuple(map(shape_of, [*op.operands, *op.results])))
        except LayoutError as error:
            raise SourceError(op.location, f"the op `{name}` cannot have the layouts {text!r}: {error}") from None
        self._decided.ops[name] = text
        if chosen != inferred:
            self.overruled[op] = name
        return list(chosen)

    def finish(self) -> None:
        if any(self.chosen):
            tensors = {name: self._decided.tensors.get(name) for name in self._tensors.values()}
            needed = set(self.overruled.values())
            tables = _folded(tensors, set(self._decided.tensors)), _folded(self._decided.ops, needed)
            set_chosen(self.module, Chosen(*tables))


def _look_up(table: Mapping[str, str], name: str) -> str | None:
    return table.get(name, table.get(any_layer(name))) if name else None


def _require_known(table: Mapping[str, str], names: set[str], what: str) -> None:
    known = names | set(map(any_layer, names))
    for name in table:
        if name not in known:
            raise CompileError(f"the layout names the {what} `{name}`, which the model lacks.{suggestion(name, known)}")


@lru_cache(maxsize=4096)
def _read(text: str, factors: Factors, placement: Placement, shapes: tuple[Shape, ...]) -> list[Signature]:
    operands, arrow, result = text.partition("->")
    parts = [*operands.split(";"), result]
    if not arrow or len(parts) != len(factors.operands) + 1:
        raise LayoutError(f"expected the form '{'; '.join(['operand'] * len(factors.operands))} -> result'")
    layouts = [Layout.of(placement, x, shape) for x, shape in zip(parts, shapes, strict=False)]
    chosen = factors.matching(layouts)
    if chosen is None or not factors.allows(placement, chosen, shapes):
        raise LayoutError(factors.menu())
    return chosen


def _folded(decided: Mapping[str, str | None], needed: set[str]) -> dict[str, str]:
    """A table that gives each needed name its text, and no name another's. What most layers have is said once."""
    layers = defaultdict(list)
    for name in decided:
        layers[any_layer(name)].append(name)
    table: dict[str, str | None] = {}
    for pattern, names in layers.items():
        texts = Counter(decided[name] for name in names)
        if sum(name in needed for name in names) > 1 and None not in texts:
            usual = texts.most_common(1)[0][0]
            table |= {pattern: usual} | {name: decided[name] for name in names if decided[name] != usual}
        else:
            table |= {name: decided[name] for name in names if name in needed}
    return {name: text for name, text in table.items() if text}
