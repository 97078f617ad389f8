"""From a module to an ONNX graph, with the operations that PyTorch's exporter lacks."""

import logging
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import onnxruntime
import torch
import torchvision.ops  # noqa: F401 (it registers its operations, which must not happen while tracing)
from onnxscript import FLOAT, opset18, optimizer
from torch import Tensor, nn

OPSET = 18  # the first whose Resize can antialias
op: Any = opset18  # its annotations leave out the plain lists that it accepts


def traced(
    module: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str], free_axes: Sequence[int] = ()
) -> onnx.ModelProto:
    """`free_axes` are those of the first input that may have any length."""
    free = dict.fromkeys(free_axes, torch.export.Dim.DYNAMIC) or None
    with _quietly(), torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            opset_version=OPSET,
            dynamic_shapes=(free, *[None] * (len(inputs) - 1)),
            custom_translation_table={
                torch.ops.aten.gelu.default: _gelu,
                torch.ops.aten.sort.stable: _stable_sort,
                torch.ops.frcnn.nms.default: _nms,
                torch.ops.frcnn.padded_nms.default: _padded_nms,
                torch.ops.torchvision.roi_pool.default: _roi_pool,
            },
            optimize=False,  # which takes a fifth of the time, for patterns that a runtime fuses by itself
            verbose=False,
        )
        assert program is not None
        optimizer.fold_constants(program.model, onnx_shape_inference=True)
        optimizer.remove_unused_nodes(program.model)
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    del model.graph.value_info[:]  # which holds the exporter's names for sizes, and misleads the quantiser
    return model


def with_constants_folded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Large ones too, such as a transformer's resized positions, whose smoothing other runtimes lack."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC  # plain ONNX
    with TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "folded.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        folded = onnx.load(options.optimized_model_filepath)
    del folded.opset_import[:]  # which would list all of ONNX Runtime's own
    folded.opset_import.extend(model.opset_import)
    return folded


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


def _padded_nms(boxes: Any, groups: Any, threshold: float, limit: int) -> Any:
    images, count, _ = boxes.shape
    ranks = op.Constant(value_floats=[-float(rank) for rank in range(count)])
    padding = op.Constant(value_ints=[-1] * limit)
    rows = []
    for image in (op.Constant(value_int=image) for image in range(images)):
        in_image = op.Gather(boxes, image)
        kept = _nms(in_image, ranks, threshold, limit, op.Gather(groups, image))
        # Unlike a slice, this leaves no doubt about the length.
        kept = op.Gather(op.Concat(kept, padding, axis=0), op.Constant(value_ints=list(range(limit))))
        near, far = op.Split(op.Gather(in_image, kept), axis=1, num_outputs=2)
        is_real = op.Greater(op.ReduceMin(op.Sub(far, near), [1], keepdims=0), op.Constant(value_float=0.0))
        rows.append(op.Unsqueeze(op.Where(is_real, kept, padding), [0]))
    return op.Concat(*rows, axis=0)


def _stable_sort(x: Any, *, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK keeps equal values in their order."""
    return op.TopK(x, op.Constant(value_ints=[x.shape[dim]]), axis=dim, largest=int(descending))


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


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's warnings are about its own insides."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as restoring:
        for logger in map(logging.getLogger, ("torch.onnx", "onnx_ir")):
            restoring.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
