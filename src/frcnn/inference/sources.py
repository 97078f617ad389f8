"""What a detection run reads."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import TypeGuard

from frcnn.data.files import as_file_name, walk
from frcnn.data.images import TIFF_SUFFIXES, is_image, page_count
from frcnn.utils.console import log, note
from frcnn.utils.errors import ImageError, SettingError
from frcnn.utils.outputs import is_ours
from frcnn.video.streams import Source, Stream, as_source

_VIDEO_SUFFIXES = ".3gp .avi .flv .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .ts .webm .wmv".split()  # noqa: SIM905
_VIDEO_SUFFIXES += ".264 .265 .h264 .h265 .hevc .mjpeg .mjpg".split()  # noqa: SIM905, without a container
_UNREAD_SUFFIXES = ".arw .cr2 .cr3 .dcm .dng .jp2 .jxl .nef .pgm .ppm".split()  # noqa: SIM905
_MAX_STEM = 200


def is_video(source: Source) -> bool:
    return isinstance(source, Stream) or source.suffix.lower() in _VIDEO_SUFFIXES


def is_tiff(source: Source) -> TypeGuard[Path]:
    return isinstance(source, Path) and source.suffix.lower() in TIFF_SUFFIXES


def has_frames(source: Source) -> bool:
    """Whether it is a video, a stream, or a TIFF of several pages."""
    return isinstance(source, Stream) or is_video(source) or page_count(source) > 1


def find_sources(names: Sequence[str], certificate: Path | None = None) -> Sequence[Source]:
    """The files that are named or lie under the named folders, or else one camera or stream."""
    sources = [as_source(name, certificate) for name in names]
    streams = [source for source in sources if isinstance(source, Stream)]
    if streams and len(sources) > 1:
        raise SettingError(
            f"{streams[0]} may never end, so it must be the only source; run a command for each"
        )
    return streams or find_images(map(Path, names))


def find_images(sources: Iterable[Path]) -> list[Path]:
    """The named files, and the images under the named folders."""
    images = []
    for source in sources:
        if not source.exists():
            raise ImageError(f"{source if source.name.isdecimal() else as_source(source)} does not exist")
        found = _images_under(source) if source.is_dir() else [source]
        if not found:
            raise ImageError(f"{source} holds no images")
        images += found
    return list(dict.fromkeys(images))


def _images_under(folder: Path) -> list[Path]:
    """Our own drawings are taken only if there is nothing else, and videos only if there are no images."""
    files = list(walk(folder))
    if unread := [path for path in files if path.suffix.lower() in _UNREAD_SUFFIXES]:
        log.warning(
            "%d file(s), such as %s, were left out; convert them to JPEG or PNG", len(unread), unread[0]
        )
    readable = [path for path in files if is_image(path) or is_video(path)]
    originals = [path for path in readable if not is_ours(path)] or readable
    if drawings := len(readable) - len(originals):
        note(f"Leaving out {drawings} file(s) that frcnn drew in {folder}.")
    # A phone's photos often have some videos among them.
    chosen = list(filter(is_image, originals)) or originals
    if videos := len(originals) - len(chosen):
        note(f"Leaving out {videos} video(s) among the images in {folder}. To read a video, name it.")
    return chosen


def frame_numbers(photos: Iterable[Path]) -> dict[Path, int]:
    """Each photo's place in its folder, in order: folder by folder, and frame2.jpg before frame10.jpg."""

    def key(photo: Path) -> tuple[Path, list[str | int]]:
        pieces = re.split(r"(\d+)", photo.name)
        return photo.parent, [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]

    folders = groupby(sorted(photos, key=key), lambda photo: photo.parent)
    return {photo: number for _, frames in folders for number, photo in enumerate(frames)}


def output_stems(sources: Iterable[Source]) -> dict[Source, str]:
    """A name for what is made of each source. Those that would share one are numbered."""
    stems: dict[Source, str] = {}
    taken = set()
    repeats = Counter[str]()
    for source in sources:
        named = source if isinstance(source, Stream) else Path(os.path.abspath(source))  # noqa: PTH100
        stem = first_choice = as_file_name(named.stem[:_MAX_STEM])
        while stem.casefold() in taken:
            repeats[first_choice] += 1
            stem = f"{first_choice}~{repeats[first_choice] + 1}"
        taken.add(stem.casefold())
        stems[source] = stem
    return stems
