"""Draws the tables of against_peers.py, from the standard input, as one bar chart in the file that is named."""

import sys

import matplotlib.pyplot as plt

COLOURS = {"placedc": "#1f6fb2", "onnx-runtime": "#e0a030", "openvino": "#7a5fa8", "aot-inductor": "#c8553d"}


def read_ratios() -> dict[str, dict[str, float]]:
    """By workload and contender, its time over the first contender's."""
    ratios: dict[str, dict[str, float]] = {}
    for line in sys.stdin:
        cells = [cell.strip() for cell in line.strip().strip("|").split("|")]
        if cells[1:2] == ["ms"]:
            current = ratios[cells[0]] = {}
        elif ratios and len(cells) > 2 and cells[2].replace(".", "").isdigit():
            current[cells[0]] = float(cells[2])
    return {name: row for name, row in ratios.items() if set(COLOURS) - {"placedc"} <= set(row)}


def main(path: str) -> None:
    ratios = read_ratios()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "placedc"})
    figure, axes = plt.subplots(figsize=(9, 3.2), layout="constrained")
    for number, (name, colour) in enumerate(COLOURS.items()):
        heights = [row.get(name, 1.0) for row in ratios.values()]
        bars = axes.bar([x + (number - 1.5) / 5 for x in range(len(ratios))], heights, 0.19, color=colour, label=name)
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.set_xticks(range(len(ratios)), list(ratios))
    axes.set_ylabel("time over placedc's, fp32")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(COLOURS), frameon=False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main(sys.argv[1])
