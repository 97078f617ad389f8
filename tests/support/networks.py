"""Inputs for a network, and a look at what it makes of them."""

import torch

from frcnn.model.batch import Batch, Target
from frcnn.model.runtime import Runtime
from frcnn.structures.instances import Instances
from frcnn.training.budget import Budget
from frcnn.training.plan.options import TrainOptions
from frcnn.training.plan.train_plan import TrainPlan


def target(boxes=(), ignored=()):
    boxes, ignored = (torch.as_tensor(rows, dtype=torch.float32).view(-1, 4) for rows in (boxes, ignored))
    return Target(
        Instances(boxes, torch.ones(len(boxes)), torch.zeros(len(boxes), dtype=torch.long)), ignored
    )


def noise(width, height, *targets):
    """A batch of random images, one for each target, or one alone if there are none."""
    pixels = torch.randint(256, (max(len(targets), 1), height, width, 3), dtype=torch.uint8)
    return Batch(Batch.of_pixels(pixels).sizes, pixels, targets=targets)


def plan_for(dataset, **options):
    """A run's plan as it was asked for, before any rule has changed it."""
    return TrainPlan.as_asked(dataset, TrainOptions(**options), Budget(1), Runtime.choose("cpu", "float32"))
