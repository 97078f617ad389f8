"""Running an exported model in ONNX Runtime, without PyTorch."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import onnxruntime

from frcnn.config.spec import InputSpec, PixelRange
from frcnn.data.images import Pixels
from frcnn.inference.backend import Backend, Selection
from frcnn.inference.feeder import Feeder
from frcnn.inference.thresholds import BestThresholds
from frcnn.structures.boxes import Floats, Size
from frcnn.structures.calibration import Calibration
from frcnn.structures.instances import ArrayInstances, Instances
from frcnn.structures.keypoints import Skeleton
from frcnn.structures.provenance import Provenance
from frcnn.structures.shapes import soft_masks
from frcnn.utils.console import log
from frcnn.utils.errors import ModelError, SettingError

FORMAT_VERSION = 5
"""Format 4 adds corners and keypoints, and 5 fixed shapes. A file that needs neither is written as 3."""
SCORE_THRESHOLD = "score_threshold"
"""The optional input that gives the lowest score to report, which saves the work on all others."""
MASK_THRESHOLD = "mask_threshold"
"""The optional input that gives the lowest score for which a mask is made."""

_CAP_BEFORE_FORMAT_3 = 1000  # detections in an image
_PADDING = (124, 116, 104)  # the mean colour of ImageNet
_PROVIDERS = {"cuda": "CUDAExecutionProvider", "cpu": "CPUExecutionProvider"}  # the faster first


class Metadata(msgspec.Struct):
    format_version: int
    tile: int = 0
    provenance: Provenance = Provenance()
    best_thresholds: BestThresholds = {}
    snaps_to_pixels: bool = False
    pixel_range: PixelRange | None = None
    threshold: Annotated[float, msgspec.Meta(ge=0, le=1)] = Calibration().threshold
    skeleton: Skeleton | None = None


class FixedShape(NamedTuple):
    """The input of a file with fixed shapes."""

    images: int
    height: int
    width: int


class _Unresized(InputSpec, frozen=True):
    """The graph resizes by itself."""

    def size_for(self, original: Size, zoom: float = 1) -> Size:
        return original


class _Fitted(InputSpec, frozen=True):
    """As large as fits into a fixed input."""

    canvas: Size = Size(1, 1)

    def size_for(self, original: Size, zoom: float = 1) -> Size:
        scale = min(self.canvas.width / original.width, self.canvas.height / original.height)
        return Size(*(max(round(scale * side), 1) for side in original))


class _PaddingFeeder(Feeder):
    spec: _Fitted

    def canvas(self, size: Size) -> Size:
        return self.spec.canvas

    def stacked(self, inputs: Sequence[Pixels]) -> Pixels:
        stacked = np.full((len(inputs), *self.spec.canvas[::-1], 3), _PADDING, np.uint8)
        for slot, pixels in zip(stacked, inputs, strict=True):
            slot[: pixels.shape[0], : pixels.shape[1]] = pixels
        return stacked


def open_onnx(path: Path, device: str = "auto") -> "OnnxBackend":
    if not path.is_file():
        raise ModelError(f"{path} does not exist")
    session = _session_of(path, device)
    is_fixed = [entry.name for entry in session.get_inputs()] == ["images"]
    return (FixedOnnxBackend if is_fixed else OnnxBackend)(path, session, device)


class OnnxBackend(Backend):
    batch_size = 1

    def __init__(self, path: Path, session: onnxruntime.InferenceSession, device: str) -> None:
        self._path = path
        self._session = session
        self._was_capped = False
        # A provider that is installed may still fail to start, and the session then falls back to the CPU.
        self.device = "cuda" if _PROVIDERS["cuda"] in self._session.get_providers() else "cpu"
        if device not in ("auto", self.device):
            raise SettingError(
                f"ONNX Runtime could not start on {device}; check CUDA and cuDNN, or use --device cpu"
            )
        properties = self._session.get_modelmeta().custom_metadata_map
        try:
            metadata = msgspec.json.decode(properties["frcnn"], type=Metadata)
            self.classes = msgspec.json.decode(properties["classes"], type=tuple[str, ...])
        except (KeyError, msgspec.DecodeError) as error:
            raise ModelError(f"{path} is not a model that `frcnn export` wrote") from error
        if metadata.format_version > FORMAT_VERSION:
            raise ModelError(
                f"{path} has format {metadata.format_version}, which needs a newer frcnn; upgrade it"
            )
        self.input: InputSpec = _Unresized(tile=metadata.tile, pixel_range=metadata.pixel_range)
        self.provenance = metadata.provenance
        self.best_thresholds = metadata.best_thresholds
        self.threshold = metadata.threshold
        self._cap = _CAP_BEFORE_FORMAT_3 if metadata.format_version < 3 else None
        self._outputs = [output.name for output in self._session.get_outputs()]
        self.gives_masks = "masks" in self._outputs
        self.skeleton = metadata.skeleton
        self._snaps_to_pixels = metadata.snaps_to_pixels
        self._optional_inputs = [entry.name for entry in self._session.get_overridable_initializers()]

    def detect(
        self, pixels: Pixels, selection: Selection, proposals: Sequence[Floats]
    ) -> list[ArrayInstances]:
        thresholds = np.array(selection.thresholds(len(self.classes)), np.float32)
        results = []
        for image in pixels:
            found = self._run(image, selection)
            wanted = found[found.scores >= thresholds[found.labels]]
            is_capped = len(found) == self._cap and found.scores[-1] >= selection.threshold
            if is_capped and len(wanted) < selection.max_detections and not self._was_capped:
                log.warning("%s gives at most %d detections; export its model again", self._path, self._cap)
                self._was_capped = True
            results.append(wanted[: selection.max_detections])
        return results

    def _run(self, image: Pixels, selection: Selection) -> ArrayInstances:
        thresholds = {
            SCORE_THRESHOLD: selection.threshold,
            MASK_THRESHOLD: selection.detail_threshold if selection.max_masks else np.inf,
        }
        inputs = {name: np.array(thresholds[name], np.float32) for name in self._optional_inputs}
        return self._instances(self._session.run(None, {"image": image, **inputs}), selection)

    def _instances(self, outputs: Sequence[Any], selection: Selection) -> ArrayInstances:
        arrays = dict(zip(self._outputs, outputs, strict=True))
        if (masks := arrays.pop("masks", None)) is not None and selection.max_masks:
            arrays["shapes"] = soft_masks(masks, arrays["boxes"], self._snaps_to_pixels)
        return Instances(**arrays, skeleton=self.skeleton)

    def propose(self, pixels: Pixels, proposals: Sequence[Floats]) -> list[ArrayInstances]:
        raise SettingError("an ONNX file gives no proposals; use the .safetensors file that it was made from")


class FixedOnnxBackend(OnnxBackend):
    """For a file that takes a batch of one size, and gives each image the same number of rows."""

    def __init__(self, path: Path, session: onnxruntime.InferenceSession, device: str) -> None:
        super().__init__(path, session, device)
        self.batch_size, height, width, _ = session.get_inputs()[0].shape
        self.input = _Fitted(
            tile=self.input.tile, pixel_range=self.input.pixel_range, canvas=Size(width, height)
        )

    @property
    def feeder(self) -> Feeder:
        return _PaddingFeeder(self.input)

    def detect(
        self, pixels: Pixels, selection: Selection, proposals: Sequence[Floats]
    ) -> list[ArrayInstances]:
        filled = np.resize(pixels, (self.batch_size, *pixels.shape[1:]))  # which repeats them
        outputs = self._session.run(None, {"images": filled})
        results = []
        for image in range(len(pixels)):
            found = self._instances([output[image] for output in outputs], selection)
            if found.scores[-1] >= self.threshold and not self._was_capped:
                log.warning(
                    "%s gives at most %d detections; export it without --fixed", self._path, len(found)
                )
                self._was_capped = True
            results.append(found[selection.keeps(found) & (found.scores > 0)][: selection.max_detections])
        return results


def _session_of(path: Path, device: str) -> onnxruntime.InferenceSession:
    available = [name for name in _PROVIDERS if _PROVIDERS[name] in onnxruntime.get_available_providers()]
    if device not in ("auto", *available):
        raise SettingError(
            f"the device {device!r} cannot be used by this ONNX Runtime; try {' or '.join(available)}"
        )
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors
    # By itself it would start a thread for every core, even where the process may use only some.
    if sys.platform == "linux" and (cores := len(os.sched_getaffinity(0))) < (os.cpu_count() or 0):
        options.intra_op_num_threads = cores
    try:
        return onnxruntime.InferenceSession(
            path, options, [_PROVIDERS[available[0] if device == "auto" else device]]
        )
    except Exception as error:  # its errors have no base class of their own
        raise ModelError(f"{path} is damaged or is not an ONNX file") from error
