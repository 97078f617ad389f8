"""Images that are decoded already: NumPy arrays and PyTorch tensors."""

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from frcnn.utils.errors import ImageError

if TYPE_CHECKING:
    from torch import Tensor

_ROUNDING = 1e-3  # resizing can carry a float this far past 0 or 1
_CHANNELS = (1, 3, 4)  # grey, RGB and RGBA, as torchvision decodes them


def is_tensor(value: object) -> "TypeGuard[Tensor]":
    torch = sys.modules.get("torch")  # whoever has a tensor has imported it, and nobody else need wait for it
    return torch is not None and isinstance(value, torch.Tensor)


def array_image(array: NDArray[Any], bgr: bool) -> Image.Image:
    if array.dtype != np.uint8 or not array.size or array.shape[2:] != (3,):
        raise ImageError(
            f"an image array must be uint8 RGB of shape [height, width, 3], not {array.dtype} of "
            f"shape {list(array.shape)}; {_remedy(array)}"
        )
    return _image(array, bgr)


def _remedy(array: NDArray[Any]) -> str:
    if not array.size:
        return "this one is empty"
    if array.ndim == 4:
        return "for a batch, use detect_many"
    if array.ndim == 1:
        return "if it holds a file's content, give array.tobytes()"
    if array.dtype != np.uint8:
        return "scale it to 0 to 255, and call .astype('uint8')"
    if array.ndim == 3 and array.shape[0] == 3:
        return "move the channels last with .transpose(1, 2, 0)"
    return "for grey or RGBA pixels, give PIL.Image.fromarray(array.squeeze())"


def tensor_image(tensor: "Tensor", bgr: bool) -> Image.Image:
    """A [C, H, W] or [H, W, 3] tensor on any device, of bytes or of floats from 0 to 1."""
    shape = list(tensor.shape)
    tensor = tensor.detach().cpu()
    if tensor.ndim == 4 and len(tensor) == 1:
        tensor = tensor[0]
    if tensor.ndim != 3 or not tensor.numel() or (len(tensor) not in _CHANNELS and shape[-1] != 3):
        remedy = "; for a batch, use detect_many" if tensor.ndim == 4 else ""
        raise ImageError(f"an image tensor must have the shape [3, height, width], not {shape}{remedy}")
    values = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if len(values) in _CHANNELS:
        values = values.transpose(1, 2, 0)  # [C, H, W] -> [H, W, C]
    if tensor.is_floating_point() and values.min() >= -_ROUNDING and values.max() <= 1 + _ROUNDING:
        values = (255 * values.clip(0, 1)).round().astype(np.uint8)
    if values.dtype != np.uint8:
        raise ImageError(
            f"an image tensor must be uint8, or floats from 0 to 1, not {values.dtype} from "
            f"{values.min():.3g} to {values.max():.3g}; scale it, and leave normalising to the detector"
        )
    return _image(values, bgr)


def _image(values: NDArray[np.uint8], bgr: bool) -> Image.Image:
    if values.shape[2] == 1:
        return Image.fromarray(values[..., 0])
    image = Image.fromarray(values)
    if not bgr:
        return image
    blue, green, red, *alpha = image.split()
    return Image.merge(image.mode, (red, green, blue, *alpha))
