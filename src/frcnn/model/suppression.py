"""From many scored boxes to the few that are kept."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from frcnn.inference.backend import Selection
from frcnn.model.boxes import area, iou
from frcnn.model.fixed_shapes import emptied, is_fixed, note_overflow, rows_where
from frcnn.model.ops.padded_nms import padded_nms
from frcnn.structures import boxes as arrays
from frcnn.structures.instances import Instances

# From a size without a bound, the exporter derives bounds that are too large for ONNX's integers.
_MAX_EXPORTED_SIZE = 2**31
# The capacities of fixed shapes. An image that needs more is detected in again, without them.
_MAX_FIXED_PAIRS = 8192
_MAX_FIXED_DETECTIONS = 1000
_MAX_EXPORTED_PAIRS = 3000  # TensorRT sorts at most 3,840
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
    are_wanted = _are_wanted(boxes, scores, selection).flatten()
    if is_fixed() and torch.compiler.is_exporting():  # a file has no second try, so it takes the best
        pairs = (scores.flatten() * are_wanted).topk(min(_MAX_EXPORTED_PAIRS, len(are_wanted))).indices
    else:
        pairs = rows_where(are_wanted, _MAX_FIXED_PAIRS)
    rows = pairs // scores.shape[1]
    labels = pairs % scores.shape[1]
    candidates = Instances(emptied(boxes[rows, labels], are_wanted[pairs]), scores[rows, labels], labels)
    found = _survivors(candidates, nms_iou, selection.max_detections)
    if voting_iou == 1:
        return found
    return _voted(found, boxes.transpose(0, 1)[found.labels], scores.T[found.labels], voting_iou)


def select_best_pairs(
    boxes: Tensor, scores: Tensor, selection: Selection, top_k: int, nms_iou: float, voting_iou: float = 1
) -> Instances[Tensor]:
    """The same for [R, 4] class-agnostic boxes, of which there are so many that only the best go into NMS."""
    class_count = scores.shape[1]
    wanted = scores.where(_are_wanted(boxes[:, None], scores, selection), -1).flatten()
    top_k = room_for(wanted[None] >= _CROWD_SCORE, top_k)
    best_scores, pairs = wanted.topk(torch.sym_min(top_k, wanted.shape[0]))
    # NMS breaks ties by position, and `topk` leaves equal scores in an order that depends on the threshold.
    pairs, order = pairs.sort()
    usable = rows_where(best_scores[order] >= 0)
    best_scores = best_scores[order[usable]]
    pairs = pairs[usable]
    candidates = Instances(
        emptied(boxes[pairs // class_count], best_scores >= 0), best_scores, pairs % class_count
    )
    found = _survivors(candidates, nms_iou, selection.max_detections)
    if voting_iou == 1:
        return found
    # Unwanted boxes vote too, so that a detection's box is the same at any threshold.
    voters = scores.amax(dim=1).topk(torch.sym_min(_MAX_VOTERS, scores.shape[0])).indices
    return _voted(found, boxes[voters][None], scores[voters].T[found.labels], voting_iou)


def _survivors(candidates: Instances[Tensor], nms_iou: float, limit: int) -> Instances[Tensor]:
    """NMS within each class."""
    if not is_fixed():
        return candidates[nms(candidates.boxes, candidates.scores, nms_iou, limit, groups=candidates.labels)]
    needed = min(limit, len(candidates))
    capacity = min(needed, _MAX_FIXED_DETECTIONS)
    (kept,) = padded_nms(
        candidates.boxes[None], candidates.scores[None], candidates.labels[None], nms_iou, capacity
    )
    if capacity < needed:
        note_overflow(kept[-1] >= 0)
    found = candidates[kept]
    return replace(found, boxes=emptied(found.boxes, kept >= 0))


def room_for(are_likely: Tensor, cap: int) -> int:
    """The cap, or the number of [N, R] likely boxes if that is more. An exported graph counts them too."""
    if is_fixed():
        note_overflow(are_likely.sum(dim=1) > cap)
        return cap
    count = torch.sym_min(are_likely.any(dim=0).nonzero().shape[0], _MAX_EXPORTED_SIZE)
    return cast(int, torch.sym_max(cap, count))


def _voted(found: Instances[Tensor], voters: Tensor, scores: Tensor, voting_iou: float) -> Instances[Tensor]:
    """Box voting: each of [D, 4] boxes becomes the mean of those of its [D or 1, R, 4] voters that overlap it
    enough, weighted by their [D, R] scores. A box without any stays as it is."""
    boxes = found.boxes
    votes = ((scores + 1e-12) * (iou(voters, boxes[:, None]) >= voting_iou))[..., None]
    # A mean of the corners themselves could be rounded over the image's border.
    shifts = (votes * (voters - boxes[:, None])).sum(dim=1)
    return replace(found, boxes=boxes + shifts / votes.sum(dim=1).clamp(min=1e-12))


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
    In fixed shapes, the indices are filled up with -1.
    """
    if is_fixed():
        within = torch.zeros_like(usable) if groups is None else groups.expand_as(usable)
        return list(padded_nms(emptied(boxes, usable), scores, within, threshold, min(limit, boxes.shape[1])))
    if not boxes.is_cpu:
        return nms_in_one_call(boxes, scores, usable, groups, threshold, limit)
    kept = []
    for image in range(boxes.shape[0]):
        candidates = usable[image].nonzero()[:, 0]
        of_candidates = None if groups is None else groups[candidates]
        survivors = nms(boxes[image][candidates], scores[image][candidates], threshold, limit, of_candidates)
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
