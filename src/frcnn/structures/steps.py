"""A record of the steps between one image and its detections."""

from dataclasses import dataclass

from frcnn.structures.boxes import Floats, Size


@dataclass(frozen=True)
class Steps:
    """The anchors by their match, and the proposals, best first. All are in pixels of an input of `size`."""

    size: Size
    objects: Floats
    positive: Floats
    negative: Floats
    ignored: Floats
    before_nms: Floats
    after_nms: Floats
