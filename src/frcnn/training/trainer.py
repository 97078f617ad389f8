"""The training loop. It only learns: hooks validate, save, log and stop it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import nn

from frcnn.config.recipe import Recipe
from frcnn.model.batch import Batch
from frcnn.model.head import Losses
from frcnn.model.layers import dropout
from frcnn.model.network import Network
from frcnn.training.budget import Budget, Clock
from frcnn.training.data.epochs import epoch_order, repeat_factors
from frcnn.training.data.loading import Loader
from frcnn.training.data.views import ViewKey
from frcnn.training.imprinting import imprint
from frcnn.training.optimiser import OptimizerStep
from frcnn.utils.console import log
from frcnn.utils.errors import DatasetError, TrainingError

Record = dict[str, float]
"""A line of `metrics.jsonl`."""

_MAX_BAD_STEPS = 10  # in a row


@dataclass
class State:
    """One process's place in a run, which a checkpoint keeps. Images are numbered as in its `Views`."""

    train: list[int]
    val: list[int] = field(default_factory=list)
    view_counts: dict[int, int] = field(default_factory=dict)
    """How many views of each image are cached."""
    epochs: int = 0
    steps: int = 0
    """Of the epoch that is under way."""
    order_state: dict[str, Any] | None = None
    """The random state from which that epoch's order was drawn."""
    visits: dict[int, int] = field(default_factory=dict)
    progress: float = 0
    phase: int = 0
    """For a subclass of `Trainer` that learns in several."""
    losses: dict[str, list[float]] = field(default_factory=dict)
    """Since the last record."""
    records: list[Record] = field(default_factory=list)
    best: float | None = None
    """The selection metric of the saved model."""
    seconds: float = 0
    """Of the whole run. The times that follow count from the first step."""
    training_seconds: float = 0
    next_check: float = 0
    """When there is time to validate again."""
    reserve: float = 0
    cooldown: tuple[float, float] | None = None
    """These two are arguments of `Clock.progress`."""


class Hook:
    """Listens to a trainer. Under torchrun every process calls it, so what a clock decides is voted on."""

    def after_epoch(self, trainer: "Trainer") -> None:
        """Called when `trainer.state.records` has gained a record, which the hook may add to."""

    def after_step(self, trainer: "Trainer") -> None:
        """Called after `after_epoch`, if the step ended an epoch."""

    def after_training(self, trainer: "Trainer") -> None:
        pass

    def close(self) -> None:
        """Called however training ends."""


class Trainer:
    """Trains the loader's network on `state.train` until the budget is spent."""

    has_detector = True
    """Whether the network can be scored yet."""

    def __init__(
        self, loader: Loader, recipe: Recipe, state: State, budget: Budget, hooks: Sequence[Hook] = ()
    ) -> None:
        self.loader = loader
        self.network = loader.network
        self.group = loader.runtime.group
        self.recipe = recipe
        self.state = state
        self.budget = budget
        self.hooks = hooks
        self.epoch = float(state.epochs)
        """How many are done, with the fraction of this one."""
        self.is_finished = False
        seed = loader.views.seed + self.group.rank
        self.order_rng = np.random.default_rng(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self._bad_steps: list[Sequence[ViewKey]] = []  # the batches since the last finite loss
        self.choose_weights()
        if not state.visits:
            imprint(loader, state.train)  # before the processes agree on their first weights
        self.start_optimiser()

    def run(self) -> None:
        try:
            self.train(self.budget)
            for hook in self.hooks:
                hook.after_training(self)
        finally:
            for hook in self.hooks:
                hook.close()

    def train(self, budget: Budget) -> None:
        state = self.state
        self.clock = Clock(budget, state.training_seconds)
        batches = self._batches()
        while not self.is_finished:
            self.step(*next(batches))
            progress = self.clock.progress(self.epoch, state.reserve, state.cooldown)
            state.progress = max(self.group.all_gather(progress))
            self.is_finished = state.progress == 1 and self.has_detector
            if self.is_finished or (self.epoch.is_integer() and state.losses):
                self.record()
            for hook in self.hooks:
                hook.after_step(self)

    def step(self, keys: Sequence[ViewKey], batch: Batch) -> None:
        """One forward pass, one backward pass and one update of the weights."""
        with self.group.guard():
            with self.loader.runtime.autocast():
                losses = self._forward(batch)
            values = self.optimiser.step(losses, self.schedule_progress())
        self.take_losses(keys, values)

    def take_losses(self, keys: Sequence[ViewKey], values: dict[str, float] | None) -> None:
        """Keep a step's losses for the next record. None says that they were not finite."""
        if values is None:
            self._bad_steps.append(keys)
            if len(self._bad_steps) == _MAX_BAD_STEPS:
                raise self._diverged(f"for {_MAX_BAD_STEPS} steps in a row")
            return
        # In float16 the loss scaler overflows now and then by design.
        if self._bad_steps and self.loader.runtime.dtype != torch.float16:
            log.warning("the loss was not finite on %s; that step was skipped", self._last_bad_files())
        self._bad_steps.clear()
        for name, value in values.items():
            self.state.losses.setdefault(name, []).append(value)

    def losses(self, batch: Batch) -> Losses:
        return self.network.losses(self.with_backbone_maps(batch, self.generator), self.generator)

    def with_backbone_maps(self, batch: Batch, generator: torch.Generator) -> Batch:
        """The batch with the backbone's maps, after feature dropout. A frozen backbone's are cached."""
        rate = self.recipe.augmentation.feature_dropout
        features = [dropout(level, rate, generator) for level in self.network.features(batch)]
        return replace(batch, features=features)

    def schedule_progress(self) -> float:
        """How far along the learning rate's schedule the next step is."""
        return self.state.progress

    def choose_weights(self) -> None:
        """Choose the weights that learn."""
        self.network.set_trainable_stages(self.recipe.trained_stages)

    def start_optimiser(self) -> None:
        self.optimiser = OptimizerStep(self.network, self.recipe, self.loader.runtime)
        self._forward: Callable[[Batch], Losses] = self.losses
        if self.group.size > 1:
            from frcnn.model.distributed import data_parallel  # not every build of PyTorch can import it

            self._forward = data_parallel(_Forward(self.network, self.losses))

    def record(self) -> None:
        """Record the mean losses since the last record, and tell the hooks."""
        state = self.state
        if not (state.losses or state.records):
            raise self._diverged("in any step")
        means = {name: fmean(values) for name, values in state.losses.items()}
        record = {
            "epoch": self.epoch,
            "images_seen": sum(self.group.all_gather(sum(state.visits.values()))),
            "seconds": self.budget.elapsed(),
            "loss": sum(means.values()) if means else state.records[-1]["loss"],
        }
        state.records.append(record | means)
        state.losses.clear()
        for hook in self.hooks:
            hook.after_epoch(self)

    def _batches(self) -> Iterator[tuple[Sequence[ViewKey], Batch]]:
        """Each step's batch and the keys of its views, epoch after epoch."""
        state = self.state
        while True:
            steps = self._steps_of_epoch()
            length = state.steps + len(steps)
            for keys, batch in zip(steps, self.loader.batches(steps), strict=False):
                if 2 * len(self.loader.unreadable) > len(state.train) + len(state.val):
                    raise DatasetError(
                        "most of the images can no longer be read; "
                        "restore them, and repeat the command with --resume"
                    )
                for key in keys:
                    state.visits[key.image] = state.visits.get(key.image, 0) + 1
                state.steps += 1
                self.epoch = state.epochs + state.steps / length
                yield keys, batch
            state.epochs += 1
            state.steps = 0

    def _steps_of_epoch(self) -> list[list[ViewKey]]:
        """The views of each step that this epoch has yet to take."""
        state = self.state
        loader = self.loader
        state.order_state = dict(self.order_rng.bit_generator.state)
        samples = {image: loader.views.samples[image] for image in state.train}
        repeats = repeat_factors(list(samples.values()), self.recipe.repeat_factor_threshold)
        # In multi-scale training an image's view decides its batch, and so is fixed as the epoch begins.
        is_multi_scale = bool(self.recipe.augmentation.scales) or not self.recipe.augmentation.enlarges
        fixed = {image: loader.key(image, state.epochs) for image in state.train if is_multi_scale}
        scales = {image: loader.views.scale(key) for image, key in fixed.items()}
        order = epoch_order(samples, repeats, self.recipe.batch_size, self.order_rng, scales)
        visits = Counter(state.visits)
        steps = []
        for step in range(state.steps, max(self.group.all_gather(len(order)))):
            images = order[step % len(order)]  # a process that runs out of images starts over
            steps.append([fixed.get(image) or loader.key(image, visits[image]) for image in images])
            visits.update(images)
        return steps

    def _last_bad_files(self) -> str:
        return ", ".join(str(self.loader.views.samples[key.image].path) for key in self._bad_steps[-1])

    def _diverged(self, when: str) -> TrainingError:
        return TrainingError(
            f"the loss was not finite {when}, last on {self._last_bad_files()}. "
            f"Try a learning_rate under {self.recipe.learning_rate:g}, or --precision float32"
        )


class _Forward(nn.Module):
    """A step's forward pass as a module, which is what DDP wraps."""

    def __init__(self, network: Network, losses: Callable[[Batch], Losses]) -> None:
        super().__init__()
        self.network = network
        self.forward = losses
