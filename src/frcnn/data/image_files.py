"""Opening image files within our own limits and saving them, with errors that name the file."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from io import BytesIO
from pathlib import Path
from typing import IO, Any

from PIL import Image, ImageFile, TiffImagePlugin

from frcnn.data.tiff import PILLOWS_LIMIT, BandedTiff, open_tiff, page_numbers
from frcnn.structures.boxes import MAX_PIXELS
from frcnn.utils.errors import ImageError, TooLargeError, needing_extra
from frcnn.utils.files import replacing

# Pillow has more, but some of those run other programs.
_PLUGINS = {name.upper(): name for name in ("Jpeg", "Png", "Tiff", "WebP", "Avif", "Bmp", "Gif", "Ppm")}
_PLUGINS["JPEG2000"] = "Jpeg2K"
_SIGNATURE_BYTES = 16
_DECODING_ERRORS = (
    OSError,
    EOFError,
    SyntaxError,
    ValueError,
    TypeError,
    RuntimeError,
    LookupError,
    ArithmeticError,
    struct.error,
)
_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")


@contextmanager
def opened(source: Path | bytes, name: object, max_pixels: int = MAX_PIXELS) -> Iterator[ImageFile.ImageFile]:
    with reading(name), source.open("rb") if isinstance(source, Path) else BytesIO(source) as file:
        image = _identified(file, name)
        _turn_to(image, page_numbers(image)[0], name, max_pixels)
        yield image


@contextmanager
def reading(name: object) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise TooLargeError(f"{name} is too large for its format: {error}") from None
    except FileNotFoundError:
        raise ImageError(f"{name} does not exist") from None
    except _DECODING_ERRORS as error:
        raise ImageError(f"{name} cannot be read: {str(error).strip()}") from error


def _identified(file: IO[bytes], name: object) -> ImageFile.ImageFile:
    """`Image.open`, but for its limit on pixels. That is too low for us, and is the whole program's."""
    start = file.read(_SIGNATURE_BYTES)
    for kind, plugin in _PLUGINS.items():
        import_module(f"PIL.{plugin}ImagePlugin")
        opener, accepts = Image.OPEN[kind]
        if accepts and accepts(start) is True:
            with suppress(SyntaxError, IndexError, TypeError, struct.error):  # as in Pillow
                file.seek(0)
                return open_tiff(file) if kind == "TIFF" else opener(file, "")
    if is_heif(start):
        return open_heif(file, name)
    raise ImageError(f"{name} is {'not an image' if start else 'empty'}")


def _turn_to(image: Image.Image, page: int, name: object, max_pixels: int) -> None:
    if page != image.tell():
        image.seek(page)
    if Image.MAX_IMAGE_PIXELS and Image.MAX_IMAGE_PIXELS < PILLOWS_LIMIT:  # which the program has lowered
        max_pixels = min(max_pixels, 2 * Image.MAX_IMAGE_PIXELS)  # where Pillow itself refuses
    bands = image.band_count if isinstance(image, BandedTiff) else 1
    if image.width * image.height * max(bands / 4, 1) > max_pixels:  # a pixel has room for four
        raise TooLargeError(f"{name} has more than the limit of {max_pixels:,} pixels")


def check_one_page(image: ImageFile.ImageFile, name: object) -> None:
    if (count := len(page_numbers(image))) > 1:
        raise ImageError(
            f"{name} has {count} pages, where one picture is needed; "
            "`frcnn detect` and detect_video read them all, and for labels each page needs a file of its own"
        )


def pages_of(path: Path, count: int | None = None) -> Iterator[Image.Image]:
    """The same image turned to each page, or to about `count` that are spread among them."""
    with opened(path, path) as image:
        numbers = page_numbers(image)
        for number in numbers[:: -(-len(numbers) // count) if count else 1]:
            _turn_to(image, number, path, MAX_PIXELS)
            yield image


def load_pixels(image: Image.Image) -> None:
    is_vast = image.width * image.height > PILLOWS_LIMIT
    if is_vast and isinstance(image, TiffImagePlugin.TiffImageFile) and image.tile:
        # Pillow applies its limit again if it has to make room for a TIFF's pixels itself.
        stored = image.tag_v2[TiffImagePlugin.IMAGEWIDTH], image.tag_v2[TiffImagePlugin.IMAGELENGTH]
        image.im = Image.new(image.mode, stored, None).im
    image.load()


def save_image(image: Image.Image, path: Path, **options: Any) -> None:
    """Write a JPEG or a PNG. Given a file, Pillow would not notice that a full disk had cut a JPEG short."""
    image.save(content := BytesIO(), "PNG" if path.suffix.lower() == ".png" else "JPEG", **options)
    with replacing(path) as draft:
        draft.write_bytes(content.getbuffer())


def is_heif(start: bytes) -> bool:
    """By a file's first bytes, since a phone's photo often keeps that content under the name of a JPEG."""
    return start[4:8] == b"ftyp" and start[8:12] in _BRANDS


def open_heif(file: IO[bytes], name: object) -> ImageFile.ImageFile:
    """The plugin turns the pixels upright itself, and resets the EXIF orientation."""
    with needing_extra(f"{name} is a HEIC image, and reading it", ImageError):
        from pillow_heif import HeifImageFile
    file.seek(0)
    return HeifImageFile(file)
