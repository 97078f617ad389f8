"""The training loop."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from frcnn.core.console import note, progress_bar
from frcnn.core.errors import TrainingError
from frcnn.core.recipe import Recipe
from frcnn.core.schemes import Stage, stages_of
from frcnn.core.team import team
from frcnn.data.dataset import Dataset, Sample
from frcnn.model.layers import drop
from frcnn.model.network import FasterRcnn
from frcnn.model.runtime import Runtime
from frcnn.training.batches import Batches
from frcnn.training.checkpoint import State, Stop, write_checkpoint
from frcnn.training.optimiser import Updater
from frcnn.training.order import epoch_order, repeat_factors
from frcnn.training.run_folder import RunFolder
from frcnn.training.schedule import Budget, Clock
from frcnn.training.validation import validate
from frcnn.weights.model_file import save_model

CLOSING_SECONDS = 3
_MOST_BAD_STEPS = 10  # in a row
_CHECK_SHARE = 0.05  # of a timed run, for evaluating and saving
_CHECKPOINT_SECONDS = 45


class _Losses(nn.Module):
    """A step's forward pass as a module, which is what DistributedDataParallel wraps."""

    def __init__(
        self, network: FasterRcnn, runtime: Runtime, batches: Batches, stage: Stage, dropout: float
    ) -> None:
        super().__init__()
        self.network, self.runtime, self.batches = network, runtime, batches
        self.stage, self.dropout = stage, dropout

    def forward(self, visits: Sequence[tuple[Sample, int]], generator: torch.Generator) -> dict[str, Tensor]:
        batch = self.batches.make([self.batches.key(*visit) for visit in visits])
        features = [drop(x.movedim(1, -1), self.dropout, generator).movedim(-1, 1) for x in batch.features]
        with self.runtime.autocast():
            maps = self.network.maps(features)
            return self.network.losses(maps, batch.sizes, batch.targets, generator, self.stage)


class Loop:
    """Trains a network until the budget is spent, keeping its best weights in the run's folder.

    In a team each process learns from its own images. Whatever depends on a clock is decided together.
    """

    def __init__(
        self,
        network: FasterRcnn,
        runtime: Runtime,
        recipe: Recipe,
        batches: Batches,
        folder: RunFolder,
        state: State,
        seed: int,
    ) -> None:
        self._network, self._runtime, self._recipe = network, runtime, recipe
        self._batches, self._folder, self._state = batches, folder, state
        self._stages = stages_of(network.spec, recipe)
        self._first_weights = {
            name: tensor.clone()
            for name, tensor in network.state_dict().items()
            if len(self._stages) > 1 and name.startswith(("backbone.", "neck."))
        }
        for index in range(state.stage + 1):  # a resumed run's network goes through the same changes
            self._begin(index)
        seed += team().rank
        self._rng, self._generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
        self._bad_steps: list[list[Sample]] = []  # the batches since the last finite loss

    @property
    def _in_last_stage(self) -> bool:
        return self._state.stage == len(self._stages) - 1

    def _begin(self, index: int) -> None:
        network, recipe, stage = self._network, self._recipe, self._stages[index]
        if stage.begins == "apart":
            network.give_rpn("backbone" if recipe.trained_stages else "neck")
            network.load_state_dict(self._first_weights, strict=False)
        elif stage.begins == "together":
            network.give_rpn("nothing")
        network.let_learn(stage, recipe.trained_stages)
        losses = _Losses(network, self._runtime, self._batches, stage, recipe.augmentation.feature_dropout)
        self._losses = DistributedDataParallel(losses) if team().size > 1 else losses
        self._updater = Updater(network, recipe, self._runtime)
        if len(self._stages) > 1 and index == self._state.stage:
            note(f"Step {index + 1} of {len(self._stages)}: {stage.name}.")

    def restore(self, checkpoint: dict[str, Any]) -> None:
        # A checkpoint holds no frozen backbone.
        self._network.load_state_dict(checkpoint["weights"], strict=False)
        self._updater.load_state(checkpoint["updater"])
        self._generator.set_state(checkpoint["generators"][team().rank])
        self._rng.bit_generator.state = self._state.order_state or self._rng.bit_generator.state

    def run(self, train: Dataset, val: Dataset, budget: Budget, stop: Stop) -> None:
        state, saved_at, stop.patient = self._state, time.monotonic(), True
        clock = Clock(budget, state.training_seconds)
        with progress_bar() as bar:
            task = bar.add_task("Training", total=1)
            for epoch, samples in self._schedule(train):
                for part in self._updates(samples):
                    self._step(part)
                own = (
                    clock.progress(epoch, state.reserve),
                    clock.seconds() >= state.next_check,
                    time.monotonic() - saved_at > _CHECKPOINT_SECONDS,
                    stop.asked,
                )
                state.progress, may_check, must_save, must_stop = np.max(team().gather(own), axis=0).tolist()
                bar.update(task, completed=state.progress, description=f"Training, epoch {math.ceil(epoch)}")
                if state.progress == 1 and self._in_last_stage:
                    break
                may_check = may_check and self._in_last_stage  # before that there is no detector to score
                if epoch.is_integer():
                    started = clock.seconds()
                    self._record(epoch, budget, val if may_check else None)
                    if may_check and budget.timed:
                        took = clock.seconds() - started
                        state.reserve, state.next_check = (
                            took + CLOSING_SECONDS,
                            clock.seconds() + took / _CHECK_SHARE,
                        )
                if state.progress * len(self._stages) >= state.stage + 1:
                    state.stage += 1
                    self._begin(state.stage)
                if epoch.is_integer() or must_save or must_stop:
                    state.seconds, state.training_seconds = budget.elapsed(), clock.seconds()
                    self._save()
                    saved_at = time.monotonic()
                if must_stop:
                    raise KeyboardInterrupt
        self._record(epoch, budget, val)

    def _schedule(self, train: Dataset) -> Iterator[tuple[float, list[Sample]]]:
        """Each batch's images, and how many epochs are done after it."""
        state, repeats = self._state, repeat_factors(train.samples, self._recipe.rare_class_share)
        while True:
            state.order_state = dict(self._rng.bit_generator.state)
            order = epoch_order(train.samples, repeats, self._recipe.batch_size, self._rng)
            length = max(team().gather(len(order)))  # a member that runs out starts over, to stay in step
            while state.steps < length:
                state.steps += 1
                yield state.epochs + state.steps / length, order[(state.steps - 1) % len(order)]
            state.epochs, state.steps = state.epochs + 1, 0

    def _updates(self, samples: list[Sample]) -> list[list[Sample]]:
        """As in the paper, an RPN that learns alone does so from half a batch at a time."""
        if self._stages[self._state.stage].head or self._recipe.batch_size == 1:
            return [samples]
        return [samples[::2], samples[1::2] or samples]  # always two, to stay in step with a team

    def _step(self, samples: list[Sample]) -> None:
        state, numbers = self._state, [self._batches.number_of[sample] for sample in samples]
        visits = [
            (sample, state.visits.get(number, 0)) for sample, number in zip(samples, numbers, strict=True)
        ]
        for number in numbers:
            state.visits[number] = state.visits.get(number, 0) + 1
        with team().guard():
            losses = self._losses(visits, self._generator)
            parts = torch.stack(list(losses.values()))
            finite = self._updater.step(parts.sum(), state.progress * len(self._stages) - state.stage)
        if finite:
            self._bad_steps.clear()
            for name, value in zip(losses, parts.tolist(), strict=True):
                state.losses.setdefault(name, []).append(value)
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

    def _record(self, epoch: float, budget: Budget, val: Dataset | None) -> None:
        """Log the mean losses since the last record. Given `val`, also check the weights."""
        state = self._state
        if not state.losses:
            raise self._diverged()
        parts = {name: float(np.mean(values)) for name, values in state.losses.items()}
        seen = sum(team().gather(sum(state.visits.values())))
        record = {
            "epoch": epoch,
            "images_seen": seen,
            "seconds": budget.elapsed(),
            "loss": sum(parts.values()),
            **parts,
        }
        state.losses.clear()
        state.records.append(record if val is None else self._checked(record, val))
        if team().leads:
            self._folder.log(state.records, last=state.progress == 1)

    def _checked(self, record: dict[str, float], val: Dataset) -> dict[str, float]:
        """Evaluate, report, and save the weights if they are the best so far."""
        minutes, seconds = divmod(round(record["seconds"]), 60)
        line = f"{minutes:3}:{seconds:02}  epoch {record['epoch']:5.1f}  loss {record['loss']:.3f}"
        keep, best = True, self._state.best
        if figures := validate(self._network, self._runtime, self._batches, val):
            keep = math.isfinite(figures["val_loss"]) and (best is None or figures["AP"] >= best)
            self._state.best = figures["AP"] if keep else best
            line += "  val loss {val_loss:.3f}  mAP50 {AP50:.3f}  mAP50-95 {AP:.3f}".format_map(figures)
        if keep and team().leads:
            save_model(self._network, self._folder.model_path)
        note(line + ("  saved" if keep else ""))
        return record | figures

    def _save(self) -> None:
        states, generators = zip(
            *team().gather((asdict(self._state), self._generator.get_state())), strict=True
        )
        if team().leads:
            weights = {
                name: weight.detach()
                for name, weight in self._network.named_parameters()
                if self._recipe.trained_stages or not name.startswith("backbone.")
            }
            content = {
                "weights": weights,
                "updater": self._updater.state(),
                "states": states,
                "generators": generators,
            }
            write_checkpoint(self._folder.checkpoint_path, content)
