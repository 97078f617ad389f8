"""Inputs for a network, and a look at what it makes of them."""

import torch

from frcnn.model.batch import Batch, Target
from frcnn.structures.instances import Instances


def target(boxes=(), ignored=()):
    boxes, ignored = (torch.as_tensor(rows, dtype=torch.float32).view(-1, 4) for rows in (boxes, ignored))
    return Target(
        Instances(boxes, torch.ones(len(boxes)), torch.zeros(len(boxes), dtype=torch.long)), ignored
    )


def noise(width, height, *targets):
    """A batch of random images, one for each target, or one alone if there are none."""
    pixels = torch.randint(256, (max(len(targets), 1), height, width, 3), dtype=torch.uint8)
    return Batch(Batch.of_pixels(pixels).sizes, pixels, targets=targets)
