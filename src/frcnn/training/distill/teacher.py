"""What `--teacher` adds to a run: features to imitate, and labels for images that have none."""

import shutil
from pathlib import Path
from typing import Self

from frcnn.config.presets import MASKS
from frcnn.config.recipe import Distillation
from frcnn.data.dataset import Dataset, Sample
from frcnn.inference.detector import Detector
from frcnn.model.runtime import Runtime
from frcnn.model.torch_backend import TorchBackend
from frcnn.training.data.views import Views
from frcnn.training.design import Request
from frcnn.training.distill.imitation import Imitation
from frcnn.training.distill.pseudo_labels import pseudo_labelled, taught_classes, unlabelled_files
from frcnn.training.run_folder import RunFolder
from frcnn.training.schedule import Budget
from frcnn.utils.errors import ModelError
from frcnn.weights.model_file import load_model
from frcnn.weights.sources import model_path


class Teacher:
    def __init__(self, name: str, unlabelled: str | None, dataset: Dataset, runtime: Runtime) -> None:
        """Whatever is wrong with the model or the folder is found here, before the run begins."""
        network = load_model(model_path(name), {MASKS: False})
        if network.spec.outside_proposals:
            raise ModelError(f"{name} needs proposals from outside, so it cannot be a teacher")
        self._backend = TorchBackend(network, runtime)
        self._dataset = dataset
        self._group = runtime.group
        self._files = [] if unlabelled is None else unlabelled_files(Path(unlabelled))
        self._taught = taught_classes(network.classes, dataset.classes, name) if self._files else {}

    @classmethod
    def of(cls, request: Request, dataset: Dataset, runtime: Runtime) -> Self | None:
        return None if request.teacher is None else cls(request.teacher, request.unlabelled, dataset, runtime)

    def with_unlabelled(
        self, train: Dataset, val: Dataset, spec: Distillation, folder: RunFolder, budget: Budget
    ) -> Dataset:
        if not self._files:
            return train
        # The dataset's own folder may be the one with the unlabelled images, which it then lists as well.
        spoken_for = [s for s in self._dataset.samples if s.labelled or s.splits & {"val", "test"}]
        known = train.with_samples({*train.samples, *val.samples, *spoken_for})

        def label() -> list[Sample]:
            if not folder.checkpoint_path.exists():  # what is there belongs to a run that never began
                shutil.rmtree(folder.pseudo_labels, ignore_errors=True)
            detector = Detector(self._backend)
            seconds = spec.time_fraction * budget.seconds_left()
            return pseudo_labelled(
                self._files, detector, self._taught, known, spec, folder.pseudo_labels, seconds
            )

        return train.with_samples([*train.samples, *self._group.from_rank_zero(label)])

    def imitation(self, views: Views, spec: Distillation) -> Imitation | None:
        weight = spec.feature_weight
        return Imitation(self._backend, views, weight) if weight else None
