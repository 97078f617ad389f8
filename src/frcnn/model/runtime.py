"""Where and how precisely a network runs."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F

from frcnn.core.boxes import Size
from frcnn.core.errors import SettingError
from frcnn.data.images import Pixels
from frcnn.inference.backend import Found, Selection
from frcnn.model.boxes import nms
from frcnn.model.network import FasterRcnn
from frcnn.model.pooler import roi_align
from frcnn.model.tuning import bake_norms, unfuse_attention, use_winograd

_PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_MOST_UNFUSED_SIDE = 700


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> Self:
        if precision != "auto" and precision not in _PRECISIONS:
            raise SettingError(
                f"there is no precision {precision!r}; choose from auto, {', '.join(_PRECISIONS)}"
            )
        chosen = _best_device() if device == "auto" else _named_device(device)
        if chosen.type == "cuda" and precision == "float32":
            torch.backends.cudnn.allow_tf32 = False  # which would round the inputs to ten bits
        return cls(chosen, _fastest_dtype(chosen) if precision == "auto" else _PRECISIONS[precision])

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def __str__(self) -> str:
        return f"{self.device} in {str(self.dtype).removeprefix('torch.')}"


class TorchBackend:
    """Runs a network for a `Detector`. It is tuned for that, and can then be neither trained nor saved."""

    def __init__(self, network: FasterRcnn, runtime: Runtime) -> None:
        bake_norms(network)
        on_cpu, small = runtime.device.type == "cpu", network.spec.input.long_side <= _MOST_UNFUSED_SIDE
        if on_cpu and runtime.dtype == torch.float32:
            use_winograd(network)
        elif on_cpu and small and not torch.cpu._is_amx_tile_supported():
            unfuse_attention(network)  # without AMX, the fused kernel gains nothing from bfloat16
        self.network, self.runtime = network.to(runtime.device), runtime
        self.classes, self.input = network.classes, network.spec.input
        # A CPU is busy with one image, and more would only spill out of its caches.
        self.batch_size = 1 if on_cpu else 8

    def __call__(self, pixels: Pixels, selection: Selection) -> list[Found]:
        count, height, width, _ = pixels.shape
        network, device, sizes = self.network, self.runtime.device, [Size(width, height)] * count
        with torch.inference_mode(), self.runtime.autocast():
            maps = network.maps(network.features(torch.from_numpy(pixels).to(device)))
            proposals = network.propose(
                maps, sizes, [torch.from_numpy(own).to(device) for own in selection.regions]
            )
            if not selection.proposals:
                return network.detect(maps, sizes, selection, proposals)
        return [
            Found(own.boxes.cpu().numpy(), own.scores.cpu().numpy(), np.zeros(len(own.scores), np.int64))
            for own in proposals
        ]


def _best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    if torch.backends.mps.is_available() and _runs_our_operations(torch.device("mps")):
        return torch.device("mps")
    return torch.device("cpu")


def _runs_our_operations(device: torch.device) -> bool:
    """Try the operations that a young back end is likeliest to lack."""
    try:
        features = torch.ones(1, 1, 4, 4, device=device, requires_grad=True)
        boxes = torch.tensor([[0.0, 0.0, 2.0, 2.0]], device=device)
        images = torch.zeros(1, dtype=torch.long, device=device)
        # As a transformer's position embeddings are resized.
        resized = F.interpolate(features, (3, 3), mode="bicubic", antialias=True)
        roi_align(resized, boxes, images, 2, 2).sum().backward()
        nms(boxes, boxes[:, 2], 0.5, 1, images.bincount())
    except RuntimeError:
        return False
    return True


def _named_device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).add(1).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0].split(". ")[0]
        raise SettingError(
            f"the device {name!r} cannot be used; try auto, cpu, cuda or mps ({reason})"
        ) from error


def _fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    # Without its own instructions, bfloat16 is far slower than float32.
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32
