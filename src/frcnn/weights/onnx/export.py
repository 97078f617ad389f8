"""Writing a network as one ONNX graph, from an image of any size to its detections."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import msgspec
import onnx
import torch
import torch.nn.functional as F
import torchvision.ops  # noqa: F401 (it registers its operations, which must not happen while tracing)
from onnxscript import FLOAT, opset18
from torch import Tensor, nn

from frcnn.config.spec import InputSpec
from frcnn.inference.backend import Selection
from frcnn.inference.onnx_backend import (
    FORMAT_VERSION,
    MASK_THRESHOLD,
    SCORE_THRESHOLD,
    Metadata,
)
from frcnn.model.batch import Batch
from frcnn.model.branches.mask_head import mask_head_of
from frcnn.model.corners import envelopes
from frcnn.model.layers import bake_norms
from frcnn.model.network import Network
from frcnn.structures.boxes import Size
from frcnn.structures.corners import squared
from frcnn.utils.outputs import SIGNATURE

_OPSET = 18  # the first whose Resize can antialias
op: Any = opset18  # its annotations leave out the plain lists that it accepts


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


def _nms(boxes: Any, scores: Any, threshold: float, limit: Any, groups: Any = None) -> Any:
    if groups is not None:  # each group moves to a place of its own
        span = op.Add(op.ReduceMax(op.Abs(boxes), keepdims=0), op.Constant(value_float=1.0))
        boxes = op.Add(boxes, op.Unsqueeze(op.Mul(op.Cast(groups, to=FLOAT.dtype), span), [1]))
    kept = op.NonMaxSuppression(
        op.Unsqueeze(boxes, [0]),
        op.Unsqueeze(scores, [0, 1]),
        op.Constant(value_ints=[limit]) if isinstance(limit, int) else op.Reshape(limit, [1]),
        op.Constant(value_floats=[float(threshold)]),
    )
    return op.Gather(kept, op.Constant(value_int=2), axis=1)


def _roi_pool(features: Any, rois: Any, scale: float, height: int, width: int) -> Any:
    pooled = op.MaxRoiPool(features, rois, pooled_shape=(height, width), spatial_scale=scale)
    return pooled, pooled  # the second stands for the places of the maxima, which nothing reads


def _gelu(x: Any, approximate: str = "none") -> Any:
    """The exporter's own has its factors in an order that ONNX Runtime does not fuse.

    With this one, `builtin` in int8 takes 0.96 of the time.
    """
    if approximate == "tanh":
        step = op.Tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    else:
        step = op.Erf(op.Div(x, math.sqrt(2)))
    return op.Mul(op.Mul(x, op.Add(step, 1.0)), 0.5)


def _resizing(spec: InputSpec, ir_version: int) -> onnx.ModelProto:
    """`InputSpec.size_for` and `resampled`, as a graph.

    The channels come first while it resizes, since ONNX Runtime on CUDA antialiases only that layout.
    """
    rounding = "Round" if spec.rounding == "nearest" else "Floor"
    # Pillow's smoothing works on bytes, and so rounds. Without smoothing, nothing is rounded.
    kind = onnx.TensorProto.UINT8 if spec.antialias else onnx.TensorProto.FLOAT
    return onnx.parser.parse_model(f"""
        <ir_version: {ir_version}, opset_import: ["" : {_OPSET}]>
        resizing (uint8[height, width, 3] image) => (float[1, ?, ?, 3] resized, float[2] original)
        <double long = {{{spec.long_side}}}, double short = {{{spec.short_side or spec.long_side}}},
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


def write_onnx(network: Network, path: Path) -> None:
    spec = network.spec
    spec.head.check_exportable()
    network = deepcopy(network)  # the file is then checked against a network that was not rewritten
    bake_norms(network)
    free_axes = None if spec.input.square else dict.fromkeys((1, 2), torch.export.Dim.DYNAMIC)
    has_masks = spec.head.mask_head.enabled
    points = ["corners"] * spec.head.rotated_head.enabled + ["keypoints"] * spec.head.keypoint_head.enabled
    thresholds = [SCORE_THRESHOLD, MASK_THRESHOLD] if has_masks else [SCORE_THRESHOLD]
    optional = {name: torch.tensor(float(network.calibration.threshold)) for name in thresholds}
    pixels = torch.zeros(1, *spec.input.size_for(Size(640, 480))[::-1], 3)
    inputs = {"pixels": pixels, "extent": torch.ones(2), **optional}
    with _quietly(), torch.no_grad():
        program = torch.onnx.export(
            _OneImage(network).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["boxes", "scores", "labels", *["masks"] * has_masks, *points],
            opset_version=_OPSET,
            dynamic_shapes=(free_axes, *[None] * (len(inputs) - 1)),
            custom_translation_table={
                torch.ops.aten.gelu.default: _gelu,
                torch.ops.frcnn.nms.default: _nms,
                torch.ops.torchvision.roi_pool.default: _roi_pool,
            },
            verbose=False,
        )
    assert program is not None
    body = program.model_proto
    for node in body.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    model = onnx.compose.merge_models(
        _resizing(spec.input, body.ir_version),
        body,
        [("resized", "pixels"), ("original", "extent")],
        name="frcnn",
    )
    # Before onnx 1.24, merging lists the operator set once for each graph, which the quantiser refuses.
    del model.opset_import[:]
    model.opset_import.extend(body.opset_import)
    for output in model.graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = "masked" if output.name == "masks" else "detections"
    for name, default in optional.items():  # an input that has an initialiser is optional
        model.graph.initializer.append(onnx.numpy_helper.from_array(default.numpy(), name))
    del model.graph.value_info[:]  # which holds the exporter's names for sizes, and misleads the quantiser
    metadata = {
        "classes": network.classes,
        "frcnn": Metadata(
            FORMAT_VERSION if points else 3,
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


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's warnings are about its own insides."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as restoring:
        for logger in map(logging.getLogger, ("torch.onnx", "onnx_ir")):
            restoring.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
