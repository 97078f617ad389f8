"""A network's shapes and sizes, and how long each of its steps takes."""

import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from frcnn.config.changes import Changes, with_changes
from frcnn.config.presets import preset_named
from frcnn.config.spec import ModelSpec
from frcnn.config.two_stage_spec import TwoStageSpec
from frcnn.data.images import Pixels, resized_pixels
from frcnn.inference.backend import Selection
from frcnn.model.anchors import AnchorGenerator
from frcnn.model.backbones.base import Backbone
from frcnn.model.backbones.chain import ChainBackbone
from frcnn.model.backbones.choosing import preset_around
from frcnn.model.batch import Batch
from frcnn.model.head import RoiBranch
from frcnn.model.neck import Neck
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime
from frcnn.model.torch_backend import TorchBackend
from frcnn.model.two_stage.box_head import BoxHead
from frcnn.model.two_stage.edge_head import EdgeHead
from frcnn.model.two_stage.head import TwoStageHead
from frcnn.paper.models.single_shot import SingleShotHead
from frcnn.paper.proposers import proposer_of
from frcnn.paper.specs import RcnnSpec, paper_head
from frcnn.structures.boxes import Floats, Size, rescale
from frcnn.utils.console import note
from frcnn.utils.errors import SettingError
from frcnn.weights.model_file import read_header
from frcnn.weights.sources import model_path

_USUAL_IMAGE = Size(1000, 600)  # the paper's example
_MAX_SIDE = 10_000
_THRESHOLD = 0.05  # the paper's
_MAX_TIMED_CROPS = 20  # R-CNN would take a CPU minutes for them all


def design(
    preset: str | None, backbone: str | None, model: Path | None, class_count: int, changes: Changes
) -> tuple[ModelSpec, tuple[str, ...]]:
    """The settings and the classes of a preset, or else of a model, whose weights are not read."""
    if model and (preset or backbone):
        raise SettingError(f"give {'--preset' if preset else '--backbone'} or --model, not both")
    numbered = tuple(map(str, range(class_count)))
    if backbone:
        return with_changes(preset_around(backbone, preset), changes).model, numbered
    if preset:
        return with_changes(preset_named(preset), changes).model, numbered
    header = read_header(model_path(model))
    return with_changes(header.spec, changes), header.classes


def input_size(spec: ModelSpec, size: Size | None) -> Size:
    if size is None:
        return spec.input.size_for(_USUAL_IMAGE)
    if not 1 <= min(size) <= max(size) <= _MAX_SIDE:
        raise SettingError(f"an input's sides must measure from 1 to {_MAX_SIDE:,} pixels")
    if spec.input.square and size != (square := spec.input.size_for(size)):
        raise SettingError(
            f"this network takes a square of {square.width} pixels; for another, --set input.long_side=N"
        )
    if spec.neck.kind == "simple_pyramid" and any(side % spec.input.size_divisor for side in size):
        step = spec.input.size_divisor
        size = Size(*(max(round(side / step), 1) * step for side in size))
        note(f"This network's sides are multiples of {step}, so the input is {size.height}x{size.width}.")
    return size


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
        generator = AnchorGenerator(spec.head.anchors, network.neck.strides).to("meta")
        anchors = sum(map(len, generator(maps.levels)))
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


def time_photo(
    network: Network, runtime: Runtime, photo: Image.Image, repeats: int, size: Size | None = None
) -> dict[str, float]:
    """The same for a photo, of which a classical method may have to find the proposals first."""
    spec = network.spec
    if spec.head.needs_proposals and paper_head(spec).proposals.method == "file":
        raise SettingError(
            "proposals from a file cannot be timed; --set head.proposals.method=selective-search"
        )
    backend = TorchBackend(network, runtime)
    size = size or spec.input.size_for(Size(*photo.size))
    pixels = resized_pixels(photo, size)
    if (proposer := proposer_of(spec)) is None:
        return time_steps(backend, pixels, repeats)
    started = time.perf_counter()
    boxes = rescale(proposer(photo, None), Size(*photo.size), size)[: spec.two_stage.rpn.post_nms_top_k]
    searching = 1000 * (time.perf_counter() - started)
    timed = boxes
    if isinstance(spec.head, RcnnSpec) and runtime.on_cpu and len(boxes) > _MAX_TIMED_CROPS:
        timed = boxes[:_MAX_TIMED_CROPS]
        note(f"The regions' time is that of {len(timed)} crops, scaled up to all {len(boxes):,}.")
    convolutions, _, regions, _ = time_steps(backend, pixels, repeats, [timed]).values()
    regions *= max(len(boxes), 1) / max(len(timed), 1)
    times = {"convolutions": convolutions, "proposals": searching, "regions": regions}
    return times | {"total": sum(times.values())}
