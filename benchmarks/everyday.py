"""Score the built-in models and YOLOv8n on COCO's photos with pycocotools, over all classes and over VOC's.

python benchmarks/everyday.py SCORING --yolo WEIGHTS [--model builtin@224]...

`scripts/builtin_data.py` writes SCORING. Ultralytics and its weights are under the AGPL; get them yourself.
"""

import argparse
import contextlib
import os
import statistics
import sys
import time

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import frcnn
from frcnn.data.class_names import matching_labels

os.environ["YOLO_OFFLINE"] = "true"

THRESHOLD = 0.001
TIMED_THRESHOLD = 0.25
TIMED_PHOTOS = 40
VOC_CLASSES = 20


def of_frcnn(name):
    model, _, size = name.partition("@")
    detector = frcnn.load(model, size=int(size) if size else None)

    def detect(photo, threshold):
        found = detector.detect(photo, threshold, max_detections=300)
        return found.boxes, found.scores, found.labels

    return detector.classes, detect


def of_yolo(weights, size):
    from ultralytics import YOLO

    threads = torch.get_num_threads()
    model = YOLO(weights)
    model.predict(np.zeros((32, 32, 3), np.uint8), verbose=False)
    torch.set_num_threads(threads)  # Ultralytics would leave a core idle

    def detect(photo, threshold):
        rows = model.predict(photo, imgsz=size, conf=threshold, verbose=False)[0].boxes.data.numpy()
        return rows[:, :4], rows[:, 4], rows[:, 5].astype(int)

    return list(model.names.values()), detect


def entry(image, label, corners):
    x1, y1, x2, y2 = map(float, corners)
    return {"image_id": image, "category_id": int(label), "bbox": [x1, y1, x2 - x1, y2 - y1]}


def truth_of(dataset):
    truth = COCO()
    objects = [
        entry(image, label, box)
        for image, labelled in enumerate(dataset)
        for label, box in zip(labelled.labels, labelled.boxes, strict=True)
    ]
    truth.dataset = {
        "images": [{"id": image} for image in range(len(dataset))],
        "categories": [{"id": label} for label in range(len(dataset.classes))],
        "annotations": [
            one | {"id": number, "area": one["bbox"][2] * one["bbox"][3], "iscrowd": 0}
            for number, one in enumerate(objects, 1)
        ],
    }
    truth.createIndex()
    return truth


def trial(dataset, truth, classes, detect):
    """Each class's AP, which is NaN if it has no objects, and the median seconds for a photo."""
    labels = matching_labels(classes, dataset.classes)
    results = []
    seconds = []
    for sample in dataset.samples[:TIMED_PHOTOS]:
        started = time.perf_counter()
        detect(sample.path, TIMED_THRESHOLD)
        seconds.append(time.perf_counter() - started)
    for image, sample in enumerate(dataset.samples):
        for box, score, label in zip(*detect(sample.path, THRESHOLD), strict=True):
            results.append(entry(image, labels[label], box) | {"score": float(score)})
    scorer = COCOeval(truth, truth.loadRes(results), "bbox")
    scorer.params.areaRng, scorer.params.areaRngLbl = scorer.params.areaRng[:1], ["all"]
    scorer.evaluate()
    scorer.accumulate()
    by_class = scorer.eval["precision"][..., 0, -1].mean(axis=(0, 1))
    return np.where(by_class < 0, np.nan, by_class), statistics.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--yolo", help="the peer's weights")
    parser.add_argument("--model", action="append", help="MODEL or MODEL@SIZE; by default, builtin")
    options = parser.parse_args()
    dataset = frcnn.read_dataset(options.data)
    with contextlib.redirect_stdout(sys.stderr):
        truth = truth_of(dataset)
        detectors = {name: of_frcnn(name) for name in options.model or ["builtin"]}
        detectors |= {f"YOLOv8n@{size}": of_yolo(options.yolo, size) for size in (640, 320) if options.yolo}
        results = {name: trial(dataset, truth, *detector) for name, detector in detectors.items()}
    print(f"| Model | AP | AP over VOC's classes | Time |\n{'| --- ' * 4}|")
    for name, (ap, seconds) in results.items():
        means = f"{np.nanmean(ap):.3f} | {np.nanmean(ap[:VOC_CLASSES]):.3f}"
        print(f"| {name} | {means} | {1000 * seconds:.0f} ms |")
    for name, (ap, _) in results.items():
        print(f"\n{name}:", ", ".join(map("{} {:.2f}".format, dataset.classes, ap)))


if __name__ == "__main__":
    main()
