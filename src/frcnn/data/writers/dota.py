"""DOTA's folders `images` and `labelTxt`, in a folder for each split."""

from pathlib import PurePosixPath

from frcnn.data.dataset import Dataset, Sample
from frcnn.data.files import as_file_name
from frcnn.data.objects import corners_of, is_ordinary
from frcnn.data.writers.common import ImagePaths, main_split, number_text


def image_folder(sample: Sample) -> str:
    return str(PurePosixPath(as_file_name(main_split(sample)), "images")) if sample.labelled else "unlabelled"


def files(dataset: Dataset, image_paths: ImagePaths) -> dict[str, str]:
    return {
        str(place.parent.with_name("labelTxt") / f"{place.stem}.txt"): _rows(dataset, sample)
        for sample, place in zip(dataset.samples, image_paths, strict=True)
        if sample.labelled
    }


def _rows(dataset: Dataset, sample: Sample) -> str:
    objects = sample.objects
    rows = zip(corners_of(objects).reshape(-1, 8), objects["label"], ~is_ordinary(objects), strict=True)
    return "".join(
        f"{' '.join(map(number_text, corners))} {' '.join(dataset.classes[label].split())} {int(difficult)}\n"
        for corners, label, difficult in rows
    )
