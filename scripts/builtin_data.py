"""Gather the photos that `builtin` learns from, and those that it is scored on, as YOLO datasets.

python scripts/builtin_data.py OUT --photos COCO_VAL --squeezed COCO_256 --rows COCO_ROWS --voc VOC2007

`docs/model-card.md` says where the four folders come from. This writes `OUT/coco`, `OUT/voc` and
`OUT/scoring`.
"""

import argparse
import random
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import yaml
from PIL import Image
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

import frcnn
from frcnn.data.class_names import matching_labels

SMALL_SIDE = 350  # the backbone takes 0.4 of the time that it does at 504
VALIDATION_PHOTOS = 200
SQUEEZED_PHOTOS = 4000  # those with the most classes
VOC_WITHOUT_MASKS = 800
COCO_CLASSES = [
    name for name in FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:] if name != "N/A"
]


def write(folder: Path, split: str, photo: Path, rows: np.ndarray, shape: Sequence[int] = ()) -> None:
    """A photo and its YOLO rows. Given its true shape, it is saved in those proportions, and small."""
    for part in ("images", "labels"):
        (folder / part / split).mkdir(parents=True, exist_ok=True)
    copy = folder / "images" / split / photo.name
    if shape:
        width, height = (round(SMALL_SIDE * side / max(shape)) for side in shape)
        Image.open(photo).convert("RGB").resize((width, height)).save(copy, quality=95)
    else:
        shutil.copyfile(photo, copy)
    np.savetxt(folder / "labels" / split / f"{photo.stem}.txt", rows, "%d %.6f %.6f %.6f %.6f")


def describe(folder: Path, classes: Sequence[str]) -> None:
    splits = {path.name: f"images/{path.name}" for path in (folder / "images").iterdir()}
    (folder / "data.yaml").write_text(yaml.safe_dump(splits | {"names": list(classes)}))


def true_shape(rows: np.ndarray, shapes: Counter[tuple[int, int]]) -> tuple[int, int]:
    """Which of COCO's shapes a squeezed photo had: its boxes are whole hundredths of a pixel in that one."""
    candidates = np.array([shape for shape, _ in shapes.most_common()])[:, None]
    steps = np.tile(candidates, 2) * [200, 200, 100, 100]  # a centre may lie halfway between two
    fits = np.abs(rows[:, 1:] - (rows[:, 1:] * steps).round() / steps) < 6e-7
    width, height = candidates[fits.sum(axis=(1, 2)).argmax(), 0].tolist()
    return width, height


def write_coco(options: argparse.Namespace, classes: Sequence[str]) -> None:
    labels = matching_labels(COCO_CLASSES, classes)
    row_files = {int(path.stem): path for path in options.rows.rglob("0*.txt")}

    def rows_of(number: int) -> np.ndarray:
        rows = np.loadtxt(row_files[number], ndmin=2) if number in row_files else np.zeros((0, 5))
        rows[:, 0] = [labels[label] for label in rows[:, 0].astype(int)]
        return rows

    photos = {int(path.stem): path for path in sorted(options.photos.rglob("*.jpg"))}
    learned = sorted(number for number in photos if number % 3)
    held_out = set(random.Random(0).sample(learned, VALIDATION_PHOTOS))
    for number, photo in photos.items():
        if number % 3:
            write(options.out / "coco", "val" if number in held_out else "train", photo, rows_of(number))
        else:
            write(options.out / "scoring", "test", photo, rows_of(number))

    shapes = Counter(Image.open(photos[number]).size for number in learned)
    squeezed = {}
    for photo in sorted(options.squeezed.rglob("*.jpg")):
        number = int(photo.stem.rpartition("_")[2])
        if number in row_files and row_files[number].parent.name == "train2017":
            squeezed[photo] = rows_of(number)
    richest_first = sorted(squeezed, key=lambda photo: -len(set(squeezed[photo][:, 0])))
    for photo in richest_first[:SQUEEZED_PHOTOS]:
        write(options.out / "coco", "train", photo, squeezed[photo], true_shape(squeezed[photo], shapes))
    describe(options.out / "coco", classes)
    describe(options.out / "scoring", classes)


def write_voc(options: argparse.Namespace, voc: frcnn.Dataset) -> None:
    """Enough of VOC that the model does not forget it. The photos with masks keep their size."""
    outlined = {path.stem for path in (options.voc / "SegmentationObject").iterdir()}
    samples = voc.split("trainval").samples
    others = [sample for sample in samples if sample.path.stem not in outlined]
    small = random.Random(0).sample(others, VOC_WITHOUT_MASKS)
    for sample in [sample for sample in samples if sample.path.stem in outlined] + small:
        corners = sample.objects["box"].reshape(-1, 2, 2) / sample.size
        rows = np.column_stack([sample.objects["label"], corners.mean(axis=1), corners[:, 1] - corners[:, 0]])
        shape = () if sample.path.stem in outlined else sample.size
        write(options.out / "voc", "train", sample.path, rows, shape)
    describe(options.out / "voc", voc.classes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--photos", type=Path, required=True, help="photos of COCO's val2017")
    parser.add_argument("--squeezed", type=Path, required=True, help="COCO's photos at 256 by 256")
    parser.add_argument("--rows", type=Path, required=True, help="YOLO's rows, in train2017 and val2017")
    parser.add_argument("--voc", type=Path, required=True)
    options = parser.parse_args()

    voc = frcnn.read_dataset(options.voc)
    shared = matching_labels(COCO_CLASSES, voc.classes)
    others = [name for label, name in enumerate(COCO_CLASSES) if label not in shared]
    write_coco(options, [*voc.classes, *others])
    write_voc(options, voc)


if __name__ == "__main__":
    main()
