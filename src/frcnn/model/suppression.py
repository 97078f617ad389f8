"""From many scored boxes to the few that are kept."""

from typing import cast

import torch
from torch import Tensor

from frcnn.inference.backend import Selection
from frcnn.model.boxes import area, iou
from frcnn.structures import boxes as arrays
from frcnn.structures.instances import Instances

# From a size without a bound, the exporter derives bounds that are too large for ONNX's integers.
_MAX_EXPORTED_SIZE = 2**31
_MAX_VOTERS = 1000
_CROWD_SCORE = 0.2  # a pair that scores so much goes into NMS, however many others do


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
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(max=_MAX_EXPORTED_SIZE), dtype=torch.long)


def select_detections(
    boxes: Tensor, scores: Tensor, selection: Selection, nms_iou: float, voting_iou: float = 1
) -> Instances[Tensor]:
    """Of one image's [R, K, 4] boxes with [R, K] scores, those that are wanted and survive NMS by class."""
    rows, labels = _are_wanted(boxes, scores, selection).nonzero().unbind(dim=1)
    kept = nms(boxes[rows, labels], scores[rows, labels], nms_iou, selection.max_detections, groups=labels)
    rows = rows[kept]
    labels = labels[kept]
    final = boxes[rows, labels]
    if voting_iou < 1:
        final = _voted(final, boxes.transpose(0, 1)[labels], scores.T[labels], voting_iou)
    return Instances(final, scores[rows, labels], labels)


def select_best_pairs(
    boxes: Tensor, scores: Tensor, selection: Selection, top_k: int, nms_iou: float, voting_iou: float = 1
) -> Instances[Tensor]:
    """The same for [R, 4] class-agnostic boxes, of which there are so many that only the best go into NMS."""
    class_count = scores.shape[1]
    wanted = scores.where(_are_wanted(boxes[:, None], scores, selection), -1).flatten()
    top_k = room_for(wanted >= _CROWD_SCORE, top_k)
    best_scores, pairs = wanted.topk(torch.sym_min(top_k, wanted.shape[0]))
    # NMS breaks ties by position, and `topk` leaves equal scores in an order that depends on the threshold.
    pairs, order = pairs.sort()
    usable = (best_scores[order] >= 0).nonzero()[:, 0]
    best_scores = best_scores[order[usable]]
    pairs = pairs[usable]
    best_boxes = boxes[pairs // class_count]
    labels = pairs % class_count
    kept = nms(best_boxes, best_scores, nms_iou, selection.max_detections, groups=labels)
    final = best_boxes[kept]
    labels = labels[kept]
    if voting_iou < 1:
        # Unwanted boxes vote too, so that a detection's box is the same at any threshold.
        voters = scores.amax(dim=1).topk(torch.sym_min(_MAX_VOTERS, scores.shape[0])).indices
        final = _voted(final, boxes[voters][None], scores[voters].T[labels], voting_iou)
    return Instances(final, best_scores[kept], labels)


def room_for(are_likely: Tensor, cap: int) -> int:
    """The cap, or the number of likely boxes if that is more. An exported graph counts them in each image."""
    count = torch.sym_min(are_likely.nonzero().shape[0], _MAX_EXPORTED_SIZE)
    return cast(int, torch.sym_max(cap, count))


def _voted(boxes: Tensor, voters: Tensor, scores: Tensor, voting_iou: float) -> Tensor:
    """Box voting: each of [D, 4] boxes becomes the mean of those of its [D or 1, R, 4] voters that overlap it
    enough, weighted by their [D, R] scores. A box without any stays as it is."""
    votes = ((scores + 1e-12) * (iou(voters, boxes[:, None]) >= voting_iou))[..., None]
    # A mean of the corners themselves could be rounded over the image's border.
    shifts = (votes * (voters - boxes[:, None])).sum(dim=1)
    return boxes + shifts / votes.sum(dim=1).clamp(min=1e-12)


def _are_wanted(boxes: Tensor, scores: Tensor, selection: Selection) -> Tensor:
    thresholds: Tensor | float = selection.threshold
    if selection.by_class is not None:
        thresholds = torch.tensor(selection.thresholds(scores.shape[1]), device=scores.device)
    return (scores >= thresholds) & (area(boxes) > 0)


def nms_in_each_image(
    boxes: Tensor, scores: Tensor, usable: Tensor, groups: Tensor | None, threshold: float, limit: int
) -> list[Tensor]:
    """For each image the indices, best first, of the first `limit` of its usable boxes that NMS keeps.

    `boxes` is [N, R, 4], and `scores` and `usable` are [N, R]. All images have the same [R] `groups`.
    """
    if not boxes.is_cpu:
        return nms_in_one_call(boxes, scores, usable, groups, threshold, limit)
    kept = []
    for image in range(boxes.shape[0]):
        candidates = usable[image].nonzero()[:, 0]
        within = None if groups is None else groups[candidates]
        survivors = nms(boxes[image][candidates], scores[image][candidates], threshold, limit, within)
        kept.append(candidates[survivors])
    return kept


def nms_in_one_call(
    boxes: Tensor, scores: Tensor, usable: Tensor, groups: Tensor | None, threshold: float, limit: int
) -> list[Tensor]:
    """The same, for a GPU, which has to wait for the host at every call."""
    count = len(boxes)
    images, candidates = usable.nonzero().unbind(dim=1)
    within = images if groups is None else groups[candidates] * count + images
    kept = nms(boxes[images, candidates], scores[images, candidates], threshold, len(images), within)
    kept = kept[images[kept].argsort(stable=True)]
    counts = (images[kept, None] == torch.arange(count, device=boxes.device)).sum(dim=0)
    return [indices[:limit] for indices in candidates[kept].split(counts.tolist())]
