"""The lineage table: Faster R-CNN between its ancestors and its successors, all on one backbone."""

from typing import NamedTuple

from msgspec.structs import replace

from frcnn.config.changes import Changes
from frcnn.config.settings import variant
from frcnn.config.spec import InputSpec, ModelSpec
from frcnn.paper import presets as published
from frcnn.paper.presets import VGG16
from frcnn.paper.proposers import SELECTIVE_SEARCH
from frcnn.paper.specs import RcnnSpec, SppSpec, SsdSpec, YoloSpec, as_head, paper_head
from frcnn.paper.tables.rows import Row, Training

_PROPOSAL_COUNT = "head.rpn.post_nms_top_k"
_SMALLEST_SQUARE = 224  # a backbone sees little of a whole scene in fewer pixels than it was pretrained on
_SINGLE_SHOT_EPOCHS = 5  # times the others'; YOLO was published after 135 epochs, and Fast R-CNN after 16
_K40 = "VOC 2007, a K40"
_TITAN_X = "VOC 2007 and 2012, a Titan X"


class Relative(NamedTuple):
    row: Row
    published_milliseconds: float | None
    """Without Selective Search."""
    published_on: str


def lineage_of(spec: ModelSpec, asked: Changes) -> list[Relative]:
    """The seven, each as much smaller than it was published as `spec` is than the paper's VGG-16.

    They have its backbone and its neck, and those with a second stage have its box head.
    """
    base = paper_head(spec)
    size = spec.input
    shrink = size.long_side / VGG16.input.long_side
    narrowing = min(base.box_head.width / VGG16.two_stage.box_head.width, 1)

    def narrowed(width: int) -> int:
        return max(round(width * narrowing), 8)

    def square(design: ModelSpec) -> InputSpec:
        shrunk = max(shrink * design.input.long_side, min(_SMALLEST_SQUARE, size.long_side))
        return replace(size, short_side=0, tile=0, square=True).with_side(spec.backbone.fixed_size or shrunk)

    count = base.rpn.post_nms_top_k if _PROPOSAL_COUNT in asked else 2000
    fast = variant(base, rpn={"post_nms_top_k": count, "post_nms_top_k_train": 2000})
    with_svms = variant(fast, box_head={"class_specific_boxes": True})
    rcnn = as_head(
        RcnnSpec,
        variant(with_svms, pooler={"image_scales": ()}),
        crop_size=max(size.with_side(shrink * RcnnSpec().crop_size).long_side, 16),
        pooler={"context": published.RCNN_CONTEXT},
        roi_sampler={"matcher": published.RCNN.two_stage.roi_sampler.matcher},
    )
    multibox = variant(
        base,
        proposals={"method": "multibox"},
        multibox={"channels": narrowed(base.multibox.channels), "width": narrowed(base.multibox.width)},
        rpn={"nms_iou": published.MULTIBOX.two_stage.rpn.nms_iou},
        objectness_weight=published.MULTIBOX.two_stage.objectness_weight,
    )
    yolo = YoloSpec(channels=narrowed(YoloSpec().channels), hidden_width=narrowed(YoloSpec().hidden_width))
    ssd: dict[str, object] = {"head": SsdSpec(channels=narrowed(SsdSpec().channels))}
    if spec.neck.kind == "none" and len(layers := spec.backbone.layers) == 1 and layers[0] > 1:
        ssd["backbone.layers"] = (layers[0] - 1, layers[0])

    def row(label: str, score: float, name: str, changes: Changes, proposals: str = "") -> Row:
        factor = _SINGLE_SHOT_EPOCHS if isinstance(changes.get("head"), YoloSpec | SsdSpec) else 1
        training = Training(name, {"scheme": "joint", **changes}, proposals, epoch_factor=factor)
        return Row(label, score, training)

    frozen = {"head": as_head(SppSpec, with_svms), "trained_stages": 0}
    return [
        Relative(row("R-CNN", 66.0, "rcnn", {"head": rcnn}, SELECTIVE_SEARCH), 47_000, _K40),
        Relative(row("SPPnet", 63.1, "sppnet", frozen, SELECTIVE_SEARCH), 2300, _K40),
        Relative(row("Fast R-CNN", 66.9, "fast-rcnn", {"head": fast}, SELECTIVE_SEARCH), 320, _K40),
        Relative(row("MultiBox", 29, "multibox", {"head": multibox}), None, "VOC 2012, with AlexNet"),
        Relative(row("Faster R-CNN", 69.9, "joint", {}), 198, _K40),
        Relative(row("YOLO", 66.4, "yolo", {"head": yolo, "input": square(published.YOLO)}), 48, _TITAN_X),
        Relative(row("SSD", 74.3, "ssd", {**ssd, "input": square(published.SSD300)}), 22, _TITAN_X),
    ]
