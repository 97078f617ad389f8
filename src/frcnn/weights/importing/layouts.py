"""How torchvision and Detectron2 lay a Faster R-CNN out, and which of their layers each of ours is."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from frcnn.config.published import DETECTRON2, TORCHVISION
from frcnn.config.spec import ModelSpec
from frcnn.model.branches.keypoint_head import DeconvolutionKeypointHead
from frcnn.model.branches.mask_head import mask_head_of
from frcnn.model.branches.mask_networks import DeconvolutionMaskHead
from frcnn.model.neck import Fpn
from frcnn.model.network import Network
from frcnn.model.torch_backend import two_stage_head
from frcnn.model.two_stage.box_head import BoxHead
from frcnn.model.two_stage.rpn import Rpn
from frcnn.utils.errors import SettingError
from frcnn.weights.pretrained import BATCH_COUNTER, Weights, cells_first

_PREDICTOR = "roi_heads.box_predictor"
# By the number of blocks in the third stage, and by whether their convolutions are grouped.
_RESNETS = {
    (6, False): "resnet50",
    (23, False): "resnet101",
    (36, False): "resnet152",
    (23, True): "resnext101_32x8d",
}


class PixelFormat(NamedTuple):
    """The pixels that a checkpoint's model takes, in its library's units and order of channels."""

    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    channel_order: str | None = None

    def filled_from(self, usual: "PixelFormat") -> "PixelFormat":
        order = (self.channel_order or usual.channel_order or "").upper()
        if order not in ("RGB", "BGR"):
            raise SettingError(f"the channel order must be RGB or BGR, not {self.channel_order!r}")
        if order != usual.channel_order and (self.mean is None or self.std is None):
            raise SettingError(
                f"with the channel order {order}, give --pixel-mean and --pixel-std too, in that order"
            )
        mean = usual.mean if self.mean is None else self.mean
        std = usual.std if self.std is None else self.std
        return PixelFormat(mean, std, order)

    def as_changes(self, scale: float) -> dict[str, object]:
        """The backbone's settings, which are in red, green and blue from 0 to 255."""
        changes: dict[str, object] = {}
        for name, values in (("mean", self.mean), ("std", self.std)):
            if values is None or len(values) != 3:
                raise SettingError(f"the pixel {name} must be three numbers, one for each channel")
            in_rgb = values[::-1] if self.channel_order == "BGR" else values
            changes[f"backbone.pixel_{name}"] = [scale * float(value) for value in in_rgb]
        return changes

    def __str__(self) -> str:
        mean, std = (", ".join(f"{value:g}" for value in values or ()) for values in (self.mean, self.std))
        return f"{self.channel_order} pixels with the mean {mean} and the deviation {std}"


class Layout:
    """A checkpoint's tensors. It notes which of them are missing, misshapen or never read."""

    mark: str
    """A key by which the layout is recognised."""
    first_label: int
    """The library's number for its first class."""
    usual_pixels: PixelFormat
    pixel_scale: float
    """What turns the library's pixel statistics into units of 0 to 255."""
    spare_logits: str
    """Our setting for the outputs that belong to no class."""

    def __init__(self, tensors: Weights) -> None:
        self.tensors = tensors
        self.unread = set(tensors)
        self.missing: list[str] = []
        self.misshapen: list[str] = []

    @property
    def class_count(self) -> int:
        raise NotImplementedError

    @property
    def has_mask_head(self) -> bool:
        return False

    @property
    def keypoint_count(self) -> int:
        """It is 0 without the published keypoint head."""
        return 0

    def candidates(self) -> dict[str, ModelSpec]:
        """The specifications that have this layout, by name."""
        raise NotImplementedError

    def fill(self, network: Network, rows: list[int]) -> None:
        """Copy the tensors in. `rows` orders their classes, with background as 0, as our logits are."""
        raise NotImplementedError

    def _copy(
        self, module: nn.Module, prefix: str, convert: Callable[[Tensor], Tensor] = lambda x: x
    ) -> None:
        for name, ours in module.state_dict().items():
            key = self._their_key(f"{prefix}.{name}")
            if name.endswith(BATCH_COUNTER):
                continue
            with self._noting_faults(key):
                ours.copy_(_of_shape(convert(self._layer(key)), ours.shape))

    @contextmanager
    def _noting_faults(self, key: str) -> Iterator[None]:
        try:
            yield
        except KeyError as error:
            self.missing.append(error.args[0])
        except (RuntimeError, IndexError):  # from reshaping a tensor of another size
            self.misshapen.append(key)

    def _read(self, key: str) -> Tensor:
        self.unread.discard(key)
        return self.tensors[key].float()

    def _layer(self, key: str) -> Tensor:
        return self._read(key)

    def _their_key(self, key: str) -> str:
        return key


class FasterRcnnLayout(Layout):
    mark = f"{_PREDICTOR}.cls_score.weight"  # whose rows are the classes and background
    spare_logits = "head.box_head.spare_logits"
    _body: str
    _first_linear: str
    _second_linear: str
    _mask_layers: tuple[str, ...]
    """The mask head's four convolutions, its deconvolution and its output layer."""
    _keypoint_layers: tuple[str, ...]
    """The keypoint head's eight convolutions and its output layer."""

    @property
    def class_count(self) -> int:
        return len(self.tensors[self.mark]) - 1

    @property
    def has_mask_head(self) -> bool:
        """Whether it has the published one. That of a C4 model differs, since it has no convolutions."""
        return all(f"{layer}.weight" in self.tensors for layer in self._mask_layers)

    @property
    def keypoint_count(self) -> int:
        biases = [self.tensors.get(f"{layer}.bias") for layer in self._keypoint_layers]
        return 0 if biases[-1] is None or any(bias is None for bias in biases) else biases[-1].numel()

    @torch.no_grad()
    def fill(self, network: Network, rows: list[int]) -> None:
        head = two_stage_head(network)
        box_head = head.box_head
        bins = head.spec.pooler.output_size
        self._copy(network.backbone.body, self._body)
        if isinstance(network.neck, Fpn):
            self._fill_fpn(network.neck)
        if isinstance(head.proposal_source, Rpn):
            self._fill_rpn(head.proposal_source)
        self._fill_box_convolutions(box_head)
        if box_head.grid:
            self._copy(box_head.grid, self._first_linear, lambda x: cells_first(x, bins) if x.ndim > 1 else x)
        if box_head.spec.kind == "mlp":
            self._copy(box_head.hidden[1], self._second_linear)
        box_rows = rows[: 1 + box_head.class_count]
        self._copy(box_head.classifier, f"{_PREDICTOR}.cls_score", lambda x: self._logits(x)[rows])
        self._copy(
            box_head.regressor, f"{_PREDICTOR}.bbox_pred", lambda x: self._deltas(x)[box_rows].flatten(0, 1)
        )
        if isinstance(mask_head := mask_head_of(head), DeconvolutionMaskHead):
            self._fill_mask_head(mask_head, box_rows[1:])
        if isinstance(branch := head.branches.get("keypoint_head"), DeconvolutionKeypointHead):
            for layer, prefix in zip(
                (*branch.convolutions, branch.output), self._keypoint_layers, strict=False
            ):
                self._copy(layer, prefix)

    def _fill_mask_head(self, head: DeconvolutionMaskHead, rows: list[int]) -> None:
        *hidden, output = self._mask_layers
        for layer, prefix in zip((*head.convolutions, head.deconvolution), hidden, strict=False):
            self._copy(layer, prefix)
        # Only torchvision has a mask for background, and in Detectron2 the classes may share one.
        masks = [row - 1 + self.first_label for row in rows]
        self._copy(head.output, output, lambda x: x[masks if len(x) > 1 else [0] * len(masks)])

    def _logits(self, rows: Tensor) -> Tensor:
        """The [1 + K, ...] rows of the classifier, background first."""
        return rows

    def _deltas(self, rows: Tensor) -> Tensor:
        """The [1 + K, 4, ...] rows of the box regressor, background first."""
        return rows.unflatten(0, (-1, 4))

    def _fill_fpn(self, fpn: Fpn) -> None:
        raise NotImplementedError

    def _fill_rpn(self, rpn: Rpn) -> None:
        raise NotImplementedError

    def _fill_box_convolutions(self, box_head: BoxHead) -> None:
        raise NotImplementedError


class Torchvision(FasterRcnnLayout):
    first_label = 1
    pixel_scale = 255
    usual_pixels = PixelFormat((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), "RGB")
    _body = "backbone.body"
    _second_linear = "roi_heads.box_head.fc7"
    _mask_layers = (
        *(f"roi_heads.mask_head.{index}.0" for index in range(4)),
        "roi_heads.mask_predictor.conv5_mask",
        "roi_heads.mask_predictor.mask_fcn_logits",
    )
    _keypoint_layers = (
        *(f"roi_heads.keypoint_head.{2 * index}" for index in range(8)),
        "roi_heads.keypoint_predictor.kps_score_lowres",
    )

    def __init__(self, tensors: Weights) -> None:
        super().__init__({_nested_as_today(key): tensor for key, tensor in tensors.items()})
        self._is_v2 = "rpn.head.conv.1.0.weight" in self.tensors
        self._first_linear = "roi_heads.box_head.5" if self._is_v2 else "roi_heads.box_head.fc6"

    def candidates(self) -> dict[str, ModelSpec]:
        if "backbone.body.conv1.weight" not in self.tensors:
            return {name: spec for name, spec in TORCHVISION.items() if "mobilenet" in name}
        name = "fasterrcnn_resnet50_fpn_v2" if self._is_v2 else "fasterrcnn_resnet50_fpn"
        return {name: _with_depth(TORCHVISION[name], self.tensors, "backbone.body.layer3")}

    def _fill_fpn(self, fpn: Fpn) -> None:
        for level, (lateral, output) in enumerate(zip(fpn.laterals, fpn.outputs, strict=True)):
            self._copy(lateral, f"backbone.fpn.inner_blocks.{level}")
            self._copy(output, f"backbone.fpn.layer_blocks.{level}.0")

    def _fill_rpn(self, rpn: Rpn) -> None:
        for index, conv in enumerate(rpn.convolutions):
            self._copy(conv, f"rpn.head.conv.{index}.0")
        self._copy(rpn.objectness, "rpn.head.cls_logits")
        self._copy(rpn.regressor, "rpn.head.bbox_pred")

    def _fill_box_convolutions(self, box_head: BoxHead) -> None:
        convolutions = (layer for layer in box_head.convolutions.modules() if isinstance(layer, nn.Conv2d))
        for index, conv in enumerate(convolutions):
            self._copy(conv, f"roi_heads.box_head.{index}.0")

    def _layer(self, key: str) -> Tensor:
        conv, _, kind = key.rpartition(".")
        norm = f"{conv.removesuffix('.0')}.1"
        has_norm = conv.endswith(".0") and f"{norm}.running_var" in self.tensors
        if key.startswith("backbone.body.") or not has_norm:
            return self._read(key)
        # A norm outside the backbone becomes part of its convolution.
        scale = self._read(f"{norm}.weight") * (self._read(f"{norm}.running_var") + 1e-5).rsqrt()
        if kind == "weight":
            return self._read(key) * scale[:, None, None, None]
        bias = self._read(key) if key in self.tensors else 0
        return self._read(f"{norm}.bias") + (bias - self._read(f"{norm}.running_mean")) * scale


class Detectron2(FasterRcnnLayout):
    first_label = 0
    pixel_scale = 1
    _first_linear = "roi_heads.box_head.fc1"
    _second_linear = "roi_heads.box_head.fc2"
    _mask_layers = tuple(
        f"roi_heads.mask_head.{name}"
        for name in ("mask_fcn1", "mask_fcn2", "mask_fcn3", "mask_fcn4", "deconv", "predictor")
    )
    _keypoint_layers = (
        *(f"roi_heads.keypoint_head.conv_fcn{number}" for number in range(1, 9)),
        "roi_heads.keypoint_head.score_lowres",
    )
    _MEAN = (103.530, 116.280, 123.675)
    _RESNEXT_STD = (57.375, 57.120, 58.395)

    def __init__(self, tensors: Weights) -> None:
        super().__init__(tensors)
        self._has_fpn = "backbone.fpn_lateral2.weight" in tensors
        self._body = "backbone.bottom_up" if self._has_fpn else "backbone"
        usual_std = self._RESNEXT_STD if _is_grouped(tensors, f"{self._body}.res4") else (1.0, 1.0, 1.0)
        # Only its early versions stored the statistics.
        mean, std = (
            tuple(self._read(key).flatten().tolist()) if key in tensors else usual
            for key, usual in (("pixel_mean", self._MEAN), ("pixel_std", usual_std))
        )
        self.usual_pixels = PixelFormat(mean, std, "BGR")

    def candidates(self) -> dict[str, ModelSpec]:
        name = "detectron2_fpn" if self._has_fpn else "detectron2_c4"
        return {name: _with_depth(DETECTRON2[name], self.tensors, f"{self._body}.res4")}

    def _fill_fpn(self, fpn: Fpn) -> None:
        for level, (lateral, output) in enumerate(zip(fpn.laterals, fpn.outputs, strict=True), 2):
            self._copy(next(lateral.children()), f"backbone.fpn_lateral{level}")
            self._copy(output, f"backbone.fpn_output{level}")

    def _fill_rpn(self, rpn: Rpn) -> None:
        shape = len(rpn.anchors.spec.sizes[0]), len(rpn.anchors.spec.ratios), -1

        def by_ratio(rows: Tensor) -> Tensor:  # its anchors go by size and then by ratio
            return rows.unflatten(0, shape).transpose(0, 1).flatten(0, 2)

        for conv in rpn.convolutions:
            self._copy(conv, "proposal_generator.rpn_head.conv")
        self._copy(rpn.objectness, "proposal_generator.rpn_head.objectness_logits", by_ratio)
        self._copy(rpn.regressor, "proposal_generator.rpn_head.anchor_deltas", by_ratio)

    def _fill_box_convolutions(self, box_head: BoxHead) -> None:
        self._copy(box_head.convolutions, "roi_heads.res5")

    def _their_key(self, key: str) -> str:
        """From the usual names of a ResNet's layers to Detectron2's."""
        key = re.sub(r"\.bn(\d)\.", r".conv\1.norm.", key)
        key = key.replace(".downsample.0.", ".shortcut.").replace(".downsample.1.", ".shortcut.norm.")
        key = re.sub(r"\.layer(\d)\.", lambda match: f".res{int(match[1]) + 1}.", key)
        return key.replace(f"{self._body}.conv1.", f"{self._body}.stem.conv1.")

    def _logits(self, rows: Tensor) -> Tensor:
        return rows.roll(1, dims=0)  # background comes last

    def _deltas(self, rows: Tensor) -> Tensor:
        # Background has no box, and the classes may share one.
        deltas = super()._deltas(rows)
        return torch.cat([torch.zeros_like(deltas[:1]), deltas.expand(self.class_count, *deltas.shape[1:])])


def _of_shape(tensor: Tensor, shape: torch.Size) -> Tensor:
    if tensor.shape != shape:  # which copying alone might hide by broadcasting
        raise RuntimeError
    return tensor


def _nested_as_today(key: str) -> str:
    """Older files of torchvision lack a level or two of nesting."""
    key = re.sub(r"(fpn\.\w+_blocks\.\d)\.(weight|bias)", r"\1.0.\2", key)
    key = re.sub(r"mask_head\.mask_fcn(\d)", lambda match: f"mask_head.{int(match[1]) - 1}.0", key)
    return re.sub(r"(rpn\.head\.conv)\.(weight|bias)", r"\1.0.0.\2", key)


def _is_grouped(tensors: Weights, stage: str) -> bool:
    weight = tensors.get(f"{stage}.0.conv2.weight")
    return weight is not None and weight.shape[:1] != weight.shape[1:2]


def _with_depth(spec: ModelSpec, tensors: Weights, third_stage: str) -> ModelSpec:
    """The specification, with the ResNet that has as many blocks in its third stage as the file."""
    blocks = sum(f"{third_stage}.{block}.conv3.weight" in tensors for block in range(max(_RESNETS)[0]))
    grouped = _is_grouped(tensors, third_stage)
    if (name := _RESNETS.get((blocks, grouped), "resnet50")) == "resnet50":
        return spec
    stride_in_1x1 = spec.backbone.stride_in_1x1 and not grouped
    return replace(
        spec, backbone=replace(spec.backbone, architecture=name, weights="", stride_in_1x1=stride_in_1x1)
    )
