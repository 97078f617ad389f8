"""The plot of a training run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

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
        "imitation": "imitation of the teacher",
    },
    "Validation AP": {
        "AP50": "AP50",
        "AP": "AP (IoU 0.5 to 0.95)",
        "mask_AP50": "mask AP50",
        "mask_AP": "mask AP",
    },
}


def plot_curves(records: Sequence[Mapping[str, float]], path: Path) -> None:
    """Plot a metrics log against the epoch. A panel with nothing to show is left out."""
    panels = {
        title: lines
        for title, lines in _PANELS.items()
        if any(key in record for key in lines for record in records)
    }
    figure = Figure(figsize=(4.2 * len(panels), 3.6), layout="constrained")
    for axes, (title, lines) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for key, label in lines.items():
            if points := [(record["epoch"], record[key]) for record in records if key in record]:
                axes.plot(*zip(*points, strict=True), marker="o", markersize=3, label=label)
        axes.set(title=title, xlabel="epoch", xlim=(0, None), ylim=(0, 1.02 if "AP" in lines else None))
        axes.grid(alpha=0.3)
        axes.legend()
    save_plot(figure, path)
