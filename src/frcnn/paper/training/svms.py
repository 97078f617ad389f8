"""R-CNN's last two stages: an SVM for each class, with hard negative mining, and box regression."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from frcnn.config.two_stage_spec import MatcherSpec
from frcnn.model.batch import Target
from frcnn.model.boxes import encode
from frcnn.model.head import FeatureMaps
from frcnn.model.matcher import BACKGROUND, match
from frcnn.model.pooler import Rois
from frcnn.model.two_stage.box_head import DELTA_WEIGHTS
from frcnn.model.two_stage.head import in_parts
from frcnn.paper.models.regions import SvmHead
from frcnn.paper.specs import SvmSpec
from frcnn.paper.training.schemes import SchemeTrainer
from frcnn.structures.boxes import Floats
from frcnn.training.budget import Budget, Clock
from frcnn.training.checkpoint import SaveCheckpoints
from frcnn.training.data.loading import Loader
from frcnn.training.data.views import ViewKey
from frcnn.utils.console import log, note, shortened, track

# These are the constants of R-CNN's released code.
_MEAN_NORM = 20
_BIAS_FEATURE = 10
_HARD_MARGIN = -1.0001
_EASY_MARGIN = -1.2
_NEGATIVES_BEFORE_REFITTING = 2000

_TIME_FRACTION = 0.5  # of what a timed run has left when fine-tuning starts
_POSITIVES_FRACTION = 0.3  # of that
_MAX_REGRESSION_VALUES = 2**30  # of all classes together, in half precision
_PLATT_C = 10  # which keeps the slope finite where the classes do not overlap
_NO_OBJECT = -10  # the margin of a class that has no example


class SvmTrainer(SchemeTrainer):
    """Fine-tunes the network, and then fits its SVMs and its box regression."""

    def train(self, budget: Budget) -> None:
        state = self.state
        if state.progress < 1:
            super().train(budget.share(1 - _TIME_FRACTION))
        else:  # the run was stopped while it fitted them
            self.clock = Clock(budget, state.training_seconds)
            self.epoch = state.records[-1]["epoch"]
            self.is_finished = True
        # With all that was learned saved, the rest may be stopped at any moment.
        (checkpoints,) = (hook for hook in self.hooks if isinstance(hook, SaveCheckpoints))
        checkpoints.save(self)
        checkpoints.stop.patient = False
        if checkpoints.stop.asked:
            raise KeyboardInterrupt
        images = [image for part in self.group.all_gather(state.train) for image in part]
        _SvmFitter(self.loader).fit(images, replace(budget, seconds=budget.seconds - state.reserve))
        state.best = None  # these weights are kept, whatever they score
        self.record()


class MinedSvm:
    """One class's SVM. It sees every negative once, and keeps only those near or inside its margin."""

    def __init__(self, positives: Floats, spec: SvmSpec) -> None:
        self.positives = positives
        self.spec = spec
        self.weight = np.zeros(positives.shape[1])
        self.bias = 0.0 if len(positives) else _NO_OBJECT
        self.negatives = [positives[:0]]
        self._added = 0

    def margins(self, features: Floats) -> Floats:
        return features @ self.weight + self.bias

    def offer(self, negatives: Floats) -> None:
        self.negatives.append(negatives[self.margins(negatives) > _HARD_MARGIN])
        self._added += len(self.negatives[-1])
        if self._added > _NEGATIVES_BEFORE_REFITTING:
            self.fit()

    def fit(self) -> None:
        from sklearn.svm import LinearSVC

        if not self._added:
            return
        negatives = np.concatenate(self.negatives)
        solver = LinearSVC(
            loss="hinge",
            C=self.spec.c,
            class_weight={1: self.spec.positive_weight},
            intercept_scaling=_BIAS_FEATURE,
            random_state=0,
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about its limit on iterations, which R-CNN's solver had too
            labels = np.repeat([1, -1], [len(self.positives), len(negatives)])
            solver.fit(np.concatenate([self.positives, negatives]), labels)
        self.weight = solver.coef_[0]
        self.bias = float(solver.intercept_[0])
        self.negatives = [negatives[self.margins(negatives) >= _EASY_MARGIN]]
        self._added = 0

    def calibrated(self) -> tuple[Floats, float]:
        """The weight and the bias that give log odds, by Platt scaling, which keeps the margins' order.

        With few positives the margins of true objects stay under 0, and no usual threshold would find them.
        """
        from sklearn.linear_model import LogisticRegression

        positive = self.margins(self.positives)
        negative = self.margins(np.concatenate(self.negatives))
        if not (len(positive) and len(negative)):
            return self.weight, self.bias
        labels = np.repeat([1, 0], [len(positive), len(negative)])
        platt = LogisticRegression(C=_PLATT_C).fit(np.concatenate([positive, negative])[:, None], labels)
        slope = max(float(platt.coef_[0, 0]), 1e-3)
        return slope * self.weight, slope * self.bias + float(platt.intercept_[0])


class _Features(NamedTuple):
    pool5: Tensor
    fc7: Tensor


class _BoxExamples:
    """One class's examples for box regression, as far as there is room."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.left_out = 0
        self._features: list[Tensor] = []
        self._deltas: list[Tensor] = []

    def add(self, features: Tensor, deltas: Tensor) -> None:
        if count := min(len(features), self.room):
            self._features.append(features[:count].half())
            self._deltas.append(deltas[:count])
        self.room -= count
        self.left_out += len(features) - count

    def solved(self, ridge: float) -> tuple[Tensor, Tensor] | None:
        """The [4, D] weight and the [4] bias."""
        from sklearn.linear_model import Ridge

        if not self._features:
            return None
        features = torch.cat(self._features).float()
        scale = _scale_of(features)
        solver = Ridge(ridge).fit(features.mul_(scale).numpy(), torch.cat(self._deltas).numpy())
        return torch.from_numpy(solver.coef_ * scale), torch.from_numpy(solver.intercept_)


class _SvmFitter:
    def __init__(self, loader: Loader) -> None:
        assert isinstance(loader.network.head, SvmHead)
        self.loader = loader
        self._head = loader.network.head

    @torch.no_grad()
    def fit(self, images: Sequence[int], budget: Budget) -> None:
        """Fit the SVMs and the box regression to these images, or to as many as there is time for."""
        note("Fitting an SVM and a box regression for each class.")
        box_head = self._head.box_head
        spec = self._head.spec.svm
        features = []
        labels = []
        for maps in self._maps(images, "True boxes", budget.share(_POSITIVES_FRACTION)):
            objects = maps.batch.targets[0].objects
            features.append(self._features(maps, objects.boxes).fc7)
            labels.append(objects.labels.cpu())
        positives = torch.cat(features)
        classes = range(box_head.class_count)
        scale = _scale_of(positives)
        svms = [MinedSvm(scale * positives[torch.cat(labels) == label].numpy(), spec) for label in classes]
        names = self.loader.network.classes
        if unseen := [names[label] for label in classes if not len(svms[label].positives)]:
            log.warning("the SVMs saw no example of %s, which will not be detected", shortened(unseen))

        room = _MAX_REGRESSION_VALUES // (box_head.regressor.in_features * len(classes))
        examples = [_BoxExamples(room) for _ in classes]
        for maps in self._maps(images[: len(features)], "Hard negatives", budget):
            self._mine(maps, scale, svms, examples)
        if left_out := sum(kept.left_out for kept in examples):
            note(f"To save memory, box regression leaves out {left_out:,} of its examples.")

        for label, (svm, kept) in enumerate(zip(svms, examples, strict=True)):
            svm.fit()
            weight, bias = svm.calibrated()
            box_head.svms.weight[label].copy_(torch.from_numpy(weight * scale))
            box_head.svms.bias[label] = bias
            if regression := kept.solved(spec.ridge):
                for parameter, values in zip(box_head.regressor.parameters(), regression, strict=True):
                    parameter.unflatten(0, (-1, 4))[1 + label].copy_(values)

    def _mine(
        self, maps: FeatureMaps, scale: float, svms: Sequence[MinedSvm], examples: Sequence[_BoxExamples]
    ) -> None:
        """Give each class one image's negatives, and its examples for box regression."""
        (target,) = maps.batch.targets
        spec = self._head.spec.svm
        objects = target.objects
        (proposals,) = self._head.proposal_source(maps)
        boxes = torch.cat([proposals.boxes, objects.boxes])
        features = self._features(maps, boxes)
        fc7 = scale * features.fc7.numpy()
        nearest = match(boxes, target, MatcherSpec(spec.regression_iou, 0))
        for label, (svm, kept) in enumerate(zip(svms, examples, strict=True)):
            of_class = objects.labels == label
            if target.unverified is None or not target.unverified[label]:
                own = Target(objects[of_class], target.ignored)
                matches = match(boxes, own, MatcherSpec(1, spec.negative_iou))
                svm.offer(fc7[(matches == BACKGROUND).cpu().numpy()])
            near = torch.isin(nearest, of_class.nonzero())
            deltas = encode(objects.boxes[nearest[near]], boxes[near], DELTA_WEIGHTS)
            kept.add(features.pool5[near.cpu()], deltas.cpu())

    def _maps(self, images: Sequence[int], description: str, budget: Budget) -> Iterator[FeatureMaps]:
        batches = self.loader.batches([[ViewKey(image)] for image in images])
        for done, _ in enumerate(track(images, description)):
            if done and budget.is_spent:
                log.warning(
                    "the SVMs have time for the %s of only %d of %d images; give more minutes to use all",
                    description.lower(),
                    done,
                    len(images),
                )
                return
            batch = next(batches)
            with self.loader.runtime.autocast():
                maps = self.loader.network.feature_maps(batch)
            yield self._head.pyramid(maps)

    def _features(self, maps: FeatureMaps, boxes: Tensor) -> _Features:
        head = self._head
        pool5 = []
        fc7 = []
        for part in in_parts(Rois.of([boxes]), head.values_per_roi):
            with self.loader.runtime.autocast():
                pooled = head.pooled(maps, part)
                fc7.append(head.box_head.features(*pooled).float().cpu())
            pool5.append(pooled.grids.flatten(1).float().cpu())
        return _Features(torch.cat(pool5), torch.cat(fc7))


def _scale_of(features: Tensor) -> float:
    """What gives the features the mean norm for which the regularisers were chosen."""
    mean = features.norm(dim=1).mean().item()
    return _MEAN_NORM / mean if mean > 0 else 1
