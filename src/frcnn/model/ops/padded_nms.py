"""Non-maximum suppression with an output of fixed length. torchvision's makes a GPU wait for the host."""

import torch
from torch import Tensor

from frcnn.model.boxes import area
from frcnn.structures import boxes as arrays


def padded_nms(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    """For [N, R, 4] boxes, the [N, limit] indices of those that are kept, best first, and then -1.

    Empty boxes are never kept. `scores` and `groups` are [N, R].
    """
    order = scores.where(area(boxes) > 0, -torch.inf).argsort(dim=1, descending=True, stable=True)
    in_order = boxes.detach().float().gather(1, order[..., None].expand(-1, -1, 4))
    kept = _of_sorted(in_order.contiguous(), groups.gather(1, order).int().contiguous(), threshold, limit)
    return order.gather(1, kept.clamp(min=0)).where(kept >= 0, -1)


@torch.library.custom_op("frcnn::padded_nms", mutates_args=())
def _of_sorted(boxes: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    kept = boxes.new_full((len(boxes), limit), -1, dtype=torch.long)
    if boxes.is_cuda:
        from frcnn.model.ops.nms_kernel import suppress

        suppress(boxes, groups, kept, threshold)
        return kept
    for image, count in enumerate((area(boxes) > 0).sum(dim=1).tolist()):
        ranks = -torch.arange(count).float().numpy()
        rows = arrays.nms(
            boxes[image, :count].numpy(), ranks, threshold, limit, groups[image, :count].numpy()
        )
        kept[image, : len(rows)] = torch.from_numpy(rows)
    return kept


@_of_sorted.register_fake
def _(boxes: Tensor, groups: Tensor, threshold: float, limit: int) -> Tensor:
    return boxes.new_empty(len(boxes), limit, dtype=torch.long)
