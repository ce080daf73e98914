"""The model by stage and module, coloured by layout. Layers that are laid out alike share a row."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from placedc.formatting import duration_text
from placedc.layout import Partial, Sbp, Split, as_sbp
from placedc.plan.overview import ModuleCost, layer_of
from placedc.report.markup import element

SPLIT_COLOURS = 4


def model_map(parts: Sequence[ModuleCost]) -> Iterator[Element]:
    stages: dict[str, dict[str, list[ModuleCost]]] = defaultdict(lambda: defaultdict(list))
    for part in parts:
        stages[part.placement][layer_of(part.module)].append(part)
    yield element(
        "p",
        "The result of each module's slowest op, on each mesh axis: ",
        *(_badge(Split(0)), "split along a dimension, ", _badge(Partial()), "still to be combined, or "),
        *(_badge(as_sbp("B")[0]), "whole on every rank."),
    )
    for number, (placement, layers) in enumerate(stages.items()):
        yield element("h3", f"Stage {number} on {placement}" if len(stages) > 1 else f"On {placement}")
        alike = defaultdict(list)
        for layer, members in layers.items():
            inside = tuple((part.module.removeprefix(layer), part.sbp, part.op) for part in members)
            alike[layer.rstrip("0123456789"), inside].append(layer)
        for names in alike.values():
            seconds = sum(part.seconds for name in names for part in layers[name])
            label = (names[0] or "the model itself") + (f" and {len(names) - 1} alike" if names[1:] else "")
            heading = element("div", f"{label} ", element("small", duration_text(seconds)), title=", ".join(names))
            yield element("div.row", heading, element("div.parts", *(_part(x, names[0]) for x in layers[names[0]])))


def _part(part: ModuleCost, layer: str) -> Element:
    name = part.module.removeprefix(layer).lstrip(".")
    title = f"{part.module}: {part.op} gives [{part.sbp}]; {duration_text(part.seconds)} in all"
    return element("div.part", f"{name} " if name else "", *map(_badge, as_sbp(part.sbp)), title=title)


def _badge(sbp: Sbp) -> Element:
    if isinstance(sbp, Split):
        return element(f"span.sbp.split{sbp.dim % SPLIT_COLOURS}", repr(Split(sbp.dim)))
    return element("span.sbp.partial" if isinstance(sbp, Partial) else "span.sbp.whole", repr(sbp))
