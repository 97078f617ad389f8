"""Train rotated boxes or keypoints for some minutes, perhaps beside Ultralytics, and print the scores.

python benchmarks/rotated_and_keypoints.py TRAIN TEST --out DIR [--yolo WEIGHTS] [--minutes 10]

TRAIN and TEST are datasets, and a name such as DATA:val picks a split. Both trainers get copies of the same
images, and neither sees TEST. Ultralytics starts from WEIGHTS, which may be those of YOLOv8n for boxes.
"""

import argparse
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import frcnn


def named_dataset(name, split):
    """The dataset, with all its images in one split."""
    path, _, part = name.partition(":")
    dataset = frcnn.read_dataset(path).split(part) if part else frcnn.read_dataset(path)
    return dataset.with_samples(replace(sample, splits=frozenset([split])) for sample in dataset.samples)


def yolo_results(options, design):
    script = [sys.executable, Path(__file__).with_name("train_yolo.py"), options.yolo]
    data = [options.out / "train/data.yaml", options.out / "test/images/test"]
    flags = ["--design", design, "--minutes", options.minutes, "--out", options.out / "yolo"]
    results = options.out / "yolo.jsonl"
    results.write_bytes(subprocess.check_output([str(word) for word in (*script, *data, *flags)]))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--yolo", type=Path)
    options = parser.parse_args()
    for name, split in ((options.train, "train"), (options.test, "test")):
        frcnn.write_dataset(named_dataset(name, split), options.out / split, "yolo")
    test = frcnn.read_dataset(options.out / "test")
    iou_type, design = (
        ("keypoints", "yolov8n-pose.yaml") if test.skeleton else ("rotated", "yolov8n-obb.yaml")
    )

    model = frcnn.train(options.out / "train", options.out / "frcnn", minutes=options.minutes)
    results = {"frcnn": list(model.detect_many([image.path for image in test], 0.001))}
    if options.yolo:
        results[design.removesuffix(".yaml")] = yolo_results(options, design)
    print(f"| Model | Upright AP50 | Upright AP | AP50 of {iou_type} | AP of {iou_type} |")
    print("| --- | --- | --- | --- | --- |")
    for name, found in results.items():
        summaries = [frcnn.evaluate(test, found, iou_type=kind).summary for kind in ("bbox", iou_type)]
        print(f"| {name} | {' | '.join(f'{one[key]:.3f}' for one in summaries for key in ('AP50', 'AP'))} |")


if __name__ == "__main__":
    main()
