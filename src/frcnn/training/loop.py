"""The training loop."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count

import numpy as np
import torch

from frcnn.core.console import note, progress_bar
from frcnn.core.errors import TrainingError
from frcnn.core.recipe import Recipe
from frcnn.data.dataset import Dataset, Sample
from frcnn.model.network import FasterRcnn
from frcnn.model.runtime import Runtime
from frcnn.training.batches import Batches
from frcnn.training.optimiser import Updater
from frcnn.training.order import epoch_order, repeat_factors
from frcnn.training.run_folder import PICTURES, RunFolder
from frcnn.training.schedule import Budget, Clock
from frcnn.training.validation import Validation, validate
from frcnn.weights.model_file import save_model

_MOST_BAD_STEPS = 10  # in a row
_CHECK_SHARE = 0.05  # of a timed run, for evaluating and saving
_CLOSING_SECONDS = 3


class Loop:
    """Trains a network until the budget is spent, keeping its best weights in the run's folder."""

    def __init__(
        self,
        network: FasterRcnn,
        runtime: Runtime,
        recipe: Recipe,
        batches: Batches,
        folder: RunFolder,
        budget: Budget,
        seed: int,
    ) -> None:
        self._network, self._runtime, self._recipe = network, runtime, recipe
        self._batches, self._folder, self._budget = batches, folder, budget
        self._updater = Updater(network, recipe, runtime)
        self._rng, self._generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
        self._visits: Counter[Sample] = Counter()
        self._losses: dict[str, list[float]] = defaultdict(list)
        self._bad_steps: list[list[Sample]] = []  # the batches since the last finite loss
        self._best: Validation | None = None

    def run(self, train: Dataset, val: Dataset, val_seconds: float) -> None:
        clock = Clock(self._budget, reserve=val_seconds + _CLOSING_SECONDS)
        progress = next_check = 0.0
        with progress_bar() as bar:
            task = bar.add_task("Training", total=1)
            for epoch, samples in self._schedule(train):
                self._step(samples, progress)
                progress = clock.progress(epoch)
                bar.update(task, completed=progress, description=f"Training, epoch {math.ceil(epoch)}")
                if progress == 1:
                    break
                if not epoch.is_integer():
                    continue
                if (started := clock.seconds()) < next_check:
                    self._folder.log(self._record(epoch))
                    continue
                self._check(self._record(epoch), val)
                took = clock.seconds() - started
                clock.reserve = took + _CLOSING_SECONDS
                next_check = clock.seconds() + took / _CHECK_SHARE if self._budget.timed else 0
        self._check(self._record(epoch), val)
        self._close(train)

    def _schedule(self, train: Dataset) -> Iterator[tuple[float, list[Sample]]]:
        """Each batch's images, and how many epochs are done after it."""
        repeats = repeat_factors(train.samples, self._recipe.rare_class_share)
        for epoch in count():
            order = epoch_order(train.samples, repeats, self._recipe.batch_size, self._rng)
            for number, samples in enumerate(order, 1):
                yield epoch + number / len(order), samples

    def _step(self, samples: list[Sample], progress: float) -> None:
        batch = self._batches.make([self._batches.key(sample, self._visits[sample]) for sample in samples])
        self._visits.update(samples)
        with self._runtime.autocast():
            maps = self._network.maps(batch.features)
            losses = self._network.losses(maps, batch.sizes, batch.targets, self._generator)
        parts = torch.stack(list(losses.values()))
        if self._updater.step(parts.sum(), progress):
            self._bad_steps.clear()
            for name, value in zip(losses, parts.tolist(), strict=True):
                self._losses[name].append(value)
        else:
            self._bad_steps.append(samples)
            if len(self._bad_steps) == _MOST_BAD_STEPS:
                raise self._diverged()

    def _diverged(self) -> TrainingError:
        path = self._folder.model_path
        return TrainingError(
            f"the loss was not finite for {len(self._bad_steps)} steps in a row, last on "
            f"{', '.join(str(sample.path) for sample in self._bad_steps[-1])}. "
            f"{f'The last good model is {path}' if path.exists() else 'No model was good enough to save'}. "
            f"Try a learning_rate under {self._recipe.learning_rate:g}, or --precision float32"
        )

    def _record(self, epoch: float) -> dict[str, float]:
        """The mean training losses since the last record."""
        if not self._losses:
            raise self._diverged()
        parts = {name: float(np.mean(values)) for name, values in self._losses.items()}
        self._losses.clear()
        where = {"epoch": epoch, "images_seen": self._visits.total(), "seconds": self._budget.elapsed()}
        return {**where, "loss": sum(parts.values()), **parts}

    def _check(self, record: dict[str, float], val: Dataset) -> None:
        """Evaluate, report, and save the weights if they are the best so far."""
        minutes, seconds = divmod(round(record["seconds"]), 60)
        line = f"{minutes:3}:{seconds:02}  epoch {record['epoch']:5.1f}  loss {record['loss']:.3f}"
        keep = True
        if len(val):
            validation = validate(self._network, self._runtime, self._batches, val)
            figures = validation.figures
            record |= figures
            keep = math.isfinite(figures["val_loss"]) and (
                not self._best or figures["AP"] >= self._best.figures["AP"]
            )
            self._best = validation if keep else self._best
            line += "  val loss {val_loss:.3f}  mAP50 {AP50:.3f}  mAP50-95 {AP:.3f}".format_map(figures)
        if keep:
            save_model(self._network, self._folder.model_path)
        note(line + ("  saved" if keep else ""))
        self._folder.log(record)
        self._folder.plot()

    def _close(self, train: Dataset) -> None:
        if not self._folder.model_path.exists():
            raise TrainingError(
                "the validation loss was never finite, so no model was saved; lower the learning_rate"
            )
        shown = self._best or validate(
            self._network, self._runtime, self._batches, train.holding(train.samples[:PICTURES])
        )
        self._folder.draw(shown.detections)
