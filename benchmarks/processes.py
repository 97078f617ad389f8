"""Timing whole Python processes, and generating the COCO files that they read."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

CLASSES = 80
WIDTH, HEIGHT = 640, 480


def measure(*arguments):
    """Run Python, and return its seconds, its peak memory in megabytes and its last line of output."""
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return time.perf_counter() - started, megabytes, output.splitlines()[-1]


def random_boxes(rng, count):
    """x, y, width and height, with sizes spread about as COCO's are."""
    sizes = np.exp(rng.normal(3.9, 1, (count, 1)) + rng.normal(0, 0.35, (count, 2))).clip(2, HEIGHT)
    return np.hstack([rng.random((count, 2)) * ([WIDTH, HEIGHT] - sizes), sizes]).round(2)


def random_labels(rng, count):
    shares = 1 / np.arange(1, CLASSES + 1)
    return 1 + rng.choice(CLASSES, count, p=shares / shares.sum())


def write_truth(path, rng, images, objects, polygon_points=0):
    """Write a COCO file, and return its objects' images, labels and boxes."""
    busyness = rng.exponential(size=images)
    owners = 1 + rng.choice(images, objects, p=busyness / busyness.sum())
    labels, boxes = random_labels(rng, objects), random_boxes(rng, objects)
    polygon = (
        {"segmentation": [rng.uniform(0, HEIGHT, 2 * polygon_points).round(2).tolist()]}
        if polygon_points
        else {}
    )
    content = {
        "info": {},
        "images": [
            {"id": number, "file_name": f"{number:012}.jpg", "width": WIDTH, "height": HEIGHT}
            for number in range(1, images + 1)
        ],
        "annotations": [
            {"id": number, "image_id": image, "category_id": label, "bbox": box, **polygon}
            | {"area": round(0.6 * box[2] * box[3], 2), "iscrowd": int(number % 100 == 0)}
            for number, (image, label, box) in enumerate(
                zip(owners.tolist(), labels.tolist(), boxes.tolist(), strict=True), 1
            )
        ],
        "categories": [{"id": number, "name": f"class {number}"} for number in range(1, CLASSES + 1)],
    }
    path.write_text(json.dumps(content))
    return owners, labels, boxes


def in_own_process(job, *arguments):
    """A child inherits its parent's peak memory, so the parent must stay small."""
    with ProcessPoolExecutor(1) as pool:
        pool.submit(job, *arguments).result()
