"""The photos that are being labelled, and the folder in which every change is saved at once.

A photo is confirmed for just as long as its LabelMe file lies in `images`, beside a copy of it. All else,
such as unconfirmed boxes, is in a record in a hidden folder, which no reader of datasets looks into.
"""

import hashlib
import os
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from itertools import count
from pathlib import Path, PurePosixPath

import msgspec
from filelock import FileLock, Timeout
from msgspec.structs import replace

from frcnn.data.class_names import CLASS_LISTS, class_list
from frcnn.data.dataset import Dataset, Sample
from frcnn.data.export import image_copies, refuse_other_data
from frcnn.data.files import as_file_name, read_lines, walk
from frcnn.data.folder import Folder
from frcnn.data.formats import labelme
from frcnn.data.images import inspect_image
from frcnn.data.writers import WRITERS
from frcnn.data.writers.common import split_folder
from frcnn.labelling.assisted.labels import (
    IGNORED,
    UNNAMED,
    Label,
    checked_name,
    inside,
    labels_of,
    sample_of,
)
from frcnn.labelling.assisted.tallies import Tally, recounted, tally
from frcnn.structures.boxes import Size
from frcnn.structures.provenance import file_digests
from frcnn.utils.console import log, warn_all
from frcnn.utils.errors import ImageError, SettingError
from frcnn.utils.files import DRAFT_PREFIX, write_durably
from frcnn.utils.outputs import check_writable

HIDDEN = ".frcnn"
_WRITER = WRITERS["labelme"]
_MAX_STEM = 60  # characters, of up to four bytes each


class State(StrEnum):
    NEW = "new"
    DRAFT = "draft"
    SKIPPED = "skipped"
    CONFIRMED = "confirmed"


class Record(msgspec.Struct, frozen=True):
    """What is known of a photo that a person has worked on."""

    digest: bytes = b""
    state: State = State.NEW
    labels: list[Label] | None = None
    """None until someone has edited or confirmed them, which differs from there being no objects."""
    place: str = ""
    """Of its copy, from the project's folder."""
    confirmed_at: float = 0
    tally: Tally | None = None
    """How right the suggestions were with which it was first confirmed."""


@dataclass(eq=False)
class Photo:
    key: str
    name: str
    path: Path
    record: Record = field(default_factory=Record)
    given: tuple[Dataset, Sample] | None = None
    """What an existing dataset says of it."""
    error: str = ""

    @cached_property
    def size(self) -> Size:
        return inspect_image(self.path).size

    @property
    def is_confirmed(self) -> bool:
        return self.record.state is State.CONFIRMED

    @property
    def came_labelled(self) -> bool:
        return bool(self.given and self.given[1].labelled)

    @property
    def needs_suggestions(self) -> bool:
        return self.record.labels is None and not self.came_labelled and not self.error

    @property
    def version(self) -> str:
        """By this a save shows what it builds on. It holds across restarts."""
        return _key(msgspec.json.encode([self.is_confirmed, self.record.labels]))

    def labels(self) -> list[Label]:
        if self.record.labels is None and self.given:
            return labels_of(*self.given, self.size)
        return self.record.labels or []


class Project:
    """Each change is on the disk before it is in memory, so a failed one leaves both as they were."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.hidden = folder / HIDDEN
        self.lock = threading.RLock()
        """Whoever changes the project holds this."""
        self.photos: dict[str, Photo] = {}
        self.classes: list[str] = []
        check_writable(folder)
        if not self.hidden.is_dir():
            refuse_other_data(folder)
        self.hidden.mkdir(parents=True, exist_ok=True)
        self._claim = FileLock(self.hidden / "lock", blocking=False, thread_local=False)
        try:
            self._claim.acquire()
        except Timeout:
            raise SettingError(f"another `frcnn label` is writing to {folder}; use its page") from None
        for draft in folder.rglob(f"{DRAFT_PREFIX}*"):  # of a server that was killed
            with suppress(OSError):
                draft.unlink()
        self._records = dict(self._read_records())
        self._stems = {path.stem.casefold() for path in walk(folder / "images")}
        self._stems |= {Path(record.place).stem.casefold() for record in self._records.values()}
        self._read_confirmed()

    def close(self) -> None:
        self._claim.release()

    def listed(self) -> list[Photo]:
        return list(self.photos.values())  # in one step, which no other thread can come between

    def add(self, path: Path, name: str, given: tuple[Dataset, Sample] | None = None) -> None:
        """A photo is known again by its file's name and content, wherever its folder has moved."""
        key = _key(path.name, path.stat().st_size)
        with self.lock:
            if (other := self._digest_under(key)) and other != (digest := _digest(path)):
                key = _key(path.name, digest)
            if not (photo := self.photos.get(key)):
                record = self._records.get(key, Record())
                photo = self.photos[key] = Photo(key, name, path, record)
                if record.place:  # its confirmation was cut short, or its label file was deleted
                    self._remove_lone_copy(record.place)
            elif not self.has_original(photo):
                photo.name = name
                photo.path = path
            photo.given = photo.given or given

    def has_original(self, photo: Photo) -> bool:
        return photo.path != self.folder / photo.record.place

    def holds(self, photo: Photo, state: State, labels: list[Label] | None) -> bool:
        """Whether this save has been made already, as it has if only its answer was lost."""
        return state is photo.record.state and _as_stored(labels, state, photo.size) == photo.record.labels

    def save(
        self, photo: Photo, state: State, labels: list[Label] | None, suggested: list[Label] | None = None
    ) -> None:
        """`suggested` is what the photo opened with, if a model had proposed that."""
        with self.lock:
            record = photo.record
            labels = _as_stored(labels, state, photo.size)
            digest = record.digest or _digest(photo.path)
            record = replace(record, digest=digest, state=state, labels=labels)
            if state is not State.CONFIRMED:
                if not self.has_original(photo):
                    raise SettingError(f"{photo.path} may be this photo's only copy, so it stays confirmed")
                self._write_record(photo, record)
                if photo.is_confirmed:
                    self._label_file(record.place).unlink(missing_ok=True)
                    self._remove_lone_copy(record.place)
                photo.record = record
                return
            if labels is None or any(label.name == UNNAMED for label in labels):
                raise SettingError("every box needs a class before its photo is confirmed")
            self.add_classes(label.name for label in labels if label.name != IGNORED)
            if not record.confirmed_at:
                # A model that gives no classes is not one that a person could stop at.
                counted = None
                if suggested is not None and all(label.name != UNNAMED for label in suggested):
                    counted = tally(suggested, labels)
                record = replace(record, confirmed_at=time.time(), tally=counted)
            elif record.tally:
                record = replace(record, tally=recounted(record.tally, labels))
            photo.record = self._confirm(photo, record)

    def add_classes(self, names: Iterable[str]) -> None:
        with self.lock:
            new = [checked_name(name) for name in names if name not in self.classes]
            self._set_classes([*self.classes, *new])

    def rename_class(self, old: str, new: str) -> None:
        """Two classes of one name merge. A class that no label has is removed if `new` is empty."""
        with self.lock:
            users = [p for p in self.listed() if any(one.name == old for one in p.record.labels or ())]
            given = (photo.given for photo in self.listed() if photo.given and photo.record.labels is None)
            if any(old in dataset.classes for dataset, sample in given if len(sample.objects)):
                raise SettingError(
                    f"{old!r} is a class of the dataset that was opened; rename it once its photos are "
                    "confirmed, or with `frcnn data convert --class-map`"
                )
            if not new and users:
                raise SettingError(f"{old!r} is in {len(users)} photos, so it cannot be removed")
            new = new and checked_name(new)
            self._set_classes(
                part for name in self.classes for part in ([new, old] if name == old else [name])
            )
            for photo in users:
                labels = [
                    replace(label, name=new) if label.name == old else label for label in photo.labels()
                ]
                self.save(photo, photo.record.state, labels)
            self._set_classes(name for name in self.classes if name != old or name == new)

    def dataset(self, photos: Sequence[Photo]) -> Dataset:
        """Confirmed photos, with the classes that occur in them."""
        labels = [photo.labels() for photo in photos]
        used = {label.name for each in labels for label in each}
        classes = tuple(name for name in self.classes if name in used)
        samples = (
            sample_of(each, classes, photo.key, photo.path, photo.size)
            for photo, each in zip(photos, labels, strict=True)
        )
        return Dataset(self.folder, classes, tuple(samples))

    def _confirm(self, photo: Photo, record: Record) -> Record:
        """The label file comes last. Until it is there, the record is a draft and the copy is unlabelled."""
        is_new = not photo.is_confirmed
        copy: bytes | None = None
        if is_new:
            suffix, content = image_copies([photo.path], _WRITER.image_suffixes)[photo.path]
            copy = content() if callable(content) else photo.path.read_bytes()
            record = replace(record, place=record.place or self._new_place(photo, suffix))
        classes = (*self.classes, IGNORED)
        sample = sample_of(record.labels or (), classes, photo.key, photo.path, photo.size)
        files = _WRITER.files(Dataset(self.folder, classes, (sample,)), [PurePosixPath(record.place)])
        self._write_record(photo, record)
        try:
            if copy is not None:
                write_durably(self.folder / record.place, copy)
            for name, text in files.items():
                write_durably(self.folder / name, text.encode())
        except OSError:
            if is_new:
                self._remove_lone_copy(record.place)
            raise
        self._stems.add(Path(record.place).stem.casefold())
        return record

    def _new_place(self, photo: Photo, suffix: str) -> str:
        """Labels go by the stem, so no two copies share one."""
        first_choice = as_file_name(printable(photo.path.stem).strip()[:_MAX_STEM]) or "image"
        stems = (f"{first_choice}-{number}" if number > 1 else first_choice for number in count(1))
        stem = next(stem for stem in stems if stem.casefold() not in self._stems)
        return str(PurePosixPath(split_folder(photo.given[1]) if photo.given else "images", stem + suffix))

    def _label_file(self, place: str) -> Path:
        return (self.folder / place).with_suffix(".json")

    def _remove_lone_copy(self, place: str) -> None:
        if not self._label_file(place).exists():
            (self.folder / place).unlink(missing_ok=True)

    def _digest_under(self, key: str) -> bytes:
        photo = self.photos.get(key)
        record = photo.record if photo else self._records.get(key, Record())
        return record.digest or (_digest(photo.path) if photo else b"")

    def _set_classes(self, names: Iterable[str]) -> None:
        if (classes := list(dict.fromkeys(filter(None, names)))) != self.classes:
            write_durably(self.folder / CLASS_LISTS["labelme"], class_list(classes).encode())
            self.classes = classes

    def _write_record(self, photo: Photo, record: Record) -> None:
        write_durably(self.hidden / "photos" / f"{photo.key}.json", msgspec.json.encode(record))

    def _read_records(self) -> Iterable[tuple[str, Record]]:
        """None of them counts as confirmed yet."""
        for path in walk(self.hidden / "photos"):
            try:
                record = msgspec.json.decode(path.read_bytes(), type=Record)
            except msgspec.DecodeError as error:
                log.warning("%s is damaged (%s), so any unconfirmed boxes in it are lost", path, error)
                continue
            state = State.SKIPPED if record.state is State.SKIPPED else State.DRAFT
            is_ours = record.place.startswith("images/") and os.pardir not in Path(record.place).parts
            yield path.stem, replace(record, state=state, place=record.place if is_ours else "")

    def _read_confirmed(self) -> None:
        """The label files rule, since another tool may have changed them."""
        if (listed := self.folder / CLASS_LISTS["labelme"]).is_file():
            self.classes = [name for name in dict.fromkeys(read_lines(listed)) if name != IGNORED]
        folder = Folder(self.folder, walk(self.folder / "images"))
        dataset = labelme.read(folder, folder.with_suffix(".json"))
        warn_all(dataset.warnings)
        self.classes += [name for name in dataset.classes if name not in self.classes]
        keys = {record.place: key for key, record in self._records.items()}
        for sample in dataset.only_labelled().samples:
            place = sample.path.relative_to(self.folder).as_posix()
            try:
                size = sample.size or inspect_image(sample.path).size
                key = keys.get(place) or _key(sample.path.name, sample.path.stat().st_size)
            except (ImageError, OSError):
                log.warning("%s describes %s, which cannot be read", sample.source, sample.path)
                continue
            record = replace(
                self._records.get(key, Record()),
                state=State.CONFIRMED,
                labels=labels_of(dataset, sample, size),
                place=place,
            )
            self.photos[key] = Photo(key, printable(sample.path.name), sample.path, record)


def _as_stored(labels: list[Label] | None, state: State, size: Size) -> list[Label] | None:
    if labels and state is State.CONFIRMED:
        labels = [replace(label, name=label.name.strip(), score=None) for label in labels]
    return labels and inside(labels, size)


def printable(name: str) -> str:
    """A file's name need not be UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def _key(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def _digest(path: Path) -> bytes:
    return file_digests([path])[0]
