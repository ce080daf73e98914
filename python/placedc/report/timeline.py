"""A schedule as bars on tracks: the cost model's, or that of a trace from `placedc bench`."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import msgspec

from placedc.errors import InputError
from placedc.formatting import duration_text
from placedc.plan.manifest import Manifest
from placedc.plan.overview import Overview, Span, layer_of
from placedc.plan.program import Run
from placedc.report.markup import element


class Bar(NamedTuple):
    start: float
    length: float
    colour: str  # a class in page.css
    title: str


Tracks = Mapping[str, list[Span]]


class _Event(msgspec.Struct):
    ph: str
    name: str
    pid: int
    tid: int = 0
    ts: float = 0  # microseconds
    dur: float = 0
    args: dict[str, str] = {}


class _Trace(msgspec.Struct, rename="camel"):
    trace_events: list[_Event]


def predicted_tracks(overview: Overview) -> Tracks:
    tracks = defaultdict(list)
    for span in overview.spans:
        tracks[span.placement].append(span)
    return tracks


def measured_tracks(path: str, manifest: Manifest) -> Tracks:
    try:
        events = msgspec.json.decode(Path(path).read_bytes(), type=_Trace).trace_events
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is not a trace from `placedc bench --trace`: {error}") from None
    workers = {event.pid: event.args.get("name") for event in events if event.ph == "M"}
    kernels = sorted((event for event in events if event.ph == "X"), key=lambda x: (x.pid, x.tid, x.ts))
    steps = (step for entry in manifest.entries for program in entry.programs for step in program.steps)
    sources = {step.source for step in steps if isinstance(step, Run)}
    is_foreign = any(x.pid not in workers or x.args.get("source") not in sources for x in kernels)
    if is_foreign or workers != dict(enumerate(manifest.worker_names)):
        raise InputError(f"{path} is a trace of another plan")
    tracks = defaultdict(list)
    for x in kernels:
        name = f"{workers[x.pid]}, thread {x.tid}"
        tracks[name].append(Span(name, x.ts / 1e6, x.dur / 1e6, False, x.name))
    return tracks


def timeline(tracks: Tracks) -> Iterator[Element]:
    end = max((span.start + span.seconds for spans in tracks.values() for span in spans), default=0)
    legend = [element("span.sbp.even", "kernels"), element("span.sbp.boxing", "boxing")]
    has_boxing = any(span.is_boxing for spans in tracks.values() for span in spans)
    yield element("p", *legend[: 1 + has_boxing], f" {duration_text(end)} from left to right. Gaps are waits.")
    for name, spans in tracks.items():
        yield track(element("div", name), _bars(spans), end)


def track(label: Element, bars: Iterable[Bar], end: float) -> Element:
    end = end or 1
    boxes = (
        element(f"div.{x.colour}", style=f"left:{x.start / end:.3%};width:{x.length / end:.3%}", title=x.title)
        for x in bars
    )
    return element("div.row", label, element("div.track", *boxes))


def _bars(spans: list[Span]) -> Iterator[Bar]:
    """The shade changes from each layer to the next."""
    shades, shade, layer = itertools.cycle(("even", "odd")), "", None
    for span in spans:
        if not span.is_boxing and layer != layer_of(span.label):
            shade, layer = next(shades), layer_of(span.label)
        title = f"{span.label}: {duration_text(span.seconds)}"
        yield Bar(span.start, span.seconds, "boxing" if span.is_boxing else shade, title)
