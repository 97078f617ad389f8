"""Random truth, and the detections of a detector that makes every kind of error."""

import json
from unittest import mock

import numpy as np

from layouts import write_image

SIDE = 400
few_resamples = mock.patch("frcnn.evaluation.metric_values.RESAMPLES", 5)
"""Resampling takes most of a small report's time."""


def random_truth(rng, classes, images, most=6):
    def image():
        count = rng.integers(most + 1)
        corners, sides = rng.uniform(10, SIDE - 150, (count, 2)), rng.uniform(20, 130, (count, 2))
        return {"boxes": np.hstack([corners, corners + sides]), "labels": rng.integers(classes, size=count)}

    return [image() for _ in range(images)]


def random_detections(rng, truth, classes, jitter=8):
    """Each object gets up to two boxes, of which some are renamed, and each image one on nothing."""

    def image(objects):
        aims = np.repeat(np.arange(len(objects["labels"])), rng.integers(3, size=len(objects["labels"])))
        boxes = objects["boxes"][aims] + jitter * rng.uniform(-1, 1, (len(aims), 4))
        boxes += (rng.random((len(aims), 1)) < 0.15) * 25
        labels = np.where(
            rng.random(len(aims)) < 0.25, rng.integers(classes, size=len(aims)), objects["labels"][aims]
        )
        return {
            "boxes": np.vstack([boxes, rng.uniform(0, SIDE - 70) + np.array([0, 0, 30, 70])]),
            "labels": np.append(labels, rng.integers(classes)),
            "scores": rng.random(len(aims) + 1).astype(np.float32),
        }

    return [image(objects) for objects in truth]


def _entries(images):
    for number, image in enumerate(images):
        for place, (x1, y1, x2, y2) in enumerate(np.asarray(image["boxes"]).tolist()):
            entry = {"image_id": number, "category_id": int(image["labels"][place]) + 1}
            entry["bbox"] = [x1, y1, x2 - x1, y2 - y1]
            yield entry | ({"score": float(image["scores"][place])} if "scores" in image else {})


def write_truth(path, truth, names, files=None, with_images=False):
    """As a COCO file, in which every fourth class has the same superclass."""
    files = files or [f"{number}.jpg" for number in range(len(truth))]
    for name in files if with_images else ():
        write_image(path.parent / name)
    content = {
        "images": [{"id": number, "file_name": name} for number, name in enumerate(files)],
        "categories": [
            {"id": label + 1, "name": name, "supercategory": f"group {label % 4}"}
            for label, name in enumerate(names)
        ],
        "annotations": list(_entries(truth)),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def write_results(path, detections):
    path.write_text(json.dumps(list(_entries(detections))))
    return path
