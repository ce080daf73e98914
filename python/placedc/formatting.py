"""Sizes, times, tensors and tables as text, for messages and reports."""

import re
from collections.abc import Iterable, Iterator, Sequence


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024 or unit == "GiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def duration_text(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def tensor_text(shape: Sequence[object], dtype_name: str) -> str:
    return f"{dtype_name}[{', '.join(map(str, shape))}]"


def first_names(names: Sequence[str], shown: int = 5) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def table(rows: Iterable[Sequence[object]]) -> Iterator[str]:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return (
        "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells
    )


def any_layer(name: str) -> str:
    """Repeated layers share a line."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", name)
