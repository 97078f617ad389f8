"""What Pillow cannot read of a TIFF: a satellite's bands, deep colour, and which pages are pictures."""

import threading
from contextlib import suppress
from typing import IO, Any

from numpy.typing import NDArray
from PIL import Image, ImageFile
from PIL.TiffImagePlugin import IMAGELENGTH, IMAGEWIDTH, SAMPLESPERPIXEL, TiffImageFile

PILLOWS_LIMIT = 1024**3 // 4 // 3
"""Its default limit on pixels, which stops short of what phones and satellites take."""
_PREVIEW_OR_MASK = 0b101  # of a page's NewSubfileType
_LIMIT_LOCK = threading.Lock()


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

    def load(self) -> None:
        tiff_bands(self)


class _PillowTiff(TiffImageFile):
    """Pillow holds each page's header to its own limit on pixels, which is lower than ours."""

    def _setup(self) -> None:
        pixels = self.tag_v2.get(IMAGEWIDTH, 0) * self.tag_v2.get(IMAGELENGTH, 0)
        if pixels <= PILLOWS_LIMIT:
            return super()._setup()
        with _LIMIT_LOCK:  # it is lifted only while the header is parsed, and our own is applied next
            limit = Image.MAX_IMAGE_PIXELS
            Image.MAX_IMAGE_PIXELS = None
            try:
                return super()._setup()
            finally:
                Image.MAX_IMAGE_PIXELS = limit


def open_tiff(file: IO[bytes]) -> ImageFile.ImageFile:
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
