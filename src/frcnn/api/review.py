"""Finding the wrong labels of a dataset, and mending them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from frcnn.api.datasets import as_dataset
from frcnn.api.models import load
from frcnn.data.class_maps import read_class_map
from frcnn.data.cleaning import clean
from frcnn.data.dataset import Dataset
from frcnn.data.problems import summarise
from frcnn.inference.detector import Detector
from frcnn.labelling.given_model import model_detections
from frcnn.labelling.mending import mended
from frcnn.labelling.suspects import Suspect
from frcnn.labelling.table import is_table, table_text
from frcnn.training.budget import Budget
from frcnn.training.plan.splits import checkable_images, has_objects
from frcnn.utils.arguments import explains_arguments
from frcnn.utils.console import log, recorded_warnings
from frcnn.utils.errors import DatasetError, SettingError
from frcnn.utils.files import PathLike, write_with_backup
from frcnn.utils.outputs import guard_outputs, is_ours

TABLE_NAME = "suspects.csv"
PAGE_NAME = "index.html"
# Of the time, for decoding the images to check them, and at the end for the ranking and the page.
_CHECKING_FRACTION = 0.1
_CLOSING_FRACTION = 0.05


@explains_arguments
def review_dataset(
    data: Dataset | PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    model: Detector | PathLike | None = None,
    minutes: float | None = None,
    class_map: Mapping[str, str] | PathLike | None = None,
    settings: Mapping[str, object] | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> list[Suspect]:
    """Rank the labels that may be wrong, likeliest first, and write `suspects.csv` and `index.html` to `out`.

    Heads are cross-validated so that the whole call takes `minutes`, or ten. With a `model`, nothing is
    trained, there is no limit unless `minutes` is given, and `class_map` renames its classes. `settings` are
    as in `train`, or with a model as in `load`.
    """
    whole = Budget() if model is not None and minutes is None else Budget.of(minutes=minutes)
    finding = whole.share(1 - _CLOSING_FRACTION)
    if class_map is not None and model is None:
        raise SettingError("a class map renames the classes of a model; give --model too")
    everything = as_dataset(data)
    folder = Path(out)
    _guard(everything, folder)
    source = "the given model" if isinstance(model, Detector) else f"the model {model}"
    if model is not None and not isinstance(model, Detector):
        model = load(model, settings=settings, device=device, precision=precision)
    renaming = read_class_map(class_map)
    warnings: list[str] = []
    with recorded_warnings(warnings):
        dataset, unchecked = _reviewable(everything, whole.share(_CHECKING_FRACTION))
        if model is None:
            from frcnn.labelling.cross_validation import held_out_detections
            from frcnn.model.runtime import Runtime

            runtime = Runtime.choose(device, precision)
            found = held_out_detections(dataset, settings or {}, finding, runtime, folder)
            is_known = None
            source = "heads that were trained on the other images"
        else:
            found, is_known = model_detections(dataset, model, renaming, finding)
        if uncovered := unchecked + len(dataset) - len(found):
            log.warning(
                "only %d of the %d images were compared with detections; more --minutes would cover more",
                len(found),
                len(found) + uncovered,
            )
    from frcnn.labelling.page import write_page
    from frcnn.labelling.ranking import rank_suspects  # SciPy takes a while to import

    suspects = rank_suspects(dataset, found, is_known)
    write_with_backup(folder / TABLE_NAME, table_text(suspects, dataset))
    labels = sum(len(sample.objects) for sample in found)
    method = f"The {labels:,} labels of {len(found):,} images were compared with the detections of {source}."
    write_page(folder / PAGE_NAME, suspects, dataset, method, warnings, whole)
    return suspects


@explains_arguments
def mend_dataset(data: Dataset | PathLike | Sequence[PathLike], *decisions: PathLike) -> Dataset:
    """A dataset with the mends that were accepted in a review, for `train` or `write_dataset`.

    Each of `decisions` is a file that the review page saved, or a `suspects.csv` with its last column filled
    in. No file is changed. A mend that does not fit, or on which two files differ, is skipped with a warning.
    """
    if not decisions:
        raise SettingError("give the file of decisions that the review page saved")
    return mended(as_dataset(data), list(map(Path, decisions)))


def _reviewable(dataset: Dataset, budget: Budget) -> tuple[Dataset, int]:
    """The cleaned images that can be checked in this time, and how many there was no time for.

    They are shuffled, so that a review that runs out of time has still seen some of every split.
    """
    if unlabelled := dataset.awaiting_labels():
        log.warning("%d images have not been labelled yet, and were not reviewed", len(unlabelled))
    labelled = dataset.only_labelled().shuffled(0)
    chosen = labelled[: checkable_images(labelled, budget)]
    cleaned, problems = clean(chosen)
    summarise(problems)
    if not has_objects(cleaned):
        raise DatasetError(f"{dataset.path} has no objects to review in its {len(cleaned)} readable images")
    if unreadable := len(chosen) - len(cleaned):
        log.warning("%d images cannot be read, and were not reviewed", unreadable)
    return cleaned, len(labelled) - len(chosen)


def _guard(dataset: Dataset, folder: Path) -> None:
    if around := dataset.named_folder_around(folder):
        raise SettingError(
            f"a review in {folder} would pass for labels of the dataset {around}; choose a folder outside it"
        )
    outputs = folder / TABLE_NAME, folder / PAGE_NAME
    guard_outputs(outputs, dataset.files(), may_replace=lambda path: is_table(path) or is_ours(path))
