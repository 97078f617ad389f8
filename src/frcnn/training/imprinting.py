"""Starting the classifier of a pretrained box head from the labelled boxes' own features."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.model.two_stage.head import TwoStageHead
from frcnn.model.two_stage.roi_sampler import sample_rois
from frcnn.training.data.loading import Loader
from frcnn.training.data.views import ViewKey
from frcnn.training.data.warming import most_instructive_first

_MIN_IMAGES, _MAX_IMAGES = 32, 256
_IMAGES_PER_CLASS = 4
_ITERATIONS = 50
_RIDGE = 1e-3


def imprint(loader: Loader, images: Sequence[int]) -> None:
    """Fit the rows that `start_from` has left blank by logistic regression, while all else stays as it is.

    Training then begins with classes that work, and its first gradients do not undo the pretrained layers.
    """
    head = loader.network.head
    if not (loader.cached and isinstance(head, TwoStageHead)):  # without a cache it would take too long
        return
    classifier = head.box_head.classifier
    if not len(rows := (classifier.weight == 0).all(dim=1).nonzero()[:, 0]):
        return
    samples = [loader.views.samples[image] for image in images]
    order = most_instructive_first(samples, np.random.default_rng(0))
    count = np.clip(_IMAGES_PER_CLASS * len(rows), _MIN_IMAGES, _MAX_IMAGES)
    features, classes = _sampled_features(loader, head, [images[index] for index in order[:count]])

    with torch.no_grad():
        logits = classifier(features)
    inputs = F.pad(features, (0, 1), value=1)
    fitted = inputs.new_zeros(len(rows), inputs.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS([fitted], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        error = F.cross_entropy(logits.index_copy(1, rows, inputs @ fitted.T), classes)
        total = error + _RIDGE * fitted.square().sum()
        total.backward()
        return total

    optimiser.step(loss)
    with torch.no_grad():
        classifier.weight[rows] = fitted[:, :-1]
        classifier.bias[rows] = fitted[:, -1]


@torch.no_grad()
def _sampled_features(loader: Loader, head: TwoStageHead, images: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The [R, width] hidden features and [R] classes of RoIs that are drawn as in training."""
    generator = torch.Generator().manual_seed(0)
    features = []
    classes = []
    for batch in loader.batches(loader.plan_by_size(map(ViewKey, images))):
        with loader.runtime.autocast():
            maps = loader.network.feature_maps(batch)
            proposals = head.proposal_source.training_proposals(maps)
            sampled = sample_rois(proposals, batch.targets, head.spec.roi_sampler, generator)
            features.append(head.box_head.features(*head.pooled(maps, sampled.rois)).float())
        classes.append(sampled.classes)
    return torch.cat(features), torch.cat(classes)
