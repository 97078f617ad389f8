"""The page on which a person accepts or rejects each mend. It needs no other file, and no server."""

import hashlib
import shlex
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from PIL import Image

from frcnn.data.dataset import Dataset, Sample
from frcnn.data.images import read_image
from frcnn.data.writers import WRITERS
from frcnn.labelling.suspects import Kind, Suspect, image_name
from frcnn.labelling.table import HEADER, as_cells, row_parts, undecided_row
from frcnn.report.saving import base64_jpeg
from frcnn.structures.boxes import Floats, intersection, iou, sides
from frcnn.training.budget import Budget
from frcnn.utils.console import log, recorded_warnings, track
from frcnn.utils.errors import ImageError
from frcnn.utils.files import relative_path, write_text
from frcnn.utils.iteration import grouped
from frcnn.utils.outputs import SIGNATURE

MAX_CARDS = 5000  # which make a file of about 50 MB
_MIN_CARDS = 200  # however short the time
_SIDE = 256
_CONTEXT = 2.0
_MIN_WINDOW = 64
_MAX_NEIGHBOURS = 30


def write_page(
    path: Path,
    suspects: Sequence[Suspect],
    dataset: Dataset,
    method: str,
    warnings: list[str],
    budget: Budget,
) -> None:
    """`method` says where the detections came from. No further image is opened once the budget is spent."""
    with recorded_warnings(warnings):
        cards = _cards(suspects[:MAX_CARDS], dataset, path.parent, budget)
        if len(cards) < len(suspects):
            log.warning(
                "the page had %s for the likeliest %d of the %d suspects; suspects.csv lists them all",
                "room" if len(cards) == MAX_CARDS else "time",
                len(cards),
                len(suspects),
            )
    rows = "\n".join(str(card["row"]) for card in cards)
    data = shlex.join(str(named) for named in dataset.named or [dataset.path])
    loader = ChoiceLoader([PackageLoader("frcnn.labelling"), PackageLoader("frcnn.report")])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    page = environment.get_template("review.html").render(
        signature=SIGNATURE,
        title=dataset.path.resolve().name,
        method=method,
        warnings=warnings,
        label_warnings=dataset.warnings,
        command=f"frcnn data convert {data} --to {dataset.format if dataset.format in WRITERS else 'coco'}",
        review={
            "id": hashlib.sha256(rows.encode()).hexdigest()[:16],
            "header": HEADER,
            "kinds": list(Kind),
            "classes": [(name, as_cells(name)) for name in dataset.classes],
            "cards": cards,
        },
    )
    write_text(path, page)


def _cards(
    suspects: Sequence[Suspect], dataset: Dataset, folder: Path, budget: Budget
) -> list[dict[str, object]]:
    """Each image is decoded once, and those of the likeliest suspects come first."""
    samples = {sample.path: sample for sample in dataset.samples}
    ranks_by_image = grouped((suspect.image, rank) for rank, suspect in enumerate(suspects))
    cards: dict[int, dict[str, object]] = {}
    for path, ranks in track(ranks_by_image.items(), "Cropping"):
        if ranks[0] >= _MIN_CARDS and budget.is_spent:
            return [cards[rank] for rank in range(ranks[0])]
        try:
            image = read_image(path)
        except ImageError as error:
            log.warning("%s; its suspects have no picture", error)
            image = None
        link = quote(relative_path(path.resolve(), folder.resolve()).as_posix(), errors="surrogateescape")
        for rank in ranks:
            cards[rank] = _card(suspects[rank], samples[path], dataset, image) | {"link": link}
    return [cards[rank] for rank in range(len(suspects))]


def _card(suspect: Suspect, sample: Sample, dataset: Dataset, image: Image.Image | None) -> dict[str, object]:
    assert sample.size is not None
    boxes = sample.objects["box"]
    is_alike = sample.objects["label"] == dataset.label_of.get(suspect.name)
    itself = np.flatnonzero(is_alike & (boxes == suspect.box).all(axis=1))[-1:]
    overlaps = iou(boxes, np.array([suspect.box]))[:, 0] * is_alike
    overlaps[itself] = 0
    twin = np.argsort(-overlaps)[: int(suspect.kind is Kind.DUPLICATE and overlaps.any())]
    around = np.array([suspect.box, suspect.new_box or suspect.box, *boxes[twin]])
    window = _window(around, np.array(sample.size))
    shown = intersection(boxes, window)
    shown[[*itself, *twin]] = 0
    neighbours = np.argsort(-shown)[: min(np.count_nonzero(shown), _MAX_NEIGHBOURS)]
    return {
        "row": undecided_row(suspect, dataset),
        "rowParts": row_parts(suspect, dataset),
        "image": image_name(suspect.image, dataset),
        "kind": suspect.kind,
        "score": round(suspect.score, 2),
        "name": suspect.name,
        "newName": suspect.new_name,
        "box": np.round(suspect.box, 1).tolist(),
        "newBox": suspect.new_box and np.round(suspect.new_box, 1).tolist(),
        "twin": boxes[twin[0]].round(1).tolist() if len(twin) else None,
        "neighbours": boxes[neighbours].round(1).tolist(),
        "window": window.tolist(),
        "picture": image and _crop(image, window),
    }


def _window(boxes: Floats, size: Floats) -> Floats:
    """The part of the image to show around some boxes: a square, as far as the image has room for one."""
    low = boxes[:, :2].min(axis=0)
    high = boxes[:, 2:].max(axis=0)
    extent = np.minimum(max(_CONTEXT * (high - low).max(), _MIN_WINDOW), size)
    origin = np.clip((low + high - extent) / 2, 0, size - extent)
    return np.concatenate([origin, origin + extent]).round()


def _crop(image: Image.Image, window: Floats) -> str:
    """As a JPEG in base64. A small window keeps its own pixels, which the browser enlarges."""
    width, height = np.ceil(sides(window) * min(_SIDE / sides(window).max(), 1)).astype(int).tolist()
    return base64_jpeg(image.resize((width, height), box=tuple(window.tolist()), reducing_gap=2))
