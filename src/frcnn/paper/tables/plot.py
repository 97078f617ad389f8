"""The plot of several detectors' scores against their times."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from frcnn.report.saving import save_plot

Points = Mapping[str, tuple[float, float]]
"""Each detector's milliseconds and mAP, by its name."""


def plot_lineage(panels: Mapping[str, Points], path: Path) -> None:
    figure = Figure(figsize=(5 * len(panels), 3.8), layout="constrained")
    names = list(dict.fromkeys(name for points in panels.values() for name in points))
    for axes, (title, points) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for name, point in points.items():
            axes.plot(*point, "o", color=f"C{names.index(name)}")
            axes.annotate(name, point, (0, 6), textcoords="offset points", ha="center", fontsize=9)
        axes.set(title=title, xlabel="milliseconds an image, with proposals", ylabel="mAP", xscale="log")
        axes.xaxis.set(major_formatter=StrMethodFormatter("{x:,g}"), minor_formatter=NullFormatter())
        axes.margins(0.15)
        axes.grid(alpha=0.3)
    save_plot(figure, path)
