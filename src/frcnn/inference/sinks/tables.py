"""The tables of `frcnn detect`, written a frame at a time: `--format csv`, `--format mot` and `--events`."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from frcnn.data.detections import COLUMNS, Detections, blank_record
from frcnn.data.tables import guarded
from frcnn.data.writers.common import DIGITS, SCORE_DIGITS
from frcnn.inference.pipeline import FrameResult, Sink, SourceResults
from frcnn.inference.sources import output_stems
from frcnn.utils.errors import SettingError
from frcnn.utils.outputs import is_ours
from frcnn.video.partial_files import guard_with_partials, partial_file, whole_or_undone
from frcnn.video.streams import Source, is_live
from frcnn.video.tracking.events import Event, EventLog

_Row = Sequence[str | float | None]
_MOT_DIGITS = 2
_COLUMN_DIGITS = {"score": SCORE_DIGITS, "time": 6}
_EVENTS_HEADER = "frame,time,id,class,place,event\n"
_MOT_ROW = re.compile(rb"\d+,\d+(,-?\d+\.\d\d?){4},[01]\.\d+,-1,-1,-1\n")
_MAX_ROW_BYTES = 200
_FILE_SUFFIXES = (".csv", ".txt", ".json", ".jsonl", ".xlsx", ".tsv", ".jpg", ".png", ".tif")


def csv_of_photos(photos: Sequence[Detections]) -> str:
    return _csv_header(photos[0] if photos else None) + _as_text(
        row for found in photos for row in _csv_rows(found)
    )


def _csv_header(found: Detections | None) -> str:
    return _as_text([COLUMNS if found is None else list(blank_record(found))])


def _csv_rows(found: Detections, frame: int | None = None) -> Iterator[_Row]:
    """A photo or a page without objects has a row too. A video's frames are numbered, and so need none."""
    records = found.to_records() or ([blank_record(found)] if found.time is None else [])
    for record in records:
        yield [
            round(value, _COLUMN_DIGITS.get(name, DIGITS)) if isinstance(value, float) else value
            for name, value in (record | {"frame": frame}).items()
        ]


def _as_text(rows: Iterable[_Row]) -> str:
    text = io.StringIO()
    safe_rows = ([guarded(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(safe_rows)
    return text.getvalue()


def _mot_rows(result: FrameResult) -> Iterator[_Row]:
    """MOTChallenge counts frames and pixels from 1."""
    assert result.number is not None
    for one in result.found:
        if one.id is not None:
            x1, y1, x2, y2 = one.box
            box = (round(number, _MOT_DIGITS) for number in (x1 + 1, y1 + 1, x2 - x1, y2 - y1))
            yield result.number + 1, one.id, *box, round(one.score, SCORE_DIGITS), -1, -1, -1


@dataclass(frozen=True)
class TableFormat:
    suffix: str
    header: Callable[[Detections], str]
    rows: Callable[[FrameResult], Iterable[_Row]]
    shared_stem: str | None = None
    """The name of the one file for all sources. Without it each has a file of its own."""


TABLE_FORMATS = {
    "csv": TableFormat(
        ".csv",
        _csv_header,
        lambda result: _csv_rows(result.found, result.number),
        "detections",
    ),
    "mot": TableFormat(".txt", lambda _: "", _mot_rows),
}


class Tables(Sink):
    """Without `out`, the rows go to standard output."""

    def __init__(
        self, table_format: TableFormat, out: Path | None, sources: Sequence[Source], inputs: Iterable[Path]
    ) -> None:
        self._format = table_format
        self.paths = self._places(out, sources)
        guard_with_partials({path for path in self.paths.values() if path}, inputs, _is_our_table)
        self._file = ExitStack()
        self._open_path: Path | None = None
        self._append: Callable[[str], None] | None = None

    def during_run(self) -> ExitStack:
        return self._file

    def write(self, result: FrameResult) -> None:
        path = self.paths[result.source]
        if self._append is None or path != self._open_path:
            self._file.close()
            self._append = self._file.enter_context(_opened(path, is_live(result.source)))
            self._open_path = path
            self._append(self._format.header(result.found))
        self._append(_as_text(self._format.rows(result)))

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


class Events(Sink):
    """A row for each crossing of a line, and for each entry to and exit from a zone."""

    def __init__(
        self, path: Path, sources: Sequence[Source], inputs: Iterable[Path], other_outputs: Iterable[Path]
    ) -> None:
        if len(sources) > 1:
            raise SettingError(
                f"--events is for one video or folder of frames, not {len(sources)}; run a command for each"
            )
        if any(path.resolve() == other.resolve() for other in other_outputs):
            raise SettingError(f"--events and another output would both be written to {path}")
        guard_with_partials([path], inputs)
        self._path = path

    @contextmanager
    def during_source(self, opened: SourceResults) -> Iterator[None]:
        self._log = EventLog()
        with _opened(self._path, is_live(opened.source)) as self._append:
            self._append(_EVENTS_HEADER)
            try:
                yield
            finally:
                self._add(self._log.finish())

    def write(self, result: FrameResult) -> None:
        assert result.tracked is not None
        assert result.number is not None
        self._add(self._log.update(result.tracked, result.number))

    def _add(self, events: Iterable[Event]) -> None:
        self._append(_as_text(events))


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
