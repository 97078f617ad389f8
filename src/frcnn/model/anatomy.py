"""A network's shapes and sizes, and what each of its steps takes and gives."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from frcnn.core.boxes import Floats, Size
from frcnn.core.spec import ModelSpec
from frcnn.data.images import Pixels
from frcnn.inference.backend import Selection
from frcnn.model.backbone import ChainBackbone
from frcnn.model.network import FasterRcnn
from frcnn.model.rpn import Proposals
from frcnn.model.runtime import TorchBackend
from frcnn.model.targets import BACKGROUND, IGNORED, Target
from frcnn.report.steps import Steps

_THRESHOLD = 0.05  # the paper's


def describe(spec: ModelSpec, classes: Sequence[str], size: Size) -> dict[str, Any]:
    """What `frcnn info --json` prints. Only shapes are worked out, so any size is quick."""
    with torch.device("meta"):
        network = FasterRcnn(spec, classes)
        levels = network.maps(network.features(torch.zeros(1, size.height, size.width, 3))).rpn_levels
        anchors = sum(map(len, network.rpn.anchors(levels)))

    def count(*parts: nn.Module | None) -> int:
        return sum(weight.numel() for part in parts if part is not None for weight in part.parameters())

    chain = network.backbone if isinstance(network.backbone, ChainBackbone) else None
    return {
        "input": [size.height, size.width],
        "classes": len(classes),
        "feature_maps": [list(level.shape[2:]) for level in levels],
        "strides": list(network.rpn.strides),
        "anchors": anchors,
        "receptive_field": chain.receptive_field(network.rpn) if chain and spec.neck.kind == "none" else None,
        "parameters": {
            "backbone": count(network.backbone, network.rpn_backbone),
            "neck": count(network.neck, network.rpn_neck),
            "rpn": count(network.rpn),
            "head": count(network.head),
        },
    }


def time_steps(
    backend: TorchBackend, pixels: Pixels, repeats: int, regions: Floats | None = None
) -> dict[str, float]:
    """The median milliseconds of each step on one [H, W, 3] input, as in the paper's Table V.

    `regions` take the place of the network's own proposals.
    """
    network, device = backend.network, backend.runtime.device
    sizes = [Size(pixels.shape[1], pixels.shape[0])]

    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return 1000 * time.perf_counter()

    def once() -> tuple[float, ...]:
        started = now()
        maps = network.maps(network.features(torch.from_numpy(pixels[None]).to(device)))
        mapped = now()
        proposals = (
            network.propose(maps, sizes)
            if regions is None
            else [Proposals.unscored(torch.from_numpy(regions).to(device))]
        )
        proposed = now()
        network.detect(maps, sizes, Selection(_THRESHOLD), proposals)
        return mapped - started, proposed - mapped, now() - proposed

    with torch.inference_mode(), backend.runtime.autocast():
        turns = [once() for _ in range(1 + repeats)][1:]  # the first pays for warming up
    medians = [statistics.median(step) for step in zip(*turns, strict=True)]
    return dict(zip(("convolutions", "proposals", "regions", "total"), [*medians, sum(medians)], strict=True))


def trace_steps(backend: TorchBackend, pixels: Pixels, objects: Floats, ignored: Floats) -> Steps:
    """The anchors and proposals of one [H, W, 3] input, with the anchors labelled as for these objects."""
    network, device, size = backend.network, backend.runtime.device, Size(pixels.shape[1], pixels.shape[0])
    rpn = network.rpn
    boxes, left_out = (torch.from_numpy(own).float().to(device) for own in (objects, ignored))
    with torch.inference_mode(), backend.runtime.autocast():
        predicted = rpn(network.maps(network.features(torch.from_numpy(pixels[None]).to(device))).rpn_levels)
        labels = rpn.label(predicted.anchors, size, Target(boxes, boxes[:, 0].long(), left_out))
        anchors = (predicted.anchors[own] for own in (labels >= 0, labels == BACKGROUND, labels == IGNORED))
        (before,), (after,) = (
            rpn.propose(predicted, [size], spec)
            for spec in (replace(rpn.spec, nms_iou=1, proposals=len(labels)), rpn.spec)
        )
        return Steps(size, objects, *(own.cpu().numpy() for own in (*anchors, before.boxes, after.boxes)))
