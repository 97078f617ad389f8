"""Opening image files within our own limits and saving them, with errors that name the file.

What Pillow cannot read of a TIFF comes from tifffile: a satellite's bands, deep colour, and its pages.
"""

import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from io import BytesIO
from pathlib import Path
from typing import IO, Any

from numpy.typing import NDArray
from PIL import Image, ImageFile
from PIL.TiffImagePlugin import IMAGELENGTH, IMAGEWIDTH, SAMPLESPERPIXEL, TiffImageFile

from frcnn.structures.boxes import MAX_PIXELS
from frcnn.utils.errors import ImageError, TooLargeError, needing_extra
from frcnn.utils.files import replacing

# Pillow has more, but some of those run other programs.
_PLUGINS = {name.upper(): name for name in ("Jpeg", "Png", "Tiff", "WebP", "Avif", "Bmp", "Gif", "Ppm")}
_PLUGINS["JPEG2000"] = "Jpeg2K"
_TEXT = re.compile(rb"[^\x00-\x08\x0e-\x1f]+")
_TEXT_BYTES = 4096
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
_PILLOWS_LIMIT = 1024**3 // 4 // 3
"""Its default limit on pixels, which stops short of what phones and satellites take."""
_PREVIEW_OR_MASK = 0b101  # of a page's NewSubfileType
_LIMIT_LOCK = threading.Lock()


@contextmanager
def opened(source: Path | bytes, name: object, max_pixels: int = MAX_PIXELS) -> Iterator[ImageFile.ImageFile]:
    with reading(name), source.open("rb") if isinstance(source, Path) else BytesIO(source) as file:
        try:
            image = _identified(file, name)
            _turn_to(image, page_numbers(image)[0], name, max_pixels)
            yield image
        except _DECODING_ERRORS:
            # Text that starts like a BMP or a PPM, as "BMW" and "P1" do, would get that decoder's complaint.
            if not file.closed and file.seek(0) == 0 and _TEXT.fullmatch(file.read(_TEXT_BYTES)):
                raise ImageError(f"{name} is not an image") from None
            raise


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
                return _open_tiff(file) if kind == "TIFF" else opener(file, "")
    if _is_heif(start):
        return _open_heif(file, name)
    raise ImageError(f"{name} is {'not an image' if start else 'empty'}")


def _turn_to(image: Image.Image, page: int, name: object, max_pixels: int) -> None:
    if page != image.tell():
        image.seek(page)
    if Image.MAX_IMAGE_PIXELS and Image.MAX_IMAGE_PIXELS < _PILLOWS_LIMIT:  # which the program has lowered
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
    is_vast = image.width * image.height > _PILLOWS_LIMIT
    if is_vast and isinstance(image, TiffImageFile) and image.tile:
        # Pillow applies its limit again if it has to make room for a TIFF's pixels itself.
        stored = image.tag_v2[IMAGEWIDTH], image.tag_v2[IMAGELENGTH]
        image.im = Image.new(image.mode, stored, None).im
    image.load()


def save_image(image: Image.Image, path: Path, **options: Any) -> None:
    """Write a JPEG or a PNG. Given a file, Pillow would not notice that a full disk had cut a JPEG short."""
    image.save(content := BytesIO(), "PNG" if path.suffix.lower() == ".png" else "JPEG", **options)
    with replacing(path) as draft:
        draft.write_bytes(content.getbuffer())


def _is_heif(start: bytes) -> bool:
    """By a file's first bytes, since a phone's photo often keeps that content under the name of a JPEG."""
    return start[4:8] == b"ftyp" and start[8:12] in _BRANDS


def _open_heif(file: IO[bytes], name: object) -> ImageFile.ImageFile:
    """The plugin turns the pixels upright itself, and resets the EXIF orientation."""
    with needing_extra(f"{name} is a HEIC image, and reading it", ImageError):
        from pillow_heif import HeifImageFile
    file.seek(0)
    return HeifImageFile(file)


class BandedTiff(ImageFile.ImageFile):
    """A TIFF for which Pillow has no mode. It has a size and pages, and `tiff_bands` gives its pixels."""

    format = "TIFF"

    def _open(self) -> None:
        self._mode = "RGB"
        self.seek(0)

    def seek(self, frame: int) -> None:
        pages = _pages(self.fp)
        self._page = frame
        self._size = pages[frame].imagewidth, pages[frame].imagelength
        self.band_count = pages[frame].samplesperpixel * pages[frame].imagedepth
        self.is_animated = pages.is_multipage

    def tell(self) -> int:
        return self._page

    def getexif(self) -> Image.Exif:
        return Image.Exif()

    def load(self) -> None:
        tiff_bands(self)


class _PillowTiff(TiffImageFile):
    """Pillow holds each page's header to its own limit on pixels, which is lower than ours."""

    def _setup(self) -> None:
        pixels = int(self.tag_v2.get(IMAGEWIDTH, 0)) * int(self.tag_v2.get(IMAGELENGTH, 0))
        if pixels <= _PILLOWS_LIMIT:
            return super()._setup()
        with _LIMIT_LOCK:  # it is lifted only while the header is parsed, and our own is applied next
            limit = Image.MAX_IMAGE_PIXELS
            Image.MAX_IMAGE_PIXELS = None
            try:
                return super()._setup()
            finally:
                Image.MAX_IMAGE_PIXELS = limit


def _open_tiff(file: IO[bytes]) -> ImageFile.ImageFile:
    with suppress(SyntaxError):
        image = _PillowTiff(file)
        # Of bands that are stored as planes and named as no colour, Pillow would give the first alone.
        if len(image.getbands()) >= min(image.tag_v2.get(SAMPLESPERPIXEL, 1), 3):
            return image
    return BandedTiff(file)


def tiff_bands(image: ImageFile.ImageFile) -> NDArray[Any]:
    """The [H, W, C] values of the image's present page."""
    values = _pages(image.fp)[image.tell()].asarray(squeeze=False)[:, 0]
    # The bands are either planes or lie side by side: [planes, H, W, C] -> [H, W, planes * C]
    return values.transpose(1, 2, 0, 3).reshape(*values.shape[1:3], -1)


def page_numbers(image: ImageFile.ImageFile) -> list[int]:
    """The pages that are pictures of their own, and not previews or masks of another."""
    if image.format != "TIFF" or not getattr(image, "is_animated", False):
        return [0]
    pages = enumerate(_pages(image.fp))
    return [number for number, page in pages if not page.subfiletype & _PREVIEW_OR_MASK] or [0]


def _pages(file: IO[bytes] | None) -> Any:
    import tifffile  # which a folder of JPEGs need not wait for

    assert file
    # Without its vendors' special cases, each page is read in full and as it is stored.
    return tifffile.TiffFile(file, offset=0, is_lsm=False, is_ndpi=False, is_scanimage=False).pages
