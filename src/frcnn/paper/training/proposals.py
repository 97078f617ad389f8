"""Giving each image the proposals that a head learns from when it has no RPN, as in Fast R-CNN."""

from dataclasses import replace

from frcnn.data.dataset import Dataset, Sample
from frcnn.data.images import read_image
from frcnn.paper.proposers import proposer_of
from frcnn.structures.boxes import Floats
from frcnn.training.budget import MIN_IMAGES, Budget
from frcnn.training.plan.train_plan import TrainPlan
from frcnn.utils.console import log, track
from frcnn.utils.errors import SettingError

_TIME_FRACTION = 0.4


def with_proposals(plan: TrainPlan) -> tuple[Dataset, Dataset]:
    """Both splits, or as much of each as there is time for."""
    spec = plan.model
    proposer = proposer_of(spec)
    rpn = spec.two_stage.rpn
    assert proposer
    if spec.input.tile:
        raise SettingError("outside proposals cannot be cut into tiles; add --set input.tile=0")
    count = max(rpn.post_nms_top_k, rpn.post_nms_top_k_train)

    def proposed(split: Dataset, budget: Budget) -> Dataset:
        found: dict[Sample, Floats] = {}
        for sample in track(split.shuffled(0).samples, "Proposals"):
            if len(found) >= MIN_IMAGES and budget.is_spent:
                log.warning(
                    "there is time for the proposals of only %d of %d images; "
                    "give more minutes, or a file of them from `frcnn propose`",
                    len(found),
                    len(split),
                )
                break
            image = read_image(sample.path, pixel_range=spec.input.pixel_range)
            found[sample] = proposer(image, sample.path)[:count].copy()
        return split.with_samples(replace(s, proposals=found[s]) for s in split.samples if s in found)

    both = plan.budget.share(_TIME_FRACTION)
    train = proposed(plan.train, both.share(len(plan.train) / (len(plan.train) + len(plan.val))))
    return train, proposed(plan.val, both)
