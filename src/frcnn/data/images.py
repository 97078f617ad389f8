"""The one place where images are decoded."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from io import TextIOBase
from pathlib import Path, PurePath
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from frcnn.config.spec import PixelRange
from frcnn.data.depth import Bands, bands_of, in_eight_bits, range_of
from frcnn.data.image_files import check_one_page, load_pixels, opened, page_numbers, pages_of, reading
from frcnn.data.pixels import array_image, is_tensor, tensor_image
from frcnn.structures.boxes import Floats, Size
from frcnn.structures.corners import as_rectangle
from frcnn.structures.transform import Transform
from frcnn.utils.console import log
from frcnn.utils.errors import ImageError

if TYPE_CHECKING:
    from torch import Tensor

Pixels = NDArray[np.uint8]
"""[..., H, W, 3] RGB."""
ImageSource: TypeAlias = "str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | Pixels | Tensor"

SUFFIXES = {
    "JPEG": (".jpg", ".jpeg", ".jfif"),
    "PNG": (".png",),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
    "HEIF": (".heic", ".heif", ".hif"),
    "BMP": (".bmp",),
    "GIF": (".gif",),
}
"""By Pillow's name for the format, with the usual one first."""
TIFF_SUFFIXES = SUFFIXES["TIFF"]
_IMAGE_SUFFIXES = frozenset().union(*SUFFIXES.values())
QUARTER_TURNS = frozenset({5, 6, 7, 8})
"""The EXIF orientations that swap width and height."""
THUMBNAIL_SIDE = 32
_RANGE_IMAGES = 64
_MIN_IN_RANGE = 0.1  # of an image's pixels
# Threads take turns with large images, so that checking a dataset needs the memory of only one.
_LARGE_PIXELS = 16_000_000
_LARGE_IMAGE_TURN = threading.Lock()
_PNG_SIGNATURE_BYTES = 8
_PNG_CRC_BYTES = 4
_warned: set[tuple[Path, str]] = set()


class ImageHeader(NamedTuple):
    size: Size
    """Once the image is upright."""
    orientation: int
    """As in EXIF."""


def is_image(path: PurePath) -> bool:
    return path.suffix.lower() in _IMAGE_SUFFIXES


def read_image(
    source: ImageSource, *, bgr: bool = False, pixel_range: PixelRange | None = None
) -> Image.Image:
    """Any source as an upright 8-bit RGB image. `bgr` is the order of an array's or a tensor's channels.

    An image of more than 8 bits is scaled by `pixel_range`, or else by a range of its own.
    """
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source), source, pixel_range)
    if isinstance(source, bytes | bytearray | memoryview):
        return _read_file(bytes(source), "the image given as bytes", pixel_range)
    if isinstance(source, np.ndarray):
        return array_image(source, bgr)
    if is_tensor(source):
        return _upright_rgb(tensor_image(source, bgr), Path("a tensor"), None)
    if isinstance(source, Image.Image):
        return _read_pillow_image(source, pixel_range)
    if hasattr(source, "read"):
        name = getattr(source, "name", None) or "the file object"
        return _read_file(_content(source, name), name, pixel_range)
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


def _read_file(source: Path | bytes, name: object, pixel_range: PixelRange | None) -> Image.Image:
    path = Path(str(name))
    with opened(source, name) as image:
        check_one_page(image, name)
        if image.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False):
            _warn_once(path, "is an animation, for which its first frame stands")
        return _upright_rgb(image, path, pixel_range)


def page_count(path: Path) -> int:
    """How many pictures a file holds. That is one, unless it is a TIFF that can be read."""
    if path.suffix.lower() in TIFF_SUFFIXES:
        with suppress(ImageError), opened(path, path) as image:
            return len(page_numbers(image))
    return 1


def read_pages(path: Path, pixel_range: PixelRange | None) -> Iterator[Image.Image]:
    """Each page of a TIFF. Without a range they share one, so that an object keeps its brightness."""
    pixel_range = pixel_range or pixel_range_of([path])
    for page in pages_of(path):
        with reading(path):
            picture = _upright_rgb(page, path, pixel_range)
        yield picture.copy() if picture is page else picture


def pixel_range_of(paths: Sequence[Path]) -> PixelRange | None:
    """One range for the images of more than 8 bits, going by a sample, or None if that has none."""
    sample = paths[:: -(-len(paths) // _RANGE_IMAGES) or 1]

    def deep_images() -> Iterator[Bands]:
        for path in sample:
            with suppress(ImageError):  # which is reported when the image is needed
                for page in pages_of(path, _RANGE_IMAGES // len(sample)):
                    with reading(path):
                        bands = bands_of(page)
                    yield from () if bands is None else [bands]

    return range_of(deep_images())


def _read_pillow_image(image: Image.Image, pixel_range: PixelRange | None) -> Image.Image:
    if not image.width or not image.height:
        raise ImageError(f"the Pillow image is empty: it measures {image.width} by {image.height} pixels")
    try:
        return _upright_rgb(image, Path("an image"), pixel_range)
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
    with opened(path, path) as image:
        load_pixels(image)
        return np.asarray(image), image.mode


def decode_image(
    content: bytes, name: str, max_pixels: int, pixel_range: PixelRange | None = None
) -> Image.Image:
    """Like `read_image`, for a file's content."""
    with opened(content, name, max_pixels) as image:
        check_one_page(image, name)
        return _upright_rgb(image, Path("an upload"), pixel_range)


def crop_boxes(image: Image.Image, boxes: Floats) -> list[Image.Image]:
    """The part of the image in each of [N, 4] boxes."""
    corners = boxes.round().astype(int)
    size = np.array(image.size)
    starts = corners[:, :2].clip(0, size - 1)
    ends = corners[:, 2:].clip(starts + 1, size)  # an image of no pixels could not be saved
    return [cropped(image, tuple(box)) for box in np.hstack([starts, ends]).tolist()]


def crop_rotated(image: Image.Image, corners: Floats) -> Image.Image:
    """The part of the image in a rotated box, turned upright. What lies beyond the image is black."""
    x, y, width, height, degrees = as_rectangle(corners)
    size = max(round(width), 1), max(round(height), 1)
    turn = 1j ** (degrees / 90)
    first = complex(x, y) - complex(*size) / 2 * turn
    matrix = turn.real, -turn.imag, first.real, turn.imag, turn.real, first.imag
    return image.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BICUBIC)


def cropped(image: Image.Image, box: tuple[Any, ...]) -> Image.Image:
    """`Image.crop` applies Pillow's limit on pixels."""
    x1, y1, x2, y2 = map(round, box)
    return image.resize((x2 - x1, y2 - y1), Image.Resampling.NEAREST, (x1, y1, x2, y2))


def resampled(image: Image.Image, transform: Transform) -> Pixels:
    """The pixels of a transform's output. Training and detection must resample alike."""
    size = transform.unturned_size
    window = transform.window
    if window == (0, 0, *image.size):
        # The width first, to round as an ONNX file does. Pillow's own order depends on the shape.
        image = image.resize((size.width, image.height), Image.Resampling.BILINEAR, reducing_gap=3)
        window = (0, 0, *image.size)
    image = image.resize(size, Image.Resampling.BILINEAR, window, reducing_gap=3)
    return transform.oriented(np.asarray(image)).copy()


def resized_pixels(image: Image.Image, size: Size) -> Pixels:
    return resampled(image, Transform.resize(Size(*image.size), size))


def resampled_without_antialias(image: Image.Image, transform: Transform) -> NDArray[Any]:
    """Like `resampled`, but with no smoothing and no rounding, as torchvision's models expect."""
    pixels = np.asarray(cropped(image, transform.window))
    for axis, length in zip((1, 0), transform.unturned_size, strict=True):
        last = pixels.shape[axis] - 1
        points = ((np.arange(length) + 0.5) * (last + 1) / length - 0.5).clip(0, last)
        before = points.astype(int)
        near = pixels.take(before, axis).astype(np.float32, copy=False)
        far = pixels.take(np.minimum(before + 1, last), axis).astype(np.float32, copy=False)
        pixels = near + (far - near) * (points - before).astype(np.float32).reshape(-1, *[1] * (2 - axis))
    return transform.oriented(pixels)


def inspect_image(path: Path) -> ImageHeader:
    with opened(path, path) as image:
        size = Size(*image.size)
        exif = _png_exif(image, path) if image.format == "PNG" else image.getexif()
        orientation = exif.get(ExifTags.Base.Orientation, 1)
        if image.format == "HEIF":
            orientation = image.info["original_orientation"] or 1
        # The size of a TIFF or a HEIC image is upright already.
        if orientation in QUARTER_TURNS and image.format not in ("TIFF", "HEIF"):
            size = Size(size.height, size.width)
    return ImageHeader(size, orientation)


def size_if_readable(path: Path) -> Size | None:
    """An image that cannot be read is reported later, if it is needed."""
    with suppress(ImageError):
        return inspect_image(path).size
    return None


def thumbnail(path: Path) -> bytes:
    """An upright image as a tiny square of grey levels. An `ImageError` says that it cannot be decoded."""
    side = THUMBNAIL_SIDE
    with opened(path, path) as image:
        check_one_page(image, path)
        # A JPEG then decodes at as little as an eighth of its size. HEIF would give its own thumbnail.
        if image.format != "HEIF":
            image.draft(None, (2 * side, 2 * side))
        with _LARGE_IMAGE_TURN if image.width * image.height > _LARGE_PIXELS else nullcontext():
            grey = _upright_rgb(image, path, None).convert("L")
            image.close()
            return grey.resize((side, side), Image.Resampling.BILINEAR, reducing_gap=3).tobytes()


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


def _upright_rgb(image: Image.Image, name: Path, pixel_range: PixelRange | None) -> Image.Image:
    may_have_infrared = image.format == "TIFF"
    if (bands := bands_of(image)) is None:
        load_pixels(image)
    else:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        image = in_eight_bits(bands, pixel_range)
        image.getexif()[ExifTags.Base.Orientation] = orientation
        _warn_of_lost_values(bands, name, pixel_range)
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # or a vast image would be copied for nothing
        image = ImageOps.exif_transpose(image)
    if image.mode in ("RGBA", "LA") and _is_band(image.getchannel("A"), may_have_infrared):
        _warn_once(name, "has a last band, such as infrared, that is no transparency; it is left out")
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _is_band(alpha: Image.Image, is_likely: bool) -> bool:
    """Many tools mark a fourth band as alpha. True alpha is opaque or clear, but for the edges of shapes."""
    clear, *partial, opaque = alpha.histogram()
    return sum(partial) > opaque + (0 if is_likely else clear)


def _warn_of_lost_values(bands: Bands, name: Path, pixel_range: PixelRange | None) -> None:
    if bands.shape[2] > 4:
        _warn_once(name, f"has {bands.shape[2]} bands, of which the first three are read")
    if pixel_range and bands.dtype != np.uint8:
        black, white = pixel_range
        if ((bands[..., 0] >= black) & (bands[..., 0] <= white)).mean() < _MIN_IN_RANGE:
            _warn_once(name, f"lies outside the values that the model learned from, {black:g} to {white:g}")
