"""Painted rectangles whose labels have one fault of each kind, and a detector that is never wrong."""

import json

import numpy as np
from PIL import Image
from scipy.ndimage import find_objects

from frcnn.config.spec import InputSpec
from frcnn.inference.backend import Backend
from frcnn.inference.detector import Detector
from frcnn.structures.instances import Instances
from frcnn.structures.provenance import Provenance

CLASSES = ("cat", "=1+1", "</script><b>犬")
CAT, FORMULA, MARKUP = CLASSES
PAINTED = [(CAT, 5, 5, 25, 35), (FORMULA, 40, 10, 70, 30), (MARKUP, 20, 50, 50, 75)]
"""What every image shows."""
FAULTY = {
    "train/missing": PAINTED[1:],
    "train/renamed": [PAINTED[0], (MARKUP, 40, 10, 70, 30), PAINTED[2]],
    "val/shifted": [*PAINTED[:2], (MARKUP, 31, 50, 61, 75)],
    "val/added": [*PAINTED, (FORMULA, 75, 50, 95, 70)],
    "test/twice": [*PAINTED, PAINTED[0]],
}
SOUND = {f"{split}/{number:04}": PAINTED for split in ("train", "val") for number in range(6)}
_SHADE = 60


def write_painted(root, labels=FAULTY | SOUND):
    pixels = np.zeros((80, 100, 3), np.uint8)
    for name, x1, y1, x2, y2 in PAINTED:
        pixels[y1:y2, x1:x2] = _SHADE * (1 + CLASSES.index(name))
    for split in {name.partition("/")[0] for name in labels}:
        (root / split).mkdir(parents=True)
        images = {name.partition("/")[2]: rows for name, rows in labels.items() if name.startswith(split)}
        for stem in images:
            Image.fromarray(pixels).save(root / split / f"{stem}.png")
        content = {
            "images": [{"id": stem, "file_name": f"{stem}.png"} for stem in images],
            "categories": [{"id": label, "name": name} for label, name in enumerate(CLASSES)],
            "annotations": [
                {"image_id": stem, "category_id": CLASSES.index(name), "bbox": [x1, y1, x2 - x1, y2 - y1]}
                for stem, rows in images.items()
                for name, x1, y1, x2, y2 in rows
            ],
        }
        (root / split / "labels.json").write_text(json.dumps(content))
    return root


class _ShadeReader(Backend):
    input, batch_size = InputSpec(100, size_divisor=1), 1
    threshold = 0.5

    def __init__(self, classes, provenance):
        self.classes, self.provenance, self.best_thresholds = classes, provenance, {}

    def detect(self, pixels, selection, proposals):
        slices = find_objects(pixels[0, :, :, 0] // _SHADE)
        boxes = np.array([[x.start, y.start, x.stop, y.stop] for y, x in slices], np.float32)
        found = Instances(boxes, np.full(len(boxes), 0.9, np.float32), np.arange(len(boxes)))
        return [found[found.scores >= selection.thresholds(len(self.classes))]]


def perfect_detector(classes=CLASSES, provenance=None):
    return Detector(_ShadeReader(classes, provenance or Provenance()))


def labels_of(dataset):
    """Each image's labels, in an order that does not depend on the file's."""
    return [
        sorted(
            (dataset.classes[label], *box) for box, label in zip(boxes.round(3).tolist(), labels, strict=True)
        )
        for boxes, labels in ((s.objects["box"], s.objects["label"]) for s in dataset.samples)
    ]
