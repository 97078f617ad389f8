"""Which settings do nothing without one of the paper's, and the other way round."""

from collections.abc import Callable

from frcnn.config.presets import Preset
from frcnn.model.effects import Need
from frcnn.paper.specs import paper_head


def _proposes_by(*methods: str) -> Callable[[Preset], bool]:
    return lambda preset: paper_head(preset.model).proposals.method in methods


NEEDS = (
    Need("head.multibox.*", "head.proposals.method=multibox", _proposes_by("multibox")),
    Need(
        "head.proposals.path", "head.proposals.method=file or edge-boxes", _proposes_by("file", "edge-boxes")
    ),
    Need("head.anchors.*", "head.proposals.method=rpn or windows", _proposes_by("rpn", "windows")),
    Need(
        "head.ablation.* head.rpn.*.* head.rpn.width head.rpn.convolutions head.rpn.softmax_objectness "
        "head.rpn.ignore_border_anchors head.rpn.nms_by_level head.rpn.crowd_score "
        "head.rpn.pre_nms_* head.rpn.min_score",
        "head.proposals.method=rpn",
        _proposes_by("rpn"),
    ),
    Need(
        "head.rpn.nms_iou head.rpn.min_size",
        "head.proposals.method=rpn or multibox",
        _proposes_by("rpn", "multibox"),
    ),
)
ONLY_IN_TRAINING = "head.svm.* head.positive_iou head.negatives_per_positive head.background_weight"
