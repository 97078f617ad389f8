"""Each benchmark's rules, as a value. The floats are the official tools' own: 3/10 is less than 3 * 0.1."""

from dataclasses import replace
from math import inf

import numpy as np

from frcnn.evaluation.inputs import EvaluationInput
from frcnn.evaluation.pedestrians import CaltechSubset, CityPersonsSubset
from frcnn.evaluation.rules import Metric, Protocol
from frcnn.structures.boxes import SIZES
from frcnn.utils.errors import SettingError

_AP = Metric("precision", areas=(0, 1e10), limit=100)
_AR = Metric("recall", areas=(0, 1e10), limit=100)
COCO = Protocol(
    "coco",
    {
        "AP": _AP,
        "AP50": replace(_AP, iou=0.5),
        "AP75": replace(_AP, iou=0.75),
        **{f"AP{size[0]}": replace(_AP, areas=areas) for size, areas in SIZES.items()},
        **{f"AR{limit}": replace(_AR, limit=limit) for limit in (1, 10, 100)},
        **{f"AR{size[0]}": replace(_AR, areas=areas) for size, areas in SIZES.items()},
    },
    iou_thresholds=tuple(np.linspace(0.5, 0.95, 10).tolist()),
    points=tuple(np.linspace(0, 1, 101).tolist()),
    difficult_absorbs=False,
)
INAT = replace(COCO, name="inat", reports_superclasses=True)

VOC2010 = Protocol("voc2010", {"mAP": Metric()}, second_choice=False, last_of_equals=False, ties="line order")
VOC2007 = replace(VOC2010, name="voc2007", points=tuple(step * 0.1 for step in range(11)))
ILSVRC = Protocol("ilsvrc", {"mAP": Metric()}, last_of_equals=False, pixel_tolerance=10)


def _without_empty_detections(inputs: EvaluationInput) -> EvaluationInput:
    return inputs.with_detections(inputs.found["sides"].min(axis=1) > 0)


OPENIMAGES = replace(
    VOC2010,
    name="openimages",
    metrics={"mAP": Metric(limit=10_000, prepare=_without_empty_detections)},
    crowds="found once",
    drops_unknown_images=True,
)

VISDRONE = Protocol(
    "visdrone",
    {
        "AP": Metric(limit=500),
        "AP50": Metric(iou=0.5, limit=500),
        "AP75": Metric(iou=0.75, limit=500),
        **{f"AR{limit}": Metric("recall", limit=limit) for limit in (1, 10, 100, 500)},
    },
    iou_thresholds=tuple(0.5 + step * 0.05 for step in range(10)),
    crowds="missed",
    ties="image order",
    limit_takes="first of image",
    weighs_by_images=True,
)

_REASONABLE = CaltechSubset(visible=(0.65, inf))
_CALTECH_SUBSETS = {
    "Reasonable": _REASONABLE,
    "All": CaltechSubset((20, inf), (0.2, inf)),
    "Scale=large": CaltechSubset((100, inf)),
    "Scale=near": CaltechSubset((80, inf)),
    "Scale=medium": CaltechSubset((30, 80)),
    "Scale=far": CaltechSubset((20, 30)),
    "Occ=none": CaltechSubset(),
    "Occ=partial": CaltechSubset(visible=(0.65, 1)),
    "Occ=heavy": CaltechSubset(visible=(0.2, 0.65)),
    "Ar=all": CaltechSubset(),
    "Ar=typical": CaltechSubset(typical_aspect=True),
    "Ar=atypical": CaltechSubset(typical_aspect=False),
    **{f"Expand={percent}": replace(_REASONABLE, expansion=percent / 100) for percent in (100, 125, 150)},
}
CALTECH = Protocol(
    "caltech",
    {
        **{name: Metric("miss rate", prepare=subset) for name, subset in _CALTECH_SUBSETS.items()},
        **{f"Overlap={iou}": Metric("miss rate", iou / 100, prepare=_REASONABLE) for iou in (25, 50, 75)},
    },
    points=tuple(10 ** (-2 + step / 4) for step in range(9)),
)

_CITYPERSONS_SUBSETS = {
    "Reasonable": CityPersonsSubset(),
    "Reasonable_small": CityPersonsSubset((50, 75)),
    "Reasonable_occ=heavy": CityPersonsSubset(visible=(0.2, 0.65)),
    "All": CityPersonsSubset((20, inf), (0.2, inf)),
}
CITYPERSONS = Protocol(
    "citypersons",
    {name: Metric("miss rate", prepare=subset) for name, subset in _CITYPERSONS_SUBSETS.items()},
    points=(0.01, 0.0178, 0.0316, 0.0562, 0.1, 0.1778, 0.3162, 0.5623, 1),
)

PROTOCOLS = {
    protocol.name: protocol
    for protocol in (COCO, VOC2007, VOC2010, INAT, OPENIMAGES, ILSVRC, CALTECH, CITYPERSONS, VISDRONE)
}


def protocol_named(name: str) -> Protocol:
    if name.lower() not in PROTOCOLS:
        raise SettingError(f"there is no protocol {name!r}; choose from {', '.join(PROTOCOLS)}")
    return PROTOCOLS[name.lower()]
