"""What a detection run reads, and where its pictures go."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path, PurePath

from frcnn.data.files import as_file_name, walk
from frcnn.data.images import TIFF_SUFFIXES, is_image, page_count
from frcnn.report.saving import PICTURE_SUFFIXES
from frcnn.utils.console import log, note
from frcnn.utils.errors import ImageError, SettingError
from frcnn.utils.outputs import is_ours
from frcnn.video.streams import Source, Stream, as_source

_VIDEO_SUFFIXES = ".3gp .avi .flv .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .ts .webm .wmv".split()  # noqa: SIM905
_UNREAD_SUFFIXES = ".arw .cr2 .cr3 .dcm .dng .jp2 .jxl .nef .pgm .ppm".split()  # noqa: SIM905
_MAX_STEM = 200


def is_video(source: Source) -> bool:
    return isinstance(source, Stream) or source.suffix.lower() in _VIDEO_SUFFIXES


def has_frames(source: Source) -> bool:
    """Whether it is a video, a stream, or a TIFF of several pages."""
    return isinstance(source, Stream) or is_video(source) or page_count(source) > 1


def images_among(sources: Iterable[Source]) -> list[Path]:
    return [source for source in sources if isinstance(source, Path) and not has_frames(source)]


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


def in_frame_order(images: Iterable[Path]) -> list[Path]:
    """Folder by folder, and with frame2.jpg before frame10.jpg."""

    def key(image: Path) -> tuple[Path, list[str | int]]:
        pieces = re.split(r"(\d+)", image.name)
        return image.parent, [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]

    return sorted(images, key=key)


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


def picture_paths(images: Sequence[Source], out: Path) -> dict[Source, Path]:
    """Where each source is drawn. `out` is a folder, or for one source the file itself."""
    if (is_image(out) or is_video(out)) and not out.is_dir():
        if len(images) > 1:
            raise SettingError(
                f"{out} can hold one picture, but there are {len(images)} files; name a folder"
            )
        if out.suffix.lower() not in (suffixes := _suffixes_for(images[0])):
            raise SettingError(f"{images[0]} is drawn as {' or '.join(suffixes)}, unlike {out}")
        return {images[0]: out}
    if isinstance(images[0], Stream):
        return {images[0]: out / f"{images[0].stem}.mp4"}
    # Their folders are kept as far as they differ, so that equal names do not collide. So is a Windows drive.
    parts = {
        image: _plain_parts(image.parent.resolve() / image.name)
        for image in images
        if not isinstance(image, Stream)
    }
    levels = zip(*(names[:-1] for names in parts.values()), strict=False)
    shared = len(list(takewhile(lambda folders: len(set(folders)) == 1, levels)))
    pictures = {image: out.joinpath(*names[shared:]) for image, names in parts.items()}
    return {
        image: picture
        if picture.suffix.lower() in _suffixes_for(image)
        else picture.with_name(picture.name + _suffixes_for(image)[0])
        for image, picture in pictures.items()
    }


def _suffixes_for(source: Source) -> tuple[str, ...]:
    if is_video(source):
        return (".mp4",)
    return TIFF_SUFFIXES if has_frames(source) else PICTURE_SUFFIXES


def _plain_parts(path: PurePath) -> list[str]:
    """An absolute path's parts, with its drive as an ordinary folder's name."""
    return [re.sub(r"\W", "", path.anchor), *path.parts[1:]]
