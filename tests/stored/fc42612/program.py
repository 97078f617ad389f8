"""A user's program, written against commit fc42612. It must give the same results on every later release.

It uses only the public interface. Change it only as the changelog tells users to.
"""

import contextlib
import io
import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import frcnn
from frcnn.cli import main

HERE = Path(__file__).parent
DATA = HERE.parents[2] / "examples/hardware"
PHOTO = DATA / "images/test/test00.jpg"
EXACT = {"device": "cpu", "precision": "float32"}


def command(*arguments):
    """What the command line prints."""
    former, sys.argv = sys.argv, ["frcnn", *map(str, arguments)]
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            main()
    except SystemExit as stop:
        assert not stop.code
    finally:
        sys.argv = former
    return printed.getvalue()


def best(found, count=5):
    return {
        "names": found.names[:count],
        "scores": found.scores[:count].tolist(),
        "boxes": found.boxes[:count].tolist(),
    }


def detections(scratch):
    results, picture = {}, Image.open(PHOTO)
    for name in ("../format-1.safetensors", "../format-2.safetensors", "unshared.safetensors", "model.onnx"):
        detector = frcnn.load(HERE / name, **EXACT)
        results[name] = best(detector.detect(PHOTO, 0.01))
        results[f"{name}, in tiles"] = best(frcnn.load(HERE / name, tile=128, **EXACT).detect(picture, 0.01))
    results["builtin"] = best(
        frcnn.load(size=224, **EXACT).detect(Path(frcnn.__file__).with_name("sample.jpg"), 0.01)
    )
    all_changes = (
        {"head.rpn.post_nms_top_k": 2, "head.nms_iou": 0.9},
        {"head.ablation.use_deltas": False, "head.rpn.pre_nms_top_k": 20},
        {"head.ablation.use_scores": False},
        {"head.proposals.method": "windows"},
        {"head.passes": 1, "head.objectness_weight": 0.9, "head.voting_iou": 0.6},
        {"head.pooler.sampling_ratio": 1, "head.pooler.aligned": False, "head.anchors.offset": 0.2},
        {
            "input": {"long_side": 150, "size_divisor": 10, "pad_size_divisor": 64, "antialias": False},
            "head.rpn.min_size": 20,
        },
    )
    for number, changes in enumerate(all_changes):
        detector = frcnn.load(HERE / "../format-2.safetensors", settings=changes, **EXACT)
        results[f"changes {number}"] = best(detector.detect(np.array(picture), 0.01))
        results[f"changes {number}, proposals"] = best(detector.propose(PHOTO))

    detector = frcnn.load(HERE / "unshared.safetensors", **EXACT)
    found = list(detector.detect_many([PHOTO], 0.05, classes=detector.classes[:2], max_detections=4))
    frcnn.write_detections(found, scratch / "labels", "csv")
    made = frcnn.Detections(found[0].boxes, found[0].scores, found[0].labels, detector.classes, *picture.size)
    results["chosen"] = best(made[made.scores > 0])
    results["drawn"] = list(frcnn.draw(PHOTO, made).size)
    results["written"] = len(frcnn.read_dataset(scratch / "labels"))
    results["line"] = json.loads(
        command(
            "detect", PHOTO, "--model", HERE / "model.onnx", "--json", "--max-detections", 2, "--threshold", 0
        )
    )["detections"]
    return results


def datasets(scratch):
    data = frcnn.read_dataset(DATA)
    frcnn.write_dataset(data.split("test"), scratch / "test.json", "coco")
    detector = frcnn.load(HERE / "unshared.safetensors", **EXACT)
    truth = [{"boxes": [[10, 20, 50, 60]], "labels": ["cat"]}]
    found = [{"boxes": [[12, 20, 50, 58]], "labels": ["cat"], "scores": [0.9]}]
    return {
        "dataset": [len(data), data.format, list(data.classes), list(data.splits), list(data.warnings)],
        "problems": len(frcnn.check_dataset(data)),
        "objects": frcnn.describe_dataset(data).objects,
        "pictures": len(frcnn.draw_dataset(data, scratch / "pictures", count=2)),
        "scores": frcnn.evaluate(data, detector, protocol="voc2007").to_dict(),
        "arrays": dict(frcnn.evaluate_arrays(truth, found).summary),
        "windows": frcnn.evaluate_windows([0.9, 0.2], [0.5, 0.1]).miss_rate_at(0.1),
    }


def presets():
    names = "dinov2-small dinov2-voc resnet18-fpn resnet50-fpn "
    names += "vgg16 zf resnet101 resnet18 vgg16-coco resnet101-coco"
    return {name: json.loads(command("info", "--preset", name, "--json")) for name in names.split()}


def results(scratch):
    return {"detections": detections(scratch), "datasets": datasets(scratch), "presets": presets()}
