"""The formats that a dataset can be written in, one module each."""

from collections.abc import Callable
from dataclasses import dataclass

from frcnn.data.dataset import Dataset, Sample
from frcnn.data.writers import coco, csv, cvat, dota, labelme, labelstudio, voc, yolo
from frcnn.data.writers.common import ImagePaths, split_folder
from frcnn.utils.errors import SettingError


@dataclass(frozen=True)
class Writer:
    name: str
    suffix: str
    files: Callable[[Dataset, ImagePaths], dict[str, str]]
    """The contents of the label files, by name."""
    image_folder: Callable[[Sample], str] = lambda _: "images"
    one_file: bool = False
    loses: tuple[str, ...] = ()
    """What the format cannot hold, by the names that `export` warns of."""
    image_suffixes: tuple[str, ...] = ()
    """The image files that the format's tool opens, if it belongs to one."""
    holds_keypoints: bool = False


_IN_BROWSERS = (".bmp", ".jpeg", ".jpg", ".png", ".webp")
_IN_EDITORS = (*_IN_BROWSERS, ".tif", ".tiff")
_IN_ULTRALYTICS = (*_IN_EDITORS, ".avif", ".heic", ".heif")

WRITERS = {
    writer.name: writer
    for writer in (
        Writer("coco", ".json", coco.files, one_file=True, loses=("missing labels",), holds_keypoints=True),
        Writer(
            "voc",
            ".xml",
            voc.files,
            lambda _: "JPEGImages",
            loses=("outlines", "crowd as difficult", "areas", "quadrilaterals"),
        ),
        Writer(
            "yolo",
            ".txt",
            yolo.files,
            yolo.image_folder,
            loses=(
                "marks",
                "attributes",
                "areas",
                "several splits",
                "scores",
                "bare boxes",
                "few outlines",
                "corners beside polygons",
                "beside keypoints",
            ),
            image_suffixes=_IN_ULTRALYTICS,
            holds_keypoints=True,
        ),
        Writer(
            "dota",
            ".txt",
            dota.files,
            dota.image_folder,
            loses=("outlines", "crowds", "attributes", "areas", "several splits", "scores"),
        ),
        Writer("csv", ".csv", csv.files, one_file=True, loses=("outlines", "areas", "corners")),
        Writer(
            "labelstudio",
            ".json",
            labelstudio.files,
            loses=("areas", "quadrilaterals", "corners beside outlines"),
            image_suffixes=_IN_BROWSERS,
        ),
        Writer(
            "cvat",
            ".xml",
            cvat.files,
            one_file=True,
            loses=("areas", "several splits", "missing labels", "quadrilaterals", "corners beside outlines"),
            image_suffixes=_IN_EDITORS,
        ),
        Writer(
            "labelme",
            ".json",
            labelme.files,
            split_folder,
            loses=("areas", "several splits", "corners beside outlines"),
            image_suffixes=_IN_EDITORS,
        ),
    )
}


def writer_named(name: str) -> Writer:
    if name.lower() not in WRITERS:
        raise SettingError(f"a dataset cannot be written as {name!r}; choose from {', '.join(WRITERS)}")
    return WRITERS[name.lower()]
