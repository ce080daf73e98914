"""A plan at a glance: what a notebook shows, and the top of its web page."""

from xml.etree.ElementTree import Element

from placedc.formatting import duration_text, size_text
from placedc.plan.footprint import footprints
from placedc.plan.manifest import Manifest
from placedc.report.markup import html_table

_HEADINGS = ("Entry", "Workers", "Stages", "Microbatches", "Boxings", "Bytes moved", "Peak memory", "Predicted time")


def summary(manifest: Manifest) -> Element:
    peak, rows = max(used.total for used in footprints(manifest).values()), []
    for entry in manifest.entries:
        sizes = [boxing.bytes for boxing in manifest.boxings if boxing.entry == entry.name]
        counts = len(manifest.workers), max(len(entry.stages), 1), entry.microbatches, len(sizes)
        time = duration_text(entry.overview.seconds) if entry.overview else ""
        rows.append((entry.name, *map(str, counts), size_text(sum(sizes)), size_text(peak), time))
    return html_table(_HEADINGS, rows)
