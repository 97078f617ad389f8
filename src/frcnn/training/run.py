"""A training run from start to finish."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import torch

from frcnn.data.dataset import Dataset
from frcnn.data.groups import with_fingerprints_of
from frcnn.model.network import Network
from frcnn.model.runtime import Runtime
from frcnn.training.budget import FOR_A_SMALLER_SIZE, FOR_STAND_INS, Budget
from frcnn.training.calibrating import calibrate_with_stand_ins
from frcnn.training.checkpoint import Checkpoint, SaveCheckpoints, Stop, stopping
from frcnn.training.data.loading import Loader
from frcnn.training.data.training_data import TrainingData
from frcnn.training.hooks import CoolDownOnPlateau, ProgressBar, WriteMetrics
from frcnn.training.keeping import StayNear, with_old_classes, with_old_labels
from frcnn.training.plan.options import TrainOptions
from frcnn.training.plan.planner import plan_training
from frcnn.training.plan.train_plan import TrainPlan
from frcnn.training.procedure import procedure_of
from frcnn.training.resuming import earlier_run, resumed_plan
from frcnn.training.run_folder import PICTURES, RunFolder
from frcnn.training.smaller_size import is_worth_trying, try_smaller_size
from frcnn.training.teacher import Teacher
from frcnn.training.trainer import Hook, State
from frcnn.training.upgrade import upgraded_checkpoint
from frcnn.training.validation import MIN_HELD_OUT, Validate, predict
from frcnn.training.word_labels import with_word_labels
from frcnn.utils.console import note
from frcnn.weights.model_file import load_model, read_header, read_tensors, save_model


def run_training(
    dataset: Dataset,
    out: Path,
    options: TrainOptions,
    budget: Budget,
    runtime: Runtime,
    resume: bool,
    hooks: Sequence[Hook] = (),
) -> Network:
    """Train a detector into the folder `out`, and return it with its best weights."""
    dataset = with_old_classes(dataset, options) if options.keep_classes else dataset
    group = runtime.group
    folder = RunFolder(out, group)
    # The caller's random state and gradient mode are its own.
    with_gradients = torch.inference_mode(False) if torch.is_inference_mode_enabled() else torch.enable_grad()
    with (
        torch.random.fork_rng(devices=[]),
        with_gradients,
        folder.claimed(dataset.files()),
        stopping() as stop,
    ):
        try:
            earlier = group.from_rank_zero(lambda: earlier_run(folder, dataset, options, resume))
            if group.from_rank_zero(lambda: folder.finished):
                note(f"The run in {out} is finished.")
            else:
                dataset = dataset.with_classes(earlier.classes) if earlier else dataset
                teacher = Teacher.of(options, dataset, runtime)
                labelled = partial(with_word_labels, options, budget, runtime, folder, bool(earlier))
                if earlier:
                    plan = resumed_plan(earlier, labelled(dataset), options, budget, runtime)
                else:
                    plan = plan_training(dataset, options, budget, runtime, labelled)
                network = procedure_of(plan.preset).first_network(plan)
                if not earlier:
                    folder.begin(plan, dataset)
                _train(network, plan, teacher, folder, earlier.checkpoint if earlier else None, hooks, stop)
        except KeyboardInterrupt:
            note(f"Stopped. To go on from what is saved in {out}, repeat the command with --resume.")
            raise
        best = group.from_rank_zero(lambda: load_model(folder.model_path))  # other machines may not see it
        folder.finish()
        return best


def _train(
    network: Network,
    plan: TrainPlan,
    teacher: Teacher | None,
    folder: RunFolder,
    checkpoint: Checkpoint | None,
    hooks: Sequence[Hook],
    stop: Stop,
) -> None:
    procedure = procedure_of(plan.preset)
    folder.update_settings(
        **plan.options.stored(),
        runtime=str(plan.runtime.for_model(network.spec)),
        model=network.spec,
        recipe=plan.recipe,
    )
    fingerprints = with_fingerprints_of(plan.train.samples, network.provenance.fingerprints)
    keeps_classes = procedure.trains_detector and bool(plan.options.keep_classes)
    calibrates = procedure.trains_detector and not keeps_classes  # new photos say little of the old classes
    if keeps_classes:
        plan = replace(plan, train=plan.runtime.group.from_rank_zero(partial(with_old_labels, plan)))
    if teacher:
        plan = replace(plan, train=teacher.with_unlabelled(plan, folder))
    with closing(TrainingData(plan, network, folder)) as data, _keeping_time(plan.budget, folder):
        state, budget = data.resume(checkpoint) if checkpoint else data.start()
        provenance = network.provenance.with_run(*data.files_used(state), plan.leaked)
        network.provenance = msgspec.structs.replace(provenance, fingerprints=fingerprints)
        held_out = sum(plan.runtime.group.all_gather(len(state.val)))
        needs_stand_ins = calibrates and held_out < MIN_HELD_OUT
        hooks = [
            ProgressBar(),
            *([StayNear(network)] if keeps_classes else []),
            Validate(folder.model_path, keeps_best=plan.keeps_best, calibrates=calibrates),
            *([CoolDownOnPlateau()] if budget.timed and plan.keeps_best else []),
            WriteMetrics(folder.metrics_path, folder.curves_path),
            *hooks,
            SaveCheckpoints(folder.checkpoint_path, stop),
        ]
        tries_size = calibrates and plan.recipe.fits_data and is_worth_trying(data.loader, state.val)
        learning = budget.share(1 - FOR_STAND_INS * needs_stand_ins - FOR_A_SMALLER_SIZE * tries_size)
        trainer = procedure.trainer_for(plan)(data.loader, plan.recipe, state, learning, hooks)
        if checkpoint:
            upgraded_checkpoint(checkpoint, network, plan.recipe).restore(trainer)
            checkpoint.weights.clear()
        stop.patient = True
        with folder.abandoned_on_divergence():
            trainer.run()
        if plan.runtime.group.is_rank_zero:
            _finish_model(data.loader, state, folder, budget, needs_stand_ins)
            if tries_size and is_worth_trying(data.loader, state.val):  # its images may have gone since
                try_smaller_size(data.loader, state.val, budget)


@contextmanager
def _keeping_time(budget: Budget, folder: RunFolder) -> Iterator[None]:
    """Caching may take half of a run, and comes before the first checkpoint."""
    try:
        yield
    except KeyboardInterrupt:
        if not folder.checkpoint_path.exists():
            folder.update_settings(seconds_before_a_stop=round(budget.elapsed(), 1))
        raise


def _finish_model(
    loader: Loader, state: State, folder: RunFolder, budget: Budget, needs_stand_ins: bool
) -> None:
    """Go back to the best weights, calibrate them if validation could not, and draw what they find."""
    network = loader.network
    network.load_state_dict(read_tensors(folder.model_path))
    network.calibration = read_header(folder.model_path).calibration
    if needs_stand_ins:
        calibrate_with_stand_ins(loader, state, budget)
        save_model(network, folder.model_path)
    note(f"The model's default threshold is {network.calibration.threshold:g}.")
    shown, _ = predict(loader, (state.val or state.train)[:PICTURES])
    folder.draw(shown, network.calibration)
