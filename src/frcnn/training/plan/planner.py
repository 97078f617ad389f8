"""Turning the data, the options and the machine into a `TrainPlan`, one rule at a time."""

from collections.abc import Callable
from dataclasses import replace

from frcnn.config.presets import KEYPOINTS, MASKS, ROTATED
from frcnn.data.class_names import mirrored_pair
from frcnn.data.dataset import Dataset
from frcnn.data.fitting import fit_to_objects
from frcnn.data.images import pixel_range_of
from frcnn.data.keypoints import are_any_labelled
from frcnn.data.outlines import are_mostly_outlined
from frcnn.data.rotated import has_turned_boxes
from frcnn.model.effects import check_for_training
from frcnn.model.runtime import Runtime
from frcnn.structures.provenance import Provenance
from frcnn.training.budget import FOR_CHECKING, Budget
from frcnn.training.keeping import old_design
from frcnn.training.plan.data_check import report_data
from frcnn.training.plan.input_size import input_size, stronger_backbone
from frcnn.training.plan.options import TrainOptions
from frcnn.training.plan.splits import checkable_images, choose_splits
from frcnn.training.plan.train_plan import Choice, TrainPlan
from frcnn.training.procedure import procedure_of
from frcnn.utils.errors import DatasetError, SettingError
from frcnn.weights.model_file import read_header
from frcnn.weights.sources import model_path

_ALL_STAGES = 1000
_HANDFUL = 10  # with twice as many, stronger views gain nothing
_VIEWS_OF_A_HANDFUL = 128
_ZOOM_OF_A_HANDFUL = 3


def plan_training(
    dataset: Dataset,
    options: TrainOptions,
    budget: Budget,
    runtime: Runtime,
    labelled: Callable[[Dataset], Dataset] = lambda dataset: dataset,
) -> TrainPlan:
    """The plan of a new run. A resumed one reads its plan back, in `resuming.py`.

    `labelled` adds a teacher's labels to the data. It is slow, and so waits until the options are checked.
    """
    if options.teacher and not (options.unlabelled or options.words):
        raise SettingError("a teacher labels more photos or videos; give them with --unlabelled")
    plan = TrainPlan.as_asked(dataset, options, budget, runtime)
    procedure = procedure_of(plan.preset)
    plan = procedure.prepared(plan)
    plan = plan.after(trained_stages, mirroring, old_design)
    if procedure.trains_detector:
        plan = _with_skeleton(plan.after(masks, rotated_boxes, keypoints, mirrored_keypoints))
    if options.transform and (
        plan.model.head.needs_proposals or plan.model.head.branch_names - {"mask_head"}
    ):
        raise SettingError(
            "a transform moves only upright boxes and masks, not rotated boxes, keypoints or proposals"
        )
    if options.checks_changes:
        check_for_training(plan.preset, options.changes, has_teacher=bool(options.teacher or options.words))

    unfitted, problems = _split(replace(plan, train=labelled(plan.train)).after(all_of_a_few))
    plan = unfitted
    if procedure.trains_detector:
        plan = plan.after(pixel_range, input_size, stronger_backbone, head, views_of_a_handful)
    report_data(plan, unfitted.preset, len(dataset.warnings) + problems)
    return procedure.with_inputs(plan)


def _split(plan: TrainPlan) -> tuple[TrainPlan, int]:
    """The plan with its cleaned training and validation images, and how many problems the cleaning met."""
    options = plan.options
    checking = plan.budget.share(FOR_CHECKING)
    max_images = plan.runtime.group.from_rank_zero(lambda: checkable_images(plan.train, checking))
    start = read_header(model_path(plan.first_model)).provenance if plan.first_model else Provenance()
    train, val, problems, leaked = choose_splits(
        plan.train,
        options.train_split,
        options.val_split,
        plan.recipe,
        max_images,
        head=plan.model.head,
        start=start,
    )
    return replace(plan, train=train, val=val, leaked=leaked), problems


def trained_stages(plan: TrainPlan) -> Choice | None:
    if plan.model.backbone.weights or plan.first_model:
        return None
    reason = "The backbone has random weights, which would stay so if it were frozen."
    return Choice({"trained_stages": _ALL_STAGES}, reason, is_said=False)


def mirroring(plan: TrainPlan) -> Choice | None:
    """A mirrored left door is a right door with the wrong label."""
    pair = mirrored_pair(plan.train.classes)
    if not (pair and plan.recipe.fits_data) or plan.options.sets("augmentation.mirror"):
        return None
    reason = (
        f"Images are not mirrored, since that would turn {pair[0]} into {pair[1]}. "
        "To mirror them all the same, --set augmentation.mirror=true."
    )
    return Choice({"augmentation.mirror": False, "augmentation.mirror_features": False}, reason)


def _learned(plan: TrainPlan) -> Dataset:
    """The images that may be learned from, before the dataset has been split."""
    named = plan.train.split(plan.options.train_split) if plan.options.train_split else plan.train
    return named.with_samples(s for s in named.samples if s.splits != {"test"})


def masks(plan: TrainPlan) -> Choice:
    if are_mostly_outlined(_learned(plan)):
        reason = "Most objects have outlines, so masks are learned too. For boxes alone, give --no-masks."
        return Choice({MASKS: True}, reason)
    reason = "Too few objects have outlines, so the mask head is left out. To keep it, give --masks."
    return Choice({MASKS: False}, reason)


def rotated_boxes(plan: TrainPlan) -> Choice:
    if not plan.preset.needs_paper and has_turned_boxes(_learned(plan)):
        reason = "The boxes are turned, so rotated boxes are learned. For upright ones, give --no-rotated."
        return Choice({ROTATED: True}, reason)
    return Choice({ROTATED: False}, "The rotated head is left out. To keep it, give --rotated.")


def keypoints(plan: TrainPlan) -> Choice:
    if not plan.preset.needs_paper and are_any_labelled(_learned(plan)):
        reason = "The labels have keypoints, so those are learned too. For boxes alone, give --no-keypoints."
        return Choice({KEYPOINTS: True}, reason)
    return Choice({KEYPOINTS: False}, "The keypoint head is left out.")


def mirrored_keypoints(plan: TrainPlan) -> Choice | None:
    skeleton = plan.train.skeleton
    if not (plan.model.head.keypoint_head.enabled and skeleton) or skeleton.flip:
        return None
    if plan.options.sets("augmentation.mirror"):
        return None
    reason = (
        "Images are not mirrored, since the labels do not say which keypoints are pairs of left and right. "
        "If there are no such pairs, --set augmentation.mirror=true."
    )
    return Choice({"augmentation.mirror": False, "augmentation.mirror_features": False}, reason)


def _with_skeleton(plan: TrainPlan) -> TrainPlan:
    """Like the classes, this is no matter of choice."""
    if not plan.model.head.keypoint_head.enabled:
        return plan
    if not ((skeleton := plan.train.skeleton) and are_any_labelled(_learned(plan))):
        raise DatasetError(f"{plan.train.path} has no keypoints to learn from; leave --keypoints out")
    changes = {"head.keypoint_head.names": skeleton.names, "head.keypoint_head.links": skeleton.links}
    return plan.with_choice(Choice(changes, "The labels name them.", is_said=False))


def all_of_a_few(plan: TrainPlan) -> Choice | None:
    """Held-out images that are too few to pick the weights teach more than they tell."""
    count = len(plan.train.only_labelled())
    has_split = plan.options.val_split is not None or "val" in plan.train.splits
    if has_split or count * plan.recipe.held_out_fraction >= plan.recipe.min_validation_images:
        return None
    reason = (
        "With so few images, none is held out, and so there will be no score. "
        f"For a rough one, --set held_out_fraction={plan.recipe.held_out_fraction:g}."
    )
    return Choice({"held_out_fraction": 0}, reason)


def pixel_range(plan: TrainPlan) -> Choice | None:
    if plan.options.sets("input.pixel_range"):
        return None
    if not (measured := pixel_range_of([sample.path for sample in plan.train.samples])):
        return None
    reason = "The images have more than 8 bits. In all of them, {:g} is black and {:g} is white."
    return Choice({"input.pixel_range": measured}, reason.format(*measured))


def head(plan: TrainPlan) -> Choice | None:
    if not plan.recipe.fits_data:
        return None
    reason = "Anchors suit the objects' sizes, and caps on boxes suit the most crowded images."
    fitted = fit_to_objects(plan.model, plan.train, is_trained=bool(plan.first_model))
    return Choice({"head": fitted.head}, reason, is_said=False)


def views_of_a_handful(plan: TrainPlan) -> Choice | None:
    """A handful of photos shows each class at too few sizes, and leaves time to cache others."""
    if len(plan.train) > _HANDFUL or not plan.budget.timed or not plan.recipe.fits_data:
        return None
    if plan.recipe.trained_stages or plan.options.weights or plan.model.input.tile:
        return None
    changes = {"cache.views": _VIEWS_OF_A_HANDFUL // len(plan.train), "augmentation.zoom": _ZOOM_OF_A_HANDFUL}
    if any(map(plan.options.sets, changes)):
        return None
    reason = "So few photos get up to {} views each, which are zoomed by up to {} times."
    return Choice(changes, reason.format(*changes.values()))
