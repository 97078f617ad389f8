"""What an evaluation gives."""

import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from frcnn.evaluation.analysis.diagnosis import Diagnosis
from frcnn.evaluation.curves import Curve
from frcnn.utils.console import shortened

UNDEFINED = -1.0
"""The figure for a class or a size without objects, as COCO's tool reports it."""

Figures = Mapping[str, float]


@dataclass(frozen=True)
class Subset:
    """A pedestrian benchmark's result on one of its subsets."""

    log_average_miss_rate: float
    miss_rate_at_fppi: tuple[float, ...]
    counted_boxes: int


@dataclass(frozen=True, repr=False)
class Scores:
    """A protocol's figures, as fractions. A figure is -1 where there are no objects to find."""

    protocol: str
    summary: Figures
    """By name, such as `AP50`: the mean over the classes that have objects. The first is the headline."""
    per_class: Mapping[str, Figures]
    """The same figures for each class."""
    images: int
    curves: Mapping[str, Curve]
    """Each class's curve for the headline, at its lowest IoU threshold."""
    threshold: float | None = None
    """The least score that was kept, if one was chosen."""
    subsets: Mapping[str, Subset] = field(default_factory=dict)
    """For Caltech and CityPersons."""
    per_superclass: Mapping[str, Figures] = field(default_factory=dict)
    """For iNaturalist: the mean over each superclass's species."""
    relabelled: Mapping[str, Figures] = field(default_factory=dict)
    """For iNaturalist: the summary with every label replaced by its `superclass`, or by `one_class`."""
    weights: Figures = field(default_factory=dict)
    """For VisDrone: each class's say in the summary."""
    codes: Mapping[str, str] = field(default_factory=dict)
    """For Open Images and ILSVRC: what the benchmark calls each class."""
    diagnosis: Diagnosis | None = None
    """The analysis of errors, if it or a report was asked for."""
    iou_type: str = "bbox"
    """`bbox` if boxes were scored, or `segm` if masks were."""

    @property
    def objects(self) -> dict[str, int]:
        """How many objects of each class there were to find."""
        return {name: curve.objects for name, curve in self.curves.items()}

    def __repr__(self) -> str:
        figures = [f"{name} {value:.3f}" for name, value in self.summary.items() if value != UNDEFINED]
        images = "1 image" if self.images == 1 else f"{self.images} images"
        of_masks = " of masks" if self.iou_type == "segm" else ""
        return f"<Scores{of_masks} by {self.protocol} on {images}: {shortened(figures, 3) or 'no objects'}>"

    def to_dict(self) -> dict[str, Any]:
        """What `frcnn evaluate --json` prints: the benchmark's own figures under its own names."""
        per_class = {self.codes.get(name, name): dict(figures) for name, figures in self.per_class.items()}
        for name, weight in self.weights.items():
            per_class[self.codes.get(name, name)]["weight"] = weight
        record = {"protocol": self.protocol, "images": self.images, "summary": dict(self.summary)}
        record["per_class"] = per_class
        if self.iou_type != "bbox":
            record["iou_type"] = self.iou_type
        if list(self.summary) == ["mAP"]:
            bare = {key: figures["mAP"] for key, figures in per_class.items() if figures["mAP"] >= 0}
            record["per_class"] = bare
            record["mAP"] = self.summary["mAP"]
            record["median_AP"] = statistics.median(bare.values() or [UNDEFINED])
        if self.subsets:
            record["subsets"] = {name: asdict(subset) for name, subset in self.subsets.items()}
        if self.per_superclass:
            record["per_superclass"] = self.per_superclass
        if self.threshold is not None:
            record["at_threshold"] = {
                name: curve.at(self.threshold)._asdict() for name, curve in self.curves.items()
            }
        return record | {f"relabelled_to_{level}": figures for level, figures in self.relabelled.items()}
