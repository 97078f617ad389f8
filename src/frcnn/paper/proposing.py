"""Proposals, and how many of the objects they cover."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

import numpy as np

from frcnn.api.datasets import as_dataset
from frcnn.api.evaluation import chosen_split
from frcnn.api.models import load
from frcnn.config.changes import Changes
from frcnn.data.cleaning import check_images
from frcnn.data.dataset import Dataset
from frcnn.data.detections import Detections
from frcnn.data.images import ImageSource, read_image
from frcnn.data.objects import is_ordinary
from frcnn.inference.detector import Detector
from frcnn.paper.presets import proposing
from frcnn.paper.proposers import CLASSICAL, ProposalFile, classical_proposer, ranked
from frcnn.paper.specs import LEARNED_PROPOSALS
from frcnn.report.saving import PLOT_SUFFIXES, save_plot
from frcnn.structures.boxes import Floats, iou
from frcnn.utils.arguments import explains_arguments
from frcnn.utils.errors import DatasetError, SettingError
from frcnn.utils.files import PathLike
from frcnn.utils.outputs import guard_outputs

COUNTS = (300, 1000, 2000)
IOUS = tuple(np.linspace(0.5, 1, 11).round(2).tolist())

Recalls = dict[str, dict[int, list[float]]]
"""By the proposals' name and by their count, the recall at each of `IOUS`."""


@explains_arguments
def propose(
    images: Iterable[ImageSource],
    method: str = "selective-search",
    *,
    count: int = 2000,
    edge_model: PathLike = "",
) -> Iterator[Detections]:
    """Lazily, each image's best proposals by `selective-search` or `edge-boxes`. Scores only give their rank.

    For a model's own proposals, use `Detector.propose`.
    """
    if isinstance(images, str | os.PathLike):
        raise SettingError(f"propose takes several images; put {images} in a list")
    if method not in CLASSICAL:
        raise SettingError(
            f"there is no method {method!r}; choose from {', '.join(CLASSICAL)}, "
            f"or a model's {' or '.join(LEARNED_PROPOSALS)}"
        )
    if count < 1:
        raise SettingError(f"the count of proposals must be 1 or more, not {count}")
    proposer = classical_proposer(method, edge_model)

    def of(source: ImageSource) -> Detections:
        path = Path(source) if isinstance(source, str | Path) else None
        return ranked(proposer, read_image(source), path, count)

    return map(of, images)


def load_proposer(
    model: PathLike | None, method: str | None, count: int, settings: Changes, device: str, precision: str
) -> Detector:
    """A model that is set to give `count` proposals by a learned method, which by default is its own."""
    from frcnn.weights.model_file import read_header
    from frcnn.weights.sources import model_path

    own = read_header(model_path(model)).spec.head.learned_proposals
    if own is None:
        raise SettingError(
            f"{model} makes no proposals of its own; only the methods {' and '.join(LEARNED_PROPOSALS)} do"
        )
    method = method or own
    caps = proposing(count) if method == "rpn" else {"head.rpn.post_nms_top_k": count}
    changes = {"head.proposals.method": method, **caps, **settings}
    return load(model, tile=0, settings=changes, device=device, precision=precision)


@explains_arguments
def proposal_recall(
    data: Dataset | PathLike,
    files: Mapping[str, PathLike],
    *,
    split: str | None = None,
    plot: PathLike | None = None,
) -> Recalls:
    """For each named file of `frcnn propose` and each count of proposals, the recall at each IoU.

    The counts are 300, 1,000 and 2,000, and the IoUs go from 0.5 to 1 in steps of 0.05.
    """
    if plot is not None and Path(plot).suffix.lower() not in PLOT_SUFFIXES:
        raise SettingError(f"the plot's name must end in .png, .svg or .pdf, unlike {plot}")
    everything = as_dataset(data)
    if plot is not None:
        guard_outputs([Path(plot)], chain(map(Path, files.values()), everything.files()))
    dataset, _ = check_images(chosen_split(everything, split))
    if not len(dataset.all_objects()):
        raise DatasetError(f"{dataset.path} has no objects in readable images")
    recalls = {
        name: recall_curves(dataset, ProposalFile(Path(path)).boxes_for(dataset))
        for name, path in files.items()
    }
    if plot is not None:
        plot_recall(recalls, Path(plot))
    return recalls


def recall_curves(dataset: Dataset, proposals: Iterable[Floats]) -> dict[int, list[float]]:
    """The share of the objects that some proposal overlaps enough. Difficult ones and crowds do not count."""
    best: dict[int, list[Floats]] = {count: [] for count in COUNTS}
    for sample, boxes in zip(dataset.samples, proposals, strict=True):
        objects = sample.objects[is_ordinary(sample.objects)]
        overlaps = iou(objects["box"], boxes[: max(COUNTS)])
        for count, best_ious in best.items():
            best_ious.append(overlaps[:, :count].max(axis=1, initial=0))
    return {
        count: (np.concatenate(best_ious)[:, None] >= IOUS).mean(axis=0).tolist()
        for count, best_ious in best.items()
    }


def plot_recall(recalls: Recalls, path: Path) -> None:
    from matplotlib.figure import Figure  # which is slow to import

    figure = Figure(figsize=(3.8 * len(COUNTS), 3.6), layout="constrained")
    for axes, count in zip(figure.subplots(1, len(COUNTS), sharey=True), COUNTS, strict=True):
        lines = [axes.plot(IOUS, curves[count], marker="o", markersize=3)[0] for curves in recalls.values()]
        axes.set(title=f"{count:,} proposals", xlabel="IoU", xlim=(IOUS[0], IOUS[-1]), ylim=(0, 1))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("recall")
    for text in figure.axes[-1].legend(lines, list(recalls)).get_texts():
        text.set_parse_math(False)  # a name with dollar signs is no formula
    save_plot(figure, path)
