"""Writes the parts of docs/ that come from the code: each reference below its marker comment, and the pictures."""

import argparse
import dataclasses
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from layout_pictures import pictures
from walkthrough import with_current_ir

import placedc as pc
from placedc.cli import main as command
from placedc.cli import opt
from placedc.ir.attributes import DECLARATIONS
from placedc.passes.phases import PHASES, name_of

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"

API = {
    "Compiling": "compile compile_training compile_generator Plan",
    "Running": "load Runner load_generator Generator Sampling",
    "In a model": "to_global local_map set_stage set_checkpointing",
    "Layouts": "placement split broadcast partial_sum Partial Placement Layout",
    "Outside a plan": "global_tensor from_local GlobalTensor global_batches",
    "Errors": "PlacedError CompileError PlanError InputError RankError",
}
DIALECT = {
    "Attributes": "Attributes.td",
    "Sources and arithmetic": "ComputeOps.td",
    "Views": "ViewOps.td",
    "Loops": "LoopOps.td",
    "Layouts": "LayoutOps.td",
    "After `partition`": "LocalOps.td",
}


def table(headings: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = (headings, ["---"] * len(headings), *([one_line(x).replace("|", "\\|") for x in row] for row in rows))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def api() -> Iterator[str]:
    assert sorted(" ".join(API.values()).split()) == sorted(pc.__all__), "API must list each public name once"
    for heading, names in API.items():
        yield f"## {heading}"
        for name in names.split():
            value = getattr(pc, name)
            yield f"### `pc.{name}`"
            if inspect.isfunction(value) or (inspect.isclass(value) and dataclasses.is_dataclass(value)):
                call = textwrap.fill(f"pc.{name}{_parameters(value)}", 110, subsequent_indent="    ")
                yield f"```\n{call}\n```"
            yield from map(_as_list, inspect.getdoc(value).split("\n\n"))
            if inspect.isclass(value) and not dataclasses.is_dataclass(value) and (members := list(_members(value))):
                yield table(["Member", "Meaning"], members)


def _parameters(function: object) -> str:
    given = (x for x in inspect.signature(function).parameters.values() if x.name != "self")
    return str(inspect.Signature([x.replace(annotation=x.empty) for x in given]))


def _as_list(paragraph: str) -> str:
    """A paragraph whose lines each begin with the name of an argument reads better as a list."""
    items = re.split(r"(?<=\.)\n(?=`)", paragraph)
    return paragraph if len(items) < 3 else "\n".join(f"- {one_line(item)}" for item in items)


def _members(owner: type) -> Iterator[tuple[str, str]]:
    for name, member in vars(owner).items():
        if not name.startswith("_") or name == "__call__":
            parameters = "" if isinstance(member, property) else _parameters(getattr(owner, name))
            yield f"`{name}{parameters}`", inspect.getdoc(getattr(owner, name)) or ""


def commands() -> Iterator[str]:
    for name, module in command.COMMANDS.items():
        module.add_arguments(parser := argparse.ArgumentParser())
        yield from (f"### `placedc {name}`", module.__doc__, _options(parser))
    yield from ("### `placedc-opt`", _options(opt.make_parser(), [f"--{name_of(step)}" for step in opt.PASSES]))


def _options(parser: argparse.ArgumentParser, left_out: Iterable[str] = ()) -> str:
    def spelling(action: argparse.Action) -> str:
        value = "|".join(action.choices) if action.choices else action.metavar or action.dest.upper()
        if not action.option_strings:
            return {"?": f"[{value}]", "*": f"[{value} ...]"}.get(action.nargs, value)
        return ", ".join(action.option_strings) + ("" if action.nargs == 0 else f" {value}")

    actions = (x for x in parser._actions if not {"--help", *left_out} & set(x.option_strings))
    return table(["Argument", "Meaning"], ((f"`{spelling(x)}`", (x.help or "").replace("*", "\\*")) for x in actions))


def dialect() -> Iterator[str]:
    """Each op is shown as the dialect's test of its syntax writes it."""
    syntax = (ROOT / "test/lit/syntax.mlir").read_text()
    for heading, file in DIALECT.items():
        yield f"## {heading}"
        text = (ROOT / "dialects/placed" / file).read_text()
        for name, body in re.findall(r'^def \w+\s+: \w+<(?:"\w+", )?"(\w+)"(.*?)^}', text, re.DOTALL | re.MULTILINE):
            summary = re.search(r'summary = "(.*)";', body)[1]
            description = re.search(r"description = \[\{(.*?)\}\];", body, re.DOTALL)
            prefix = "#" if heading == "Attributes" else ""
            yield f"### `{prefix}placed.{name}`"
            yield one_line(f"{summary.removesuffix('.')}. {description[1] if description else ''}")
            if not prefix:
                example = re.search(rf"^( +)(%\w+ = )?placed\.{name}\b.*(\n\1[ ^}}].*)*", syntax, re.MULTILINE)
                assert example, f"test/lit/syntax.mlir needs an example of placed.{name}"
                yield f"```mlir\n{textwrap.dedent(example[0])}\n```"
    yield "## Attributes that passes leave for each other"
    yield "`ir/attributes.py` declares them. A port is an argument or a result of a function."
    rows = (
        (f"`{name}`", holder, kind.description, lifetime.made_in, lifetime.removed_in or "", meaning)
        for (holder, name), (kind, lifetime, meaning) in DECLARATIONS.items()
    )
    yield table(["Attribute", "On", "Type", "Made in", "Removed in", "Meaning"], rows)


def passes() -> Iterator[str]:
    for phase in PHASES:
        yield f"## The {phase.name} phase"
        yield importlib.import_module(f"placedc.passes.{phase.name}").__doc__
        for step in phase.steps:
            yield f"### `{name_of(step)}`"
            for paragraph in inspect.getdoc(inspect.getmodule(step)).split("\n\n"):
                yield f"```\n{paragraph}\n```" if paragraph.startswith(("Before:", "Refused:")) else paragraph


def current_files() -> dict[Path, str]:
    files = {DOCS / name: text for name, text in pictures().items()}
    files[DOCS / "walkthrough.md"] = with_current_ir((DOCS / "walkthrough.md").read_text())
    for part in (api, commands, dialect, passes):
        path, marker = DOCS / f"{part.__name__}.md", "<!-- Written from the code by `make docs`. -->"
        files[path] = "\n\n".join([path.read_text().partition(marker)[0] + marker, *part()]) + "\n"
    return files


if __name__ == "__main__":
    for path, text in current_files().items():
        path.write_text(text)
