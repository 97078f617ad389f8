"""The training loop."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from frcnn.config.recipe import Recipe
from frcnn.evaluation.calibrating import fitted_calibration
from frcnn.model.batch import Batch
from frcnn.model.head import Losses
from frcnn.model.layers import dropout
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime
from frcnn.paper.training.schemes import phases_of
from frcnn.training.calibrating import MIN_HELD_OUT, find_best_thresholds
from frcnn.training.checkpoint import Checkpoint, State, Stop, write_checkpoint
from frcnn.training.data.epochs import epoch_order, repeat_factors
from frcnn.training.data.loading import Loader
from frcnn.training.data.views import ViewKey
from frcnn.training.distill.imitation import Imitation
from frcnn.training.hooks import NO_HOOKS, Hooks
from frcnn.training.optimiser import OptimizerStep
from frcnn.training.phases import Phase
from frcnn.training.plateau import Cooldown, has_plateaued
from frcnn.training.run_folder import RunFolder
from frcnn.training.schedule import Budget, Clock
from frcnn.training.validation import selection_metric, validate
from frcnn.utils.console import log, note, progress_bar
from frcnn.utils.errors import DatasetError, TrainingError
from frcnn.weights.model_file import backbone_tensors, save_model

CLOSING_SECONDS = 3
_MAX_BAD_STEPS = 10  # in a row
_VALIDATION_FRACTION = 0.05  # of a timed run, for validating and saving the best model
_LAST_COOLDOWN = 0.7  # of the schedule; a later one would save next to no time


class _PhaseLosses(nn.Module):
    """A step's forward pass as a module, which is what DDP wraps."""

    def __init__(
        self, network: Network, phase: Phase, feature_dropout: float, imitation: Imitation | None
    ) -> None:
        super().__init__()
        self.network = network
        self.phase = phase
        self.feature_dropout = feature_dropout
        self.imitation = imitation

    def forward(self, batch: Batch, keys: Sequence[ViewKey], generator: torch.Generator) -> Losses:
        features = [dropout(level, self.feature_dropout, generator) for level in self.network.features(batch)]
        maps = self.network.feature_maps(replace(batch, features=features))
        losses = self.phase.losses(self.network, maps, generator)
        if self.imitation:
            losses["imitation"] = self.imitation.loss(maps.levels, self.network.neck.strides, keys)
        return losses


class Loop:
    """Trains a network until the budget is spent, keeping its best weights in the run's folder.

    Under torchrun each process learns from its own images. Whatever depends on a clock is decided together.
    """

    def __init__(
        self,
        network: Network,
        runtime: Runtime,
        recipe: Recipe,
        loader: Loader,
        folder: RunFolder,
        state: State,
        hooks: Hooks = NO_HOOKS,
        *,
        keeps_best: bool = True,
        imitation: Imitation | None = None,
    ) -> None:
        """Without `keeps_best`, validation only reports, and the last weights are kept."""
        self.network = network
        self._runtime = runtime
        self._group = runtime.group
        self._recipe = recipe
        self._loader = loader
        self._folder = folder
        self._state = state
        self._hooks = hooks
        self._phases = phases_of(network, recipe)
        self._keeps_best = keeps_best
        self._imitation = imitation
        for index in range(state.phase + 1):  # a resumed run's network goes through the same changes
            self._begin_phase(index)
        seed = loader.views.seed + self._group.rank
        self._rng = np.random.default_rng(seed)
        self._generator = torch.Generator().manual_seed(seed)
        self._bad_steps: list[Sequence[ViewKey]] = []  # the batches since the last finite loss

    def restore(self, checkpoint: Checkpoint) -> None:
        self.network.load_state_dict(checkpoint.weights, strict=False)  # it holds no frozen backbone
        self._updater.load_state(checkpoint.updater)
        self._generator.set_state(checkpoint.generators[self._group.rank])
        self._rng.bit_generator.state = self._state.order_state or self._rng.bit_generator.state

    def run(self, budget: Budget, stop: Stop) -> None:
        state = self._state
        clock = Clock(budget, self._state.training_seconds)
        stop.patient = True
        next_checkpoint = -math.inf  # the first is written at once, to keep the work that went into the cache
        with progress_bar() as bar:
            task = bar.add_task("Training", total=1)
            for epoch, keys, batch in self._steps():
                self._step(keys, batch)
                votes = (
                    clock.progress(epoch, state.reserve),
                    Cooldown(*state.cooldown).progress_at(clock.seconds()) if state.cooldown else 0,
                    clock.seconds() >= state.next_check,
                    time.monotonic() >= next_checkpoint,
                    stop.asked,
                )
                *progress, may_validate, must_save, must_stop = np.max(
                    self._group.all_gather(votes), 0
                ).tolist()
                state.progress = max(progress)
                bar.update(task, completed=state.progress, description=f"Training, epoch {math.ceil(epoch)}")
                # Before the last phase there is no detector to score.
                in_last_phase = state.phase == len(self._phases) - 1
                if state.progress == 1 and in_last_phase:
                    break
                if epoch.is_integer() and state.losses:  # without a finite step, nothing has changed
                    validating = may_validate and in_last_phase
                    self._end_epoch(epoch, budget, clock, validating)
                    if self._call_hook(may_stop=in_last_phase):
                        self._end_early(epoch, budget, is_validated=validating)
                        return
                if state.progress * len(self._phases) >= state.phase + 1:
                    state.phase += 1
                    self._begin_phase(state.phase)
                if must_save or must_stop:
                    state.seconds = budget.elapsed()
                    state.training_seconds = clock.seconds()
                    self._save_checkpoint()
                    next_checkpoint = time.monotonic() + self._recipe.checkpoint_seconds
                if must_stop:
                    raise KeyboardInterrupt
        if not (state.losses or state.records):
            raise self._diverged()
        self._record(epoch, budget, validating=True)
        self._call_hook(may_stop=True)

    def save_last_step(self, budget: Budget, stop: Stop) -> None:
        """Keep all that was learned, before further work that may be stopped at any moment."""
        self._state.seconds = budget.elapsed()
        self._save_checkpoint()
        stop.patient = False
        if stop.asked:
            raise KeyboardInterrupt

    def keep_present_weights(self, budget: Budget) -> None:
        """Validate and save weights that were changed after the last step, whatever they score."""
        self._state.best = None
        self._record(self._state.records[-1]["epoch"], budget, validating=True)
        self._call_hook(may_stop=True)

    def _call_hook(self, may_stop: bool) -> bool:
        """Give the newest record to the user's function, and tell every process whether to stop."""
        asked = self._group.from_rank_zero(lambda: self._hooks.asks_to_stop(self._state.records[-1]))
        if asked and not may_stop:
            log.warning("on_epoch asked to stop, but there is no detector before the scheme's last step")
        return asked and may_stop

    def _end_early(self, epoch: float, budget: Budget, is_validated: bool) -> None:
        note(f"on_epoch ended the run after epoch {epoch:g}.")
        self._state.progress = 1
        if not is_validated:
            self._record(epoch, budget, validating=True)
        elif self._group.is_rank_zero:
            self._folder.log(self._state.records, last=True)

    def _begin_phase(self, index: int) -> None:
        phase = self._phases[index]
        recipe = self._recipe
        phase.begin(self.network, recipe.trained_stages)
        self._losses: nn.Module = _PhaseLosses(
            self.network, phase, recipe.augmentation.feature_dropout, self._imitation
        )
        if self._group.size > 1:
            from frcnn.model.distributed import data_parallel  # not every build of PyTorch can import it

            self._losses = data_parallel(self._losses)
        self._updater = OptimizerStep(self.network, recipe, self._runtime)
        if len(self._phases) > 1 and index == self._state.phase:
            note(f"Step {index + 1} of {len(self._phases)}: {phase.name}.")

    def _steps(self) -> Iterator[tuple[float, Sequence[ViewKey], Batch]]:
        """For each step, how many epochs are done after it, the keys of its views, and its batch."""
        state = self._state
        samples = {image: self._loader.views.samples[image] for image in state.train}
        repeats = repeat_factors(list(samples.values()), self._recipe.repeat_factor_threshold)
        while True:
            state.order_state = dict(self._rng.bit_generator.state)
            fixed = self._keys_for_epoch()
            scales = {image: self._loader.views.scale(key) for image, key in fixed.items()}
            order = epoch_order(samples, repeats, self._recipe.batch_size, self._rng, scales)
            # A process that runs out of images starts over, to stay in step.
            length = max(self._group.all_gather(len(order)))
            # The loader reads ahead, so the plan counts its visits apart from those that a checkpoint holds.
            visits = Counter(state.visits)
            plan = []
            for step in range(state.steps, length):
                images = order[step % len(order)]
                plan.append([fixed.get(image) or self._loader.key(image, visits[image]) for image in images])
                visits.update(images)
            batches = self._loader.batches(plan)
            for keys in plan:
                state.steps += 1
                yield state.epochs + state.steps / length, keys, next(batches)
            state.epochs = state.epochs + 1
            state.steps = 0

    def _keys_for_epoch(self) -> dict[int, ViewKey]:
        """In multi-scale training an image's view decides its batch, and so is fixed as the epoch begins."""
        images = self._state.train if self._recipe.augmentation.scales else ()
        return {image: self._loader.key(image, self._state.epochs) for image in images}

    def _step(self, keys: Sequence[ViewKey], batch: Batch) -> None:
        state = self._state
        if 2 * len(self._loader.unreadable) > len(state.train) + len(state.val):
            raise DatasetError(
                "most of the images can no longer be read; restore them, and repeat the command with --resume"
            )
        for key in keys:
            state.visits[key.image] = state.visits.get(key.image, 0) + 1
        for part in self._phases[state.phase].updates(batch) if self._recipe.batch_size > 1 else [batch]:
            with self._group.guard():
                with self._runtime.autocast():
                    losses = self._losses(part, keys, self._generator)
                values = self._updater.step(losses, state.progress * len(self._phases) - state.phase)
            if values is None:
                self._bad_steps.append(keys)
                if len(self._bad_steps) == _MAX_BAD_STEPS:
                    raise self._diverged()
                continue
            # In float16 the loss scaler overflows now and then by design.
            if self._bad_steps and self._runtime.dtype != torch.float16:
                log.warning("the loss was not finite on %s; that step was skipped", self._last_bad_files())
            self._bad_steps.clear()
            for name, value in values.items():
                state.losses.setdefault(name, []).append(value)

    def _last_bad_files(self) -> str:
        return ", ".join(str(self._loader.views.samples[key.image].path) for key in self._bad_steps[-1])

    def _diverged(self) -> TrainingError:
        path = self._folder.model_path
        count = len(self._bad_steps)
        steps = f"for {count} steps in a row" if count == _MAX_BAD_STEPS else "in any step"
        return TrainingError(
            f"the loss was not finite {steps}, last on {self._last_bad_files()}. "
            f"{f'The last good model is {path}' if path.exists() else 'No model was good enough to save'}. "
            f"Try a learning_rate under {self._recipe.learning_rate:g}, or --precision float32"
        )

    def _end_epoch(self, epoch: float, budget: Budget, clock: Clock, validating: bool) -> None:
        state = self._state
        started = clock.seconds()
        self._record(epoch, budget, validating)
        if validating and budget.timed:
            took = clock.seconds() - started
            state.reserve = took + CLOSING_SECONDS
            state.next_check = clock.seconds() + took / _VALIDATION_FRACTION
            if self._keeps_best and not state.cooldown:
                self._cool_down_on_a_plateau(clock)

    def _cool_down_on_a_plateau(self, clock: Clock) -> None:
        state = self._state
        if state.progress < _LAST_COOLDOWN and has_plateaued(state.records, self._recipe.patience):
            state.cooldown = clock.seconds(), state.progress
            note(
                "The validation AP has stopped improving, so the learning rate now falls to zero "
                "and the run ends early. To use all the time, --set patience=0."
            )

    def _record(self, epoch: float, budget: Budget, validating: bool) -> None:
        """Log the mean losses since the last record, and perhaps validate."""
        state = self._state
        means = {name: float(np.mean(values)) for name, values in state.losses.items()}
        record = {
            "epoch": epoch,
            "images_seen": sum(self._group.all_gather(sum(state.visits.values()))),
            "seconds": budget.elapsed(),
            "loss": sum(means.values()) if means else state.records[-1]["loss"],
            **means,
        }
        state.losses.clear()
        state.records.append(record | self._validate(record) if validating else record)
        if self._group.is_rank_zero:
            self._folder.log(state.records, last=state.progress == 1)

    def _validate(self, record: dict[str, float]) -> dict[str, float]:
        """Score the weights, report, and save them if they are the best so far."""
        minutes, seconds = divmod(round(record["seconds"]), 60)
        line = f"{minutes:3}:{seconds:02}  epoch {record['epoch']:5.1f}  loss {record['loss']:.3f}"
        keep = True
        best = self._state.best
        figures = {}
        if validation := validate(self.network, self._runtime, self._loader, self._state.val):
            figures = validation.figures
            is_best = best is None or selection_metric(figures) >= best
            keep = math.isfinite(figures["val_loss"]) and (is_best or not self._keeps_best)
            self._state.best = selection_metric(figures) if keep else best
            line += "  val loss {val_loss:.3f}  AP50 {AP50:.3f}  AP {AP:.3f}".format_map(figures)
            if "mask_AP" in figures:
                line += "  mask AP50 {mask_AP50:.3f}  mask AP {mask_AP:.3f}".format_map(figures)
            if not self._keeps_best:
                line += " (on too few images to trust)"
        if keep and self._group.is_rank_zero:
            if validation:
                if len(validation.case.dataset) >= MIN_HELD_OUT and self._recipe.scheme != "masks":
                    self.network.calibration = fitted_calibration(validation.case)
                find_best_thresholds(self.network, validation.case)
            save_model(self.network, self._folder.model_path)
        note(line + ("  saved" if keep else ""))
        return figures

    def _save_checkpoint(self) -> None:
        states, generators = zip(
            *self._group.all_gather((self._state, self._generator.get_state())), strict=True
        )
        if self._group.is_rank_zero:
            frozen = {} if self._recipe.trained_stages else backbone_tensors(self.network)
            weights = {
                name: weight.detach()
                for name, weight in self.network.named_parameters()
                if name not in frozen
            }
            write_checkpoint(
                self._folder.checkpoint_path, Checkpoint(weights, self._updater.state(), states, generators)
            )
