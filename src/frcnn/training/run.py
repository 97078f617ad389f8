"""A training run from start to finish."""

import math
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from frcnn.config.changes import is_set, plain_changes
from frcnn.config.presets import Preset
from frcnn.config.recipe import Recipe
from frcnn.data.dataset import Dataset
from frcnn.data.fingerprints import with_fingerprints_of
from frcnn.data.fitting import audited_input
from frcnn.data.outlines import has_outline
from frcnn.model.effects import check_for_training
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime
from frcnn.paper.training.multibox import with_box_weight_choice
from frcnn.paper.training.proposals import with_proposals
from frcnn.paper.training.svms import SvmTrainer, check_solver, for_fine_tuning, has_svms
from frcnn.structures.provenance import Provenance
from frcnn.training.calibrating import MIN_HELD_OUT, calibrate_with_stand_ins, leaving_time_for_stand_ins
from frcnn.training.checkpoint import Checkpoint, Stop, read_checkpoint, stopping
from frcnn.training.data_check import as_used, report_data
from frcnn.training.design import (
    Request,
    announcement,
    asked_preset,
    first_network,
    fitted_spec,
    scaled_up,
    with_mask_choice,
    with_mirror_choice,
)
from frcnn.training.distill.teacher import Teacher
from frcnn.training.feed import Feed
from frcnn.training.few_photos import suggest_trained_head, with_stronger_views
from frcnn.training.hooks import NO_HOOKS, Hooks
from frcnn.training.loop import CLOSING_SECONDS, Loop
from frcnn.training.migrations import migrated_checkpoint
from frcnn.training.plan.splits import Splits, checkable_images, choose_splits
from frcnn.training.resumed_splits import resumed_splits
from frcnn.training.run_folder import FREE_SETTINGS, PICTURES, RunFolder
from frcnn.training.schedule import Budget
from frcnn.training.validation import affordable_validation, predict
from frcnn.utils.console import count_of_classes, note
from frcnn.utils.errors import TrainingError
from frcnn.weights.model_file import load_model, read_header, read_tensors, save_model
from frcnn.weights.sources import model_path

_CHECKING_FRACTION = 0.05  # of a timed run, for decoding the images of one split to check them
_PROPOSING_FRACTION = 0.4  # and for finding proposals by a classical method


def run_training(
    dataset: Dataset,
    out: Path,
    request: Request,
    budget: Budget,
    runtime: Runtime,
    resume: bool,
    hooks: Hooks = NO_HOOKS,
) -> Network:
    """Train a detector into the folder `out`, and return it with its best weights."""
    folder = RunFolder(out, runtime.group.rank, tensorboard=bool(hooks.log))
    run = _Run(dataset, folder, request, budget, runtime, hooks)
    # The caller's random state and gradient mode are its own.
    with_gradients = torch.inference_mode(False) if torch.is_inference_mode_enabled() else torch.enable_grad()
    with (
        torch.random.fork_rng(devices=[]),
        with_gradients,
        run.folder.claimed(dataset.files()),
        stopping() as stop,
    ):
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
    hooks: Hooks

    def run(self, resume: bool, stop: Stop) -> Network:
        request = self.request
        folder = self.folder
        on_rank_zero = self.runtime.group.from_rank_zero
        if resume:
            self.dataset = on_rank_zero(
                lambda: folder.as_first_numbered(folder.as_first_joined(self.dataset))
            )
        preset = asked_preset(request)
        asked = self._asked()
        check_solver(preset.model)
        earlier = on_rank_zero(lambda: folder.earlier_settings(asked, self.dataset, resume))
        if on_rank_zero(lambda: folder.finished):
            note(f"The run in {folder.path} is finished.")
            return self._finish()
        checkpoint = on_rank_zero(lambda: read_checkpoint(folder.checkpoint_path)) if earlier else None

        if earlier:
            preset = _as_started(preset, earlier)
            max_images = earlier.get("max_images")
        else:
            preset = with_mask_choice(preset, request, self.dataset)
            if request.checks_changes:
                check_for_training(preset, request.changes, has_teacher=bool(request.teacher))
            preset = with_mirror_choice(preset, request.changes, self.dataset.classes)
            preset = with_box_weight_choice(preset, request.changes)
            max_images = on_rank_zero(
                lambda: checkable_images(self.dataset, _CHECKING_FRACTION * self.budget.seconds_left())
            )
        teacher = Teacher.of(request, self.dataset, self.runtime)
        splits = self._splits(preset, max_images, is_resumed=bool(earlier))
        train, val, preset = self._prepare(preset, splits, is_fitted=bool(earlier))
        network = first_network(preset.model, train, request).to(self.runtime.device)
        if preset.recipe.scheme == "masks" and request.weights:  # whose boxes and scores stay as they are
            network.calibration = read_header(model_path(request.weights)).calibration
        note(announcement(network.spec, preset.recipe.trained_stages, request, self.runtime))
        keeps_best = len(val) >= preset.recipe.min_validation_images
        if len(val) and not keeps_best:
            note(
                "So few validation images cannot tell which weights are best, so the last are kept. "
                "To learn from those images too, give --val-split none."
            )
        settings = (earlier or {}) | {"data": str(self.dataset.path), **asked, "runtime": str(self.runtime)}
        settings |= {"model": network.spec, "recipe": preset.recipe, "max_images": max_images}
        if not earlier or (checkpoint and checkpoint.format_version == 1):  # whose features had other names
            folder.clear_scratch()
        if earlier:
            on_rank_zero(lambda: folder.write_settings(settings))
        else:
            on_rank_zero(lambda: folder.write_split(splits))
            settings = on_rank_zero(lambda: folder.begin(settings, self.dataset))
        if teacher:
            train = teacher.with_unlabelled(train, val, preset.recipe.distillation, folder, self.budget)
        fingerprints = with_fingerprints_of(splits.train.samples, network.provenance.fingerprints)
        network.provenance = msgspec.structs.replace(
            network.provenance.with_run((), (), splits.leaked), fingerprints=fingerprints
        )
        try:
            with closing(
                Feed(network, self.runtime, preset.recipe, request.seed, folder, train, val)
            ) as feed:
                self._train(network, preset.recipe, feed, settings, checkpoint, stop, keeps_best, teacher)
        except TrainingError:  # going on would fail again, so the room is freed
            if folder.model_path.exists():
                folder.clear_scratch()
            else:
                folder.finish()
            raise
        return self._finish()

    def _asked(self) -> dict[str, Any]:
        budget = self.budget
        request = self.request
        asked = vars(request) | {
            "changes": plain_changes(request.changes),
            "classes": list(self.dataset.classes),
        }
        for name in ("implied", "scales_up", "chooses_masks", "checks_changes"):
            del asked[name]  # a resumed run keeps its design
        return asked | {
            "epochs": budget.epochs,
            "minutes": budget.minutes,
            "processes": self.runtime.group.size,
        }

    def _splits(self, preset: Preset, max_images: int | None, is_resumed: bool) -> Splits:
        request = self.request
        asked = self.dataset, request.train_split, request.val_split, preset.recipe, max_images
        outlines = preset.model.head.mask_head.enabled
        if is_resumed:
            names = self.runtime.group.from_rank_zero(self.folder.read_split)
            return resumed_splits(names, *asked, outlines=outlines)
        start = Provenance()
        if request.first_model:
            start = read_header(model_path(request.first_model)).provenance
        return choose_splits(*asked, outlines=outlines, start=start)

    def _prepare(self, preset: Preset, splits: Splits, is_fitted: bool) -> tuple[Dataset, Dataset, Preset]:
        """The images to learn from and to validate on, and a preset that suits them."""
        request = self.request
        spec = preset.model
        recipe = preset.recipe
        train, val, mended, _ = splits
        classes = count_of_classes(len(set(train.all_objects()["label"].tolist())))
        note(
            f"{len(train)} training images with {len(train.all_objects())} objects of {classes}, "
            f"and {len(val)} validation images."
        )
        if spec.head.mask_head.enabled and (bare := (~has_outline(train.all_objects())).sum()):
            note(f"{bare} of the training objects have no outline, so they teach only the boxes.")
        if not is_fitted:
            designed = self.runtime.group.from_rank_zero(lambda: self._design(preset, train))
            spec = designed.model
            recipe = with_stronger_views(designed, request, len(train), self.budget)
            suggest_trained_head(request, len(train))
        audited = spec.input
        if not (is_set("input.long_side", request.changes) or is_fitted):
            audited = audited_input(preset, train.with_samples(train.samples + val.samples))
        report_data(as_used(train, val), len(self.dataset.warnings) + mended, audited, spec.input)
        if spec.outside_proposals:  # a resumed run must find the images that it started with
            seconds = math.inf if is_fitted else _PROPOSING_FRACTION * self.budget.seconds_left()
            train, val = self.runtime.group.from_rank_zero(lambda: with_proposals(train, val, spec, seconds))
        return train, val, Preset(spec, recipe)

    def _design(self, preset: Preset, train: Dataset) -> Preset:
        fitted = fitted_spec(preset, self.request.changes, train, self.budget, self.runtime)
        return scaled_up(Preset(fitted, preset.recipe), self.request, train, self.budget, self.runtime)

    def _train(
        self,
        network: Network,
        recipe: Recipe,
        feed: Feed,
        settings: dict[str, object],
        checkpoint: Checkpoint | None,
        stop: Stop,
        keeps_best: bool,
        teacher: Teacher | None,
    ) -> None:
        runtime = self.runtime
        folder = self.folder
        budget = self.budget
        if checkpoint:
            state = checkpoint.states[runtime.group.rank]
            started = time.monotonic()
            loader = feed.resume(state)
            # Whatever had to be cached again was paid for once already.
            budget = replace(budget, started=budget.started - state.seconds + time.monotonic() - started)
            note(
                f"Going on from step {state.steps} of epoch {state.epochs + 1}, "
                f"at {state.progress:.0%} of the learning rate's schedule."
            )
        else:
            state, loader = feed.start(budget)
            state.val, seconds = affordable_validation(network, runtime, loader, state.val, budget)
            state.reserve = seconds + CLOSING_SECONDS
            used = feed.images_used(state)
            runtime.group.from_rank_zero(lambda: folder.write_settings(settings | used))

        network.provenance = network.provenance.with_run(*feed.files_used(state))
        imitation = teacher.imitation(loader.views, recipe.distillation) if teacher else None
        loop = Loop(
            network,
            runtime,
            recipe,
            loader,
            folder,
            state,
            self.hooks,
            keeps_best=keeps_best,
            imitation=imitation,
        )
        if checkpoint:
            loop.restore(migrated_checkpoint(checkpoint, network, recipe))
            checkpoint.weights.clear()
        lacks_held_out = sum(runtime.group.all_gather(len(state.val))) < MIN_HELD_OUT
        needs_stand_ins = lacks_held_out and recipe.scheme != "masks"
        learning = leaving_time_for_stand_ins(budget) if needs_stand_ins else budget
        if not (has_svms(network.spec) and state.progress == 1):  # or only the SVMs were still to come
            loop.run(for_fine_tuning(network.spec, learning), stop)
        if has_svms(network.spec):
            loop.save_last_step(budget, stop)
            images = [image for part in runtime.group.all_gather(state.train) for image in part]
            SvmTrainer(network, runtime, loader).fit(images, learning.seconds_left() - state.reserve)
            loop.keep_present_weights(budget)
        if runtime.group.is_rank_zero:
            if not folder.model_path.exists():
                raise TrainingError(
                    "the validation loss was never finite, so no model was saved; lower the learning_rate"
                )
            network.load_state_dict(read_tensors(folder.model_path))
            network.calibration = read_header(folder.model_path).calibration
            if needs_stand_ins:
                calibrate_with_stand_ins(network, runtime, loader, state, budget)
                save_model(network, folder.model_path)
            note(f"The model's default threshold is {network.calibration.threshold:g}.")
            shown, _ = predict(network, runtime, loader, (state.val or state.train)[:PICTURES])
            folder.draw(shown, network.calibration)

    def _finish(self) -> Network:
        # The other machines of a group may not see rank 0's folder.
        best = self.runtime.group.from_rank_zero(lambda: load_model(self.folder.model_path))
        self.folder.finish()
        return best


def _as_started(asked: Preset, earlier: Mapping[str, Any]) -> Preset:
    """The preset that a run was started with, whatever that name stands for today."""
    started = msgspec.convert({key: earlier[key] for key in ("model", "recipe")}, Preset)
    free = {name: getattr(asked.recipe, name) for name in FREE_SETTINGS}
    return Preset(started.model, msgspec.structs.replace(started.recipe, **free))
