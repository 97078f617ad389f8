"""A picture of the steps between an image and its detections."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from frcnn.data.detections import Detections
from frcnn.report.drawing import draw
from frcnn.report.overlay import font
from frcnn.structures.boxes import Floats, Size, rescale

_SIDE = 640
_GAP = 10
_BANNER = 52
_MAX_ANCHORS, _MAX_PROPOSALS = 20, 100  # that are drawn, since more would hide the photo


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


def draw_steps(image: Image.Image, steps: Steps, found: Detections, labelled_by: str) -> Image.Image:
    size = Size(*(max(round(side * _SIDE / max(image.size)), 1) for side in image.size))
    photo = image.resize(size)
    rng = np.random.default_rng(0)

    def panel(layers: list[tuple[Floats, str]], objects: Floats) -> Image.Image:
        picture = Image.blend(photo, Image.new("RGB", size), 0.35)
        for boxes, colour in layers:
            for box in rescale(boxes, steps.size, size).tolist():
                ImageDraw.Draw(picture).rectangle(box, outline=colour)
        for box in rescale(objects, steps.size, size).tolist():
            ImageDraw.Draw(picture).rectangle(box, outline="white", width=3)
        return picture

    anchors = (steps.ignored, "#b0b0b0"), (steps.negative, "#ff5c5c"), (steps.positive, "#3dff7a")
    panels = [
        (
            panel(
                [(rng.permutation(boxes)[:_MAX_ANCHORS], colour) for boxes, colour in anchors], steps.objects
            ),
            f"1. Anchors, labelled by {labelled_by} (white); some of each",
            f"{len(steps.positive):,} positive (green), {len(steps.negative):,} negative (red), "
            f"{len(steps.ignored):,} left out (grey)",
        ),
        *(
            (
                panel([(boxes[:_MAX_PROPOSALS], "#ffd84d")], steps.objects[:0]),
                title,
                f"the best {min(len(boxes), _MAX_PROPOSALS)} of {len(boxes):,}",
            )
            for title, boxes in (
                ("2. Proposals before NMS", steps.before_nms),
                ("3. Proposals after NMS", steps.after_nms),
            )
        ),
        (draw(photo, found), "4. Final boxes", f"{len(found)} from the head, after NMS within each class"),
    ]
    width, height = _SIDE + _GAP, size.height + _BANNER + _GAP
    sheet = Image.new("RGB", (2 * width + _GAP, 2 * height), "white")
    for index, (picture, title, detail) in enumerate(panels):
        left, top = _GAP + index % 2 * width, index // 2 * height
        sheet.paste(picture, (left, top + _BANNER))
        ImageDraw.Draw(sheet).text((left, top + 6), title, "black", font(18))
        ImageDraw.Draw(sheet).text((left, top + 30), detail, "#444444", font(14))
    return sheet
