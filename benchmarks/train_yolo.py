"""Fine-tune an Ultralytics model for some minutes, and print its detections as `frcnn detect --json` does.

python benchmarks/train_yolo.py WEIGHTS DATA_YAML PHOTOS --minutes 10 --out RUN

Ultralytics and its weights are under the AGPL and are no part of frcnn; get them yourself for this benchmark.
"""

import argparse
import contextlib
import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
from pycocotools import mask as coco

os.environ["YOLO_OFFLINE"] = "true"


def trained(options, threads):
    from ultralytics import YOLO

    # Only the weights of boxes may be at hand, and another design then takes over the layers that fit.
    model = YOLO(options.design).load(options.weights) if options.design else YOLO(options.weights)

    class Unvalidated(model.task_map[model.task]["trainer"]):
        """All the time goes to training, and the last weights are kept."""

        def validate(self):
            return {}, 0.0

        def final_eval(self):
            pass

    # Ultralytics would leave one core idle.
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(threads))
    model.train(
        trainer=Unvalidated,
        data=options.data,
        time=options.minutes / 60,
        # The time decides the epochs. With its default of 100, Ultralytics would expect so many steps that it
        # took an optimiser that works in bfloat16, which makes a step five times as slow on many CPUs.
        epochs=10,
        imgsz=options.size,
        batch=8,
        nbs=8,
        warmup_epochs=0.5,
        close_mosaic=1,
        cache="ram",
        val=False,
        plots=False,
        seed=options.seed,
        project=options.out.resolve().parent,
        name=options.out.name,
        exist_ok=True,
    )
    return YOLO(options.out / "weights" / "last.pt")


def masks_of(found):
    masks = [] if found.masks is None else found.masks.data.numpy()
    encoded = (coco.encode(np.asfortranarray(mask, np.uint8)) for mask in masks)
    return [rle | {"counts": rle["counts"].decode()} for rle in encoded]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("weights")
    parser.add_argument("data")
    parser.add_argument("photos")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--design", help="such as yolov8n-obb.yaml or yolov8n-pose.yaml")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, required=True)
    options, threads, results = parser.parse_args(), torch.get_num_threads(), sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        model = trained(options, threads)
        for found in model.predict(options.photos, conf=0.001, retina_masks=True, stream=True, verbose=False):
            boxes = found.boxes if found.obb is None else found.obb
            rows = torch.column_stack([boxes.xyxy, boxes.conf, boxes.cls]).tolist()
            detections = [
                {"class": found.names[int(row[5])], "score": row[4], "box": row[:4]} for row in rows
            ]
            for detection, mask in zip(detections, masks_of(found), strict=False):
                detection["mask"] = mask
            for detection, corners in zip(detections, found.obb.xyxyxyxy if found.obb else (), strict=False):
                detection["corners"] = corners.tolist()
            for detection, points in zip(
                detections, found.keypoints.data if found.keypoints else (), strict=False
            ):
                detection["keypoints"] = [[*point, 1][:3] for point in points.tolist()]
            height, width = found.orig_shape
            record = {"image": found.path, "width": width, "height": height, "detections": detections}
            print(json.dumps(record), file=results)


if __name__ == "__main__":
    main()
