"""A picture of the steps between an image and its detections."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from frcnn.data.images import resized_pixels
from frcnn.data.objects import Objects, is_ordinary
from frcnn.inference.detector import Detector
from frcnn.model.batch import Target
from frcnn.model.matcher import BACKGROUND, IGNORED
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime
from frcnn.model.torch_backend import TorchBackend, two_stage_head
from frcnn.model.two_stage.rpn import Rpn
from frcnn.model.two_stage.rpn_losses import match_anchors
from frcnn.report.drawing import draw, with_long_side
from frcnn.report.overlay import font
from frcnn.structures.boxes import Size, rescale
from frcnn.structures.instances import Instances
from frcnn.utils.errors import SettingError

_SIDE = 640
_GAP = 10
_BANNER = 52
_MAX_ANCHORS = 20  # that are drawn of each kind, since more would hide the photo
_MAX_PROPOSALS = 100


def draw_steps(network: Network, runtime: Runtime, image: Image.Image, labels: Objects | None) -> Image.Image:
    """Anchors are labelled by the true objects, or else by the model's own detections."""
    if not network.spec.has_rpn:
        raise SettingError("these are the steps of an RPN, and this model has none")
    rpn = two_stage_head(network).proposal_source
    assert isinstance(rpn, Rpn)
    backend = TorchBackend(network, runtime)
    found = Detector(backend, tile=0).detect(image)
    size = network.spec.input.size_for(Size(*image.size))
    boxes = rescale(found.boxes if labels is None else labels["box"], Size(*image.size), size)
    is_object = np.ones(len(boxes), bool) if labels is None else is_ordinary(labels)
    objects = torch.from_numpy(boxes[is_object]).float().to(runtime.device)
    ones = objects.new_ones(len(objects))
    target = Target(Instances(objects, ones, ones.long()), objects.new_tensor(boxes[~is_object]))
    with torch.inference_mode(), runtime.autocast():
        maps = network.feature_maps(backend.batch(resized_pixels(image, size)[None]))
        outputs = rpn.outputs(maps)
        (matches,) = match_anchors(outputs.anchors, replace(maps.batch, targets=[target]), rpn.spec)
        (before_nms,) = rpn.select(
            outputs, maps.batch.limits, rpn.spec.pre_nms_top_k, len(matches), nms_iou=1
        )
        (after_nms,) = rpn(maps)

    photo = with_long_side(image, _SIDE)
    dimmed = Image.blend(photo, Image.new("RGB", photo.size), 0.35)

    def outline(picture: Image.Image, boxes: Tensor, colour: str, width: int = 1) -> Image.Image:
        for box in rescale(boxes.cpu().numpy(), size, Size(*photo.size)).tolist():
            ImageDraw.Draw(picture).rectangle(box, outline=colour, width=width)
        return picture

    ignored = outputs.anchors[matches == IGNORED]
    negative = outputs.anchors[matches == BACKGROUND]
    positive = outputs.anchors[matches >= 0]
    with_anchors = dimmed.copy()
    rng = np.random.default_rng(0)
    for anchors, colour in ((ignored, "#b0b0b0"), (negative, "#ff5c5c"), (positive, "#3dff7a")):
        outline(with_anchors, anchors[rng.permutation(len(anchors))[:_MAX_ANCHORS]], colour)
    title = f"1. Anchors, labelled by the {'final' if labels is None else 'true'} boxes (white); some of each"
    detail = (
        f"{len(positive):,} positive (green), {len(negative):,} negative (red), "
        f"{len(ignored):,} left out (grey)"
    )
    panels = [(outline(with_anchors, objects, "white", 3), title, detail)]
    for title, proposals in (("2. Proposals before NMS", before_nms), ("3. Proposals after NMS", after_nms)):
        best = proposals.boxes[:_MAX_PROPOSALS]
        detail = f"the best {len(best)} of {len(proposals.boxes):,}"
        panels.append((outline(dimmed.copy(), best, "#ffd84d"), title, detail))
    detail = f"{len(found)} from the head, after NMS within each class"
    return _sheet([*panels, (draw(photo, found), "4. Final boxes", detail)], photo.height)


def _sheet(panels: list[tuple[Image.Image, str, str]], photo_height: int) -> Image.Image:
    """Four pictures in two rows, each under its title and a line of detail."""
    width = _SIDE + _GAP
    height = photo_height + _BANNER + _GAP
    sheet = Image.new("RGB", (2 * width + _GAP, 2 * height), "white")
    for index, (picture, title, detail) in enumerate(panels):
        left = _GAP + index % 2 * width
        top = index // 2 * height
        sheet.paste(picture, (left, top + _BANNER))
        ImageDraw.Draw(sheet).text((left, top + 6), title, "black", font(18))
        ImageDraw.Draw(sheet).text((left, top + 30), detail, "#444444", font(14))
    return sheet
