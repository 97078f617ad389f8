"""`frcnn detect --format csv` and `mot` for videos and tracks, written a frame at a time."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from frcnn.data.tables import guarded
from frcnn.data.writers.common import SCORE_DIGITS
from frcnn.inference.pipeline import FrameResult, Sink
from frcnn.inference.sources import output_stems
from frcnn.utils.errors import SettingError
from frcnn.utils.outputs import is_ours
from frcnn.video.partial_files import guard_with_partials, partial_file, whole_or_undone
from frcnn.video.streams import Source, is_live

_Row = Sequence[str | float | None]
_DIGITS = 2
_MOT_ROW = re.compile(rb"\d+,\d+(,-?\d+\.\d\d?){4},[01]\.\d+,-1,-1,-1\n")
_MAX_ROW_BYTES = 200
_FILE_SUFFIXES = (".csv", ".txt", ".json", ".jsonl", ".xlsx", ".tsv", ".jpg", ".png", ".tif")


def _csv_rows(result: FrameResult) -> Iterator[_Row]:
    found = result.found
    image = guarded(str(found.image or result.source)), found.width, found.height
    for one in found:
        box = (round(number, _DIGITS) for number in one.box)
        score = round(one.score, SCORE_DIGITS)
        yield *image, guarded(one.name), *box, score, result.number, found.time, one.id


def _mot_rows(result: FrameResult) -> Iterator[_Row]:
    """MOTChallenge counts frames and pixels from 1."""
    assert result.number is not None
    for one in result.found:
        if one.id is not None:
            x1, y1, x2, y2 = one.box
            box = (round(number, _DIGITS) for number in (x1 + 1, y1 + 1, x2 - x1, y2 - y1))
            yield result.number + 1, one.id, *box, round(one.score, SCORE_DIGITS), -1, -1, -1


@dataclass(frozen=True)
class TableFormat:
    suffix: str
    header: str
    rows: Callable[[FrameResult], Iterable[_Row]]
    shared_stem: str | None = None
    """The name of the one file for all sources. Without it each has a file of its own."""


TABLE_FORMATS = {
    "csv": TableFormat(
        ".csv",
        "filename,width,height,class,xmin,ymin,xmax,ymax,score,frame,time,id\n",
        _csv_rows,
        "detections",
    ),
    "mot": TableFormat(".txt", "", _mot_rows),
}


class Tables(Sink):
    """Without `out`, the rows go to standard output."""

    def __init__(
        self, table_format: TableFormat, out: Path | None, sources: Sequence[Source], inputs: Iterable[Path]
    ) -> None:
        self._format = table_format
        self._paths = self._places(out, sources)
        guard_with_partials({path for path in self._paths.values() if path}, inputs, _is_our_table)
        self._file = ExitStack()
        self._open_path: Path | None = None
        self._append: Callable[[str], None] | None = None

    def during_run(self) -> ExitStack:
        return self._file

    def write(self, result: FrameResult) -> None:
        path = self._paths[result.source]
        if self._append is None or path != self._open_path:
            self._file.close()
            self._append = self._file.enter_context(_opened(path, is_live(result.source)))
            self._open_path = path
            self._append(self._format.header)
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(self._format.rows(result))
        self._append(text.getvalue())

    def _places(self, out: Path | None, sources: Sequence[Source]) -> Mapping[Source, Path | None]:
        suffix = self._format.suffix
        shared_stem = self._format.shared_stem
        if out is None or (out.suffix.lower() == suffix and not out.is_dir()):
            if len(sources) > 1 and not shared_stem:
                raise SettingError(
                    f"each of the {len(sources)} videos needs a file of tracks; give --out a folder"
                )
            return dict.fromkeys(sources, out)
        if out.suffix.lower() in _FILE_SUFFIXES and not out.is_dir():
            raise SettingError(
                f"this table is written as a {suffix} file or into a folder, and {out} is neither"
            )
        return {
            source: out / f"{shared_stem or stem}{suffix}" for source, stem in output_stems(sources).items()
        }


def _is_our_table(path: Path) -> bool:
    """MOTChallenge's rows have no header to know them by. Its own files differ in how they write numbers."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return is_ours(path) or bool(_MOT_ROW.fullmatch(file.readline(_MAX_ROW_BYTES)))


@contextmanager
def _opened(path: Path | None, is_live: bool) -> Iterator[Callable[[str], None]]:
    """Yields a function that adds text at once, and all of it or none."""
    if path is None:
        yield lambda text: print(text, end="", flush=True)
        return
    with partial_file(path, is_live=is_live, keeps_earlier=True) as partial, partial.open("ab", 0) as file:

        def append(text: str) -> None:
            rest = text.encode("utf-8", "backslashreplace")
            with whole_or_undone(partial):
                while rest:
                    rest = rest[file.write(rest) :]

        yield append
