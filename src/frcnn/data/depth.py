"""Bringing images of more than 8 bits, such as thermal and microscope ones, to the 8 that a network takes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

from frcnn.config.spec import PixelRange
from frcnn.data.image_files import BandedTiff, load_pixels, tiff_bands

Bands = NDArray[Any]
"""[H, W, C] values as the file holds them."""

_NO_DATA = -9999  # by which maps mark their gaps
_MAX_VALUE = 1e30  # others mark them with a float's extremes
_DEPTHS = (1, 8, 10, 12, 14, 16)  # cameras often write 10 or 12 bits into a 16-bit file
_MIN_FILL = 0.25  # of the bits in use; values that span less are stretched
_MEASURED_SIDE = 2000
_STRAY_FRACTION = 0.05  # of the images or of one's pixels, which may show the sun or a flame


def bands_of(image: Image.Image) -> Bands | None:
    """The values of an image that Pillow would not give whole in 8 bits, and None for any other."""
    if isinstance(image, BandedTiff):
        return tiff_bands(image)
    if image.mode.startswith(("I", "F")):
        load_pixels(image)
        return np.asarray(image)[..., None]
    if not (isinstance(image, ImageFile.ImageFile) and image.tile and image.fp) or image.mode == "CMYK":
        return None
    # Of deep colour, Pillow keeps only the upper eight bits.
    if image.format == "TIFF" and np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 1)) > 8:
        return tiff_bands(image)
    if image.format == "PNG" and ";16" in str(image.tile[0].args):
        import imagecodecs

        image.fp.seek(0)
        return imagecodecs.png_decode(image.fp.read())
    return None


def colour_bands(bands: Bands) -> Bands:
    return bands[..., : 3 if bands.shape[2] >= 3 else 1]


def range_of(images: Iterable[Bands]) -> PixelRange | None:
    """The one range in which all these images are best seen, or None if none of them is deep."""
    if not (extremes := [_extremes(colour_bands(bands)) for bands in images if bands.dtype != np.uint8]):
        return None
    darkest, brightest = np.transpose(extremes)
    low = float(np.quantile(darkest, _STRAY_FRACTION, method="nearest"))
    high = float(np.quantile(brightest, 1 - _STRAY_FRACTION, method="nearest"))
    white = next((2.0**bits - 1 for bits in _DEPTHS if high < 2**bits - 1 + 1e-3), high)
    is_photo = low >= 0 and high - low >= _MIN_FILL * white
    return (0.0, white) if is_photo or high <= low else (low, high)


def _extremes(bands: Bands) -> tuple[float, float]:
    """The lowest and the highest level that 3 by 3 pixels all reach, which no dead or hot pixel can set."""
    step = -(-max(bands.shape[:2]) // _MEASURED_SIDE)
    values = bands[::step, ::step].astype(np.float32)
    is_measured = (values > _NO_DATA) & (values < _MAX_VALUE)
    if (values == 0).mean() < 0.5:  # it is then a border or a gap, and not the background
        is_measured &= values != 0
    if bands.dtype.kind in "iu":
        is_saturated = values == np.iinfo(bands.dtype).max
        if is_saturated.mean() < _STRAY_FRACTION:  # a cluster of hot pixels, or the sun
            is_measured &= ~is_saturated
    if not is_measured.any():
        return 0, 0
    values[~is_measured] = np.median(values[is_measured])
    return -_brightest_patch(-values), _brightest_patch(values)


def _brightest_patch(values: NDArray[np.float32]) -> float:
    for _ in range(2 if min(values.shape[:2]) >= 3 else 0):
        values = np.minimum(np.minimum(values[:-2], values[1:-1]), values[2:]).swapaxes(0, 1)
    return float(values.max())


def in_eight_bits(bands: Bands, pixel_range: PixelRange | None) -> Image.Image:
    """Grey or RGB, with any one further band as its alpha. Without a range, the image's own is taken."""
    colours = colour_bands(bands)
    if bands.dtype != np.uint8 and (levels := pixel_range or range_of([bands])):
        colours = _scaled(colours, levels)
    image = Image.fromarray(colours if colours.shape[2] == 3 else colours[..., 0])
    if bands.shape[2] == colours.shape[2] + 1:
        opaque = np.iinfo(bands.dtype).max if bands.dtype.kind in "iu" else 1
        image.putalpha(Image.fromarray(_scaled(bands[..., -1], (0, opaque))))
    return image


def _scaled(values: NDArray[Any], levels: PixelRange) -> NDArray[np.uint8]:
    black, white = levels
    inside = np.nan_to_num(values.astype(np.float32), nan=black).clip(black, white)
    return ((inside - black) * (255 / (white - black))).round().astype(np.uint8)
