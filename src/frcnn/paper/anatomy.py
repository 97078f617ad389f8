"""A network's shapes and sizes, and what each of its steps takes and gives."""

import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from frcnn.config.spec import ModelSpec
from frcnn.config.two_stage_spec import TwoStageSpec
from frcnn.data.images import Pixels, resized_pixels
from frcnn.inference.backend import Selection
from frcnn.model.anchors import AnchorGenerator
from frcnn.model.backbones.base import Backbone
from frcnn.model.backbones.chain import ChainBackbone
from frcnn.model.batch import Batch, Target
from frcnn.model.head import RoiBranch
from frcnn.model.matcher import BACKGROUND, IGNORED
from frcnn.model.neck import Neck
from frcnn.model.network import Network
from frcnn.model.torch_backend import TorchBackend, two_stage_head
from frcnn.model.two_stage.box_head import BoxHead
from frcnn.model.two_stage.edge_head import EdgeHead
from frcnn.model.two_stage.head import TwoStageHead
from frcnn.model.two_stage.rpn import Rpn
from frcnn.model.two_stage.rpn_losses import match_anchors
from frcnn.paper.models.single_shot import SingleShotHead
from frcnn.paper.proposers import proposer_of
from frcnn.paper.specs import RcnnSpec, paper_head
from frcnn.paper.steps import Steps
from frcnn.structures.boxes import Floats, Size, rescale
from frcnn.structures.instances import Instances
from frcnn.utils.console import note

_THRESHOLD = 0.05  # the paper's
_MAX_TIMED_CROPS = 20  # R-CNN would take a CPU minutes for them all


def describe(spec: ModelSpec, classes: Sequence[str], size: Size) -> dict[str, Any]:
    """What `frcnn info --json` prints. Only shapes are worked out, so any size is quick."""
    with torch.device("meta"):
        network = Network(spec, classes)
        maps = network.feature_maps(Batch.of_pixels(torch.zeros(1, size.height, size.width, 3)))
        of_head = network.head.anatomy(maps) if isinstance(network.head, SingleShotHead) else {}
    anchors = 0
    field = None
    if spec.head.learned_proposals == "multibox":
        anchors = paper_head(spec).multibox.priors
    elif isinstance(spec.head, TwoStageSpec) and not spec.head.needs_proposals:
        anchors = sum(
            map(len, AnchorGenerator(spec.head.anchors, network.neck.strides).to("meta")(maps.levels))
        )
    if spec.has_rpn and isinstance(network.backbone, ChainBackbone) and spec.neck.kind == "none":
        field = network.backbone.receptive_field(spec.two_stage.rpn.convolutions)
    return {
        "input": [size.height, size.width],
        "classes": len(classes),
        "feature_maps": [list(level.shape[2:]) for level in maps.levels],
        "strides": network.neck.strides,
        "anchors": anchors,
        "receptive_field": field,
        "parameters": _parameter_counts(network),
    } | of_head


def _parameter_counts(network: Network) -> dict[str, int]:
    def count(part: nn.Module) -> int:
        return sum(parameter.numel() for parameter in part.parameters())

    def count_all(kind: type[nn.Module]) -> int:  # an unshared RPN has a second backbone and neck
        return sum(count(part) for part in network.modules() if isinstance(part, kind))

    below_heads = {"backbone": count_all(Backbone), "neck": count_all(Neck)}
    if not isinstance(network.head, TwoStageHead):
        return below_heads | {"head": count(network.head)}
    second_stage = count_all(BoxHead) + count_all(EdgeHead) + count_all(RoiBranch)
    first_stage = count(network) - sum(below_heads.values()) - second_stage
    return below_heads | {network.spec.head.learned_proposals or "rpn": first_stage, "head": second_stage}


def time_steps(
    backend: TorchBackend, pixels: Pixels, repeats: int, proposals: Sequence[Floats] = ()
) -> dict[str, float]:
    """The median milliseconds of each step on one [H, W, 3] input, as in the paper's Table V."""
    network = backend.network
    moments = dict[object, float]()

    def note_time(part: object, *_: object) -> None:
        if not backend.runtime.on_cpu:
            torch.accelerator.synchronize(backend.runtime.device)
        moments.setdefault(part, 1000 * time.perf_counter())

    # Each step but the last ends when one of these parts has first run. An image pyramid runs the neck again.
    parts: dict[str, nn.Module] = {"convolutions": network.neck}
    if isinstance(network.head, TwoStageHead):
        parts["proposals"] = network.head.proposal_source
    turns = []
    steps = [*parts, "regions" if "proposals" in parts else "head", "total"]
    with ExitStack() as hooks:
        for part in parts.values():
            hooks.enter_context(part.register_forward_hook(note_time))
        for _ in range(1 + repeats):
            moments.clear()
            note_time("start")
            backend.detect(pixels[None], Selection(_THRESHOLD), proposals)
            note_time("end")
            turns.append([end - start for start, end in pairwise(moments.values())])
    medians = [statistics.median(step) for step in zip(*turns[1:], strict=True)]  # the first turn warms up
    return dict(zip(steps, [*medians, sum(medians)], strict=True))


def time_photo(backend: TorchBackend, photo: Image.Image, size: Size, repeats: int) -> dict[str, float]:
    """The same for a photo, of which a classical method may have to find the proposals first."""
    spec = backend.network.spec
    pixels = resized_pixels(photo, size)
    if (proposer := proposer_of(spec)) is None:
        return time_steps(backend, pixels, repeats)
    started = time.perf_counter()
    boxes = rescale(proposer(photo, None), Size(*photo.size), size)[: spec.two_stage.rpn.post_nms_top_k]
    searching = 1000 * (time.perf_counter() - started)
    timed = boxes
    if isinstance(spec.head, RcnnSpec) and backend.runtime.on_cpu and len(boxes) > _MAX_TIMED_CROPS:
        timed = boxes[:_MAX_TIMED_CROPS]
        note(f"The regions' time is that of {len(timed)} crops, scaled up to all {len(boxes):,}.")
    convolutions, _, regions, _ = time_steps(backend, pixels, repeats, [timed]).values()
    regions *= max(len(boxes), 1) / max(len(timed), 1)
    times = {"convolutions": convolutions, "proposals": searching, "regions": regions}
    return times | {"total": sum(times.values())}


def trace_steps(backend: TorchBackend, pixels: Pixels, objects: Floats, ignored: Floats) -> Steps:
    """The anchors and proposals of one [H, W, 3] input, with the anchors matched to these objects."""
    network = backend.network
    batch = backend.batch(pixels[None])
    rpn = two_stage_head(network).proposal_source
    assert isinstance(rpn, Rpn)

    def tensor(boxes: Floats) -> Tensor:
        return torch.from_numpy(boxes).float().to(backend.runtime.device)

    ones = tensor(objects).new_ones(len(objects))
    target = Target(Instances(tensor(objects), ones, ones.long()), tensor(ignored))
    with torch.inference_mode(), backend.runtime.autocast():
        maps = network.feature_maps(batch)
        outputs = rpn.outputs(maps)
        matches = match_anchors(outputs.anchors, batch.sizes[0], target, rpn.spec)
        (before_nms,) = rpn.select(outputs, batch.sizes, rpn.spec.pre_nms_top_k, len(matches), nms_iou=1)
        (after_nms,) = rpn(maps)
        return Steps(
            batch.sizes[0],
            objects,
            positive=outputs.anchors[matches >= 0].cpu().numpy(),
            negative=outputs.anchors[matches == BACKGROUND].cpu().numpy(),
            ignored=outputs.anchors[matches == IGNORED].cpu().numpy(),
            before_nms=before_nms.boxes.cpu().numpy(),
            after_nms=after_nms.boxes.cpu().numpy(),
        )
