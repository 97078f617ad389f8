"""Getting MultiBox ready to learn."""

import warnings

import numpy as np
import torch

from frcnn.config.changes import plain_changes
from frcnn.config.settings import leaves
from frcnn.data.dataset import Dataset
from frcnn.model.network import Network
from frcnn.paper.models.multibox import MultiBox
from frcnn.paper.specs import MultiBoxSpec, paper_head
from frcnn.structures.boxes import Floats
from frcnn.training.plan.train_plan import Choice, TrainPlan

_BOXES_PER_PRIOR = 25
_JITTER = 0.1  # of a box's sides
_BOX_WEIGHT = "head.multibox.box_weight"
_ADAPTIVE_BOX_WEIGHT = 30


def with_box_weight(plan: TrainPlan) -> TrainPlan:
    """AdamW and Muon move the hidden layer so fast that, at the paper's weight, the boxes never settle."""
    if plan.model.head.learned_proposals != "multibox" or plan.recipe.optimiser == "sgd":
        return plan
    is_named = _BOX_WEIGHT in leaves(plain_changes(plan.options.changes))  # giving its group is not enough
    if is_named or paper_head(plan.model).multibox.box_weight != MultiBoxSpec().box_weight:
        return plan
    reason = f"The optimiser is not SGD, so {_BOX_WEIGHT} is raised to {_ADAPTIVE_BOX_WEIGHT}."
    return plan.with_choice(Choice({_BOX_WEIGHT: _ADAPTIVE_BOX_WEIGHT}, reason))


def fit_priors(network: Network, train: Dataset, seed: int) -> None:
    """Put the priors among the training boxes, if the network has any."""
    for module in network.modules():
        if isinstance(module, MultiBox) and len(objects := train.all_objects()):
            boxes = objects["box"] / np.tile(train.sizes()[objects["image"]], 2)
            priors = clustered(boxes, module.spec.priors, np.random.default_rng(seed))
            module.priors.data.copy_(torch.from_numpy(priors))


def clustered(boxes: Floats, count: int, rng: np.random.Generator) -> Floats:
    """The means of `count` clusters of boxes that are in fractions of their images.

    The boxes are drawn with mirroring and jitter, since a small dataset has fewer than there are priors.
    """
    from scipy.cluster.vq import kmeans2  # which is slow to import

    mirrored = np.abs([1, 0, 1, 0] - boxes[:, [2, 1, 0, 3]])
    drawn = rng.choice(np.concatenate([boxes, mirrored]), _BOXES_PER_PRIOR * count)
    drawn += rng.normal(0, _JITTER, drawn.shape) * np.tile(drawn[:, 2:] - drawn[:, :2], 2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about an empty cluster, which stays where it was
        return kmeans2(drawn.clip(0, 1), count, minit="points", seed=rng)[0]
