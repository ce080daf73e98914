"""The profile that `placedc bench` prints, and the trace that it writes."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import numpy as np

from placedc.errors import InputError
from placedc.formatting import any_layer, duration_text, table
from placedc.plan.atomic import saving
from placedc.plan.manifest import Manifest
from placedc.plan.program import CpuKernel
from placedc.report.roofline import Roofline
from placedc.runtime.profile import Event

ROWS = 15


def profile_lines(manifest: Manifest, calls: Sequence[list[Event]], roofline: Roofline, threads: int) -> Iterator[str]:
    """Times are medians over `calls`."""
    events = calls[0]
    seconds = np.median([[event.duration for event in call] for call in calls], axis=0) / 1e9
    workers = sorted({event.worker for event in events})
    share = max(1 / len(workers), 1 / threads)  # of the machine, for each worker
    groups: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for number, event in enumerate(events):
        kind = _kernel(manifest, event).symbol.partition("_")[0]
        groups[kind, PurePath(event.step.source).name, any_layer(event.step.module)].append(number)

    yield (
        f"Ceilings on {threads} threads: {roofline.flops / 1e9:.0f} GFLOP/s, {roofline.memory_bytes / 1e9:.0f} GB/s "
        f"for the weights, {roofline.cache_bytes / 1e9:.0f} GB/s from the cache"
    )
    rows: list[Sequence[object]] = [("time", "share", "runs", "of roofline", "kernel", "source", "module")]
    ranked = sorted(groups.items(), key=lambda group: -seconds[group[1]].sum())
    for names, numbers in ranked[:ROWS]:
        spent = max(seconds[numbers].sum(), 1e-9)
        least = sum(_least_seconds(_kernel(manifest, events[n]), events[n], roofline) for n in numbers) / share
        is_known = not any(_kernel(manifest, events[n]).cost.extents for n in numbers)  # or else it depends on data
        efficiency = f"{least / spent:.0%}" if is_known else ""
        rows.append((duration_text(spent), f"{spent / seconds.sum():.1%}", len(numbers), efficiency, *names))
    if rest := [number for _, numbers in ranked[ROWS:] for number in numbers]:
        rows.append(
            (
                duration_text(seconds[rest].sum()),
                f"{seconds[rest].sum() / seconds.sum():.1%}",
                len(rest),
                "",
                "others",
                "",
                "",
            )
        )
    yield from table(rows)
    for worker in workers:
        busy, whole = np.median([busy_and_whole(call, worker) for call in calls], axis=0)
        waiting = whole - busy
        times = f"busy {duration_text(busy)}, waiting {duration_text(waiting)}"
        yield f"{manifest.workers[worker]}: {times} ({waiting / whole:.1%})"


def busy_and_whole(call: list[Event], worker: int) -> tuple[float, float]:
    """Seconds: in the worker's kernels, and from the first kernel's start to the last one's end on any worker."""
    whole = np.ptp(np.concatenate([event.spans for event in call]))
    return sum(event.duration for event in call if event.worker == worker) / 1e9, max(whole, 1) / 1e9


def write_trace(path: str, manifest: Manifest, calls: Sequence[list[Event]]) -> None:
    """In the Trace Event format, which ui.perfetto.dev opens: a process for each worker, a track for each thread."""
    events = [event for call in calls for event in call]
    origin = min((int(event.spans.min()) for event in events), default=0)
    records: list[dict[str, object]] = [
        {"ph": "M", "name": "process_name", "pid": number, "args": {"name": name}}
        for number, name in enumerate(manifest.worker_names)
    ]
    for event in events:
        symbol = _kernel(manifest, event).symbol
        labels = {
            "ph": "X",
            "name": event.step.module or symbol,
            "args": {"kernel": symbol, "source": event.step.source},
        }
        for thread, (start, end) in enumerate(event.spans.tolist()):
            records.append(
                {**labels, "pid": event.worker, "tid": thread, "ts": (start - origin) / 1e3, "dur": (end - start) / 1e3}
            )
    with saving(path, InputError) as file:
        file.write(json.dumps({"traceEvents": records}).encode())


def _kernel(manifest: Manifest, event: Event) -> CpuKernel:
    assert manifest.cpu
    return manifest.cpu.kernels[event.step.kernel]


def _least_seconds(kernel: CpuKernel, event: Event, roofline: Roofline) -> float:
    """Seconds on the whole machine, if weights and state come from memory and the rest from the cache."""
    places = zip(event.step.operands, kernel.cost.sizes, strict=True)
    far = sum(size for place, size in places if place.space in ("parameter", "folded", "argument"))
    return max(
        kernel.cost.flops / roofline.flops,
        far / roofline.memory_bytes,
        sum(kernel.cost.sizes) / roofline.cache_bytes,
    )
