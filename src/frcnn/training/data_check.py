"""What a run says of its data before it starts."""

from dataclasses import replace

from frcnn.config.spec import InputSpec
from frcnn.data.audit import MIN_SIZE, are_too_small, audit
from frcnn.data.dataset import Dataset, is_ordinary
from frcnn.data.problems import summarise
from frcnn.evaluation.fairness import caution_if_few
from frcnn.utils.console import log, note


def as_used(train: Dataset, val: Dataset) -> Dataset:
    """Both together, each image in the split that it is used as."""
    parts = (("train", train), ("val", val))
    return train.with_samples(
        replace(s, splits=frozenset([name])) for name, part in parts for s in part.samples
    )


def report_data(used: Dataset, earlier_problems: int, audited: InputSpec, real: InputSpec) -> None:
    """`audited` is the input size that `data check` goes by, and `real` is the one that the run has."""
    caution_if_few(sum("val" in sample.splits for sample in used.samples), "validation")
    summarise(problems := audit(used, audited))
    if count := earlier_problems + len(problems):
        note(f"Data check: {count} to look at; `frcnn data check` says how to mend them.")
    else:
        note("Data check: no problems.")
    objects = used.all_objects()
    objects = objects[is_ordinary(objects)]
    further = (are_too_small(used, objects, real) & ~are_too_small(used, objects, audited)).sum()
    if further:
        log.warning(
            "the input has %d pixels and not the %d that suit the objects, so %d more of them measure "
            "under %d; more --minutes allow a larger input",
            real.long_side,
            audited.long_side,
            further,
            MIN_SIZE,
        )
