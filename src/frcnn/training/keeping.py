"""`--keep-classes`: adding classes to a model without losing those that it has."""

from dataclasses import replace

import numpy as np
import torch

from frcnn.config.presets import MASKS
from frcnn.data.class_names import matching_labels
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.detections import Detections
from frcnn.data.objects import OBJECT, make_objects
from frcnn.inference.detector import Detector
from frcnn.model.head import trainable_parameters
from frcnn.model.network import Network
from frcnn.model.torch_backend import TorchBackend
from frcnn.structures.boxes import iou
from frcnn.training.budget import FOR_THE_TEACHER
from frcnn.training.optimiser import rate_at
from frcnn.training.plan.options import TrainOptions
from frcnn.training.plan.train_plan import Choice, TrainPlan
from frcnn.training.trainer import Hook, Trainer
from frcnn.utils.console import note, track
from frcnn.utils.errors import SettingError
from frcnn.weights.model_file import load_model, read_header
from frcnn.weights.sources import model_path

_DOUBTFUL = 0.5  # of the old model's threshold; what scores between the two is neither object nor background
_SAME_OBJECT = 0.5  # the IoU
_PULL = 0.25  # of the way back to the old weights, in a step at the peak learning rate


def with_old_classes(dataset: Dataset, options: TrainOptions) -> Dataset:
    """The old model's classes keep their names and numbers, and the dataset's new ones follow."""
    if not options.weights or options.preset or options.backbone:
        raise SettingError("--keep-classes extends the model in --weights, without --preset or --backbone")
    old = read_header(model_path(options.weights)).classes
    known = matching_labels(dataset.classes, old)
    names = {name: name for name in dataset.classes}
    names |= {dataset.classes[label]: old[old_label] for label, old_label in known.items()}

    def sought(sample: Sample) -> frozenset[str]:
        return frozenset(names[name] for name in names if sample.verified is None or name in sample.verified)

    samples = tuple(replace(sample, verified=sought(sample)) for sample in dataset.samples)
    renamed = replace(dataset, classes=tuple(names.values()), samples=samples)
    return renamed.with_classes(tuple(dict.fromkeys([*old, *names.values()])))


def old_design(plan: TrainPlan) -> Choice | None:
    if not plan.options.keep_classes:
        return None
    tile = read_header(model_path(plan.options.weights)).spec.input.tile
    reason = "The old classes need the input size and the anchors that they were learned with."
    return Choice({"fits_data": False, "input.tile": tile}, reason, is_said=False)


def with_old_labels(plan: TrainPlan) -> Dataset:
    """The training images, in which the old model has labelled the classes that nobody looked for."""
    old = Detector(TorchBackend(load_model(model_path(plan.options.weights), {MASKS: False}), plan.runtime))
    budget = plan.budget.share(FOR_THE_TEACHER)
    samples = list(plan.train.samples)
    for index, sample in enumerate(track(plan.train.samples, "Labelling the old classes", len(samples))):
        if budget.is_spent:  # the other images then say nothing of the old classes
            break
        samples[index] = _completed(sample, old.detect(sample.path, _DOUBTFUL * old.threshold), old.threshold)
    added = sum(len(sample.objects) for sample in samples) - len(plan.train.all_objects())
    note(f"{plan.options.weights} found {added} objects of its own classes in the training images.")
    return plan.train.with_samples(samples)


def _completed(sample: Sample, found: Detections, threshold: float) -> Sample:
    is_unsought = np.array([name not in (sample.verified or ()) for name in found.names], bool)
    # The old model gives a new class's object the nearest name that it has.
    is_free = (iou(found.boxes, sample.objects["box"]) < _SAME_OBJECT).all(axis=1)
    objects = make_objects(found.boxes, found.labels)
    is_sure = found.scores >= threshold
    return replace(
        sample,
        objects=np.concatenate([sample.objects, objects[is_unsought & is_free & is_sure]], dtype=OBJECT),
        regions=np.concatenate([sample.regions, objects[is_unsought & is_free & ~is_sure]], dtype=OBJECT),
    )


class StayNear(Hook):
    """Weight decay towards the old model (L2-SP), since new photos show few of the old classes."""

    def __init__(self, network: Network) -> None:
        """The network is as it was copied from the old model, so its new classes' rows are still zero."""
        self._old = {weight: weight.detach().clone() for weight in network.parameters()}
        self._pulled = {weight: (old != 0).float() for weight, old in self._old.items()}

    @torch.no_grad()
    def after_step(self, trainer: Trainer) -> None:
        rate = _PULL * rate_at(trainer.state.progress, trainer.recipe.warmup_fraction)
        for weight in trainable_parameters(trainer.network):
            weight.lerp_(self._old[weight], rate * self._pulled[weight])
