"""The words that stand for classes, and the photos that they are to label."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from frcnn.data.archives import unpacked
from frcnn.data.class_names import matching_labels
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import POSSIBLE
from frcnn.data.formats.recognition import claims_to
from frcnn.data.images import is_image
from frcnn.inference.sources import is_video
from frcnn.utils.errors import DatasetError, SettingError
from frcnn.utils.outputs import is_ours

_THRESHOLDS = {"distillation.threshold": 0.5, "distillation.ignored_threshold": 0.15}
_SIDE = 322  # at which DINOv2's grid is about as fine as OWL-ViT's 24 cells


def as_words(given: str | Sequence[str]) -> tuple[str, ...]:
    """A list's items as they are, or the parts of one text between its commas."""
    words = [word.strip() for word in (given.split(",") if isinstance(given, str) else given)]
    if not (words := list(filter(None, words))):
        raise SettingError('give at least one word, as in "lemon, kiwi"')
    if len({word.casefold() for word in words}) < len(words):
        raise SettingError(f"each word is a class, so give it only once, unlike in {', '.join(words)}")
    return tuple(words)


def holds_labels(source: Path) -> bool:
    if source.is_dir() or source.suffix.lower() == ".zip":
        return any(claim.confidence >= POSSIBLE for claim in claims_to(_files_of(source)).values())
    return not (is_image(source) or is_video(source))


def unlabelled_dataset(source: Path, run: Path) -> Dataset:
    """The photos and videos in a folder or an archive, or the one that is named, but not the run's own."""
    folder = _files_of(source)
    own = run.resolve() / "frcnn-resume"
    files = [path for path in folder.files if is_image(path) or is_video(path)]
    files = [path for path in files if not (is_ours(path) or path.resolve().is_relative_to(own))]
    if not files:
        raise DatasetError(f"{source} holds no images or videos")
    samples = [_unlabelled(path, folder.splits_of(path)) for path in files]
    return Dataset(source, (), tuple(samples), tuple(folder.warnings), folder=folder.root, named=(source,))


def with_words(dataset: Dataset, words: Sequence[str]) -> Dataset:
    """A word that the labels lack is a new class, and nobody has looked for it in the labelled images.

    A file of labels may list only some of its folder's photos. The others join as unlabelled ones.
    """
    known = matching_labels(words, dataset.classes)
    new = tuple(word for label, word in enumerate(words) if label not in known)
    sought = frozenset(dataset.classes) if new and dataset.classes else None
    samples = [replace(s, verified=sought) if s.verified is None else s for s in dataset.samples]
    listed = {path.absolute() for path in dataset.files()}
    described = [sample for sample in dataset.samples if sample.has_label_file]
    held_out = {sample.path.parent for sample in described if sample.splits & {"val", "test"}}
    for home in sorted(filter(os.path.isdir, {sample.path.parent for sample in described} - held_out)):
        photos = [path for path in sorted(home.glob("[!.]*")) if is_image(path)]
        samples += [_unlabelled(p) for p in photos if not (p.absolute() in listed or is_ours(p))]
    return dataset.with_samples(samples).with_classes(dataset.classes + new)


def changes_for_words(dataset: Dataset, *, is_default_design: bool) -> dict[str, object]:
    """A zero-shot teacher has more doubtful boxes than a trained one, and they call for no large input."""
    has_labels = any(sample.labelled and "test" not in sample.splits for sample in dataset.samples)
    return {**_THRESHOLDS, **({"input.long_side": _SIDE} if is_default_design and not has_labels else {})}


def _files_of(source: Path) -> Folder:
    if not source.exists():
        raise DatasetError(f"{source} does not exist")
    if source.suffix.lower() == ".zip":
        return Folder(unpacked(source))
    return Folder(source) if source.is_dir() else Folder(source.parent, [source])


def _unlabelled(path: Path, splits: frozenset[str] = frozenset()) -> Sample:
    return Sample(str(path), path, path, splits=splits, labelled=False)
