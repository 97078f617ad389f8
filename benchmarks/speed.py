"""Time frcnn's operations beside torchvision's on this processor, in float32.

python benchmarks/speed.py
"""

import statistics
import time

import torch
import torchvision.ops

from frcnn.model.ops.roi_align import roi_align
from frcnn.model.suppression import nms

REPEATS = 7


def random_boxes(count, width, height):
    corners = torch.rand(count, 2, 2) * torch.tensor([width, height])
    return corners.sort(dim=1).values.view(-1, 4)


def pooling(backward):
    features = torch.randn(1, 256, 50, 68, requires_grad=backward)
    table = features.detach().contiguous(memory_format=torch.channels_last).requires_grad_(backward)
    boxes, images = random_boxes(1000, 68, 50), torch.zeros(1000, dtype=torch.long)

    def finish(pooled):
        if backward:
            pooled.backward(torch.ones_like(pooled))

    return (
        lambda: finish(roi_align(table, boxes, images, 7, 2)),
        lambda: finish(torchvision.ops.roi_align(features, [boxes], 7, 1, 2, aligned=True)),
    )


def suppression():
    boxes, scores = random_boxes(6000, 1000, 600), torch.rand(6000)
    return lambda: nms(boxes, scores, 0.7, 300), lambda: torchvision.ops.nms(boxes, scores, 0.7)[:300]


def milliseconds(job):
    started = time.perf_counter()
    job()
    return 1000 * (time.perf_counter() - started)


def main():
    torch.manual_seed(0)
    cases = {
        "RoIAlign of 1,000 regions, 256 channels": pooling(backward=False),
        "The same, and its gradient": pooling(backward=True),
        "NMS from 6,000 boxes to 300": suppression(),
    }
    print("| Operation | frcnn | torchvision | Ratio |\n| --- | --- | --- | --- |")
    for name, jobs in cases.items():
        # The two take turns, so that a busy moment costs both alike.
        turns = [[milliseconds(job) for job in jobs] for _ in range(REPEATS)]
        ours, theirs = map(statistics.median, zip(*turns, strict=True))
        print(f"| {name} | {ours:.0f} ms | {theirs:.0f} ms | {theirs / ours:.1f} |")


if __name__ == "__main__":
    main()
