"""Everything that is decided before a run's first step, and why."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from frcnn.config.changes import Changes, plain_changes, with_changes
from frcnn.config.presets import Preset
from frcnn.config.recipe import Recipe
from frcnn.config.settings import leaves
from frcnn.config.spec import ModelSpec
from frcnn.data.dataset import Dataset
from frcnn.model.runtime import Runtime
from frcnn.training.budget import Budget
from frcnn.training.plan.options import TrainOptions
from frcnn.utils.console import note


class Choice(NamedTuple):
    """Changes to a preset, by their dotted names."""

    changes: Changes
    reason: str
    is_said: bool = True
    """Whether the user is told at once, and not only in `settings.json`."""
    explains: tuple[str, ...] = ()
    """Settings that get the reason even if the choice leaves them as they were."""


@dataclass(frozen=True)
class TrainPlan:
    options: TrainOptions
    budget: Budget
    runtime: Runtime
    preset: Preset
    train: Dataset
    """The whole dataset, until it has been split."""
    val: Dataset
    leaked: Sequence[Path] = ()
    """The dataset's validation and test images that are too like training images for a fair score."""
    reasons: Mapping[str, str] = field(default_factory=dict)
    """For each setting that rules have decided, their reasons in turn."""
    seconds_before_a_stop: float = 0
    """The part of the budget that a resumed run had already spent on preparing its images."""

    @classmethod
    def as_asked(cls, dataset: Dataset, options: TrainOptions, budget: Budget, runtime: Runtime) -> Self:
        return cls(options, budget, runtime, options.asked_preset(), dataset, dataset.with_samples(()))

    @property
    def model(self) -> ModelSpec:
        return self.preset.model

    @property
    def recipe(self) -> Recipe:
        return self.preset.recipe

    @property
    def first_model(self) -> str | None:
        return self.options.first_model(self.model.backbone)

    @property
    def keeps_best(self) -> bool:
        """Whether validation picks the weights. Otherwise it only reports, and the last are kept."""
        return len(self.val) >= self.recipe.min_validation_images

    def after(self, *rules: Callable[[Self], Choice | None]) -> Self:
        """The plan with each rule's choice in turn. No rule changes a setting that the user has set."""
        plan = self
        for rule in rules:
            # A rule may time the machine, and all processes must get the same answer.
            if choice := plan.runtime.group.from_rank_zero(partial(rule, plan)):
                changes = leaves(plain_changes(choice.changes))
                free = {name: value for name, value in changes.items() if not plan.options.sets(name)}
                plan = plan.with_choice(choice._replace(changes=free))
        return plan

    def with_choice(self, choice: Choice) -> Self:
        present = leaves(msgspec.to_builtins(self.model) | msgspec.to_builtins(self.recipe))
        changes = {name: value for name, value in choice.changes.items() if value != present.get(name)}
        if changes and choice.is_said:
            note(choice.reason)
        reasons = dict(self.reasons)
        for name in dict.fromkeys([*changes, *choice.explains]):
            reasons[name] = f"{reasons.get(name, '')} {choice.reason}".lstrip()
        return replace(self, preset=with_changes(self.preset, changes), reasons=reasons)
