"""What a YOLO dataset declares in Ultralytics' YAML file or Darknet's `.data` file."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from frcnn.data.dataset import canonical_split
from frcnn.data.files import SPLITS, opening, read_lines, read_yaml, splits_named_in
from frcnn.data.folder import Folder
from frcnn.data.formats.yolo_paths import darknet_bases, found_at
from frcnn.utils.errors import DatasetError

SUFFIXES = (".yaml", ".yml", ".data")
PLACEHOLDERS = "placeholders"
"""Our key for the entries of a YAML file that are there only because Ultralytics demands them."""
_DECLARES_NAMES = re.compile(rb"""(?i)(^(\xef\xbb\xbf|\xff\xfe)?|[\r\n{,])[ \t"']{0,9}names[ \t"']*[:=]""")
_MAX_CLASSES = 1_000_000


@dataclass(eq=False)
class Config:
    path: Path
    names: dict[int, str]
    entries: list[tuple[str, str]] = field(default_factory=list)
    """Each split, with a folder of images or a file that lists them, as it is written."""
    root: str = ""
    keypoint_values: int | None = None
    """How many numbers follow each box. None where the file does not say."""
    warnings: list[str] = field(default_factory=list)

    @property
    def rank(self) -> tuple[int, bool, bool]:
        """Of the files that describe an image, the lowest counts."""
        return len(self.path.parts), self.is_darknet, self.path.stem not in ("data", "obj")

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
        if path.name.lower() in ("data.yaml", "data.yml") or _DECLARES_NAMES.search(opening(path, 1 << 20))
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
            texts = (
                text for text in (value if isinstance(value, list) else [value]) if isinstance(text, str)
            )
            config.entries += [(canonical_split(key), text) for text in texts if text]
    if isinstance(fields.get("path"), str):
        config.root = fields["path"]
    if fields.get("kpt_shape"):
        config.keypoint_values = _keypoint_values(path, fields["kpt_shape"])
    elif fields.get("task") in ("segment", "obb"):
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


def _keypoint_values(path: Path, shape: object) -> int:
    if isinstance(shape, list) and len(shape) == 2:
        points, dimensions = map(_count, shape)
        if points is not None and dimensions is not None:
            return points * dimensions
    raise DatasetError(f"{path}: `kpt_shape` must give the keypoints' number and dimensions, as in [17, 3]")


def _load_darknet(path: Path) -> Config:
    pairs = (line.partition("=") for line in read_lines(path) if not line.startswith(("#", ";")))
    fields = {key.strip().lower(): value.strip().strip('"') for key, _, value in pairs}
    written = fields.get("names", "")
    names_path = next(filter(Path.is_file, found_at(written, darknet_bases(path))), None)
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
