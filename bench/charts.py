"""The manual's charts."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure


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
