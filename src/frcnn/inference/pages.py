"""Detecting in each page of a TIFF, such as a scanned document or a microscope's stack."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from frcnn.config.spec import PixelRange
from frcnn.data.detections import Detections
from frcnn.data.images import TIFF_SUFFIXES, inspect_image, page_count, read_pages
from frcnn.inference.sighting import Sighting
from frcnn.report.drawing import draw
from frcnn.tracking.tracked import TrackedDetections
from frcnn.utils.errors import SettingError
from frcnn.utils.files import replacing
from frcnn.utils.outputs import SIGNATURE, guard_outputs

_MAX_PLAIN_BYTES = 4e9  # beyond which a file must be a BigTIFF, which fewer programs open


def sightings_in_pages(
    path: Path,
    detect: Callable[[Sequence[Image.Image]], Iterable[Detections]],
    pixel_range: PixelRange | None,
    every: int,
    out: Path | None,
    count: Callable[[Detections], TrackedDetections] | None,
) -> Generator[Sighting]:
    """What is in each n-th page. A page has a number, as a frame has, but no time."""
    with _drawn_copy(path, out) if out else nullcontext() as add_page:
        for number, picture in islice(enumerate(read_pages(path, pixel_range)), 0, None, every):
            (found,) = detect([picture])
            found = replace(found, image=path, frame=number)
            counted = count(found) if count else None
            shown = found if counted is None else counted
            if add_page:
                add_page(draw(picture, shown))
            yield Sighting(path, shown, None if shown.ids is None else counted, number, picture)


@contextmanager
def _drawn_copy(path: Path, out: Path) -> Iterator[Callable[[Image.Image], object]]:
    """Yields a function that adds a page."""
    import tifffile  # which a folder of JPEGs need not wait for

    if out.suffix.lower() not in TIFF_SUFFIXES:
        raise SettingError(f"{path} is drawn as {' or '.join(TIFF_SUFFIXES)}, unlike {out}")
    guard_outputs([out], [path])
    size, _ = inspect_image(path)
    is_big = page_count(path) * size.width * size.height * 3 > _MAX_PLAIN_BYTES
    with replacing(out) as draft, tifffile.TiffWriter(draft, bigtiff=is_big) as file:
        yield lambda page: file.write(
            np.asarray(page), photometric="rgb", compression="zlib", software=SIGNATURE, metadata=None
        )
