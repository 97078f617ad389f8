"""Score a model's detections on a test split with frcnn and with pycocotools, and print both.

python benchmarks/check_with_pycocotools.py DATA MODEL
"""

import argparse
import contextlib
import sys

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import frcnn
from frcnn.structures.calibration import SCORING_THRESHOLD


def entry(image, label, box, **fields):
    x1, y1, x2, y2 = box.tolist()
    return {"image_id": image, "category_id": int(label), "bbox": [x1, y1, x2 - x1, y2 - y1], **fields}


def official_scores(test, detector):
    objects, detections = [], []
    for image, sample in enumerate(sorted(test.samples, key=lambda sample: sample.id)):
        for record in sample.objects:
            fields = {"id": len(objects) + 1, "area": float(record["area"]), "iscrowd": int(record["crowd"])}
            objects.append(entry(image, record["label"], record["box"], **fields))
        found = detector.detect(sample.path, SCORING_THRESHOLD)
        for name, box, score in zip(found.names, found.boxes, found.scores.tolist(), strict=True):
            detections.append(entry(image, test.classes.index(name), box, score=score))
    truth = COCO()
    truth.dataset = {
        "images": [{"id": image} for image in range(len(test))],
        "categories": [{"id": label} for label in range(len(test.classes))],
        "annotations": objects,
    }
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(detections), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a dataset with a test split and no objects marked difficult")
    parser.add_argument("model")
    options = parser.parse_args()
    test, detector = frcnn.read_dataset(options.data).split("test"), frcnn.load(options.model)
    with contextlib.redirect_stdout(sys.stderr):
        official = official_scores(test, detector)
    print(f"{'':6} {'frcnn':>15} {'pycocotools':>15}")
    for (name, ours), theirs in zip(frcnn.evaluate(test, detector).summary.items(), official, strict=True):
        print(f"{name:6} {ours:15.12f} {theirs:15.12f}")


if __name__ == "__main__":
    main()
