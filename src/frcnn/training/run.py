"""A training run from start to finish."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors.torch import load_file

from frcnn.core.console import note
from frcnn.core.errors import DatasetError, SettingError, TrainingError
from frcnn.core.presets import DEFAULT_PRESET, Preset, preset_named, recipe_for, with_changes
from frcnn.core.recipe import Recipe
from frcnn.core.spec import ModelSpec
from frcnn.core.team import team
from frcnn.data.audit import audit
from frcnn.data.dataset import Dataset
from frcnn.data.fitting import fit_to_objects, wanted_input
from frcnn.data.problems import summarise
from frcnn.model.network import FasterRcnn
from frcnn.model.runtime import Runtime
from frcnn.training.batches import Batches, CachedBatches
from frcnn.training.cache import FeatureCache
from frcnn.training.checkpoint import State, Stop, read_checkpoint, stopping
from frcnn.training.loop import CLOSING_SECONDS, Loop
from frcnn.training.pacing import affordable_input
from frcnn.training.proposals import with_proposals
from frcnn.training.run_folder import PICTURES, RunFolder, fingerprints
from frcnn.training.schedule import Budget
from frcnn.training.splits import as_used, choose_splits
from frcnn.training.tiling import Tiler
from frcnn.training.validation import affordable_validation, predict
from frcnn.training.warming import VALIDATION_SHARE, warm_cache
from frcnn.weights.model_file import load_model, read_header
from frcnn.weights.pretrained import fetch, load_pretrained
from frcnn.weights.sources import model_path
from frcnn.weights.transfer import start_from

_CUTTING_SHARE = 0.05  # of a timed run, for the tiles of each split


@dataclass(frozen=True)
class Request:
    """What the user asked for, which a resumed run must repeat."""

    preset: str | None
    """Without one, the design is that of `weights`."""
    changes: Mapping[str, object]
    train_split: str | None
    val_split: str | None
    seed: int
    weights: str | None = None


def run_training(
    dataset: Dataset, out: Path, request: Request, budget: Budget, runtime: Runtime, resume: bool
) -> FasterRcnn:
    """Train a detector into the folder `out`, and return it with its best weights."""
    run = _Run(dataset, RunFolder(out), request, budget, runtime)
    with stopping() as stop:
        try:
            return run.run(resume, stop)
        except KeyboardInterrupt:
            note(f"Stopped. To go on from what is saved in {out}, repeat the command with --resume.")
            raise


@dataclass
class _Run:
    dataset: Dataset
    folder: RunFolder
    request: Request
    budget: Budget
    runtime: Runtime

    def run(self, resume: bool, stop: Stop) -> FasterRcnn:
        request, folder, budget = self.request, self.folder, self.budget
        preset = with_changes(self._starting_point(), request.changes)
        asked = vars(request) | {"epochs": budget.epochs, "minutes": budget.minutes, "processes": team().size}
        asked |= {"changes": dict(request.changes), "classes": self.dataset.classes}
        data = fingerprints(self.dataset)
        earlier = team().from_leader(
            lambda: folder.earlier_settings(msgspec.to_builtins(asked), data, resume)
        )
        if team().from_leader(lambda: folder.finished):
            note(f"The run in {folder.path} is finished.")
            return self._finish()
        checkpoint = team().from_leader(lambda: read_checkpoint(folder.checkpoint_path) if earlier else None)

        train, val, spec = self._prepare(preset, earlier)
        torch.manual_seed(request.seed)
        network = FasterRcnn(spec, train.classes)
        if request.weights:
            start_from(network, load_model(model_path(request.weights)), request.weights)
        elif spec.backbone.weights:
            load_pretrained(network, fetch(spec.backbone.weights))
        network.to(self.runtime.device)
        tiles = f", in tiles of {spec.input.tile}," if spec.input.tile else ""
        name, side = (
            request.preset or spec.backbone.architecture,
            min(spec.input.short_side or spec.input.long_side, spec.input.long_side),
        )
        note(f"Training {name} at {side} pixels{tiles} on {self.runtime}.")
        settings = {"data": str(self.dataset.path), **asked, "runtime": str(self.runtime)}
        settings |= {"model": spec, "recipe": preset.recipe}
        if not earlier:
            folder.clear_scratch()
            team().from_leader(lambda: folder.begin(settings, data))
        try:
            return self._train(network, preset.recipe, train, val, settings, checkpoint, stop)
        except TrainingError:  # going on would fail again, so the room is freed
            folder.clear_scratch() if folder.model_path.exists() else folder.finish()
            raise

    def _starting_point(self) -> Preset:
        if self.request.preset or not self.request.weights:
            return preset_named(self.request.preset or DEFAULT_PRESET)
        spec = read_header(model_path(self.request.weights)).spec
        # What belongs to the other model's data or run, and not to its design.
        fresh = {"input.tile": 0, "input.antialias": True, "head.spare_logits": 0, "rpn.own": "nothing"}
        return Preset(with_changes(spec, fresh), recipe_for(spec))

    def _prepare(self, preset: Preset, earlier: dict[str, Any] | None) -> tuple[Dataset, Dataset, ModelSpec]:
        """The images to learn from and to validate on, and a specification that suits them."""
        request = self.request
        train, val, mended = choose_splits(
            self.dataset, request.train_split, request.val_split, preset.recipe.held_out_share
        )
        note(
            f"{len(train)} training images with {len(train.all_objects())} objects of {len(train.classes)} "
            f"classes, and {len(val)} validation images."
        )
        spec = (
            msgspec.convert(earlier["model"], ModelSpec)
            if earlier
            else team().from_leader(lambda: self._fitted(preset, train))
        )
        summarise(problems := audit(as_used(train, val), spec.input))
        count = len(self.dataset.warnings) + mended + len(problems)
        note(
            f"Data check: {count} to look at; `frcnn data check` says how to mend them."
            if count
            else "Data check: no problems."
        )
        return with_proposals(train, spec), with_proposals(val, spec), spec

    def _fitted(self, preset: Preset, train: Dataset) -> ModelSpec:
        """The preset's specification fitted to the data, but for the fields that the user has set."""
        spec, changes, budget = preset.model, self.request.changes, self.budget
        if preset.recipe.scheme == "full-joint" and spec.pooler.kind == "max":
            note("Full joint training pools with RoIAlign, since a maximum has no gradient for its box.")
            spec = with_changes(spec, {"pooler.kind": "align"})
        if spec.rpn.own != "nothing":
            raise SettingError("rpn.own follows from the scheme; use --set scheme=unshared")
        if not preset.recipe.fits_data:
            return spec
        size = spec.input
        if not changes.keys() & {"input", "input.long_side"}:
            size = wanted_input(spec.input, train, may_tile="input.tile" not in changes)
            if budget.timed and not size.tile:
                seconds = (
                    max(budget.seconds_left(), 0) * preset.recipe.cache.time_share * (1 - VALIDATION_SHARE)
                )
                # A backbone that learns runs in every epoch, and backwards too.
                seconds *= team().size / (10 if preset.recipe.trained_stages else 1)
                stand_in = FasterRcnn(spec, train.classes).to(self.runtime.device)
                size = affordable_input(size, stand_in, self.runtime, train, seconds)
        spec = fit_to_objects(msgspec.structs.replace(spec, input=size), train)
        return with_changes(msgspec.structs.replace(preset, model=spec), changes).model

    def _train(
        self,
        network: FasterRcnn,
        recipe: Recipe,
        train: Dataset,
        val: Dataset,
        settings: dict[str, object],
        checkpoint: dict[str, Any] | None,
        stop: Stop,
    ) -> FasterRcnn:
        runtime, folder, budget, seed = self.runtime, self.folder, self.budget, self.request.seed
        tiler = Tiler(network.spec.input, folder.scratch / "tiles") if network.spec.input.tile else None
        if tiler:
            train, val = tiler.tiled(train), tiler.tiled(val)
        if len(train) < team().size:
            raise DatasetError(f"there are fewer training images than the {team().size} processes")
        samples, wanted = train.samples + val.samples, len(val)
        if recipe.trained_stages:
            batches = Batches(network, runtime, samples, recipe.augmentation, seed)
        else:
            cache = FeatureCache(recipe.cache, Path(recipe.cache.folder or folder.scratch / "features"))
            batches = CachedBatches(network, runtime, samples, recipe.augmentation, seed, cache)

        if checkpoint:
            state = State(**checkpoint["states"][team().rank])
            train, val = (
                train.holding(samples[number] for number in own) for own in (state.train, state.val)
            )
            if tiler:
                tiler.cut(train.holding(train.samples + val.samples), deadline=float("inf"))
            batches.view_counts = state.view_counts
            budget = replace(budget, started=budget.started - state.seconds)
            note(f"Going on from step {state.steps} of epoch {state.epochs + 1}, at {state.progress:.0%}.")
        else:
            train, val = (own.holding(own.samples[team().rank :: team().size]) for own in (train, val))
            if tiler:
                train, val = (
                    tiler.cut(own, time.monotonic() + _CUTTING_SHARE * budget.seconds_left())
                    for own in (train, val)
                )
            if isinstance(batches, CachedBatches):
                train, val = warm_cache(batches, train, val, recipe.cache, budget, seed)
            val, val_seconds = affordable_validation(network, runtime, batches, val, budget)
            numbers = ([batches.number_of[sample] for sample in own.samples] for own in (train, val))
            state = State(next(numbers), next(numbers), batches.view_counts, val_seconds + CLOSING_SECONDS)
            validated = [str(samples[number].path) for own in team().gather(state.val) for number in own]
            if len(validated) < wanted:
                note(f"To save time, validation uses {len(validated)} of its {wanted} images.")
            used = {"training_images": sum(team().gather(len(train))), "validation_images": validated}
            team().from_leader(lambda: folder.write_settings(settings | used))

        loop = Loop(network, runtime, recipe, batches, folder, state, seed)
        if checkpoint:
            loop.restore(checkpoint)
            checkpoint.clear()
        loop.run(train, val, budget, stop)
        if team().leads:
            if not folder.model_path.exists():
                raise TrainingError(
                    "the validation loss was never finite, so no model was saved; lower the learning_rate"
                )
            network.load_state_dict(load_file(folder.model_path))
            folder.draw(predict(network, runtime, batches, (val.samples or train.samples)[:PICTURES])[0])
        return self._finish()

    def _finish(self) -> FasterRcnn:
        # The other machines of a team may not see the leader's folder.
        best = team().from_leader(lambda: load_model(self.folder.model_path))
        self.folder.finish()
        return best
