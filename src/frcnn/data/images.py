"""The one place where images are decoded."""

import os
import re
import struct
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from io import BytesIO, TextIOBase
from pathlib import Path, PurePath
from typing import IO, TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin, UnidentifiedImageError

from frcnn.core.boxes import Floats, Size
from frcnn.core.console import log
from frcnn.core.errors import ImageError, TooLargeError
from frcnn.core.transform import Transform
from frcnn.data.heif import is_heif, open_heif
from frcnn.data.pixels import array_image, is_tensor, tensor_image

if TYPE_CHECKING:
    from torch import Tensor

Pixels = NDArray[np.uint8]
"""[..., H, W, 3] RGB."""
ImageSource: TypeAlias = "str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | Pixels | Tensor"

IMAGE_SUFFIXES = frozenset(
    {
        ".avif",
        ".bmp",
        ".gif",
        ".heic",
        ".heif",
        ".hif",
        ".jfif",
        ".jpeg",
        ".jpg",
        ".png",
        ".tif",
        ".tiff",
        ".webp",
    }
)
# Pillow knows more, but some of those run other programs to be read.
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "AVIF", "BMP", "GIF", "PPM", "JPEG2000")
QUARTER_TURNS = frozenset({5, 6, 7, 8})
"""The EXIF orientations that swap width and height."""
MAX_PIXELS = 500_000_000
# Pillow's own guard stops short of what phones and satellites take.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
# Threads take turns with large images, so that checking a dataset needs the memory of only one.
_LARGE_PIXELS, _LARGE_IMAGE_TURN = 16_000_000, threading.Lock()
_PNG_SIGNATURE_BYTES, _PNG_CRC_BYTES = 8, 4
_FEW_LEVELS = 32  # of 256
_warned: set[tuple[Path, str]] = set()


def is_image(path: PurePath) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def read_image(source: ImageSource, *, bgr: bool = False) -> Image.Image:
    """Any source as an upright 8-bit RGB image. `bgr` is the order of an array's or a tensor's channels."""
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source), source)
    if isinstance(source, bytes | bytearray | memoryview):
        return _read_file(BytesIO(source), "the image given as bytes")
    if isinstance(source, np.ndarray):
        return array_image(source, bgr)
    if is_tensor(source):
        return _upright_rgb(tensor_image(source, bgr), Path("a tensor"))
    if isinstance(source, Image.Image):
        return _read_pillow_image(source)
    if hasattr(source, "read"):
        name = getattr(source, "name", None) or "the file object"
        return _read_file(BytesIO(_content(source, name)), name)
    remedy = ""
    if source is None:
        remedy = "; OpenCV gives None for a file or a frame that it cannot read"
    elif hasattr(source, "path") and hasattr(source, "boxes"):
        remedy = "; for an image of a dataset, give its path"
    elif isinstance(source, Iterable) and not isinstance(source, Mapping):
        remedy = "; for several images, use detect_many"
    raise ImageError(
        "an image must be a path, bytes, a binary file object, a Pillow image, an array or a tensor, "
        f"not {type(source).__name__}{remedy}"
    )


def is_one_image(value: object) -> bool:
    """Tells an image from a collection of them, although paths, bytes, files and arrays can be iterated."""
    if isinstance(value, np.ndarray) or is_tensor(value):
        return value.ndim in (2, 3)
    kinds = (str, os.PathLike, bytes, bytearray, memoryview, Image.Image)
    return isinstance(value, kinds) or hasattr(value, "read")


def _read_file(file: Path | BytesIO, name: object) -> Image.Image:
    path = Path(str(name))
    with _opened(file, name) as image:
        # A phone's JPEG has further frames too, but those are its depth and gain maps.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            _warn_once(path, "has several frames or pages, and only the first is read")
        return _upright_rgb(image, path)


def _read_pillow_image(image: Image.Image) -> Image.Image:
    if not image.width or not image.height:
        raise ImageError(f"the Pillow image is empty: it measures {image.width} by {image.height} pixels")
    try:
        return _upright_rgb(image, Path("an image"))
    except (OSError, ValueError, AssertionError) as error:  # Pillow asserts that the file is still open
        raise ImageError(f"the Pillow image cannot be read: {str(error) or 'its file is closed'}") from error


def _content(file: Any, name: object) -> bytes:
    """All that a file object holds, even if it has been read before, as it has when it is then drawn on."""
    try:
        if not isinstance(file, TextIOBase):
            with suppress(AttributeError, OSError):  # a pipe or a response cannot go back
                file.seek(0)
            if isinstance(content := file.read(), bytes):
                return content
    except (OSError, ValueError) as error:
        raise ImageError(f"{name} cannot be read: {error}") from error
    raise ImageError(f"{name} does not give bytes; open a file with the mode 'rb', or give its content")


def _warn_once(path: Path, fault: str) -> None:
    """Once for each folder, since its images are alike, and training reads them again and again."""
    if (path.parent, fault) not in _warned:
        _warned.add((path.parent, fault))
        log.warning("%s %s. Others like it will not be named", path, fault)


def read_raw_pixels(path: Path) -> tuple[NDArray[Any], str]:
    """The numbers that a file holds, such as a palette's indices, and Pillow's name for what they mean."""
    with _opened(path, path) as image:
        return np.asarray(image), image.mode


def decode_image(content: bytes, name: str, max_pixels: int) -> Image.Image:
    """Like `read_image`, for a file's content."""
    with _opened(BytesIO(content), name, max_pixels) as image:
        return _upright_rgb(image, Path("an upload"))


def crop_boxes(image: Image.Image, boxes: Floats) -> list[Image.Image]:
    """The part of the image in each of [N, 4] boxes."""
    corners, size = boxes.round().astype(int), np.array(image.size)
    starts = corners[:, :2].clip(0, size - 1)
    ends = corners[:, 2:].clip(starts + 1, size)  # an image of no pixels could not be saved
    return [image.crop(tuple(box)) for box in np.hstack([starts, ends]).tolist()]


def resampled(image: Image.Image, transform: Transform) -> Pixels:
    """The pixels of a transform's output. Training and detection must resample alike."""
    size, window = transform.size, transform.window
    if window == (0, 0, *image.size):
        # The width first, to round as an ONNX file does. Pillow's own order depends on the shape.
        image = image.resize((size.width, image.height), Image.Resampling.BILINEAR, reducing_gap=3)
        window = (0, 0, *image.size)
    image = image.resize(size, Image.Resampling.BILINEAR, window, reducing_gap=3)
    return np.array(ImageOps.mirror(image) if transform.mirrored else image)


def resized_pixels(image: Image.Image, size: Size) -> Pixels:
    return resampled(image, Transform.resize(Size(*image.size), size))


def resampled_without_antialias(image: Image.Image, transform: Transform) -> NDArray[Any]:
    """Like `resampled`, but with no smoothing and no rounding, as torchvision's models expect."""
    pixels = np.asarray(image.crop(transform.window))
    for axis, length in ((1, transform.size.width), (0, transform.size.height)):
        last = pixels.shape[axis] - 1
        points = ((np.arange(length) + 0.5) * (last + 1) / length - 0.5).clip(0, last)
        before = points.astype(int)
        near = pixels.take(before, axis).astype(np.float32, copy=False)
        far = pixels.take(np.minimum(before + 1, last), axis).astype(np.float32, copy=False)
        pixels = near + (far - near) * (points - before).astype(np.float32).reshape(-1, *[1] * (2 - axis))
    return pixels[:, ::-1] if transform.mirrored else pixels


def inspect_image(path: Path, *, decode: bool = False) -> tuple[Size, int]:
    """An image's upright size and EXIF orientation. `decode` also proves that its pixels can be read."""
    with _opened(path, path) as image:
        size = Size(*image.size)
        exif = _png_exif(image, path) if image.format == "PNG" else image.getexif()
        orientation = exif.get(ExifTags.Base.Orientation, 1)
        if image.format == "HEIF":
            orientation = image.info["original_orientation"] or 1
        # The size of a TIFF or a HEIC image is upright already.
        if orientation in QUARTER_TURNS and image.format not in ("TIFF", "HEIF"):
            size = Size(size.height, size.width)
        if decode:
            if image.format != "HEIF":  # which would then decode only its thumbnail
                image.draft(None, (1, 1))  # a JPEG then decodes at an eighth of its size
            with _LARGE_IMAGE_TURN if image.width * image.height > _LARGE_PIXELS else nullcontext():
                image.load()
                image.close()
    return size, orientation


def _png_exif(image: Image.Image, path: Path) -> Image.Exif:
    """EXIF may follow a PNG's pixels. Pillow decodes them to get there, and this skips over them."""
    with path.open("rb") as file:
        file.seek(_PNG_SIGNATURE_BYTES)
        stream = PngImagePlugin.PngStream(file)
        while len(file.peek(1)) and (chunk := stream.read())[0] != b"IEND":
            kind, start, length = chunk
            if kind in (b"eXIf", b"iTXt", b"tEXt", b"zTXt"):
                stream.call(kind, start, length)
            file.seek(start + length + _PNG_CRC_BYTES)
    image.info.update(stream.im_info)
    return Image.Image.getexif(image)


@contextmanager
def _opened(
    file: Path | BytesIO, name: object, max_pixels: int = MAX_PIXELS
) -> Iterator[ImageFile.ImageFile]:
    try:
        with _open(file, name) as image:
            if image.width * image.height > max_pixels:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise TooLargeError(f"{name} has more than the limit of {max_pixels:,} pixels") from None
    except FileNotFoundError:
        raise ImageError(f"{name} does not exist") from None
    except UnidentifiedImageError:
        length = file.stat().st_size if isinstance(file, Path) else len(file.getvalue())
        raise ImageError(f"{name} is {'not an image' if length else 'empty'}") from None
    except (OSError, EOFError, SyntaxError, ValueError, TypeError, RuntimeError, struct.error) as error:
        raise ImageError(f"{name} cannot be read: {str(error).strip()}") from error


def _open(file: Path | BytesIO, name: object) -> ImageFile.ImageFile:
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        if not is_heif(file):
            raise
    return open_heif(file, name)


def _upright_rgb(image: Image.Image, name: Path) -> Image.Image:
    # Pillow shows 16-bit colour only in how it will decode it, and then keeps the upper eight bits.
    is_deep = image.mode.startswith(("I", "F")) or re.search(";16[BLN]", str(getattr(image, "tile", [])[:1]))
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # or a vast image would be copied for nothing
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if is_deep and np.reshape(image.histogram(), (-1, 256)).any(axis=0).sum() <= _FEW_LEVELS:
        _warn_once(
            name,
            "has more than 8 bits, and keeps little contrast in 8; "
            "convert such images to 8 bits yourself, all with one range that holds their objects",
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey by the bits in use: cameras often write 10 or 12 into a 16-bit file."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0).clip(0)
    brightest = _brightest_patch(values) or float(values.max())
    white = next((2**bits - 1 for bits in (1, 8, 10, 12, 14, 16) if brightest < 2**bits), brightest)
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _brightest_patch(values: NDArray[np.float32]) -> float:
    """The highest level that 3 by 3 pixels all reach, so that a hot pixel or column does not set the gain."""
    for _ in range(2):
        values = np.minimum(np.minimum(values[:-2], values[1:-1]), values[2:]).T
    return float(values.max(initial=0))
