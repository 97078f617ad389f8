"""The plots of a training run and of a dataset."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from frcnn.data.statistics import Statistics
from frcnn.report.saving import save_plot

_PANELS = {
    "Loss": {"loss": "training", "val_loss": "validation"},
    "Parts of the training loss": {
        "rpn_score": "RPN objectness",
        "rpn_box": "RPN box",
        "head_class": "box head class",
        "head_box": "box head box",
        "head_edges": "edge head",
        "dense_score": "dense head score",
        "dense_box": "dense head box",
        "head_mask": "mask head",
        "head_rotated": "rotated head",
        "head_keypoints": "keypoint head",
    },
    "Validation AP": {
        "AP50": "AP50",
        "AP": "AP (IoU 0.5 to 0.95)",
        "mask_AP50": "mask AP50",
        "mask_AP": "mask AP",
        "rotated_AP50": "rotated AP50",
        "rotated_AP": "rotated AP",
        "keypoint_AP50": "keypoint AP50",
        "keypoint_AP": "keypoint AP",
    },
}
_MAX_CLASSES = 25
_LONGEST_NAME = 24


def plot_curves(records: Sequence[Mapping[str, float]], path: Path) -> None:
    """Plot a metrics log against the epoch. A panel with nothing to show is left out."""
    panels = {
        title: lines
        for title, lines in _PANELS.items()
        if any(key in record for key in lines for record in records)
    }
    figure = Figure(figsize=(4.2 * len(panels), 3.6), layout="constrained")
    row = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, lines) in zip(row, panels.items(), strict=True):
        for key, label in lines.items():
            if points := [(record["epoch"], record[key]) for record in records if key in record]:
                axes.plot(*zip(*points, strict=True), marker="o", markersize=3, label=label)
        axes.set(title=title, xlabel="epoch", xlim=(0, None), ylim=(0, 1.02 if "AP" in lines else None))
        axes.grid(alpha=0.3)
        axes.legend()
    save_plot(figure, path)


def plot_statistics(statistics: Statistics, path: Path) -> None:
    """Draw six plots into one picture."""
    figure = Figure(figsize=(13, 8), layout="constrained")
    balance, objects, classes, sizes, centres, anchors = figure.subplots(2, 3).flat

    commonest = sorted(statistics.classes.items(), key=lambda item: -item[1].objects)[:_MAX_CLASSES]
    balance.barh(range(len(commonest)), [count.objects for _, count in commonest])
    # Matplotlib would read a name between dollar signs as a formula.
    names = [name[:_LONGEST_NAME] for name, _ in commonest]
    balance.set_yticks(range(len(commonest)), names, parse_math=False)
    balance.invert_yaxis()
    title = "Class balance" if len(statistics.classes) <= _MAX_CLASSES else "The commonest classes"
    balance.set(title=title, xlabel="objects")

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
        edges = np.linspace(0, 1, len(coverage.histogram) + 1)
        anchors.stairs(coverage.histogram, edges, label=name, linewidth=2)
        anchors.legend(loc="upper left")
    anchors.set(title="Anchor coverage", xlabel="IoU with the best anchor", ylabel="objects")

    save_plot(figure, path, dpi=100)
