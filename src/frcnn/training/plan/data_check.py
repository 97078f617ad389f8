"""What a run says of its data before it starts."""

from dataclasses import replace

from frcnn.config.presets import Preset
from frcnn.data.audit import MIN_SIZE, are_too_small, audit
from frcnn.data.fitting import audited_input
from frcnn.data.objects import is_ordinary
from frcnn.data.outlines import has_outline
from frcnn.data.problems import summarise
from frcnn.evaluation.fairness import caution_if_few
from frcnn.training.plan.train_plan import TrainPlan
from frcnn.utils.console import count_of_classes, log, note


def report_data(plan: TrainPlan, unfitted: Preset, earlier_problems: int) -> None:
    """`unfitted` is the preset as it was before the input size was chosen, as `data check` has it."""
    objects = plan.train.all_objects()
    classes = count_of_classes(len(set(objects["label"].tolist())))
    note(
        f"{len(plan.train)} training images with {len(objects)} objects of {classes}, "
        f"and {len(plan.val)} validation images."
    )
    if plan.model.head.mask_head.enabled and (bare := (~has_outline(objects)).sum()):
        note(f"{bare} of the training objects have no outline, so they teach only the boxes.")
    if any(sample.model_labelled for sample in plan.val.samples):
        note("Only the teacher has labelled those, so their AP is agreement with it, and not accuracy.")
    caution_if_few(len(plan.val), "validation")
    if len(plan.val) and not plan.keeps_best:
        note(
            "So few validation images cannot tell which weights are best, so the last are kept. "
            "To learn from those images too, give --val-split none."
        )

    both = plan.train.with_samples(plan.train.samples + plan.val.samples)
    real = plan.model.input
    audited = real if plan.options.sets("input.long_side") else audited_input(unfitted, both)
    parts = {"train": plan.train, "val": plan.val}
    used = both.with_samples(
        replace(s, splits=frozenset([name])) for name in parts for s in parts[name].samples
    )
    summarise(problems := audit(used, audited))
    if count := earlier_problems + len(problems):
        note(f"Data check: {count} to look at; `frcnn data check` says how to mend them.")
    else:
        note("Data check: no problems.")
    objects = used.all_objects()
    objects = objects[is_ordinary(objects)]
    if further := (are_too_small(used, objects, real) & ~are_too_small(used, objects, audited)).sum():
        log.warning(
            "the input has %d pixels and not the %d that suit the objects, so %d more of them measure "
            "under %d; more --minutes allow a larger input",
            real.long_side,
            audited.long_side,
            further,
            MIN_SIZE,
        )
