"""Running an exported model in ONNX Runtime, without PyTorch."""

from pathlib import Path

import msgspec
import numpy as np
import onnxruntime

from frcnn.core.boxes import Size
from frcnn.core.errors import ModelError, SettingError
from frcnn.core.spec import InputSpec
from frcnn.data.images import Pixels
from frcnn.inference.backend import Found, Selection

FORMAT_VERSION = 1
MOST_DETECTIONS = 1000
"""The graph gives an image's best, whatever they score."""

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


class Metadata(msgspec.Struct):
    format_version: int
    tile: int = 0


class _Unresized(InputSpec, frozen=True):
    """The graph resizes by itself."""

    def size_for(self, original: Size, zoom: float = 1) -> Size:
        return original


class OnnxBackend:
    batch_size = 1

    def __init__(self, path: Path, device: str = "auto") -> None:
        if not path.is_file():
            raise ModelError(f"{path} does not exist")
        devices = {"cpu": _CPU} | ({"cuda": _CUDA} if _CUDA in onnxruntime.get_available_providers() else {})
        self.device = list(devices)[-1] if device == "auto" else device
        if self.device not in devices:
            raise SettingError(
                f"the device {device!r} cannot be used by this ONNX Runtime; try {' or '.join(devices)}"
            )
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3  # errors
        try:
            self._session = onnxruntime.InferenceSession(path, options, [devices[self.device]])
        except Exception as error:  # its errors have no base of their own
            raise ModelError(f"{path} is damaged or is not an ONNX file") from error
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
        self.input: InputSpec = _Unresized(tile=metadata.tile)

    def __call__(self, pixels: Pixels, selection: Selection) -> list[Found]:
        if selection.proposals:
            raise SettingError(
                "an ONNX file gives no proposals; use the .safetensors file that it was made from"
            )
        floors, results = np.array(selection.floors(len(self.classes)), np.float32), []
        for image in pixels:
            boxes, scores, labels = self._session.run(None, {"image": image})
            kept = np.flatnonzero(scores >= floors[labels])[: selection.limit]
            results.append(Found(boxes[kept], scores[kept], labels[kept]))
        return results
