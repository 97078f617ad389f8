"""A generated dataset, and models small enough to learn it in seconds."""

import json

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ("disc", "block", "wedge")
SMALL_MODEL = {
    "backbone": {"architecture": "test_resnet", "weights": "", "layers": [2, 3]},
    "head.anchors.sizes": [[20, 28], [36, 48]],
    "input.long_side": 128,
    "neck.channels": 32,
    "head.box_head.width": 64,
    "head.rpn.pre_nms_top_k": 200,
    "head.rpn.post_nms_top_k": 40,
    "head.rpn.post_nms_top_k_train": 40,
    "trained_stages": 9,
    "backbone_learning_rate": 2e-3,
    "learning_rate": 4e-3,
}
SMALL_FROZEN_MODEL = {
    "backbone": {"architecture": "test_vit", "weights": "", "layers": [1, 2]},
    "input": {"long_side": 128, "size_divisor": 16},
    "neck.channels": 16,
    "neck.inner_channels": 32,
    "neck.dilations": [],
    "head.box_head.width": 32,
    "head.rpn.pre_nms_top_k": 100,
    "head.rpn.post_nms_top_k": 20,
    "head.rpn.post_nms_top_k_train": 20,
    "head.roi_sampler.sampler.count": 24,
    "head.edge_head.channels": 8,
    "head.edge_head.count": 4,
    "trained_stages": 0,
}
HOLDING_OUT = {"held_out_fraction": 0.15}  # which a run on so few images would not do by itself
SMALL_DENSE_MODEL = {name: value for name, value in SMALL_MODEL.items() if not name.startswith("head.")}
SMALL_MASK_HEAD = {"head.mask_head.channels": 16, "head.mask_head.output_size": 6}
NARROW = {
    "backbone.weights": "",
    "backbone.width": 1 / 16,
    "input": {"long_side": 160, "short_side": 120, "size_divisor": 1},
    "head.anchors.sizes": [[32, 48]],
    "head.rpn.ignore_border_anchors": False,
    "head.rpn.min_size": 4,
    "head.rpn.post_nms_top_k": 30,
    "head.rpn.post_nms_top_k_train": 60,
    "head.rpn.objectness_loss.count": 32,
    "head.pooler.output_size": 4,
    "head.box_head.width": 64,
    "head.box_head.dropout": 0,
    "head.roi_sampler.sampler.count": 32,
    "optimiser": "muon",
    "learning_rate": 4e-3,
    "backbone_learning_rate": 2e-3,
    "warmup_fraction": 0.05,
    "max_grad_norm": 5,
}
"""Makes one of the paper's networks small, and quick to learn from random weights."""


def without_rpn(settings):
    """For a model whose proposals come from elsewhere, which refuses the settings of an RPN."""
    of_rpn = ("head.anchors", "head.rpn.pre_nms", "head.rpn.ignore", "head.rpn.min", "head.rpn.objectness")
    return {name: value for name, value in settings.items() if not name.startswith(of_rpn)}


def as_options(settings):
    return [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]


def draw_shapes(rng):
    """An image, and each shape's label and corners. Colour says nothing of the class."""
    width, height = (160, 120) if rng.random() < 0.7 else (120, 160)
    image = Image.fromarray(rng.integers(0, 70, (height, width, 3), np.uint8))
    pen, objects = ImageDraw.Draw(image), []
    for quarter in rng.permutation(4)[: rng.integers(4)]:
        w, h = rng.integers(28, 56, 2)
        x = quarter % 2 * width // 2 + rng.integers(width // 2 - w)
        y = quarter // 2 * height // 2 + rng.integers(height // 2 - h)
        label, colour = rng.integers(3), tuple(rng.integers(130, 256, 3))
        if label == 2:
            pen.polygon([(x, y + h - 1), (x + w - 1, y + h - 1), (x + w / 2, y)], colour)
        else:
            (pen.ellipse, pen.rectangle)[label]((x, y, x + w - 1, y + h - 1), colour)
        objects.append(tuple(map(int, (label, x, y, x + w, y + h))))
    return image, objects


def outline(label, x1, y1, x2, y2):
    """The polygon of a shape that `draw_shapes` drew, as a flat list."""
    if label == 0:
        angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
        points = (np.column_stack([np.cos(angles), np.sin(angles)]) + 1) / 2 * (x2 - x1, y2 - y1) + (x1, y1)
        return points.round(2).ravel().tolist()
    return [x1, y1, x2, y1, x2, y2, x1, y2] if label == 1 else [x1, y2, x2, y2, (x1 + x2) / 2, y1]


def write_shapes(root, outlined=False, **counts):
    """Write a COCO dataset with a folder for each split."""
    rng = np.random.default_rng(0)
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(CLASSES)]
    for split, count in counts.items():
        (root / split).mkdir(parents=True)
        images, annotations = [], []
        for number in range(count):
            image, objects = draw_shapes(rng)
            name = f"{split}{number}.png"
            image.save(root / split / name)
            images.append({"id": number, "file_name": name, "width": image.width, "height": image.height})
            for label, x1, y1, x2, y2 in objects:
                box = [x1, y1, x2 - x1, y2 - y1]
                annotations.append({"image_id": number, "category_id": label + 1, "bbox": box})
                if outlined:
                    annotations[-1]["segmentation"] = [outline(label, x1, y1, x2, y2)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (root / split / "labels.json").write_text(json.dumps(content))
    return root
