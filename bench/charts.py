"""The manual's charts."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

Point = tuple[float, float]


def scatter(path: Path, panels: Mapping[str, Mapping[str, Mapping[str, Point]]]) -> None:
    """Each panel has series, and each series has named points of megabytes and KL."""
    figure = Figure(figsize=(6 * len(panels), 5), layout="constrained")
    for index, (title, series) in enumerate(panels.items()):
        axes = figure.add_subplot(1, len(panels), index + 1)
        for (label, points), marker in zip(series.items(), "osD^v", strict=False):
            sizes, kls = zip(*points.values(), strict=True)
            axes.scatter(sizes, kls, label=label, marker=marker, s=22)
            for name, point in points.items():
                side = (-4, "right") if label == "llama.cpp" else (4, "left")
                axes.annotate(
                    name,
                    point,
                    (side[0], 0),
                    textcoords="offset points",
                    ha=side[1],
                    va="center",
                    fontsize=7,
                )
        axes.set(title=title, xlabel="MB of tensors", ylabel="mean KL", yscale="log")
        axes.margins(x=0.1)
        axes.grid(alpha=0.25)
        axes.legend()
    figure.savefig(path, dpi=90)


def bars(path: Path, panels: Mapping[str, Mapping[str, float]]) -> None:
    """Each panel has named values. Ours are blue, and the peers' and the limits grey."""
    figure = Figure(figsize=(4.5 * len(panels), 4), layout="constrained")
    for index, (title, values) in enumerate(panels.items()):
        axes = figure.add_subplot(1, len(panels), index + 1)
        colours = ["0.65" if name.startswith(("llama", "cp")) else "C0" for name in values]
        drawn = axes.barh(list(values), list(values.values()), color=colours)
        axes.bar_label(drawn, fmt="%.3g", padding=3, fontsize=8)
        axes.set_title(title, fontsize=10)
        axes.margins(x=0.15)
        axes.invert_yaxis()
    figure.savefig(path, dpi=90)
