"""Plot accuracy against time on VOC 2007 test, for the built-in models and for YOLOv8n, as ONNX files.

python benchmarks/tradeoff.py VOC2007 --yolo WEIGHTS --images 400 --out docs/tradeoff.png

Ultralytics and its weights are under the AGPL and are no part of frcnn; get them yourself for this benchmark.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

import frcnn

os.environ["YOLO_OFFLINE"] = "true"

_PEER = "YOLOv8n"
_PEER_SIZES = (320, 640)  # which the ratios refer to
_TIMED_THRESHOLD, _SCORED_THRESHOLD = 0.25, 0.001  # Ultralytics' defaults for detecting and for scoring
_PHOTOS_IN_A_TURN = 20  # a session's threads spin for a while after it, and would slow a shorter turn
_CALIBRATION_PHOTOS = 64


class BuiltIn:
    def __init__(self, name, size, folder, int8, calibration=None):
        path = folder / f"{name}-{size}-{'int8' if int8 else 'float32'}.onnx"
        frcnn.export_model(name, path, size=size, int8=int8, data=calibration)
        self.detect = frcnn.load(path, device="cpu").detect

    def rows(self, photo):
        return [(found.name, found.score, found.box) for found in self.detect(photo, _SCORED_THRESHOLD)]


class Yolo:
    def __init__(self, weights, size, folder):
        from ultralytics import YOLO

        copy = shutil.copy(weights, folder / f"yolo-{size}.pt")  # it exports beside the weights
        exported = YOLO(copy).export(format="onnx", imgsz=size, simplify=False)
        self._model, self._size = YOLO(exported, task="detect"), size

    def detect(self, photo, threshold):
        return self._model.predict(photo, imgsz=self._size, conf=threshold, verbose=False)[0]

    def rows(self, photo):
        found = self.detect(photo, _SCORED_THRESHOLD)
        return [(found.names[int(row[5])], row[4], row[:4]) for row in found.boxes.data.tolist()]


def milliseconds(detectors, photos):
    """Each one's median time from a file to its boxes. They take turns, so a busy moment costs all alike."""
    seconds = {key: [] for key in detectors}
    for start in range(0, len(photos), _PHOTOS_IN_A_TURN):
        for key, detector in detectors.items():
            for photo in photos[start : start + _PHOTOS_IN_A_TURN]:
                started = time.perf_counter()
                detector.detect(photo, _TIMED_THRESHOLD)
                seconds[key].append(time.perf_counter() - started)
    return {key: 1000 * statistics.median(times) for key, times in seconds.items()}


def scores(detector, dataset, folder):
    """VOC's mAP and COCO's AP."""
    with (path := folder / "detections.jsonl").open("w") as file:
        for sample in dataset.samples:
            found = [
                {"class": name, "score": score, "box": list(box)}
                for name, score, box in detector.rows(sample.path)
            ]
            print(json.dumps({"image": str(sample.path), "detections": found}), file=file)
    voc, coco = (frcnn.evaluate(dataset, path, protocol=name).summary for name in ("voc2007", "coco"))
    return 100 * voc["mAP"], coco["AP"]


def plot(results, images, path):
    figure = Figure(figsize=(9.6, 4), layout="constrained")
    for column, (axes, label) in enumerate(zip(figure.subplots(1, 2), ("mAP", "COCO's AP"), strict=True), 1):
        for model in dict.fromkeys(model for model, _ in results):
            points = {size: (row[0], row[column]) for (name, size), row in results.items() if name == model}
            (line,) = axes.plot(*zip(*points.values(), strict=True), marker="o", label=model)
            for size, point in points.items():
                offset = (-8, 6) if model == "builtin-fast" else (5, -11)  # apart from the peer's labels
                axes.annotate(
                    size, point, offset, textcoords="offset points", fontsize=8, color=line.get_color()
                )
        axes.set(xscale="log", xlabel="milliseconds a photo", ylabel=f"{label} on {images} test photos")
        axes.set_xticks([10, 20, 50, 100])
        axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        axes.margins(0.1)
        axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--yolo", required=True, help="the peer's weights")
    parser.add_argument("--images", type=int, default=400, help="how many of the first test photos to score")
    parser.add_argument("--timed", type=int, default=200, help="how many of those to time")
    parser.add_argument("--sizes", type=int, nargs="*", default=[224, 266, 336, 504])
    parser.add_argument("--fast-sizes", type=int, nargs="*", default=[352])
    parser.add_argument("--out", default="tradeoff.png")
    options = parser.parse_args()
    voc = frcnn.read_dataset(options.data)
    test, calibration = voc.split("test")[: options.images], voc.split("train")[:_CALIBRATION_PHOTOS]
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        folder = Path(scratch)
        detectors = {(_PEER, size): Yolo(options.yolo, size, folder) for size in _PEER_SIZES}
        for size in options.fast_sizes:
            detectors["builtin-fast", size] = BuiltIn("builtin-fast", size, folder, int8=False)
            detectors["builtin-fast, int8", size] = BuiltIn("builtin-fast", size, folder, True, calibration)
        for size in options.sizes:
            detectors["builtin, int8", size] = BuiltIn("builtin", size, folder, int8=True)
        times = milliseconds(detectors, [sample.path for sample in test.samples[: options.timed]])
        results = {key: (times[key], *scores(detector, test, folder)) for key, detector in detectors.items()}
    ratio_titles = " | ".join(f"Ratio to {_PEER} at {size}" for size in _PEER_SIZES)
    print(f"| Model | Size | Time | {ratio_titles} | mAP | AP |\n{'| --- ' * 7}|")
    for (model, size), (taken, mean_ap, coco_ap) in results.items():
        ratios = " | ".join(f"{taken / times[_PEER, size]:.2f}" for size in _PEER_SIZES)
        print(f"| {model} | {size} | {taken:.0f} ms | {ratios} | {mean_ap:.1f} | {coco_ap:.3f} |")
    plot(results, len(test), options.out)


if __name__ == "__main__":
    main()
