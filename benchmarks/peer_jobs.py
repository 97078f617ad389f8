"""The other side of each row of `everything.py`. Each job is a function, and also a whole process:

python benchmarks/peer_jobs.py JOB ARGUMENT...
"""

import contextlib
import functools
import io
import json
import os
import sys
from pathlib import Path

os.environ["YOLO_OFFLINE"] = "true"
TILE = 640


@functools.cache
def _yolo(weights, size):
    import numpy as np
    import torch
    from ultralytics import YOLO

    model = YOLO(weights)
    model.predict(np.zeros((32, 32, 3), np.uint8), imgsz=size, verbose=False)
    torch.set_num_threads(len(os.sched_getaffinity(0)))  # Ultralytics would leave a core idle
    return model


def yolo(weights, size, source, method="predict"):
    run = getattr(_yolo(str(weights), int(size)), method)
    for _ in run(source, imgsz=int(size), stream=True, verbose=False):
        pass


def yolo_on_tiles(weights, size, folder):
    """On the tiles that frcnn takes, which overlap by half, and without merging their boxes."""
    from PIL import Image

    for path in Path(folder).iterdir():
        image = Image.open(path)
        for top in range(0, image.height - TILE // 2, TILE // 2):
            for left in range(0, image.width - TILE // 2, TILE // 2):
                yolo(weights, size, image.crop((left, top, left + TILE, top + TILE)))


def yolo_export(weights, size):
    from ultralytics import YOLO

    with contextlib.redirect_stdout(io.StringIO()):
        return YOLO(weights).export(format="onnx", imgsz=int(size), simplify=False, dynamic=True)


@functools.cache
def _owl():
    from transformers import OwlViTForObjectDetection, OwlViTProcessor

    name = "google/owlvit-base-patch32"
    model = OwlViTForObjectDetection.from_pretrained(name, use_kernels=False, local_files_only=True)
    return OwlViTProcessor.from_pretrained(name, local_files_only=True), model


def owl(words, folder):
    import torch
    from PIL import Image

    processor, model = _owl()
    for path in Path(folder).iterdir():
        with torch.inference_mode():
            outputs = model(
                **processor(images=Image.open(path), text=[words.split(",")], return_tensors="pt")
            )
        processor.post_process_grounded_object_detection(outputs)


def hotcoco(truth, detections, iou_type):
    from hotcoco import COCO, COCOeval

    truth = COCO(str(truth))
    evaluation = COCOeval(truth, truth.loadRes(str(detections)), iou_type)
    evaluation.evaluate()
    evaluation.accumulate()


def decode(folder):
    """What checking a dataset cannot avoid: reading its labels, and decoding each photo."""
    from PIL import Image

    json.loads(Path(folder, "labels.json").read_text())
    for path in Path(folder).glob("*.jpg"):
        Image.open(path).load()


def convert(folder, out):
    """Ultralytics' own conversion from COCO to YOLO. It leaves the photos behind, so they are copied too."""
    import shutil

    from ultralytics.data.converter import convert_coco

    convert_coco(str(folder), str(out), cls91to80=False)
    for path in Path(folder).glob("*.jpg"):
        shutil.copy(path, Path(out, "images"))


def report(folder, detections):
    """What a report cannot avoid: the scores, and one plot of them."""
    from matplotlib.figure import Figure

    hotcoco(Path(folder, "labels.json"), detections, "bbox")
    figure = Figure()
    figure.subplots().plot([0, 1])
    figure.savefig(io.BytesIO(), format="svg")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
