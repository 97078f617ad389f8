"""What the paper's settings change in a run: its checks, its inputs, its first weights and its trainer."""

import warnings
from dataclasses import replace

import numpy as np
import torch

from frcnn.config.changes import plain_changes
from frcnn.config.presets import MASKS, Preset
from frcnn.config.settings import leaves
from frcnn.config.two_stage_spec import TwoStageSpec
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.images import read_image
from frcnn.data.outlines import has_outline
from frcnn.model.network import Network
from frcnn.paper.models.multibox import MultiBox
from frcnn.paper.proposers import proposer_of
from frcnn.paper.specs import MultiBoxSpec, SvmHeadSpec, paper_head, scheme_of
from frcnn.paper.training.schemes import SchemeTrainer
from frcnn.paper.training.svms import SvmTrainer
from frcnn.structures.boxes import Floats
from frcnn.training.budget import MIN_IMAGES, Budget
from frcnn.training.plan.train_plan import Choice, TrainPlan
from frcnn.training.procedure import Procedure
from frcnn.training.trainer import Trainer
from frcnn.utils.console import log, track
from frcnn.utils.errors import SettingError, needing_extra

_PROPOSALS_FRACTION = 0.4  # of the time
_BOX_WEIGHT = "head.multibox.box_weight"
_ADAPTIVE_BOX_WEIGHT = 30
_BOXES_PER_PRIOR = 25
_JITTER = 0.1  # of a box's sides


class PaperProcedure(Procedure):
    def __init__(self, preset: Preset) -> None:
        self._scheme = scheme_of(preset.recipe)
        self.trains_detector = self._scheme != "masks"
        if isinstance(preset.model.head, SvmHeadSpec):
            with needing_extra("an SVM"):  # found out now, and not after fine-tuning
                import sklearn  # noqa: F401

    def trainer_for(self, plan: TrainPlan) -> type[Trainer]:
        return SvmTrainer if isinstance(plan.model.head, SvmHeadSpec) else SchemeTrainer

    def prepared(self, plan: TrainPlan) -> TrainPlan:
        self._check(plan)
        if self._scheme == "masks":  # which learns nothing from images without outlines
            outlined = plan.train.with_samples(s for s in plan.train.samples if has_outline(s.objects).any())
            choice = Choice({MASKS: True}, "The scheme masks trains the mask head.", is_said=False)
            return replace(plan, train=outlined).with_choice(choice)
        if self._scheme == "full-joint":
            reason = "Full joint training pools with RoIAlign, since a maximum has no gradient for its box."
            return plan.with_choice(Choice({"head.pooler.kind": "align"}, reason))
        return _with_box_weight(plan)

    def with_inputs(self, plan: TrainPlan) -> TrainPlan:
        if not plan.model.head.needs_proposals:
            return plan
        train, val = plan.runtime.group.from_rank_zero(lambda: _with_proposals(plan))
        return replace(plan, train=train, val=val)

    def initialise(self, network: Network, plan: TrainPlan) -> None:
        """Put MultiBox's priors among the training boxes."""
        for module in network.modules():
            if isinstance(module, MultiBox) and len(objects := plan.train.all_objects()):
                boxes = objects["box"] / np.tile(plan.train.sizes()[objects["image"]], 2)
                priors = clustered(boxes, module.spec.priors, np.random.default_rng(plan.options.seed))
                module.priors.data.copy_(torch.from_numpy(priors))

    def _check(self, plan: TrainPlan) -> None:
        scheme = self._scheme
        head = plan.model.head
        if plan.options.teacher and (scheme != "joint" or head.needs_proposals):
            raise SettingError("a student learns all at once, with the scheme joint and its own proposals")
        if scheme == "masks" and not plan.options.weights:
            raise SettingError("the scheme masks adds masks to a trained detector; give one with --weights")
        is_for_an_rpn = scheme not in ("joint", "masks")
        if not isinstance(head, TwoStageSpec):
            if is_for_an_rpn:
                raise SettingError(f"the scheme {scheme} is for two stages; add --set scheme=joint")
        elif is_for_an_rpn and head.learned_proposals == "multibox":
            raise SettingError(f"the scheme {scheme} is for an RPN; add --set scheme=joint")
        elif paper_head(plan.model).ablation.unshared != "nothing":
            raise SettingError("head.ablation.unshared follows from the scheme; use --set scheme=unshared")


def _with_proposals(plan: TrainPlan) -> tuple[Dataset, Dataset]:
    """Both splits, or as much of each as there is time for, with the proposals that stand in for an RPN."""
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

    both = plan.budget.share(_PROPOSALS_FRACTION)
    train = proposed(plan.train, both.share(len(plan.train) / (len(plan.train) + len(plan.val))))
    return train, proposed(plan.val, both)


def _with_box_weight(plan: TrainPlan) -> TrainPlan:
    """AdamW and Muon move the hidden layer so fast that, at the paper's weight, the boxes never settle."""
    if plan.model.head.learned_proposals != "multibox" or plan.recipe.optimiser == "sgd":
        return plan
    is_named = _BOX_WEIGHT in leaves(plain_changes(plan.options.changes))  # giving its group is not enough
    if is_named or paper_head(plan.model).multibox.box_weight != MultiBoxSpec().box_weight:
        return plan
    reason = f"The optimiser is not SGD, so {_BOX_WEIGHT} is raised to {_ADAPTIVE_BOX_WEIGHT}."
    return plan.with_choice(Choice({_BOX_WEIGHT: _ADAPTIVE_BOX_WEIGHT}, reason))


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
