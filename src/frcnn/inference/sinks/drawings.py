"""Photos and the pages of a TIFF with what was found drawn on them, and where each drawing goes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path, PurePath

import numpy as np

from frcnn.data.detections import photo_of
from frcnn.data.images import TIFF_SUFFIXES, inspect_image, is_image, page_count
from frcnn.inference.pipeline import FrameResult, Sink, SourceResults
from frcnn.inference.sinks.drawn_video import DrawnVideo
from frcnn.inference.sources import has_frames, is_tiff, is_video
from frcnn.report.drawing import draw
from frcnn.report.saving import PICTURE_SUFFIXES, save_picture
from frcnn.utils.errors import SettingError
from frcnn.utils.files import replacing
from frcnn.utils.outputs import SIGNATURE, guard_outputs
from frcnn.video.streams import Source, Stream

_MAX_PLAIN_BYTES = 4e9  # beyond which a file must be a BigTIFF, which fewer programs open


class DrawnPhotos(Sink):
    def __init__(self, paths: Mapping[Source, Path]) -> None:
        self._paths = paths

    def write(self, result: FrameResult) -> None:
        photo = photo_of(result.found)
        if photo and photo in self._paths:
            save_picture(draw(photo, result.found), self._paths[photo])


class DrawnPages(Sink):
    def __init__(self, source: Path, path: Path) -> None:
        if not is_tiff(path):
            raise SettingError(f"{source} is drawn as {' or '.join(TIFF_SUFFIXES)}, unlike {path}")
        guard_outputs([path], [source])
        size, _ = inspect_image(source)
        self._is_big = page_count(source) * size.width * size.height * 3 > _MAX_PLAIN_BYTES
        self._path = path

    @contextmanager
    def during_source(self, opened: SourceResults) -> Iterator[None]:
        import tifffile  # which a folder of JPEGs need not wait for

        with replacing(self._path) as draft, tifffile.TiffWriter(draft, bigtiff=self._is_big) as self._file:
            yield

    def write(self, result: FrameResult) -> None:
        assert result.frame
        page = np.asarray(draw(result.frame.picture, result.found))
        self._file.write(page, photometric="rgb", compression="zlib", software=SIGNATURE, metadata=None)


def drawn_copy(source: Source, path: Path) -> Sink:
    """The sink that copies one source of several frames."""
    return DrawnPages(source, path) if is_tiff(source) else DrawnVideo(source, path)


def drawing_paths(sources: Sequence[Source], out: Path) -> dict[Source, Path]:
    """Where each source is drawn. `out` is a folder, or for one source the file itself."""
    first = sources[0]
    if (is_image(out) or is_video(out)) and not out.is_dir():
        if len(sources) > 1:
            raise SettingError(
                f"{out} can hold one picture, but there are {len(sources)} files; name a folder"
            )
        if out.suffix.lower() not in (suffixes := _suffixes_for(first)):
            raise SettingError(f"{first} is drawn as {' or '.join(suffixes)}, unlike {out}")
        return {first: out}
    if isinstance(first, Stream):
        return {first: out / f"{first.stem}.mp4"}
    # Their folders are kept as far as they differ, so that equal names do not collide. So is a Windows drive.
    files = [source for source in sources if not isinstance(source, Stream)]
    parts = {file: _plain_parts(file.parent.resolve() / file.name) for file in files}
    levels = zip(*(names[:-1] for names in parts.values()), strict=False)
    shared = len(list(takewhile(lambda folders: len(set(folders)) == 1, levels)))
    paths: dict[Source, Path] = {}
    for file, names in parts.items():
        path = out.joinpath(*names[shared:])
        suffixes = _suffixes_for(file)
        paths[file] = path if path.suffix.lower() in suffixes else path.with_name(path.name + suffixes[0])
    return paths


def _suffixes_for(source: Source) -> tuple[str, ...]:
    if is_video(source):
        return (".mp4",)
    return TIFF_SUFFIXES if has_frames(source) else PICTURE_SUFFIXES


def _plain_parts(path: PurePath) -> list[str]:
    """An absolute path's parts, with its drive as an ordinary folder's name."""
    return [re.sub(r"\W", "", path.anchor), *path.parts[1:]]
