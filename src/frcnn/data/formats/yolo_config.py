"""What a YOLO dataset declares in Ultralytics' YAML file or Darknet's `.data` file, and where that leads."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import TypeVar

from frcnn.data.dataset import canonical_split
from frcnn.data.files import (
    SPLITS,
    convert,
    first_bytes,
    read_lines,
    read_yaml,
    splits_named_in,
    walk,
    written_path,
)
from frcnn.data.folder import Folder
from frcnn.data.images import is_image
from frcnn.structures.keypoints import COCO_PERSON, Skeleton
from frcnn.utils.errors import DatasetError

T = TypeVar("T")

SUFFIXES = (".yaml", ".yml", ".data")
PLACEHOLDERS = "placeholders"
"""Our key for the entries of a YAML file that are there only because Ultralytics demands them."""
_DECLARES_NAMES = re.compile(rb"""(?i)(^(\xef\xbb\xbf|\xff\xfe)?|[\r\n{,])[ \t"']{0,9}names[ \t"']*[:=]""")
_MAX_CLASSES = 1_000_000
_MAX_LEVELS_ABOVE = 5


@dataclass(eq=False)
class Config:
    path: Path
    names: dict[int, str]
    entries: list[tuple[str, str]] = field(default_factory=list)
    """Each split, with a folder of images or a file that lists them, as it is written."""
    root: str = ""
    keypoint_values: int | None = None
    """How many numbers follow each box. None where the file does not say."""
    skeleton: Skeleton | None = None
    task: str = ""
    warnings: list[str] = field(default_factory=list)

    @property
    def rank(self) -> tuple[int, bool, bool]:
        """Of the files that describe an image, the lowest counts."""
        return len(self.path.parts), self.is_darknet, self.path.stem not in ("data", "obj")

    def name_of(self, index: int, labels: Path) -> str:
        if index not in self.names:
            raise DatasetError(
                f"{labels} uses class {index}, but {self.path} names only {len(self.names)} classes, "
                "counted from 0; add the missing names to it"
            )
        return self.names[index]

    def agrees_with(self, other: "Config", indices: set[int]) -> bool:
        return all(self.names.get(index) == other.names.get(index) for index in indices)

    @property
    def is_darknet(self) -> bool:
        return self.path.suffix.lower() == ".data"


def config_files(folder: Folder) -> list[Path]:
    """The outermost first."""
    files = [
        path
        for path in folder.with_suffix(*SUFFIXES)
        if path.name.lower() in ("data.yaml", "data.yml")
        or _DECLARES_NAMES.search(first_bytes(path, 1 << 20))
    ]
    return sorted(files, key=lambda path: (len(path.parts), path.stem != "data"))


def load(path: Path) -> Config:
    return _load_darknet(path) if path.suffix.lower() == ".data" else _load_yaml(path)


def _load_yaml(path: Path) -> Config:
    loaded = read_yaml(path)
    fields = {key.lower(): value for key, value in loaded.items()} if isinstance(loaded, dict) else {}
    config = Config(path, {})
    count = _count(fields.get("nc"))
    if "names" in fields:
        config.names = _names(path, fields["names"])
    elif count is not None:
        config.names = {index: str(index) for index in range(count)}
        config.warnings.append(f"{path} has no `names`; classes are named by number")
    else:
        raise DatasetError(f"{path} has no `names`; list the class names under that key")
    _check_count(config, count)

    placeholders = fields[PLACEHOLDERS] if isinstance(fields.get(PLACEHOLDERS), dict) else {}
    for key, value in fields.items():
        if splits_named_in(key) and placeholders.get(key) != value:
            texts = value if isinstance(value, list) else [value]
            config.entries += [(canonical_split(key), t) for t in texts if t and isinstance(t, str)]
    if isinstance(fields.get("path"), str):
        config.root = fields["path"]
    config.task = str(fields.get("task", ""))
    if fields.get("kpt_shape"):
        points, dimensions = _keypoint_shape(path, fields["kpt_shape"])
        config.keypoint_values = points * dimensions
        if points and dimensions in (2, 3):
            config.skeleton = _skeleton(fields, points, config)
    elif config.task in ("segment", "obb"):
        config.keypoint_values = 0
    return config


def _names(path: Path, names: object) -> dict[int, str]:
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if isinstance(names, dict) and all(
        _count(k) is not None and isinstance(v, str) for k, v in names.items()
    ):
        return dict(sorted((int(index), name.strip() or index) for index, name in names.items()))
    raise DatasetError(f"{path}: `names` must be a list of class names, or map numbers to names")


def _keypoint_shape(path: Path, shape: object) -> tuple[int, int]:
    if isinstance(shape, list) and len(shape) == 2:
        points, dimensions = map(_count, shape)
        if points is not None and dimensions is not None:
            return points, dimensions
    raise DatasetError(f"{path}: `kpt_shape` must give the keypoints' number and dimensions, as in [17, 3]")


def _skeleton(fields: Mapping[str, object], count: int, config: Config) -> Skeleton:
    def listed(key: str, kind: type[list[T]], *, for_each: bool = True) -> list[T]:
        value = fields.get(key) or []
        if isinstance(value, dict):  # Ultralytics names the points of each class
            value = next(iter(value.values()))
        with suppress(ValueError):
            values = convert(value, kind)
            if len(values) in (0, count) or not for_each:
                return values
        config.warnings.append(f"{config.path}: `{key}` does not fit {count} keypoints; it was not used")
        return []

    names = listed("kpt_names", list[str])
    flip = listed("flip_idx", list[int])
    links = listed("skeleton", list[list[int]], for_each=False)
    if tuple(names) == COCO_PERSON.names or (not names and tuple(flip) == COCO_PERSON.flip):
        names = list(COCO_PERSON.names)
        links = links or list(map(list, COCO_PERSON.links))
    return Skeleton.of(names or range(count), links, flip, listed("kpt_oks_sigmas", list[float]))


def _load_darknet(path: Path) -> Config:
    pairs = (line.partition("=") for line in read_lines(path) if not line.startswith(("#", ";")))
    fields = {key.strip().lower(): value.strip().strip('"') for key, _, value in pairs}
    written = fields.get("names", "")
    names_path = next(filter(Path.is_file, _found_at(written, _darknet_bases(path))), None)
    if names_path is None:
        raise DatasetError(f"{path} takes its class names from {written!r}, which is not there")
    config = Config(path, dict(enumerate(read_lines(names_path))))
    _check_count(config, _count(fields.get("classes")))
    for key, value in fields.items():
        # Darknet demands `valid`, so people without such images give the training list again.
        is_repeated = value == fields.get("train") and key != "train"
        if canonical_split(key) in SPLITS and value and not is_repeated:
            config.entries.append((canonical_split(key), value))
    return config


def _count(text: object) -> int | None:
    is_count = isinstance(text, str) and text.isdecimal() and len(text) < 10 and int(text) <= _MAX_CLASSES
    return int(str(text)) if is_count else None


def _check_count(config: Config, count: int | None) -> None:
    if count is not None and count != len(config.names):
        config.warnings.append(f"{config.path} declares {count} classes but names {len(config.names)}")


def locate(config: Config, within: Path | None = None) -> list[tuple[str, Path]]:
    """Each split with its folder or list, where those can be found. `within` keeps the search to a folder."""
    for bases in _bases(config):
        located = []
        for split, written in config.entries:
            found = (path for path in _found_at(written, bases) if not _has_lost_split(written, path))
            if path := next((path for path in found if within is None or _is_under(path, within)), None):
                located.append((split, path))
        if located:
            return located
    return []


def listed_images(folder: Folder, located: list[tuple[str, Path]]) -> Mapping[Path, set[str]]:
    """The splits of each image that the folders and lists name."""
    splits_of = defaultdict(set)
    for split, path in located:
        if path.is_dir():
            images = folder.images_under(folder.rooted(path))
        else:
            images = [image for name in _listed(path) if (image := folder.find_image(name, folder.root))]
        for image in images:
            splits_of[image].add(split)
    return dict(splits_of)


def folder_for(config: Config) -> Folder:
    """The files of the dataset that a config describes, which may lie anywhere."""
    home = config.path.parent
    lists = []
    image_folders = set()
    for _, path in locate(config):
        if path.is_dir():
            image_folders.add(_absolute(path))
            continue
        lists.append(_absolute(path))
        for written in {str(written_path(name).parent) for name in _listed(path)}:
            found = _found_at(written, [path.parent, *_darknet_bases(config.path)])
            image_folders.update(map(_absolute, islice(found, 1)))
    if config.root and not (lists or image_folders):
        return Folder(next(filter(Path.is_dir, _found_at(config.root, [home])), home))
    if all(_is_under(path, home) for path in (*lists, *image_folders)):
        return Folder(home)
    # Labels lie beside their images, or where `labels` takes the place of the path's last `images`.
    label_folders = {
        Path("/labels/".join(f"{path.as_posix()}/".rsplit("/images/", 1))) for path in image_folders
    }
    searched = sorted(image_folders | label_folders)
    warnings = []
    if any(path.is_dir() for _, path in locate(config, within=home)):
        warnings.append(
            f"{config.path} has a dataset beside it, but leads to {searched[0]}; the latter was read"
        )
    places = [*searched, *(path.parent for path in lists)]
    if len(drives := {path.drive.upper() for path in places}) > 1:
        raise DatasetError(
            f"{config.path} leads to the drives {' and '.join(sorted(drives))}, but a dataset must lie "
            "on one; name each drive's folder as a dataset, and they will be joined"
        )
    files = dict.fromkeys(path for folder in searched for path in walk(folder, warnings.append))
    folder = Folder(Path(os.path.commonpath(places)), files)
    folder.warnings += warnings
    return folder


def _listed(path: Path) -> list[str]:
    return [line for line in read_lines(path) if is_image(written_path(line))]


def _darknet_bases(path: Path) -> list[Path]:
    """A `.data` file's paths start from Darknet's folder, which is usually the one above it."""
    return [path.parent, _normal(path.parent / "..")]


def _bases(config: Config) -> Iterator[list[Path]]:
    """Where the splits' paths may start from, the likeliest first."""
    home = config.path.parent
    if config.is_darknet:
        yield _darknet_bases(config.path)
        return
    if config.root:
        yield from ([root] for root in _found_at(config.root, [home]))
    yield [home]
    # Ultralytics seeks `path` in the working folder, and in a folder `datasets` beside the project.
    above = _absolute(config.path).parents[:_MAX_LEVELS_ABOVE]
    bases = [*above[1:2], *(folder / "datasets" for folder in above), Path()] if config.root else []
    yield from ([base / written_path(config.root)] for base in bases)


def _found_at(text: str, bases: list[Path]) -> Iterator[Path]:
    """What a path may mean. It is often another machine's, so its endings are tried too."""
    written = written_path(text)
    parts = [part for part in written.parts if part not in ("/", "..")]
    endings = [PurePosixPath(*parts[start:]) for start in range(len(parts))]
    # Roboflow puts `../` before folders that lie beside the file, so the path as written comes second.
    tries = [*endings[:1], written, *endings[1:]] if parts or not written.is_absolute() else []
    return filter(os.path.exists, (_normal(base / path) for path in tries for base in bases))


def _has_lost_split(written: str, found: Path) -> bool:
    """Whether all that is left of `train/images` is `images`, which would hold every split."""
    split_folder = written_path(written).parent.name
    return (
        found.name == "images" and bool(splits_named_in(split_folder)) and found.parent.name != split_folder
    )


def _is_under(path: Path, folder: Path) -> bool:
    return _absolute(path).is_relative_to(_absolute(folder))


def _absolute(path: Path) -> Path:
    return _normal(path.absolute())


def _normal(path: Path) -> Path:
    """Without `..`, but with its links unresolved."""
    return Path(os.path.normpath(path))
