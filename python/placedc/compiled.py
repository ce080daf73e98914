"""A compiled program."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from placedc.errors import PlanError
from placedc.layout import Layout
from placedc.plan.file import PathLike, PlanFile, Stream, fingerprint, write_plan
from placedc.plan.footprint import Footprint, footprints
from placedc.plan.lazy_array import LazyArray
from placedc.plan.manifest import Boxing, Entry, Manifest, PlacedTensor
from placedc.plan.program import Role
from placedc.plan.storing import Watch, shard_pieces, shards_filled_by
from placedc.plan.weights import INIT, Stored, storage_order


class Unread(NamedTuple):
    """Weights that are still in their checkpoint. Saving or loading the plan reads them, a slab at a time."""

    weights: Mapping[str, LazyArray]  # by key
    watch: Watch


class Plan:
    """Native kernels, weights, and for each rank a fixed schedule over fixed memory. `pc.load` runs it."""

    def __init__(self, manifest: Manifest, code: bytes, stored: Stored, images: Sequence[bytes] = ()) -> None:
        self.manifest, self.code, self.stored = manifest, code, stored
        self.images = list(images)  # the cubins and the PTX
        self.unread: Unread | None = None

    @staticmethod
    def open(path: PathLike, mmap: bool = False) -> "Plan":
        """Reads and verifies a plan, without running any of it.

        With `mmap` its weights stay in the file's pages, which processes share. The file must then not be written to.
        """
        file = PlanFile(path)
        return Plan.read(file, range(len(file.manifest.shards)), mmap)

    @staticmethod
    def read(file: PlanFile, shards: Iterable[int], mmap: bool = False) -> "Plan":
        """The code and these shards. The others are neither read nor verified."""
        manifest, wanted = file.manifest, set(shards)
        blob_of = _blob_numbers(manifest)
        # The weights that can be replaced lie apart from the rest, so that replacing them frees their memory.
        fixed = {number for number in wanted if manifest.shards[number].tensor.name in manifest.fixed_weights}
        found: dict[int, np.ndarray] = {}
        for group in (fixed, wanted - fixed):
            found |= file.blobs(sorted(blob_of[number] for number in group), mmap)
        first_image = 1 + len(manifest.shards)
        programs = [0, *range(first_image, first_image + (manifest.cuda.images if manifest.cuda else 0))]
        found |= file.blobs(programs)
        code, *images = (found[blob].tobytes() if blob in found else b"" for blob in programs)
        return Plan(manifest, code, [found.get(blob_of[number]) for number in range(len(blob_of))], images)

    def save(self, path: PathLike, weights: bool = True) -> None:
        """Writes the plan atomically. Without `weights`, those of the module's state_dict must be given at load."""
        if not isinstance(weights, int | np.bool_):
            raise PlanError(f"`weights` must be True or False, not a {type(weights).__name__}: pc.load takes others")
        stream = self._stream(self.unread) if weights and self.unread else None
        attachments = {key: x for key, x in self.manifest.attachments.items() if weights or key != INIT}
        write_plan(path, msgspec.structs.replace(self.manifest, attachments=attachments), self._blobs(weights), stream)

    def fingerprint(self) -> str:
        """A checksum of everything in the plan, but for weights that are still in their checkpoint."""
        return fingerprint(self.manifest, self._blobs(weights=True))

    def _stream(self, unread: Unread) -> Stream:
        manifest, blob_of = self.manifest, _blob_numbers(self.manifest)
        numbers = shards_filled_by(manifest, unread.weights)
        sizes = {blob_of[number]: manifest.shards[number].stored_bytes for number in numbers}
        pieces = unread.watch(shard_pieces(manifest, unread.weights, numbers, PlanError), sum(sizes.values()))
        return Stream(sizes, ((blob_of[number], piece) for number, piece in pieces))

    def _blobs(self, weights: bool) -> Stored:
        names = self.manifest.weights
        pairs = zip(self.manifest.shards, self.stored, strict=True)
        kept = [memory if weights or not names[shard.tensor.name] else None for shard, memory in pairs]
        order = storage_order(self.manifest.shards)
        code, *images = (np.frombuffer(blob, np.uint8) for blob in (self.code, *self.images))
        return [code, *(kept[n] for n in order), *images]

    def explain(self, sizes: Mapping[str, int] | None = None) -> str:
        """The layouts, stages, boxing and memory, as text. With `sizes`, shapes and boxing are those of such a call."""
        from placedc.report.explain import explain  # not at the top: loading a plan needs no report

        return explain(self.manifest, sizes or {})

    def save_layout(self, path: PathLike) -> None:
        """Writes a TOML file from which `pc.compile(layout=path)` makes the same plan, without a search."""
        self.manifest.layout.save(path)

    @property
    def predicted_seconds(self) -> dict[str, float]:
        """By entry, the time of one call under the cost model."""
        return {entry.name: entry.overview.seconds for entry in self.manifest.entries if entry.overview}

    @property
    def boxings(self) -> list[Boxing]:
        """Each change of layout that moves data, with its `kind`, its `bytes` in one call, and its `source` line."""
        return list(self.manifest.boxings)

    @property
    def weight_bytes(self) -> dict[int, int]:
        """By rank, the weights that it uses."""
        return self._by_rank(lambda footprint: footprint.weights)

    @property
    def peak_bytes(self) -> dict[int, int]:
        """By rank, all the memory that it needs, whether it runs as a thread or as a process."""
        return self._by_rank(lambda footprint: footprint.total)

    @property
    def input_layouts(self) -> dict[str, Layout]:
        """By name; with several entries, by `entry.name`."""
        return self._layouts("input", lambda entry: entry.arguments)

    @property
    def output_layouts(self) -> dict[str, Layout]:
        """By the output's dotted path, or `output` if it is one tensor."""
        return self._layouts("output", lambda entry: entry.results)

    def __repr__(self) -> str:
        entries = ", ".join(entry.name for entry in self.manifest.entries)
        return f"<Plan {entries} on {', '.join(self.manifest.worker_names)}>"

    def _repr_html_(self) -> str:
        from placedc.report.markup import html_text
        from placedc.report.summary import summary

        return html_text(summary(self.manifest))

    def _by_rank(self, size: Callable[[Footprint], int]) -> dict[int, int]:
        sizes: Counter[int] = Counter()
        for worker, footprint in footprints(self.manifest).items():
            sizes[worker.rank] += size(footprint)
        return dict(sorted(sizes.items()))

    def _layouts(self, wanted: Role, ports: Callable[[Entry], list[tuple[Role, PlacedTensor]]]) -> dict[str, Layout]:
        entries = self.manifest.entries
        return {
            f"{entry.name}.{tensor.name}" if len(entries) > 1 else tensor.name: tensor.layout
            for entry in entries
            for role, tensor in ports(entry)
            if role == wanted
        }


def _blob_numbers(manifest: Manifest) -> dict[int, int]:
    """By the number of each shard."""
    return {number: blob for blob, number in enumerate(storage_order(manifest.shards), 1)}
