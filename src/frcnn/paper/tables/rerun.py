"""Rerunning the paper's tables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from frcnn.data.cleaning import check_images
from frcnn.data.dataset import Dataset
from frcnn.data.files import read_text
from frcnn.paper.proposers import CLASSICAL
from frcnn.utils.errors import DatasetError, SettingError
from frcnn.utils.files import PathLike, write_text
from frcnn.utils.outputs import guard_outputs

TABLES = ("base", "II", "III", "V", "VIII", "IX", "X", "recall", "schemes", "noise", "lineage")


def rerun_tables(
    dataset: Dataset,
    out: Path,
    *,
    preset: str,
    tables: Sequence[str],
    images: int | None,
    test_images: int | None,
    epochs: int,
    settings: Mapping[str, object],
    edge_model: Path | None,
    rival: PathLike | None,
    device: str,
    precision: str,
) -> Iterator[str]:
    """Train on all but the test split and score on that. Yields the sections of `out/tables.md` in turn."""
    known = {name.casefold(): name for name in TABLES}
    if unknown := [name for name in tables if name.casefold() not in known]:
        raise SettingError(f"there is no table {unknown[0]!r}; choose from {', '.join(TABLES)}")

    def some(part: Dataset, count: int | None) -> Dataset:
        readable, _ = check_images(part.with_samples(part.shuffled(0).samples[:count]))
        if not len(readable):
            raise DatasetError(f"{dataset.path} needs readable images both in its test split and outside it")
        return readable

    from frcnn.model.runtime import Runtime
    from frcnn.paper.tables.page import LINEAGE_PLOT_NAME, PLOT_NAME, heading, sections
    from frcnn.paper.tables.study import RESULTS_NAME, Study, holds_a_study
    from frcnn.weights.sources import model_path

    # Each section is kept, so that the page also has those of earlier commands.
    files = {name: out / "sections" / f"{name}.md" for name in TABLES}
    outputs = [
        *files.values(),
        *(out / name for name in ("tables.md", PLOT_NAME, LINEAGE_PLOT_NAME, RESULTS_NAME)),
    ]
    outputs += [out / f"{method}.jsonl" for method in CLASSICAL]
    guard_outputs(outputs, dataset.files(), may_replace=lambda _: holds_a_study(out))
    test = some(dataset.split("test"), test_images)
    train = some(
        dataset.with_samples(sample for sample in dataset.samples if "test" not in sample.splits), images
    )
    train = train.with_samples(replace(sample, splits=frozenset(["train"])) for sample in train.samples)
    runtime = Runtime.choose(device, precision)
    stronger = None if rival is None else model_path(rival)
    study = Study(train, test, out, preset, settings, epochs, runtime, edge_model, stronger)
    wanted = [known[name.casefold()] for name in tables]
    yield heading(study)
    for name, section in zip(wanted, sections(study, wanted), strict=True):
        write_text(files[name], section)
        made = [read_text(path) for path in files.values() if path.exists()]
        write_text(out / "tables.md", "\n".join([heading(study), *made]))
        yield section
