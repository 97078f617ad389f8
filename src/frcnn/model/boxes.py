"""Box arithmetic on tensors, and the coding of box regression as deltas from a reference box."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.config.two_stage_spec import BoxLossSpec
from frcnn.structures import boxes as arrays
from frcnn.structures.boxes import Size

# Keeps the exponential finite while the deltas are still wild.
MAX_EXPORTED_SIZE = 2**31
"""From a size without a bound, the exporter derives bounds that are too large for ONNX's integers."""
_MAX_LOG_GROWTH = math.log(1000 / 16)
_TINY = 1e-9


def centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    sides = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + sides / 2, sides


def from_centres(centres: Tensor, sides: Tensor) -> Tensor:
    return torch.cat([centres - sides / 2, centres + sides / 2], dim=-1)


def enlarge(boxes: Tensor, factor: float) -> Tensor:
    centres, sides = centres_and_sides(boxes)
    return from_centres(centres, sides * factor)


def clip(boxes: Tensor, size: Size) -> Tensor:
    # Filled on the device, since a copy to a GPU would wait for it.
    limits = torch.stack([boxes.new_full((), side) for side in (*size, *size)])
    return torch.minimum(boxes.clamp(min=0), limits)


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(a: Tensor, b: Tensor) -> Tensor:
    """The area that two broadcastable tensors of boxes share."""
    width = torch.minimum(a[..., 2], b[..., 2]) - torch.maximum(a[..., 0], b[..., 0])
    height = torch.minimum(a[..., 3], b[..., 3]) - torch.maximum(a[..., 1], b[..., 1])
    return width.relu_() * height.relu_()


def iou(a: Tensor, b: Tensor) -> Tensor:
    """The intersection over union of two broadcastable tensors of boxes."""
    shared = intersection(a, b)
    return shared / (area(a) + _TINY + area(b) - shared)


def giou_loss(predicted: Tensor, true: Tensor) -> Tensor:
    """One minus the generalised IoU of each pair, which has a gradient even where the two do not meet."""
    shared = intersection(predicted, true)
    union = area(predicted) + area(true) - shared + _TINY
    hull = torch.maximum(predicted[..., 2:], true[..., 2:]) - torch.minimum(predicted[..., :2], true[..., :2])
    return 2 - shared / union - union / (hull[..., 0] * hull[..., 1] + _TINY)


def encode(boxes: Tensor, references: Tensor, weights: tuple[float, float] = (1, 1)) -> Tensor:
    """The deltas that take `references` to `boxes`, with the shifts and the log growths each weighted."""
    centres, sides = centres_and_sides(boxes)
    origins, units = centres_and_sides(references)
    return torch.cat([weights[0] * (centres - origins) / units, weights[1] * (sides / units).log()], dim=-1)


def decode(deltas: Tensor, references: Tensor, weights: tuple[float, float] = (1, 1)) -> Tensor:
    """The inverse of `encode`."""
    origins, units = centres_and_sides(references)
    growth = (deltas[..., 2:] / weights[1]).clamp(max=_MAX_LOG_GROWTH).exp()
    return from_centres(origins + deltas[..., :2] / weights[0] * units, growth * units)


def box_regression_losses(
    deltas: Tensor, references: Tensor, true: Tensor, loss: BoxLossSpec, weights: tuple[float, float] = (1, 1)
) -> Tensor:
    """The [R] weighted losses of deltas that should take their references to the true boxes."""
    if loss.kind == "giou":
        return loss.weight * giou_loss(decode(deltas, references, weights), true)
    errors = F.smooth_l1_loss(deltas, encode(true, references, weights), reduction="none", beta=loss.beta)
    return loss.weight * errors.sum(dim=1)


def nms(boxes: Tensor, scores: Tensor, threshold: float, limit: int, groups: Tensor | None = None) -> Tensor:
    """The indices, best first, of the first `limit` boxes that non-maximum suppression keeps."""
    # The first call of a custom operation imports PyTorch's compiler, which takes a second.
    suppress = _nms_operation if torch.compiler.is_exporting() else _nms
    return suppress(boxes, scores, threshold, limit, groups)


def _nms(boxes: Tensor, scores: Tensor, threshold: float, limit: int, groups: Tensor | None = None) -> Tensor:
    boxes = boxes.detach()
    scores = scores.detach()
    if boxes.is_cpu:
        within = None if groups is None else groups.numpy()
        return torch.from_numpy(arrays.nms(boxes.numpy(), scores.numpy(), threshold, limit, within))
    import torchvision.ops

    if groups is None:
        return torchvision.ops.nms(boxes, scores, threshold)[:limit]
    return torchvision.ops.batched_nms(boxes, scores, groups, threshold)[:limit]


# An operation of its own, so that an exporter sees one step and not the loop inside it.
_nms_operation = torch.library.custom_op("frcnn::nms", _nms, mutates_args=())


@_nms_operation.register_fake
def _(boxes: Tensor, *_: object) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(max=MAX_EXPORTED_SIZE), dtype=torch.long)
