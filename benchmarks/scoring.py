"""Time COCO scoring, from starting Python to the twelve numbers, beside other evaluators.

pip install '.[benchmarks]'
python benchmarks/scoring.py [--scale 10] [--peers hotcoco] [--iou-type segm]
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from processes import HEIGHT, WIDTH, in_own_process, measure, random_boxes, random_labels, write_truth

IMAGES, OBJECTS, DETECTIONS = 5_000, 37_000, 500_000
_ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)
_CIRCLE = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
PEERS = {
    "hotcoco": "from hotcoco import COCO, COCOeval",
    "faster-coco-eval": "from faster_coco_eval import COCO, COCOeval_faster as COCOeval",
    "pycocotools": "from pycocotools.coco import COCO; from pycocotools.cocoeval import COCOeval",
}
PEER_PROGRAM = """
import json, sys
truth = COCO(sys.argv[1])
evaluation = COCOeval(truth, truth.loadRes(sys.argv[2]), sys.argv[3])
evaluation.evaluate(); evaluation.accumulate(); evaluation.summarize()
print(json.dumps([float(value) for value in evaluation.stats[:12]]))
"""


def oval_in(box):
    x, y, width, height = box
    return ((_CIRCLE + 1) / 2 * (width, height) + (x, y)).round(2).ravel().tolist()


def add_masks(truth, entries):
    """Give each object a polygon, and each detection RLE in place of its box."""
    from pycocotools import mask as coco

    content = json.loads(truth.read_text())
    for annotation in content["annotations"]:
        annotation["segmentation"] = [oval_in(annotation["bbox"])]
    truth.write_text(json.dumps(content))
    for entry in entries:
        (rle,) = coco.frPyObjects([oval_in(entry.pop("bbox"))], HEIGHT, WIDTH)
        entry["segmentation"] = rle | {"counts": rle["counts"].decode()}


def write_files(truth, detections, scale, iou_type):
    """Each object is detected four times, more or less loosely. The rest of the detections are clutter."""
    rng = np.random.default_rng(0)
    image_count, object_count, detection_count = (round(scale * n) for n in (IMAGES, OBJECTS, DETECTIONS))
    images, labels, boxes = (
        column.repeat(4, axis=0) for column in write_truth(truth, rng, image_count, object_count)
    )
    looseness, clutter = rng.uniform(0, 0.4, len(boxes)), detection_count - len(boxes)
    boxes = abs(boxes + looseness[:, None] * rng.normal(size=boxes.shape) * np.tile(boxes[:, 2:], 2)).round(2)
    columns = [
        np.concatenate([images, 1 + rng.integers(image_count, size=clutter)]),
        np.concatenate([labels, random_labels(rng, clutter)]),
        np.concatenate([boxes, random_boxes(rng, clutter)]),
        np.concatenate([rng.random(len(boxes)) * (1 - 2 * looseness), rng.beta(1, 8, clutter)]).round(5),
    ]
    order = np.lexsort((-columns[3], columns[0]))
    rows = zip(*(column[order].tolist() for column in columns), strict=True)
    keys = ("image_id", "category_id", "bbox", "score")
    entries = [dict(zip(keys, row, strict=True)) for row in rows]
    if iou_type == "segm":
        add_masks(truth, entries)
    detections.write_text(json.dumps(entries))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=int, default=1, help="a multiple of the size of COCO's val2017")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--iou-type", choices=["bbox", "segm"], default="bbox")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        truth, detections = Path(folder, "truth.json"), Path(folder, "detections.json")
        in_own_process(write_files, truth, detections, options.scale, options.iou_type)
        flags = "--detections", detections, "--iou-type", options.iou_type, "--json"
        commands = {"frcnn": ("-m", "frcnn", "evaluate", truth, *flags)}
        commands |= {
            name: ("-c", PEERS[name] + PEER_PROGRAM, truth, detections, options.iou_type)
            for name in options.peers
        }
        runs = {name: [] for name in commands}
        for _ in range(5):  # in turns, so that a busy moment costs all alike; a slow tool stops early
            for name, command in commands.items():
                if sum(seconds for seconds, *_ in runs[name]) < 40:
                    runs[name].append(measure(*command))
    medians = {name: sorted(timings)[(len(timings) - 1) // 2] for name, timings in runs.items()}
    ours = list(json.loads(medians["frcnn"][2])["summary"].values())
    print(
        "| Tool | Time | Ratio to frcnn | Peak memory | Largest difference |\n| --- | --- | --- | --- | --- |"
    )
    for name, (seconds, megabytes, line) in medians.items():
        difference = "" if name == "frcnn" else f"{abs(np.subtract(json.loads(line), ours)).max():.0e}"
        ratio = seconds / medians["frcnn"][0]
        print(f"| {name} | {seconds:.2f} s | {ratio:.2f} | {megabytes:,.0f} MB | {difference} |")


if __name__ == "__main__":
    main()
