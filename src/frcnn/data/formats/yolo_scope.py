"""Which of a folder's declarations applies to a YOLO label file: a config, a list of names, or none."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from frcnn.data.dataset import canonical_split
from frcnn.data.files import SPLITS, read_lines, splits_named_in
from frcnn.data.folder import Folder
from frcnn.data.formats.yolo_config import Config, listed_images, locate
from frcnn.utils.errors import DatasetError
from frcnn.utils.iteration import grouped

_NAME_LISTS = ("classes.txt", "_classes.txt", "labels.txt", "_darknet.labels")


def is_name_list(path: Path) -> bool:
    return path.name.lower() in _NAME_LISTS or path.suffix.lower() == ".names"


class ConfigLookup:
    """Finds the config of each image, and the splits that configs and lists such as `train.txt` give it."""

    def __init__(self, folder: Folder, configs: Iterable[Config]) -> None:
        self._folder = folder
        self.listed: dict[Config, Mapping[Path, set[str]]] = {}
        # A config has the images that it lists, the others in their folders, and the splits that it omits.
        self._by_image: dict[Path, list[Config]] = defaultdict(list)
        self._by_folder: dict[Path, list[Config]] = defaultdict(list)
        self._by_home: dict[tuple[str, ...], list[Config]] = defaultdict(list)
        self._splits: dict[Config, set[str]] = {}
        used_lists = set()
        for config in configs:
            located = locate(config, within=folder.root)
            used_lists |= {folder.rooted(path) for _, path in located}
            listed = self.listed[config] = listed_images(folder, located)
            self._splits[config] = {split for splits in listed.values() for split in splits}
            for image in listed:
                self._by_image[image].append(config)
            for parent in {image.parent for image in listed}:
                self._by_folder[parent].append(config)
                self._by_home[self._home(parent)].append(config)
        lists = [
            (canonical_split(path.stem), path)
            for path in folder.with_suffix(".txt")
            if canonical_split(path.stem) in SPLITS and path.parent == folder.root and path not in used_lists
        ]
        self._in_lists = listed_images(folder, lists)
        self._unplaced = [config for config, listed in self.listed.items() if not listed]
        self._unplaced_in = grouped((folder.rooted(config.path.parent), config) for config in self._unplaced)
        self.is_declared = bool(self._by_image)
        """Whether some config says which images make up the dataset."""

    def config_of(self, image: Path) -> Config | None:
        splits = self._folder.splits_of(image)
        candidates = (
            self._by_image.get(image)
            or self._by_folder.get(image.parent)
            or [c for c in self._by_home.get(self._home(image.parent), ()) if not splits & self._splits[c]]
            or next(filter(None, map(self._unplaced_in.get, image.parents)), None)
            or ([] if self.is_declared else self._unplaced)
        )
        if len(candidates) < 2:
            return candidates[0] if candidates else None
        best = min(candidates, key=lambda config: config.rank)
        for rival in candidates:
            if rival.rank == best.rank and rival.names != best.names:
                raise DatasetError(
                    f"{best.path} and {rival.path} give the classes of {image} different names; "
                    "name the right one as the dataset"
                )
        return best

    def is_listed(self, image: Path) -> bool:
        return image in self._by_image

    def splits_of(self, image: Path) -> frozenset[str]:
        """What is declared counts before a folder's name."""
        config = self.config_of(image)
        declared = self.listed[config].get(image) if config else None
        if declared is None and (config is None or config.is_darknet or not config.entries):
            declared = self._in_lists.get(image)
        return frozenset(declared or self._folder.splits_of(image))

    def _home(self, folder: Path) -> tuple[str, ...]:
        """What `images/train` and `images/test` have in common."""
        return tuple(
            part for part in folder.parts[len(self._folder.root.parts) :] if not splits_named_in(part)
        )


class NameLists:
    """Files such as `classes.txt`. labelImg writes one into each folder, and they need not agree."""

    def __init__(self, folder: Folder) -> None:
        lists = list(filter(is_name_list, folder.files))
        self._within = grouped((path.parent, path) for path in lists)
        self._under = grouped((parent, path) for path in lists for parent in path.parents)
        self._names_in = cache(lambda path: dict(enumerate(read_lines(path))))
        self._distinct = cache(self._distinct_under)

    def of_labelimg(self, folder: Path) -> Config | None:
        """The list that labelImg saves with the label files, which says what their indices meant to it."""
        path = folder / "classes.txt"
        return Config(path, self._names_in(path)) if path in self._within.get(folder, ()) else None

    def nearest(self, folder: Path, used: set[int]) -> Config | None:
        """The list for the label files of a folder, which use these indices."""
        home = next((parent for parent in (folder, *folder.parents) if parent in self._under), None)
        if home is None:
            return None
        lists = self._distinct(home)
        first, *others = [config for config in lists if used <= config.names.keys()] or lists[:1]
        for other in others:
            if not first.agrees_with(other, used):
                raise DatasetError(
                    f"{first.path} and {other.path} give the classes in {folder} different names; "
                    "put the right list beside the labels, alone, as classes.txt"
                )
        return first

    def _distinct_under(self, folder: Path) -> list[Config]:
        by_names: dict[tuple[str, ...], Config] = {}
        for path in self._within.get(folder) or self._under[folder]:
            names = self._names_in(path)
            by_names.setdefault(tuple(names.values()), Config(path, names))
        return list(by_names.values())
