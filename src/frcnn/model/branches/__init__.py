"""The RoI branches, each of which adds one optional field to a head's detections."""

from frcnn.config.spec import ModelSpec
from frcnn.model.backbones.base import Backbone
from frcnn.model.branches.keypoint_head import build_keypoint_head
from frcnn.model.branches.mask_networks import build_mask_head
from frcnn.model.branches.rotated_head import RotatedHead
from frcnn.model.head import RoiBranch
from frcnn.model.neck import Neck


def build_branches(
    model: ModelSpec, backbone: Backbone, neck: Neck, class_count: int
) -> dict[str, RoiBranch]:
    """The branches that a specification turns on, by the names under which their weights are stored."""
    branches: dict[str, RoiBranch] = {}
    if model.head.rotated_head.enabled:  # first, since it moves the boxes and drops some
        branches["rotated_head"] = RotatedHead(model.head.rotated_head, neck)
    if model.head.mask_head.enabled:
        branches["mask_head"] = build_mask_head(model, backbone, neck, class_count)
    if model.head.keypoint_head.enabled:
        branches["keypoint_head"] = build_keypoint_head(model, backbone, neck)
    return branches
