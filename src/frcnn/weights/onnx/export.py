"""Writing a network as one ONNX graph: for one image of any size, or for a batch of a fixed shape."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import msgspec
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.config.spec import InputSpec
from frcnn.inference.backend import Selection
from frcnn.inference.onnx_backend import MASK_THRESHOLD, SCORE_THRESHOLD, FixedShape, Metadata
from frcnn.model.batch import Batch
from frcnn.model.boxes import area
from frcnn.model.branches.mask_head import mask_head_of
from frcnn.model.corners import envelopes
from frcnn.model.fixed_shapes import fixed_shapes
from frcnn.model.layers import bake_norms
from frcnn.model.network import Network
from frcnn.structures.boxes import Size
from frcnn.structures.corners import squared
from frcnn.utils.outputs import SIGNATURE
from frcnn.weights.onnx.tracing import OPSET, traced, with_constants_folded

_FIXED_DETECTIONS = 300
_FIXED_WITH_BRANCHES = 100  # since every row pays for a mask or the like, whether it is filled or not


class _OneImage(nn.Module):
    """The network's own steps, on one resized image, with boxes in the pixels of the original."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(
        self, pixels: Tensor, extent: Tensor, score_threshold: Any, mask_threshold: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        size = Size(pixels.shape[2], pixels.shape[1])
        maps = self.network.feature_maps(Batch([size], pixels))
        mask_head = mask_head_of(self.network.head)
        (found,) = self.network.predict_from(maps, Selection(score_threshold, max_masks=0))
        limits = extent.flip(0).repeat(2)
        far_corner = maps.batch.limits[0]
        scales = limits / far_corner
        boxes = found.boxes * scales
        points = []
        if found.corners is not None:
            points.append(squared(found.corners * scales[:2]))
            boxes = envelopes(points[0]).clamp(min=0)
        if found.keypoints is not None:
            points.append(found.keypoints * F.pad(scales[:2], (0, 1), value=1))
        outputs = torch.minimum(boxes, limits), found.scores, found.labels
        if mask_head is None or mask_threshold is None:
            return *outputs, *points
        rows = (found.scores >= mask_threshold).nonzero()[:, 0]
        # A spare RoI goes first, since not every operation of ONNX Runtime takes an empty batch.
        boxes = torch.cat([torch.zeros(1, 4), found.boxes[rows]])
        labels = F.pad(found.labels[rows], (1, 0))
        return *outputs, mask_head.levels_in(maps, 0, boxes, labels)[1:], *points


class _FixedBatch(nn.Module):
    """The same steps on [N, H, W, 3] bytes. Each output has [N, D] rows, of which the unused score 0."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        head = self.network.head
        rows = _FIXED_WITH_BRANCHES if head.branches else _FIXED_DETECTIONS
        selection = Selection(0, rows, max_masks=0)
        by_image = []
        with fixed_shapes():
            maps = self.network.feature_maps(Batch.of_pixels(images.float()))
            results = head.with_branches(maps, head.predict_boxes(maps, selection), selection)
            for image, found in enumerate(results):
                scores, order = (self.network.calibration(found.scores) * (area(found.boxes) > 0)).topk(
                    len(found)
                )
                found = found[order]
                mask_head = mask_head_of(head)
                masks = mask_head and mask_head.levels_in(maps, image, found.boxes, found.labels)
                by_image.append((found.boxes, scores, found.labels, masks, found.corners, found.keypoints))
        return tuple(torch.stack(column) for column in zip(*by_image, strict=True) if column[0] is not None)


def _resizing(spec: InputSpec, ir_version: int) -> onnx.ModelProto:
    """`InputSpec.size_for` and `resampled`, as a graph.

    The channels come first while it resizes, since ONNX Runtime on CUDA antialiases only that layout.
    """
    # Each is given twice, since OpenVINO swaps the operands when it divides one number by another.
    long = spec.long_side
    short = spec.short_side or long
    rounding = "Round" if spec.rounding == "nearest" else "Floor"
    # Pillow's smoothing works on bytes, and so rounds. Without smoothing, nothing is rounded.
    kind = onnx.TensorProto.UINT8 if spec.antialias else onnx.TensorProto.FLOAT
    return onnx.parser.parse_model(f"""
        <ir_version: {ir_version}, opset_import: ["" : {OPSET}]>
        resizing (uint8[height, width, 3] image) => (float[1, ?, ?, 3] resized, float[2] original)
        <double[2] long = {{{long}, {long}}}, double[2] short = {{{short}, {short}}},
         double step = {{{spec.size_divisor}}}, double nudge = {{{0.5 * (spec.rounding == "half_up")}}},
         int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] three = {{3}}>
        {{
            whole_sides = Shape<end = 2>(image)
            sides = Cast<to = {onnx.TensorProto.DOUBLE}>(whole_sides)
            original = Cast<to = {onnx.TensorProto.FLOAT}>(whole_sides)
            longest = {"Identity" if spec.square else "ReduceMax"}(sides)
            shortest = {"Identity" if spec.square else "ReduceMin"}(sides)
            by_long = Div(long, longest)
            by_short = Div(short, shortest)
            scale = Min(by_long, by_short)
            scaled = Mul(sides, scale)
            steps = Div(scaled, step)
            nudged = Add(steps, nudge)
            whole_steps = {rounding}(nudged)
            rounded = Mul(whole_steps, step)
            at_least_one = Max(rounded, step)
            new_sides = Cast<to = {onnx.TensorProto.INT64}>(at_least_one)
            new_shape = Concat<axis = 0>(one, three, new_sides)
            batch = Unsqueeze(image, zero)
            planes = Transpose<perm = [0, 3, 1, 2]>(batch)
            values = Cast<to = {kind}>(planes)
            sampled = Resize<mode = "linear", antialias = {spec.antialias:d},
                             exclude_outside = {spec.antialias:d}>(values, , , new_shape)
            floats = Cast<to = {onnx.TensorProto.FLOAT}>(sampled)
            resized = Transpose<perm = [0, 2, 3, 1]>(floats)
        }}""")


def write_onnx(network: Network, path: Path, fixed: FixedShape | None = None) -> None:
    spec = network.spec
    spec.head.check_exportable()
    network = deepcopy(network)  # the file is then checked against a network that was not rewritten
    bake_norms(network)
    has_masks = spec.head.mask_head.enabled
    points = ["corners"] * spec.head.rotated_head.enabled + ["keypoints"] * spec.head.keypoint_head.enabled
    outputs = ["boxes", "scores", "labels", *["masks"] * has_masks, *points]
    if fixed:
        model = traced(_FixedBatch(network), {"images": torch.zeros(*fixed, 3, dtype=torch.uint8)}, outputs)
        model = with_constants_folded(model)
    else:
        model = _for_any_image(network, outputs)
    metadata = {
        "classes": network.classes,
        "frcnn": Metadata(
            5 if fixed else 4 if points else 3,  # the oldest format that can hold it
            spec.input.tile,
            network.provenance,
            network.best_thresholds,
            has_masks and spec.head.mask_head.snaps_to_pixels,
            spec.input.pixel_range,
            network.calibration.threshold,
            spec.head.keypoint_head.skeleton,
        ),
        "producer": SIGNATURE,
    }
    onnx.helper.set_model_props(
        model, {key: msgspec.json.encode(value).decode() for key, value in metadata.items()}
    )
    onnx.save(model, path, "protobuf")


def _for_any_image(network: Network, outputs: list[str]) -> onnx.ModelProto:
    spec = network.spec.input
    thresholds = [SCORE_THRESHOLD, MASK_THRESHOLD] if "masks" in outputs else [SCORE_THRESHOLD]
    optional = {name: torch.tensor(float(network.calibration.threshold)) for name in thresholds}
    pixels = torch.zeros(1, *spec.size_for(Size(640, 480))[::-1], 3)
    inputs = {"pixels": pixels, "extent": torch.ones(2), **optional}
    body = traced(_OneImage(network), inputs, outputs, free_axes=() if spec.square else (1, 2))
    joints = [("resized", "pixels"), ("original", "extent")]
    model = onnx.compose.merge_models(_resizing(spec, body.ir_version), body, joints, name="frcnn")
    # Before onnx 1.24, merging lists the operator set once for each graph, which the quantiser refuses.
    del model.opset_import[:]
    model.opset_import.extend(body.opset_import)
    for output in model.graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = "masked" if output.name == "masks" else "detections"
    for name, default in optional.items():  # an input that has an initialiser is optional
        model.graph.initializer.append(onnx.numpy_helper.from_array(default.numpy(), name))
    del model.graph.value_info[:]
    return model
