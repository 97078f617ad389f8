"""Random masks, and pycocotools' word on them."""

import numpy as np
from pycocotools import mask as coco
from scipy import ndimage


def blob(rng, width, height):
    """A mask that may have holes and several parts, and may touch the image's border."""
    x1, y1 = rng.integers(width - 8), rng.integers(height - 8)
    x2, y2 = rng.integers(x1 + 8, width + 1), rng.integers(y1 + 8, height + 1)
    field = ndimage.gaussian_filter(rng.normal(size=(y2 - y1, x2 - x1)), rng.uniform(1, 6))
    mask = np.zeros((height, width), bool)
    mask[y1:y2, x1:x2] = field > np.quantile(field, rng.uniform(0.1, 0.6))
    return mask


def star(rng, width, height):
    """A flat polygon, with coordinates of one decimal, which are those that rounding tips most easily."""
    angles = np.sort(rng.uniform(0, 2 * np.pi, 5) / 5 + np.arange(5) * 2 * np.pi / 5)
    radii = rng.uniform(0.5, 1, 5) * rng.uniform(5, min(width, height) / 2)
    centre = rng.uniform(0.2, 0.8, 2) * (width, height)
    return (
        (centre + radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)]))
        .round(1)
        .ravel()
        .tolist()
    )


def encoded(mask):
    rle = coco.encode(np.asfortranarray(mask, np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def uncompressed(mask):
    changes = np.flatnonzero(np.diff(mask.T.ravel(), prepend=False))
    return {"size": list(mask.shape), "counts": np.diff(changes, prepend=0, append=mask.size).tolist()}


def decoded(segmentation, width, height):
    if isinstance(segmentation, list):
        segmentation = coco.merge(coco.frPyObjects(segmentation, height, width))
    elif isinstance(segmentation["counts"], list):
        segmentation = coco.frPyObjects(segmentation, height, width)
    return coco.decode(segmentation).astype(bool)


def bbox_of(mask):
    return coco.toBbox(encoded(mask)).tolist()


def mask_iou(a, b):
    return (a & b).sum() / (a | b).sum() if (a | b).any() else 1


WIDTH, HEIGHT = 120, 90


def rectangle(x1, y1, x2, y2):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[y1:y2, x1:x2] = True
    return mask


RING = rectangle(10, 20, 50, 60) & ~rectangle(20, 30, 30, 40)
TWO_PARTS = rectangle(10, 20, 30, 60) | rectangle(70, 20, 80, 40)
