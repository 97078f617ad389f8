"""The HTML with which results show themselves in a notebook, whose own style sheet formats it."""

from collections.abc import Iterable, Sequence
from html import escape

import numpy as np

from frcnn.data.dataset import Dataset, LabelledImage
from frcnn.data.detections import CORNERS, Detections, photo_of
from frcnn.data.images import read_image
from frcnn.evaluation.scores import Scores, as_cells
from frcnn.report.drawing import draw
from frcnn.report.saving import base64_jpeg
from frcnn.structures.boxes import Ints, Size
from frcnn.utils.errors import ImageError

_MAX_BOX_ROWS = 20
_MAX_CLASS_ROWS = 100
_PICTURE = Size(800, 640)
_THUMBNAIL = Size(400, 260)
_THUMBNAILS = 6


def attach_displays() -> None:
    """Give the results the method that notebooks look for. Their own layers lie beneath drawing."""
    displays = {Detections: _detections_html, Dataset: _dataset_html, Scores: _scores_html}
    for kind, html in displays.items():
        kind._repr_html_ = html  # type: ignore[attr-defined]


def _detections_html(found: Detections) -> str:
    columns: dict[str, Sequence[object]] = {"": range(len(found)), "class": found.names}
    if not isinstance(found, LabelledImage):
        columns["score"] = [f"{score:.2f}" for score in found.scores]
    columns |= {name: [f"{x:.0f}" for x in found.boxes[:, axis]] for axis, name in enumerate(CORNERS)}
    if found.ids is not None:
        columns["id"] = ["" if track is None else track for track in found.ids]
    rows = list(zip(*columns.values(), strict=True))
    return _heading(found) + _picture(found, _PICTURE) + _table(list(columns), rows, _MAX_BOX_ROWS)


def _dataset_html(dataset: Dataset) -> str:
    """Some images from all along the dataset, and how many objects of each class each split has."""
    shown = np.linspace(0, len(dataset) - 1, min(len(dataset), _THUMBNAILS)).round().astype(int)
    pictures = "".join(_picture(image, _THUMBNAIL) for image in dataset[shown])
    parts = [(name, dataset.split(name)) for name in dataset.splits] + [("all", dataset)]
    counts = np.stack([_objects_by_class(part) for _, part in parts], axis=1).tolist()  # [classes, parts]
    rows = [["(images)", *(len(part) for _, part in parts)]]
    rows += [[name, *row] for name, row in zip(dataset.classes, counts, strict=True)]
    return _heading(dataset) + pictures + _table(["", *(name for name, _ in parts)], rows, _MAX_CLASS_ROWS)


def _objects_by_class(dataset: Dataset) -> Ints:
    return np.bincount(dataset.ordinary_objects()["label"], minlength=len(dataset.classes))


def _scores_html(scores: Scores) -> str:
    objects = scores.objects
    rows = [["(all)", sum(objects.values()), *as_cells(scores.summary.values())]]
    rows += [[name, objects[name], *as_cells(own.values())] for name, own in scores.per_class.items()]
    return _heading(scores) + _table(["class", "objects", *scores.summary], rows, _MAX_CLASS_ROWS)


def _heading(shown: object) -> str:
    return _paragraph(repr(shown).removeprefix("<").removesuffix(">"))


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _table(header: Sequence[str], rows: Sequence[Iterable[object]], max_rows: int) -> str:
    def line(tag: str, cells: Iterable[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    if not rows:
        return ""
    body = "".join(line("td", row) for row in rows[:max_rows])
    rest = f"These are the first {max_rows} of {len(rows):,} rows."
    table = f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"
    return table + (_paragraph(rest) if len(rows) > max_rows else "")


def _picture(found: Detections, bounds: Size) -> str:
    """The photo with its boxes, shrunk to fit within `bounds`, or the reason why it cannot be shown."""
    if (path := photo_of(found)) is None:
        return ""
    try:
        photo = read_image(path)
    except ImageError as error:
        return _paragraph(f"There is no picture, since {error}.")
    photo.thumbnail(bounds)
    picture = draw(photo, found)
    source = base64_jpeg(picture, subsampling=0)
    name = escape(str(path))
    style = "display: inline-block; max-width: 100%; margin: 0 4px 4px 0"
    return f'<img src="data:image/jpeg;base64,{source}" alt="{name}" title="{name}" style="{style}">'
