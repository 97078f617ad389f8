"""How torchvision and Detectron2 lay a Faster R-CNN out, and what each of our tensors is there."""

import re
from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from frcnn.core.published import DETECTRON2, TORCHVISION
from frcnn.core.spec import ModelSpec
from frcnn.model.network import FasterRcnn
from frcnn.weights.pretrained import Weights, cells_first, unfolded

_PREDICTOR = "roi_heads.box_predictor"
MARK = f"{_PREDICTOR}.cls_score.weight"
"""A key that both libraries have, and whose rows are the classes and background."""
_DEPTHS = {
    (6, False): "resnet50",
    (23, False): "resnet101",
    (36, False): "resnet152",
    (23, True): "resnext101_32x8d",
}


class Layout:
    """A checkpoint's tensors. It notes which were read, and which were asked for in vain."""

    first_label: int
    """The library's number for its first class."""
    _names: Sequence[tuple[str, str]]
    """Patterns that turn the name of one of our layers into theirs."""

    def __init__(self, tensors: Weights) -> None:
        self.tensors, self.class_count = tensors, len(tensors[MARK]) - 1
        self.unread = set(tensors)

    def candidates(self) -> dict[str, ModelSpec]:
        """The specifications that have this layout, by name."""
        raise NotImplementedError

    def tensor_for(self, name: str, network: FasterRcnn, rows: list[int]) -> Tensor:
        """Our tensor of this name. `rows` orders their classes, with background as 0, as our outputs are."""
        layer, _, kind = name.rpartition(".")
        if layer == "rpn.output":
            logits, offsets = (self._read(f"{own}.{kind}") for own in self._rpn_outputs())
            anchors = torch.cat([logits[:, None], offsets.unflatten(0, (-1, 4))], dim=1)  # [A, 5, ...]
            return self._by_ratio(anchors, len(network.spec.anchors.ratios)).flatten(0, 1)
        if layer == "head.output":
            logits, offsets = self._class_outputs(kind)
            return torch.cat([offsets[rows[: 1 + len(network.classes)]].flatten(0, 1), logits[rows]])
        for pattern, theirs in self._names:
            name = re.sub(pattern, theirs, name)
        tensor = self._layer(name)
        return (
            cells_first(tensor, network.spec.pooler.bins)
            if (layer, kind) == ("head.grid", "weight")
            else tensor
        )

    def _read(self, key: str) -> Tensor:
        self.unread.discard(key)
        return self.tensors[key].float()

    def _layer(self, key: str) -> Tensor:
        return self._read(key)

    def _rpn_outputs(self) -> tuple[str, str]:
        raise NotImplementedError

    def _by_ratio(self, anchors: Tensor, ratios: int) -> Tensor:
        return anchors

    def _class_outputs(self, kind: str) -> tuple[Tensor, Tensor]:
        """The [1 + K, ...] logits and the [1 + K, 4, ...] offsets, background first."""
        logits, offsets = (self._read(f"{_PREDICTOR}.{part}.{kind}") for part in ("cls_score", "bbox_pred"))
        return logits, offsets.unflatten(0, (-1, 4))


class Torchvision(Layout):
    first_label = 1

    def __init__(self, tensors: Weights) -> None:
        # Older files lack a level of nesting.
        older = r"(fpn\.\w+_blocks\.\d|rpn\.head\.conv)\.(weight|bias)"
        renamed = {
            re.sub(older, lambda old: f"{old[1]}{'.0' * (1 + ('rpn' in old[1]))}.{old[2]}", key): tensor
            for key, tensor in tensors.items()
        }
        super().__init__(renamed)
        self._second = "rpn.head.conv.1.0.weight" in renamed
        self._names = [
            (r"^neck\.laterals", "backbone.fpn.inner_blocks"),
            (r"^neck\.outputs\.(\d)", r"backbone.fpn.layer_blocks.\1.0"),
            (r"^rpn\.conv", "rpn.head.conv.0.0"),
            (r"^rpn\.further\.0", "rpn.head.conv.1.0"),
            *((rf"^head\.convolutions\.{2 * n}\.", f"roi_heads.box_head.{n}.0.") for n in range(4)),
            (r"^head\.grid", "roi_heads.box_head.5" if self._second else "roi_heads.box_head.fc6"),
            (r"^head\.hidden\.1", "roi_heads.box_head.fc7"),
        ]

    def candidates(self) -> dict[str, ModelSpec]:
        if "backbone.body.conv1.weight" not in self.tensors:
            return {name: spec for name, spec in TORCHVISION.items() if "mobilenet" in name}
        name = "fasterrcnn_resnet50_fpn" + "_v2" * self._second
        return {name: _with_depth(TORCHVISION[name], self.tensors, "backbone.body.layer3")}

    def _layer(self, key: str) -> Tensor:
        if key.startswith("backbone.body."):
            return self._read(unfolded(key))
        conv, _, kind = key.rpartition(".")
        norm = f"{conv.removesuffix('.0')}.1"
        if f"{norm}.running_var" not in self.tensors or not conv.endswith(".0"):
            return self._read(key)
        # A norm outside the backbone becomes part of its convolution.
        scale = self._read(f"{norm}.weight") * (self._read(f"{norm}.running_var") + 1e-5).rsqrt()
        if kind == "weight":
            return self._read(key) * scale[:, None, None, None]
        bias = self._read(key) if key in self.tensors else 0
        return self._read(f"{norm}.bias") + (bias - self._read(f"{norm}.running_mean")) * scale

    def _rpn_outputs(self) -> tuple[str, str]:
        return "rpn.head.cls_logits", "rpn.head.bbox_pred"


class Detectron2(Layout):
    first_label = 0
    _MEAN, _RESNEXT_DEVIATION = (103.530, 116.280, 123.675), (57.375, 57.120, 58.395)

    def __init__(self, tensors: Weights) -> None:
        self._pyramid = "backbone.fpn_lateral2.weight" in tensors
        self._body = "backbone.bottom_up" if self._pyramid else "backbone"
        deviation = self._RESNEXT_DEVIATION if _is_grouped(tensors, f"{self._body}.res4") else (1.0,) * 3
        usual = {"pixel_mean": torch.tensor(self._MEAN), "pixel_std": torch.tensor(deviation)}
        super().__init__(usual | tensors)
        self._names = [
            (r"^pixel_deviation", "pixel_std"),
            (r"^backbone\.body\.conv1", f"{self._body}.stem.conv1"),
            *((rf"^backbone\.body\.layer{n}", f"{self._body}.res{n + 1}") for n in range(1, 5)),
            (r"^head\.convolutions", "roi_heads.res5"),
            (r"downsample\.0", "shortcut"),
            (r"(conv\d|shortcut)\.conv\.", r"\1."),
            *((rf"^neck\.laterals\.{n}\.0", f"backbone.fpn_lateral{n + 2}") for n in range(4)),
            *((rf"^neck\.outputs\.{n}", f"backbone.fpn_output{n + 2}") for n in range(4)),
            (r"^rpn\.conv", "proposal_generator.rpn_head.conv"),
            (r"^head\.grid", "roi_heads.box_head.fc1"),
            (r"^head\.hidden\.1", "roi_heads.box_head.fc2"),
        ]

    def candidates(self) -> dict[str, ModelSpec]:
        name = "detectron2_fpn" if self._pyramid else "detectron2_c4"
        return {name: _with_depth(DETECTRON2[name], self.tensors, f"{self._body}.res4")}

    def _layer(self, key: str) -> Tensor:
        # Its pixels are blue, green and red.
        if key.startswith("pixel_"):
            return self._read(key).flatten().flip(0)
        return self._read(key).flip(1) if key.endswith("stem.conv1.weight") else self._read(key)

    def _rpn_outputs(self) -> tuple[str, str]:
        return "proposal_generator.rpn_head.objectness_logits", "proposal_generator.rpn_head.anchor_deltas"

    def _by_ratio(self, anchors: Tensor, ratios: int) -> Tensor:
        return anchors.unflatten(0, (-1, ratios)).transpose(0, 1).flatten(0, 1)

    def _class_outputs(self, kind: str) -> tuple[Tensor, Tensor]:
        logits, offsets = super()._class_outputs(kind)
        # Background comes last and has no box, and the classes may share one.
        offsets = offsets.expand(self.class_count, *offsets.shape[1:])
        return logits.roll(1, dims=0), torch.cat([torch.zeros_like(offsets[:1]), offsets])


def _is_grouped(tensors: Weights, stage: str) -> bool:
    weight = tensors.get(f"{stage}.0.conv2.weight")
    return weight is not None and weight.shape[:1] != weight.shape[1:2]


def _with_depth(spec: ModelSpec, tensors: Weights, third_stage: str) -> ModelSpec:
    """The specification, with the ResNet that has as many blocks in its third stage as the file."""
    blocks = sum(f"{third_stage}.{block}.conv3.weight" in tensors for block in range(max(_DEPTHS)[0]))
    grouped = _is_grouped(tensors, third_stage)
    if (name := _DEPTHS.get((blocks, grouped), "resnet50")) == "resnet50":
        return spec
    early = spec.backbone.strides_early and not grouped
    return replace(spec, backbone=replace(spec.backbone, architecture=name, weights="", strides_early=early))
