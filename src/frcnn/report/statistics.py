"""The plots of a dataset."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from frcnn.data.statistics import Statistics
from frcnn.report.saving import save_plot

_MAX_CLASSES = 25
_LONGEST_NAME = 24


def plot_statistics(statistics: Statistics, path: Path) -> None:
    """Draw six plots into one picture."""
    figure = Figure(figsize=(13, 8), layout="constrained")
    balance, objects, classes, sizes, centres, anchors = figure.subplots(2, 3).flat

    commonest = sorted(statistics.classes.items(), key=lambda item: -item[1].objects)[:_MAX_CLASSES]
    balance.barh(range(len(commonest)), [count.objects for _, count in commonest])
    # Matplotlib would read a name between dollar signs as a formula.
    balance.set_yticks(
        range(len(commonest)), [name[:_LONGEST_NAME] for name, _ in commonest], parse_math=False
    )
    balance.invert_yaxis()
    balance.set(
        title="Class balance" if len(statistics.classes) <= _MAX_CLASSES else "The commonest classes",
        xlabel="objects",
    )

    for axes, what, counts in (
        (objects, "Objects", statistics.images_by_objects),
        (classes, "Classes", statistics.images_by_classes),
    ):
        axes.bar(list(counts), list(counts.values()), width=0.9)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(title=f"{what} in an image", xlabel=what.lower(), ylabel="images")

    sizes.bar(list(statistics.sizes), list(statistics.sizes.values()))
    sizes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    sizes.set(title="Object sizes", xlabel="area, cut at 32² and 96² pixels")

    counts = centres.imshow(statistics.centres, extent=(0, 1, 1, 0), cmap="magma", vmin=0)
    figure.colorbar(counts, shrink=0.8)
    centres.set(title="Number of object centres", xlabel="x", ylabel="y")

    for name, coverage in statistics.anchors.items():
        anchors.stairs(
            coverage.histogram, np.linspace(0, 1, len(coverage.histogram) + 1), label=name, linewidth=2
        )
        anchors.legend(loc="upper left")
    anchors.set(title="Anchor coverage", xlabel="IoU with the best anchor", ylabel="objects")

    save_plot(figure, path, dpi=100)
