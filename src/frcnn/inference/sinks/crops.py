"""`frcnn detect --crops`: a picture of each object, in a folder for its class."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from frcnn.data.files import as_file_name
from frcnn.inference.pipeline import FrameResult, Sink
from frcnn.inference.sources import output_stems
from frcnn.report.saving import save_picture
from frcnn.utils.console import log
from frcnn.utils.outputs import check_writable, guard_outputs
from frcnn.video.streams import Source

_CROP = re.compile(r"(.+?)(?:-frame\d{6,})?-\d+(?:-id\d+)?\.jpg", re.IGNORECASE)


class Crops(Sink):
    def __init__(self, folder: Path, sources: Sequence[Source]) -> None:
        """Which crops there will be is not known yet, so every file that one could replace is checked."""
        self._folder = folder
        self._stems = output_stems(sources)
        check_writable(folder)
        stems = {stem.casefold() for stem in self._stems.values()}
        names = {path: _CROP.fullmatch(path.name) for path in folder.glob("*/*")}
        self._earlier = {path for path, name in names.items() if name and name[1].casefold() in stems}
        guard_outputs(self._earlier, [source for source in sources if isinstance(source, Path)])

    def write(self, result: FrameResult) -> None:
        found = result.found
        if not len(found):
            return
        stem = self._stems[found.image or result.source]
        if found.frame is not None:
            stem += f"-frame{found.frame:06}"
        crops = found.crops(result.frame.picture if result.frame else None)
        for number, (one, crop) in enumerate(zip(found, crops, strict=True), 1):
            track = "" if one.id is None else f"-id{one.id}"
            path = self._folder / (as_file_name(one.name) or "_") / f"{stem}-{number}{track}.jpg"
            guard_outputs([path])
            save_picture(crop, path)
            self._earlier.discard(path)

    @contextmanager
    def during_run(self) -> Iterator[None]:
        yield
        if self._earlier:  # which are not deleted, since someone may have sorted them by hand
            log.warning(
                "%d crop(s) of an earlier run, such as %s, lie among the new ones",
                len(self._earlier),
                min(self._earlier),
            )
