"""Reading the file of `--class-map`, which gives classes new names."""

from collections.abc import Mapping
from pathlib import Path

from frcnn.data.files import read_json, read_yaml
from frcnn.data.tables import read_cells
from frcnn.utils.errors import DatasetError
from frcnn.utils.files import PathLike

_TABLE = "a class and its new name on each line, as in airplane,aeroplane"
_MAPPING = 'must map each class to a new name, as in {"airplane": "aeroplane"}'


def read_class_map(source: Mapping[str, str] | PathLike | None) -> Mapping[str, str]:
    """New names by old, as given, or from a JSON or YAML mapping or a table of two columns."""
    if source is None or isinstance(source, Mapping):
        return source or {}
    path = Path(source)
    if path.suffix.lower() not in (".json", ".yaml", ".yml"):
        return _from_table(path)
    loaded = read_json(path, object, "JSON") if path.suffix.lower() == ".json" else read_yaml(path)
    if not isinstance(loaded, dict) or any(isinstance(new, list | dict) for new in loaded.values()):
        raise DatasetError(f"{path} {_MAPPING}")
    return {old: "" if new in (None, "null", "~") else str(new) for old, new in loaded.items()}


def _from_table(path: Path) -> dict[str, str]:
    class_map: dict[str, str] = {}
    for old, new, *rest in read_cells(path):
        if any(rest):
            raise DatasetError(f"{path} has over two names in the row of {old}; it must have {_TABLE}")
        if old and class_map.setdefault(old, new) != new:
            raise DatasetError(f"{path} renames {old} both to {class_map[old]!r} and to {new!r}; keep one")
    if not class_map:
        raise DatasetError(f"{path} must have {_TABLE}")
    return class_map
