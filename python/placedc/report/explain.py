"""A plan as text: its entries, layouts, boxing and memory."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import PurePath

from placedc.formatting import any_layer, duration_text, size_text, table, tensor_text
from placedc.layout import broadcast
from placedc.plan.call_sizes import Condition
from placedc.plan.footprint import footprints
from placedc.plan.manifest import CudaCode, Entry, Manifest, PlacedTensor
from placedc.plan.program import Gemm, Run, Usage
from placedc.plan.signature import RANDOM_STATE, SIZE_OUTPUT
from placedc.report.sized import at_sizes


def explain(manifest: Manifest, sizes: Mapping[str, int]) -> str:
    sized = at_sizes(manifest, sizes)
    cpu, cuda = manifest.cpu, manifest.cuda
    needs = [" ".join([cpu.architecture, *cpu.features])] if cpu else []
    if cuda:
        needs.append(f"an NVIDIA GPU (machine code for {', '.join(f'sm_{x}' for x in cuda.architectures)}, and PTX)")
    sections = [
        [f"Workers: {', '.join(manifest.worker_names)}", f"Needs: {'; '.join(needs)}"],
        *(_entry(sized, x, _sizes(entry, sizes)) for entry, x in zip(manifest.entries, sized.entries, strict=True)),
        _weights(manifest),
        _memory(manifest),
    ]
    # Names come from the file, and must not be able to steer a terminal.
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", "\n\n".join("\n".join(section) for section in sections))


def _described(tensor: PlacedTensor) -> tuple[str, str]:
    return tensor_text(tensor.sizes, tensor.dtype_name), str(tensor.layout)


def _sizes(entry: Entry, given: Mapping[str, int]) -> list[str]:
    if not entry.symbols:
        return []
    here = {name: f" (here {value})" for name, value in given.items()}
    each = (f"{x.name} from {x.low} to {x.high}{here.get(x.name, '')}" for x in entry.symbols)
    conditions = (f"  Condition: {size} {relation} 0" for size, relation in map(Condition.parse, entry.conditions))
    return [f"  Sizes: {', '.join(each)}. Time and memory are for the largest call.", *conditions]


def _entry(manifest: Manifest, entry: Entry, sizes: list[str]) -> Iterator[str]:
    kernels = max((sum(isinstance(step, Run) for step in program.steps) for program in entry.programs), default=0)
    yield f"Entry {entry.name}: up to {kernels} kernels a rank" + " in each block" * bool(entry.control)
    yield from sizes
    if entry.overview:
        yield f"  Predicted time: {duration_text(entry.overview.seconds)}"
    ports = [*entry.arguments, *(result for result in entry.results if result[0] == "output")]
    shown = [(role, x) for role, x in ports if role != "state" and not x.name.startswith(SIZE_OUTPUT)]
    yield from table((role, tensor.name, *_described(tensor)) for role, tensor in shown)
    if len(entry.stages) > 1 or entry.microbatches > 1:
        yield from _stages(entry)
    if manifest.cuda:
        yield from _launches(manifest.cuda, manifest.worker_names, entry)
    boxings = [boxing for boxing in manifest.boxings if boxing.entry == entry.name]
    if not boxings:
        yield "  No boxing: nothing moves between ranks."
        return
    yield f"\n  Boxing: {len(boxings)} a call, moving {size_text(sum(boxing.bytes for boxing in boxings))}"
    alike = Counter(
        (
            b.kind,
            b.tensor,
            f"{b.before} -> {b.after}",
            size_text(b.bytes),
            PurePath(b.source).name,
            any_layer(b.module),
        )
        for b in boxings
    )
    yield from table((f"{count} x", *row) for row, count in alike.items())


def _launches(code: CudaCode, workers: list[str], entry: Entry) -> Iterator[str]:
    """Of the cuda rank that has the most, with the kernels that move the most bytes first."""
    programs = (program for program in entry.programs if workers[program.workers[0]].startswith("cuda"))
    runs = max(([step for step in program.steps if isinstance(step, Run)] for program in programs), key=len, default=[])
    usage, counts = code.usage or [Usage(0)] * len(code.kernels), Counter(run.kernel for run in runs)
    if not runs:
        return
    yield f"\n  Launches: {len(runs)} a call, moving {size_text(sum(usage[run.kernel].moved for run in runs))}"
    first = {run.kernel: run for run in reversed(runs)}
    rows = [("", "kernel", "grid", "registers", "bytes", "source", "module")]
    for number in sorted(counts, key=lambda number: -counts[number] * usage[number].moved):
        kernel, (moved, registers, spilled), run = code.kernels[number], usage[number], first[number]
        if isinstance(kernel, Gemm):
            name, grid = "cuBLASLt", f"{kernel.batches} of {kernel.rows} x {kernel.depth} x {kernel.columns}"
        else:
            name, grid = kernel.symbol, f"{kernel.blocks} x {kernel.threads}"
        held = f"{registers}, and {size_text(spilled)} spilled" if spilled else str(registers or "")
        where = PurePath(run.source).name, any_layer(run.module)
        rows.append((f"{counts[number]} x", name, grid, held, size_text(moved), *where))
    yield from table(rows)


def _stages(entry: Entry) -> Iterator[str]:
    yield f"\n  Stages: {len(entry.stages)}; microbatches: {entry.microbatches}"
    for_each = ((x.placement, " ... ".join(dict.fromkeys((x.first_module, x.last_module)))) for x in entry.stages)
    yield from table((f"stage {number}", *row) for number, row in enumerate(for_each))


def _weights(manifest: Manifest) -> Iterator[str]:
    stored = [shard.tensor for shard in manifest.shards if shard.tensor.name not in manifest.states]
    tensors = [tensor for tensor in dict.fromkeys([*stored, *manifest.states.values()]) if tensor.name != RANDOM_STATE]
    shared = [tensor for tensor in tensors if any(sbp != broadcast for sbp in tensor.layout.sbp)]
    yield f"Weights: {len(shared)} split or partial, {len(tensors) - len(shared)} whole on each of their ranks"
    alike = Counter((any_layer(tensor.name), *_described(tensor)) for tensor in shared)
    yield from table((f"{count} x", *row) for row, count in alike.items())


def _memory(manifest: Manifest) -> Iterator[str]:
    yield "Memory"
    rows = [
        (worker, *map(size_text, (used.weights, used.folded, used.ports, used.working, used.received, used.total)))
        for worker, used in footprints(manifest).items()
    ]
    yield from table([("worker", "weights", "folded", "in and out", "working", "MPI buffers", "peak"), *rows])
