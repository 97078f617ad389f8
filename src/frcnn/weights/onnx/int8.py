"""Post-training quantisation of an ONNX file: dynamic for matrix products, and static for convolutions."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_dynamic, quantize_static
from PIL import Image

from frcnn.config.spec import InputSpec
from frcnn.data.images import Pixels, read_image, resampled
from frcnn.inference.onnx_backend import FixedShape
from frcnn.structures.boxes import Size
from frcnn.structures.tiles import tiles_of
from frcnn.structures.transform import Transform
from frcnn.utils.console import log, note

# Seven bits, since the products of eight overflow on processors without VNNI.
_WEIGHTS = {"per_channel": True, "reduce_range": True, "weight_type": QuantType.QInt8}
_MIN_CHANNELS = 64
_LAYERS_IN_A_BLOCK = 4
_MAX_INPUTS = 128
_MOSTLY_FLOAT = 0.7  # of its size, which a file keeps if six tenths of its weights are not quantised
_ORT_WARNINGS = 2
_ORT_ERRORS = 3


class _Photos(CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, paths: Sequence[Path], spec: InputSpec, fixed: FixedShape | None) -> None:
        self._inputs = calibration_inputs(paths, spec)
        self._fixed = fixed

    def get_next(self) -> dict[str, Pixels] | None:
        if (pixels := next(self._inputs, None)) is None:
            return None
        if not self._fixed:
            return {"image": pixels}
        resized = Image.fromarray(pixels).resize((self._fixed.width, self._fixed.height))
        return {"images": np.stack([np.asarray(resized)] * self._fixed.images)}


def calibration_inputs(paths: Sequence[Path], spec: InputSpec) -> Iterator[Pixels]:
    """What the file will be given of these photos: each one whole, or an equal share of its tiles."""
    rng = np.random.default_rng(0)
    for path in paths:
        photo = read_image(path, pixel_range=spec.pixel_range)
        tiles = tiles_of(Size(*photo.size), spec.tile)
        for index in rng.permutation(len(tiles))[: max(_MAX_INPUTS // len(paths), 1)]:
            yield resampled(photo, Transform(tiles[index].window, tiles[index].size))


def quantise(
    path: Path, calibration: Sequence[Path], spec: InputSpec, fixed: FixedShape | None = None
) -> None:
    """Rewrite the file in 8 bits. Its convolutions need photos from which to learn their ranges."""
    size = path.stat().st_size
    model = onnx.load(path, "protobuf")
    convolutions = _heavy_convolutions(model)
    with _quietly():
        quantize_dynamic(model, path, ["MatMul"], nodes_to_exclude=_first_block(model), **_WEIGHTS)
        if convolutions and calibration:
            quantize_static(
                onnx.load(path, "protobuf"),
                path,
                _Photos(calibration, spec, fixed),
                op_types_to_quantize=["Conv"],
                nodes_to_quantize=convolutions,
                activation_type=QuantType.QUInt8,
                **_WEIGHTS,
            )
    if convolutions and calibration:
        note(f"Calibrated {len(convolutions)} convolutions on {len(calibration)} photos.")
    elif path.stat().st_size > _MOSTLY_FLOAT * size:
        remedy = "; give --data to calibrate them" if convolutions else ""
        log.warning("--int8 gains little, since it leaves the convolutions as they are%s", remedy)


def _first_block(model: onnx.ModelProto) -> list[str]:
    """The products of a deep transformer's first block, which has outliers and errs as much as the others."""
    weights = {weight.name for weight in model.graph.initializer}
    layers = [node.name for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    return layers[:_LAYERS_IN_A_BLOCK] if len(layers) >= 6 * _LAYERS_IN_A_BLOCK else []


def _heavy_convolutions(model: onnx.ModelProto) -> list[str]:
    """Those that gain more than it costs to convert their maps. Depthwise and pointwise ones do not."""
    heavy = {
        weight.name
        for weight in model.graph.initializer
        if weight.dims[2:] == [3, 3] and weight.dims[1] >= _MIN_CHANNELS
    }
    return [node.name for node in model.graph.node if node.op_type == "Conv" and node.input[1] in heavy]


@contextmanager
def _quietly() -> Iterator[None]:
    """The quantiser's advice goes to the root logger, and its session warns of the optional inputs."""
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))
    logging.root.addHandler(silent := logging.NullHandler())  # or the advice would install one that prints
    onnxruntime.set_default_logger_severity(_ORT_ERRORS)
    try:
        yield
    finally:
        onnxruntime.set_default_logger_severity(_ORT_WARNINGS)
        logging.root.removeHandler(silent)
        logging.disable(disabled)
