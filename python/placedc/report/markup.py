"""HTML as a tree, so that every name in it stays text."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, tostring

Child = Element | str


def element(tag: str, *children: Child, **attributes: str) -> Element:
    """`tag` may carry classes, as in "div.row"."""
    name, *classes = tag.split(".")
    parent = Element(name, {**attributes, "class": " ".join(classes)} if classes else attributes)
    for child in children:
        if not isinstance(child, str):
            parent.append(child)
        elif len(parent):
            parent[-1].tail = (parent[-1].tail or "") + child
        else:
            parent.text = (parent.text or "") + child
    return parent


def html_table(headings: Sequence[str], rows: Iterable[Sequence[Child]]) -> Element:
    body = (element("tr", *(element("td", cell) for cell in row)) for row in rows)
    return element("table", element("tr", *(element("th", heading) for heading in headings)), *body)


def html_text(root: Element) -> str:
    return tostring(root, encoding="unicode", method="html")
