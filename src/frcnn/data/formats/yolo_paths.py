"""Where the paths in a YOLO dataset's config lead."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from frcnn.data.files import read_lines, splits_named_in, walk, written_path
from frcnn.data.folder import Folder
from frcnn.data.images import is_image
from frcnn.utils.errors import DatasetError

if TYPE_CHECKING:
    from frcnn.data.formats.yolo_config import Config

_MAX_LEVELS_ABOVE = 5


def locate(config: "Config", within: Path | None = None) -> list[tuple[str, Path]]:
    """Each split with its folder or list, where those can be found. `within` keeps the search to a folder."""
    for bases in _bases(config):
        located = []
        for split, written in config.entries:
            found = (path for path in found_at(written, bases) if not _has_lost_split(written, path))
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


def folder_for(config: "Config") -> Folder:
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
            found = found_at(written, [path.parent, *darknet_bases(config.path)])
            image_folders.update(map(_absolute, islice(found, 1)))
    if config.root and not (lists or image_folders):
        return Folder(next(filter(Path.is_dir, found_at(config.root, [home])), home))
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


def darknet_bases(path: Path) -> list[Path]:
    """A `.data` file's paths start from Darknet's folder, which is usually the one above it."""
    return [path.parent, _normal(path.parent / "..")]


def _bases(config: "Config") -> Iterator[list[Path]]:
    """Where the splits' paths may start from, the likeliest first."""
    home = config.path.parent
    if config.is_darknet:
        yield darknet_bases(config.path)
        return
    if config.root:
        yield from ([root] for root in found_at(config.root, [home]))
    yield [home]
    # Ultralytics seeks `path` in the working folder, and in a folder `datasets` beside the project.
    above = _absolute(config.path).parents[:_MAX_LEVELS_ABOVE]
    bases = [*above[1:2], *(folder / "datasets" for folder in above), Path()] if config.root else []
    yield from ([base / written_path(config.root)] for base in bases)


def found_at(text: str, bases: list[Path]) -> Iterator[Path]:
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
