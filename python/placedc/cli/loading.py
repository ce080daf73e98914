"""What the commands that run a plan share: its options, and calls with flat lists of tensors."""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np

import placedc
from placedc.cli.tensor_files import match_inputs, read_tensors
from placedc.errors import InputError
from placedc.plan.call_sizes import sizes_of_call
from placedc.plan.manifest import Entry, Manifest, PlacedTensor
from placedc.plan.paths import is_gguf
from placedc.plan.signature import Signature


def add_load_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--entry", metavar="NAME", help="which entry to call, if the plan has several")
    add_weights_argument(parser)
    add_thread_arguments(parser)
    parser.add_argument("--seed", type=int, metavar="N", help="makes random values repeat")


def add_thread_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, metavar="N", help="for all ranks together (default: one a core)")
    about = "the cores of each cpu rank, such as 0-7/8-15, or any (default: ranks are dealt over the NUMA nodes)"
    parser.add_argument("--cpus", metavar="CORES", help=about)


def add_weights_argument(parser: argparse.ArgumentParser, whose: str = "plan") -> None:
    about = f"a .safetensors file, an index, a folder or a hub id, to use in place of the {whose}'s weights"
    parser.add_argument("--weights", metavar="FROM", help=about)


def add_size_argument(parser: argparse.ArgumentParser, default: str) -> None:
    about = f"the value of a size that varies, such as batch=8 (default: {default})"
    parser.add_argument("--size", metavar="NAME=N", type=named_number, action="append", default=[], help=about)


def named_number(option: str) -> tuple[str, int]:
    name, _, number = option.partition("=")
    if not number.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME=N, such as batch=8, and not {option!r}")
    return name.strip(), int(number)


def is_language_model(name: str) -> bool:
    return name.startswith("hf:") or is_gguf(name)


def load(plan: placedc.Plan | str, arguments: argparse.Namespace, **options: Any) -> placedc.Runner:
    given = {name: getattr(arguments, name) for name in ("weights", "threads", "cpus", "seed")}
    return placedc.load(plan, **given, **options)


class FlatEntry:
    def __init__(self, entry: Entry) -> None:
        self.entry, self.name, self.signature = entry, entry.name, Signature.from_json(entry.signature)
        tensors = {tensor.name: tensor for role, tensor in entry.arguments if role == "input"}
        self.inputs: list[PlacedTensor] = [tensors[name] for name in self.signature.input_names]

    def sizes_of(self, inputs: Sequence[np.ndarray]) -> dict[str, int]:
        return sizes_of_call(self.entry, self.inputs, [array.shape for array in inputs])

    def fits(self, arrays: Sequence[np.ndarray]) -> bool:
        """By their shapes alone, in any order."""
        if not self.entry.symbols:
            return sorted(tensor.shape for tensor in self.inputs) == sorted(array.shape for array in arrays)
        return sorted(len(tensor.shape) for tensor in self.inputs) == sorted(array.ndim for array in arrays)

    def call(self, run: placedc.Runner, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        args, kwargs = self.signature.nest(inputs)
        outputs: list[np.ndarray] = []
        self.signature.output.collect(run.entries[self.name](*args, **kwargs), "", outputs)
        return dict(zip(self.signature.output_names, outputs, strict=True))


def entries_named(manifest: Manifest, name: str | None) -> list[FlatEntry]:
    """All of them, if no name is given."""
    entries = [FlatEntry(entry) for entry in manifest.entries if name in (None, entry.name)]
    if not entries:
        raise InputError(f"the plan has no entry {name!r}, only {', '.join(e.name for e in manifest.entries)}")
    return entries


def entry_for_file(manifest: Manifest, name: str | None, path: str) -> tuple[FlatEntry, list[np.ndarray]]:
    """The entry that the tensors in a file are for, and its inputs."""
    tensors, entries = read_tensors(path), entries_named(manifest, name)
    if len(entries) > 1:
        fitting = [entry for entry in entries if entry.fits(list(tensors.values()))]
        if len(fitting) != 1:
            names = ", ".join(entry.name for entry in entries)
            raise InputError(f"the shapes in {path} fit {len(fitting)} of the entries {names}: choose one with --entry")
        entries = fitting
    return entries[0], match_inputs(tensors, entries[0].inputs, path)
