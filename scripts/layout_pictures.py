"""Draws the pictures of docs/sbp.md from real shards."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

import placedc as pc

CELL, GAP, TOP = 24, 14, 56
COLOURS = ("#cfe3f7", "#fbdcb8", "#cfe9cf", "#e6d5f0")  # by rank
LINE, MESH = "cpu:0,1", "cpu:0,1/2,3"


class Picture:
    """Panels from left to right. A panel shows the ranks' shards, arranged as their mesh is."""

    def __init__(self) -> None:
        self._root = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif"})
        self._add("rect", width="100%", height="100%", fill="white")
        self._left, self._bottom = GAP, 0

    def whole(self, title: str, array: np.ndarray) -> None:
        self._panel(title, [[("", array, "#eeeeee")]])

    def shards(self, title: str, tensor: pc.GlobalTensor) -> None:
        rows = np.reshape(tensor.placement.ranks, (tensor.placement.mesh[0], -1)).tolist()
        self._panel(title, [[(f"rank {rank}", tensor.to_local(rank), COLOURS[rank]) for rank in row] for row in rows])

    def text(self) -> str:
        self._root.attrib |= {"width": str(self._left - GAP), "height": str(self._bottom)}
        indent(self._root, "")
        return tostring(self._root, encoding="unicode") + "\n"

    def _panel(self, title: str, rows: list[list[tuple[str, np.ndarray, str]]]) -> None:
        height, width = (max(part.shape[dim] for row in rows for _, part, _ in row) * CELL for dim in (0, 1))
        self._add("text", title, x=self._left, y=24, font_size=14, font_weight="bold")
        for down, row in enumerate(rows):
            for across, (label, part, colour) in enumerate(row):
                x, y = self._left + across * (width + GAP), TOP + down * (height + 2 * GAP)
                self._add("text", label, x=x, y=y - 5, font_size=11, fill="#555555")
                for (i, j), value in np.ndenumerate(part):
                    left, top = x + j * CELL, y + i * CELL
                    self._add("rect", x=left, y=top, width=CELL, height=CELL, fill=colour, stroke="#777777")
                    self._add("text", str(value), x=left + CELL // 2, y=top + 16, font_size=12, text_anchor="middle")
                self._bottom = max(self._bottom, y + height + GAP)
        self._left += max(len(rows[0]) * (width + GAP) - GAP, 8 * len(title)) + 2 * GAP

    def _add(self, tag: str, text: str = "", **attributes: object) -> None:
        SubElement(self._root, tag, {key.replace("_", "-"): str(x) for key, x in attributes.items()}).text = text


def line() -> Picture:
    picture, x = Picture(), np.arange(1, 9).reshape(2, 4)
    picture.whole("The tensor", x)
    for sbp in ("S(0)", "S(1)", "B"):
        picture.shards(sbp, pc.global_tensor(x, LINE, sbp))
    picture.shards("P", pc.from_local({0: x - x // 2, 1: x // 2}, LINE, "P"))
    return picture


def mesh() -> Picture:
    picture, x = Picture(), np.arange(1, 13).reshape(3, 4)
    picture.whole("The tensor", x)
    for sbp in ("S(0),B", "B,S(1)", "S(0),S(1)"):
        picture.shards(sbp, pc.global_tensor(x, MESH, sbp))
    return picture


def matmul() -> Picture:
    picture = Picture()
    x = pc.global_tensor(np.array([[1, 2, 0, 1], [0, 1, 3, 2]]), LINE, "S(1)")
    w = pc.global_tensor(np.array([[1, 0], [2, 1], [1, 2], [3, 1]]), LINE, "S(0)")
    y = pc.from_local({rank: x.to_local(rank) @ w.to_local(rank) for rank in (0, 1)}, LINE, "P")
    for title, tensor in {"x is S(1)": x, "w is S(0)": w, "x @ w is P": y, "Boxed to B": y.to_global(sbp="B")}.items():
        picture.shards(title, tensor)
    return picture


def pictures() -> dict[str, str]:
    return {f"sbp-{draw.__name__}.svg": draw().text() for draw in (line, mesh, matmul)}
