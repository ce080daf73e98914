"""`placedc explain --html`: one page that needs no script and no network."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import PurePath
from xml.etree.ElementTree import Element

from placedc.formatting import size_text
from placedc.plan.footprint import footprints
from placedc.plan.manifest import Boxing, Manifest
from placedc.plan.overview import Overview
from placedc.report.markup import element, html_table, html_text
from placedc.report.model_map import model_map
from placedc.report.summary import summary
from placedc.report.timeline import Bar, Tracks, predicted_tracks, timeline, track

_POLICY = {"http-equiv": "Content-Security-Policy", "content": "default-src 'none'; style-src 'unsafe-inline'"}
_MEMORY = {
    "weights": "weights",
    "folded": "folded",
    "ports": "in and out",
    "working": "working",
    "received": "MPI buffers",
}


def page(manifest: Manifest, title: str, measured: Tracks | None = None) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    head = (
        element("meta", charset="utf-8"),
        element("meta", **_POLICY),
        element("title", title),
        element("style", style),
    )
    body = [element("h1", title), summary(manifest)]
    for entry in manifest.entries:
        of_entry = f" of {entry.name}" if len(manifest.entries) > 1 else ""
        overview = entry.overview or Overview(0, [], [], [])
        body += [element("h2", f"Modules{of_entry}"), *model_map(overview.parts)]
        body += [element("h2", f"Boxing{of_entry}"), _boxings(x for x in manifest.boxings if x.entry == entry.name)]
        if overview.replicated:
            body += [element("h2", f"Replicated ops{of_entry}"), *_replicated(overview)]
        if measured is None:
            body += [element("h2", f"Predicted schedule{of_entry}"), *timeline(predicted_tracks(overview))]
    if measured is not None:
        body += [element("h2", "Measured schedule"), *timeline(measured)]
    body += [element("h2", "Memory"), *_memory(manifest)]
    return "<!doctype html>\n" + html_text(element("html", element("head", *head), element("body", *body), lang="en"))


def _counted(rows: Iterable[tuple[str, ...]], named: int) -> Iterator[tuple[str, ...]]:
    """Rows that differ only in the layer numbers in their last `named` cells become one."""
    alike = defaultdict(list)
    for row in rows:
        names = (re.sub(r"(?<![^. ])\d+(?![^. ])", "*", cell) for cell in row[-named:])
        alike[(*row[:-named], *names)].append(row)
    for pattern, group in alike.items():
        yield str(len(group)), *(pattern if len(set(group)) > 1 else group[0])


def _boxings(boxings: Iterable[Boxing]) -> Element:
    rows = [
        (x.kind, size_text(x.bytes), x.tensor, PurePath(x.source).name, x.reason)
        for x in sorted(boxings, key=lambda boxing: -boxing.bytes)
    ]
    if not rows:
        return element("p", "Nothing moves between ranks.")
    return html_table(("Count", "Kind", "Bytes each", "Tensor", "Source", "Reason"), _counted(rows, 1))


def _replicated(overview: Overview) -> Iterator[Element]:
    yield element("p", "Every rank of a mesh axis repeats these, on an operand that was split until it was gathered.")
    rows = ((x.op, x.tensor, x.before, PurePath(x.source).name, x.module) for x in overview.replicated)
    yield html_table(("Count", "Op", "Operand", "Was", "Source", "Module"), _counted(rows, 1))


def _memory(manifest: Manifest) -> Iterator[Element]:
    alike = defaultdict(list)
    for worker, used in footprints(manifest).items():
        alike[tuple(getattr(used, field) for field in _MEMORY)].append(str(worker))
    yield element("p", *(element(f"span.sbp.{field}", label) for field, label in _MEMORY.items()))
    for sizes, workers in alike.items():
        bars = [
            Bar(sum(sizes[:number]), size, field, f"{label}: {size_text(size)}")
            for number, (size, (field, label)) in enumerate(zip(sizes, _MEMORY.items(), strict=True))
            if size
        ]
        who = ", ".join(workers) if len(workers) < 3 else f"{workers[0]} and {len(workers) - 1} more"
        label = element("div", f"{who}: {size_text(sum(sizes))}", title=", ".join(workers))
        yield track(label, bars, max(map(sum, alike)))
