"""The one place where images are decoded."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from frcnn.core.boxes import Size
from frcnn.core.errors import ImageError, TooLargeError

Pixels = NDArray[np.uint8]
"""[..., H, W, 3] RGB."""
ImageSource = str | os.PathLike[str] | Image.Image | Pixels

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
)
# Pillow knows more, but some of those run other programs to be read.
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "AVIF", "BMP", "GIF", "PPM", "JPEG2000")
QUARTER_TURNS = frozenset({5, 6, 7, 8})
"""The EXIF orientations that swap width and height."""
MOST_PIXELS = 500_000_000
# Pillow's own guard stops short of what phones and satellites take.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MOST_PIXELS)


def is_image(path: PurePath) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def read_image(source: ImageSource) -> Image.Image:
    """A file, a Pillow image or an RGB array as an upright 8-bit RGB image."""
    if isinstance(source, Image.Image):
        return _upright_rgb(source)
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or not source.size or source.shape[2:] != (3,):
            raise ImageError(
                f"an image array must be uint8 RGB of shape [height, width, 3], not {source.dtype} of "
                f"shape {list(source.shape)}"
            )
        return Image.fromarray(source)
    with _opened(Path(source), source) as image:
        return _upright_rgb(image)


def decode_image(content: bytes, name: str, most_pixels: int) -> Image.Image:
    """Like `read_image`, for a file's content."""
    with _opened(BytesIO(content), name, most_pixels) as image:
        return _upright_rgb(image)


def resized_pixels(
    image: Image.Image, size: Size, region: tuple[float, float, float, float] | None = None
) -> Pixels:
    """An image, or a region of it, at another size. Training and detection must resample alike."""
    if region in (None, (0, 0, *image.size)):
        # The width first, to round as an ONNX file does. Pillow's own order depends on the shape.
        image = image.resize((size.width, image.height), Image.Resampling.BILINEAR, reducing_gap=3)
        region = None
    return np.array(image.resize(size, Image.Resampling.BILINEAR, region, reducing_gap=3))


def sampled_pixels(image: Image.Image, size: Size, window: tuple[int, int, int, int]) -> NDArray[Any]:
    """Like `resized_pixels`, but with no smoothing and no rounding, as torchvision's models expect."""
    pixels = np.asarray(image.crop(window))
    for axis, length in ((1, size.width), (0, size.height)):
        last = pixels.shape[axis] - 1
        points = ((np.arange(length) + 0.5) * (last + 1) / length - 0.5).clip(0, last)
        before = points.astype(int)
        near, far = (
            pixels.take(own, axis).astype(np.float32, copy=False)
            for own in (before, np.minimum(before + 1, last))
        )
        pixels = near + (far - near) * (points - before).astype(np.float32).reshape(-1, *[1] * (2 - axis))
    return pixels


def inspect_image(path: Path, *, decode: bool = False) -> tuple[Size, int]:
    """An image's upright size and EXIF orientation. `decode` also proves that its pixels can be read."""
    with _opened(path, path) as image:
        size = Size(*image.size)
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        # Pillow gives a TIFF's size upright already.
        if orientation in QUARTER_TURNS and image.format != "TIFF":
            size = Size(size.height, size.width)
        if decode:
            image.draft(None, (1, 1))  # a JPEG then decodes at an eighth of its size
            image.load()
    return size, orientation


@contextmanager
def _opened(file: Path | BytesIO, name: object, most_pixels: int = MOST_PIXELS) -> Iterator[Image.Image]:
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > most_pixels:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise TooLargeError(f"{name} has more than the limit of {most_pixels:,} pixels") from None
    except FileNotFoundError:
        raise ImageError(f"{name} does not exist") from None
    except UnidentifiedImageError:
        length = file.stat().st_size if isinstance(file, Path) else len(file.getvalue())
        raise ImageError(f"{name} is {'not an image' if length else 'empty'}") from None
    except (OSError, SyntaxError, ValueError, TypeError, RuntimeError, struct.error) as error:
        raise ImageError(f"{name} cannot be read: {error}") from error


def _upright_rgb(image: Image.Image) -> Image.Image:
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # or a vast image would be copied for nothing
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey by the bits in use: cameras often write 10 or 12 into a 16-bit file."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0).clip(0)
    brightest = float(values.max())
    white = next((2**bits - 1 for bits in (1, 8, 10, 12, 14, 16) if brightest < 2**bits), brightest)
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
