"""Compare imported models' detections with those of their own libraries, at full size and in float32.

python benchmarks/check_imports.py PHOTO... [--detectron2 PYTHON]

PYTHON is that of an environment with Detectron2, in which this script then runs itself.
"""

import argparse
import pickle
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from peers import agreeing, agreeing_keypoints, agreeing_masks, detections_of, spread, torchvision_model

DETECTRON2 = {
    "faster_rcnn_R_50_FPN_1x": "pkl",
    "faster_rcnn_R_50_C4_1x": "pth",
    "mask_rcnn_R_50_FPN_1x": "pkl",
    "keypoint_rcnn_R_50_FPN_1x": "pkl",
}
TASKS = {"faster": "Detection", "mask": "InstanceSegmentation", "keypoint": "Keypoints"}


def run_detectron2(folder, photos, names):
    """Write each model's checkpoint and its detections."""
    from detectron2 import model_zoo
    from detectron2.engine import DefaultPredictor

    images = [np.array(photo)[..., ::-1] for photo in photos]
    for name in names:
        torch.manual_seed(0)
        suffix, task = DETECTRON2[name], TASKS[name.partition("_")[0]]
        config = model_zoo.get_config(f"COCO-{task}/{name}.yaml")
        config.MODEL.DEVICE, config.MODEL.WEIGHTS = "cpu", ""
        predictor = DefaultPredictor(config)
        weights = spread(predictor.model, lambda predictor=predictor: predictor(images[0])).state_dict()
        with (folder / f"{name}.{suffix}").open("wb") as file:
            if suffix == "pkl":  # as in its model zoo
                pickle.dump(
                    {"model": {key: tensor.numpy() for key, tensor in weights.items()}, "__author__": ""},
                    file,
                    2,
                )
            else:
                torch.save({"model": weights, "iteration": 0}, file)
        found = [predictor(image)["instances"] for image in images]
        for number, image in enumerate(found):
            columns = [image.pred_boxes.tensor, image.scores, image.pred_classes]
            columns += [image.get(field) for field in ("pred_masks", "pred_keypoints") if image.has(field)]
            np.savez(folder / f"{name}-{number}.npz", *(column.numpy() for column in columns))


def compare(checkpoint, preset, photos, expected):
    import frcnn

    frcnn.import_model(checkpoint, model := checkpoint.with_suffix(".safetensors"), preset=preset)
    detector = frcnn.load(model, device="cpu", precision="float32")
    most = 200 if checkpoint.stem.startswith("ssd") else 100
    found = detector.detect_many(photos, 0.05, max_detections=most)
    boxes, masks, points = [], [], []
    for (their_boxes, scores, labels, *extras), ours in zip(expected, found, strict=True):
        boxes += agreeing(their_boxes, scores, labels, ours)
        if "mask" in checkpoint.stem:
            masks += agreeing_masks(their_boxes, labels, *extras, ours)
        if "keypoint" in checkpoint.stem:
            points += agreeing_keypoints(their_boxes, *extras, ours)
    scores = np.concatenate([theirs[1] for theirs in expected])
    cells = [checkpoint.name, len(boxes), f"{min(scores):.2f} to {max(scores):.2f}"]
    cells += [f"{np.mean(same):.1%}" if same else "" for same in (boxes, masks, points)]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="+")
    parser.add_argument("--detectron2", metavar="PYTHON", help="check Detectron2, and not torchvision")
    parser.add_argument("--only", default="", help="check the models whose names hold this")
    parser.add_argument("--write-to", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    photos = [Image.open(path).convert("RGB") for path in options.photos]
    of_detectron2 = [name for name in DETECTRON2 if options.only in name]
    if options.write_to:
        return run_detectron2(options.write_to, photos, of_detectron2)
    from frcnn.config.published import RELEASED

    print("| Checkpoint | Their boxes | Their scores | That we have too | The same mask | The same points |")
    print("| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if options.detectron2:
            flags = ["--write-to", folder, "--only", options.only]
            subprocess.run([options.detectron2, __file__, *options.photos, *flags], check=True)
            for name in of_detectron2:
                expected = [list(np.load(folder / f"{name}-{n}.npz").values()) for n in range(len(photos))]
                compare(folder / f"{name}.{DETECTRON2[name]}", None, photos, expected)
            return None
        for name in (name for name in RELEASED if options.only in name):
            model = torchvision_model(name, photos[0])
            torch.save(model.state_dict(), folder / f"{name}.pth")
            compare(folder / f"{name}.pth", name, photos, [detections_of(model, photo) for photo in photos])
    return None


if __name__ == "__main__":
    main()
