"""The ways in which annotation tools store a painted mask. A `ValueError` says that one is damaged."""

import base64
import zlib
from collections.abc import Sequence
from io import BytesIO

import numpy as np
from PIL import Image, ImageDraw

from frcnn.data.geometry import Point
from frcnn.structures.boxes import Flags, Size
from frcnn.structures.rle import Patch
from frcnn.structures.shapes import Bitmap

_MAX_BYTES = 10**8
_MAX_PIXELS = 10**8
# Label Studio's brush packs numbers into bits: a header, and then runs of an RGBA image's bytes.
_LENGTH_BITS = (3, 4, 8, 16)
_CHANNELS = 4


def png_pixels(text: str) -> Flags:
    """A PNG image in base64, perhaps packed once more, whose background is transparent or black."""
    data = base64.b64decode(text)
    try:
        if not data.startswith(b"\x89PNG"):
            data = zlib.decompressobj().decompress(data, _MAX_BYTES)
        with Image.open(BytesIO(data), formats=["PNG"]) as image:
            _check_size(*image.size)
            is_clear = image.has_transparency_data
            values = np.asarray(image.convert("LA").getchannel("A") if is_clear else image)
            return np.atleast_3d(values).max(axis=2) > 0
    except (zlib.error, OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError("its bitmap is not a PNG image") from error


def png_bitmap(text: str, left: float, top: float) -> Bitmap:
    return Bitmap.of(Patch(int(left), int(top), png_pixels(text)))


def filled_rings(parts: Sequence[tuple[Sequence[Point], Sequence[Sequence[Point]]]]) -> Bitmap:
    """Polygons, each with its holes, whose points are pixels. A ring belongs to what it encloses."""
    points = np.array([point for exterior, _ in parts for point in exterior]).round()
    corner = points.min(axis=0)
    width, height = (int(side) for side in points.max(axis=0) - corner + 1)
    _check_size(width, height)
    pixels = np.zeros((height, width), bool)
    for exterior, holes in parts:
        part = Image.new("1", (width, height))
        for ring, fill in [(exterior, 1), *((hole, 0) for hole in holes)]:
            if len(ring) > 1:
                ImageDraw.Draw(part).polygon((np.round(ring) - corner).ravel().tolist(), fill, fill)
        pixels |= np.asarray(part)
    return Bitmap.of(Patch(int(corner[0]), int(corner[1]), pixels))


def cvat_bitmap(text: str, box: Sequence[float]) -> Bitmap:
    """Runs that go along the rows of a box, and start with background."""
    left, top, right, bottom = map(int, box)
    runs = [int(run) for run in text.split(",")]
    width = right - left
    height = bottom - top
    _check_size(width, height)
    if min(runs) < 0 or sum(runs) != width * height:
        raise ValueError(f"its runs do not add up to {width}x{height} pixels")
    return Bitmap.of(Patch(left, top, np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)))


def cvat_runs(patch: Patch) -> str:
    runs = Patch(0, 0, patch.pixels.T).runs(Size(*patch.pixels.shape))
    return ", ".join(map(str, runs.tolist()))


def brush_pixels(packed: Sequence[int], size: Size) -> Flags:
    """The mask of a Label Studio brush, in an image of this size."""
    _check_size(*size)
    bits = "".join(f"{byte:08b}" for byte in bytes(packed))
    position = 0

    def read(count: int) -> int:
        nonlocal position
        if (position := position + count) > len(bits):
            raise ValueError("its brush strokes are cut short")
        return int(bits[position - count : position], 2)

    total = read(32)
    value_bits = read(5) + 1
    length_bits = [read(4) + 1 for _ in _LENGTH_BITS]
    if total != _CHANNELS * size.width * size.height:
        raise ValueError(f"its brush strokes are not those of an image of {size.width}x{size.height}")
    values = []
    ends = [0]
    while ends[-1] < total:
        is_repeated = read(1)
        length = read(length_bits[read(2)]) + 1
        for run in [length] if is_repeated else [1] * length:
            values.append(read(value_bits))
            ends.append(min(ends[-1] + run, total))
    # A run holds as many pixels as it has alpha bytes. A stroke's rim is fainter than its middle.
    lengths = np.diff(np.array(ends) // _CHANNELS)
    opacities = np.array(values)
    is_painted = opacities > opacities[lengths > 0].max() / 2
    return np.repeat(is_painted, lengths).reshape(size.height, size.width)


def brush_bytes(patch: Patch, size: Size) -> list[int]:
    """A mask as a Label Studio brush."""
    header = f"{_CHANNELS * size.width * size.height:032b}{8 - 1:05b}"
    words = [header, *(f"{bits - 1:04b}" for bits in _LENGTH_BITS)]
    longest = 2 ** _LENGTH_BITS[-1]
    for number, run in enumerate((_CHANNELS * patch.transposed().runs(Size(*size[::-1]))).tolist()):
        for start in range(0, run, longest):  # each is repeated, and has the last size of length
            words.append(f"111{min(run - start, longest) - 1:016b}{255 * (number % 2):08b}")
    return np.packbits(np.frombuffer("".join(words).encode(), np.uint8) == ord("1")).tolist()


def _check_size(width: int, height: int) -> None:
    if width * height > _MAX_PIXELS:
        raise ValueError(f"its bitmap has more than the limit of {_MAX_PIXELS:,} pixels")
