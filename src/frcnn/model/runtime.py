"""Where and how precisely a network runs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F

from frcnn.config.spec import ModelSpec
from frcnn.model.backbones.dinov2 import WIDTHS_AND_DEPTHS
from frcnn.model.ops.int8 import allowing_int8, has_int8
from frcnn.model.ops.roi_align import roi_align
from frcnn.model.suppression import nms
from frcnn.utils.errors import SettingError
from frcnn.utils.process_group import ProcessGroup

_PRECISIONS = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "int8": torch.float32,
}
_ACCELERATOR_BATCH_SIZE = 8
_LARGEST_KEPT_BLOCK = 31 << 20  # bytes, just under glibc's limit


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype
    """Anything but float32 means mixed precision: the weights stay in float32, and autocast does the rest."""
    group: ProcessGroup = field(default_factory=ProcessGroup)
    """The processes that train together."""
    int8: bool = False
    """Whether a frozen transformer multiplies in 8 bits, while all else has the `dtype`."""

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto", group: ProcessGroup | None = None) -> Self:
        if precision != "auto" and precision not in _PRECISIONS:
            raise SettingError(
                f"there is no precision {precision!r}; choose from auto, {', '.join(_PRECISIONS)}"
            )
        group = group or ProcessGroup()
        if group.size > 1 and device.startswith("mps"):
            raise SettingError("PyTorch cannot train on MPS under torchrun; use one process, or --device cpu")
        chosen = _best_device(group) if device == "auto" else _named_device(device)
        if precision == "int8" and not (chosen.type == "cpu" and has_int8()):
            raise SettingError(
                "int8 needs the device cpu, on x86 with AVX2; `frcnn export --int8` works anywhere"
            )
        _keep_freed_memory()
        precision = _fastest_precision(chosen) if precision == "auto" else precision
        return cls(chosen, _PRECISIONS[precision], group, int8=precision == "int8")

    def for_model(self, spec: ModelSpec) -> Self:
        """As this model runs. Of our backbones, only DINOv2 uses 8 bits."""
        return replace(self, int8=self.int8 and spec.backbone.architecture in WIDTHS_AND_DEPTHS)

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def inference_batch_size(self) -> int:
        """A CPU is busy with one image, and more would only spill out of its caches."""
        return 1 if self.on_cpu else _ACCELERATOR_BATCH_SIZE

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return upload(tensor, self.device)

    def selected(self) -> AbstractContextManager[object]:
        """Makes this card and its default stream the current ones, so that all threads' work is in one queue.

        Whatever the caller has queued on a stream of its own comes first.
        """
        if self.device.type != "cuda":
            return nullcontext()
        default = torch.cuda.default_stream(self.device)
        if (current := torch.cuda.current_stream(self.device)) != default:
            default.wait_stream(current)
        return _on_stream(default)

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """The context of a forward pass."""
        is_mixed = self.dtype != torch.float32
        mixed = torch.autocast(self.device.type, self.dtype, enabled=is_mixed)
        with self.true_float32(), mixed, allowing_int8(self.int8):
            yield

    @contextmanager
    def true_float32(self) -> Iterator[None]:
        """Keep cuDNN from rounding float32 to TF32's ten bits, and then give the program its setting back."""
        convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
        if self.device.type != "cuda" or self.dtype != torch.float32 or convolutions.fp32_precision != "tf32":
            yield
            return
        convolutions.fp32_precision = "ieee"
        try:
            yield
        finally:
            convolutions.fp32_precision = "tf32"

    def __str__(self) -> str:
        return f"{self.device} in {'int8' if self.int8 else str(self.dtype).removeprefix('torch.')}"


def _keep_freed_memory() -> None:
    """glibc keeps freed blocks only up to the size of the largest that it has seen freed.

    Each layer's output would otherwise be paged in anew. With this, `builtin` takes 0.92 of the time.
    """
    np.empty(_LARGEST_KEPT_BLOCK, np.uint8)


@contextmanager
def _on_stream(stream: "torch.cuda.Stream") -> Iterator[None]:
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory, a copy to a GPU goes on while the host queues further work."""
    return tensor.pin_memory().to(device, non_blocking=True) if pins_for(device) else tensor.to(device)


def pins_for(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_initialized()


def _best_device(group: ProcessGroup) -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())  # which another thread would not know
    # No back end of torch.distributed can exchange tensors that lie on MPS.
    if group.size == 1 and torch.backends.mps.is_available() and agrees_with_cpu(torch.device("mps")):
        return torch.device("mps")
    return torch.device("cpu")


def agrees_with_cpu(device: torch.device) -> bool:
    """Try the operations that a young back end is likeliest to lack, or to get wrong without a word."""
    try:
        pairs = zip(_trial(device), _trial(torch.device("cpu")), strict=True)
        return all(torch.allclose(found.cpu(), expected, atol=1e-3) for found, expected in pairs)
    except RuntimeError:
        return False


def _trial(device: torch.device) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    features = torch.rand(2, 8, 12, 12, generator=generator).to(device).requires_grad_()
    # Many overlapping RoIs, since faults in a gradient show where several add to one cell.
    boxes = (8 * torch.rand(64, 2, 2, generator=generator)).sort(dim=1).values.flatten(1).to(device)
    images = torch.randint(2, (64,), generator=generator).to(device)
    with torch.enable_grad():
        # A position embedding is resized like this.
        resized = F.interpolate(features, (9, 9), mode="bicubic", antialias=True)
        pooled = roi_align(resized, boxes, images, 3, 2)
        (gradient,) = torch.autograd.grad(pooled.sum(), features)
    sampled = F.grid_sample(features.detach(), boxes.view(2, 8, 8, 2) / 4 - 1, align_corners=False)
    return [pooled.detach(), gradient, sampled, nms(boxes, boxes[:, 2], 0.5, 8, images).float()]


def _named_device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).add(1).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0].split(". ")[0]
        raise SettingError(
            f"the device {name!r} cannot be used; try auto, cpu, cuda or mps ({reason})"
        ) from error


def _fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if device.type != "cpu":
        return "float32"
    # Without its own instructions, bfloat16 is far slower than float32.
    if torch.cpu._is_avx512_bf16_supported():
        return "bfloat16"
    return "int8" if has_int8() else "float32"
