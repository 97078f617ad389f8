"""The plot of proposals' recall against IoU, as in the paper's Figure 4."""

from pathlib import Path

from matplotlib.figure import Figure

from frcnn.paper.recall import COUNTS, IOUS, Recalls
from frcnn.report.saving import save_plot


def plot_recall(recalls: Recalls, path: Path) -> None:
    figure = Figure(figsize=(3.8 * len(COUNTS), 3.6), layout="constrained")
    for axes, count in zip(figure.subplots(1, len(COUNTS), sharey=True), COUNTS, strict=True):
        lines = [axes.plot(IOUS, curves[count], marker="o", markersize=3)[0] for curves in recalls.values()]
        axes.set(title=f"{count:,} proposals", xlabel="IoU", xlim=(IOUS[0], IOUS[-1]), ylim=(0, 1))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("recall")
    for text in figure.axes[-1].legend(lines, list(recalls)).get_texts():
        text.set_parse_math(False)  # a name with dollar signs is no formula
    save_plot(figure, path)
