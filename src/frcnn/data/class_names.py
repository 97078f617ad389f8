"""A file that lists class names."""

import csv
from pathlib import Path

from frcnn.core.errors import DatasetError
from frcnn.data.files import read_json, read_lines, read_yaml

_SEPARATORS = ",;\t"


def read_class_names(path: Path) -> list[str]:
    """The names in a file with one on each line, or in JSON or YAML: a list, a numbering, or a dataset's."""
    if path.suffix.lower() not in (".json", ".yaml", ".yml"):
        lines = read_lines(path)
        if len(lines) == 1:  # the names are side by side
            lines = next(
                csv.reader(lines, delimiter=max(_SEPARATORS, key=lines[0].count), skipinitialspace=True)
            )
        return [name for line in lines if (name := line.strip(f'{_SEPARATORS} "'))]
    content = read_json(path, object, "JSON") if path.suffix.lower() == ".json" else read_yaml(path)
    if isinstance(content, dict):
        content = next(
            (content[key] for key in ("names", "classes", "categories") if key in content), content
        )
    if isinstance(content, list) and all(
        isinstance(own, dict) and {"id", "name"} <= own.keys() for own in content
    ):
        content = {own["id"]: own["name"] for own in content}
    if isinstance(content, dict):
        if not all(str(key).isdecimal() for key in content):
            content = {str(number): name for name, number in content.items()}
        if all(str(key).isdecimal() for key in content):
            content = [content[key] for key in sorted(content, key=int)]
    if not isinstance(content, list) or not all(isinstance(name, str) for name in content):
        raise DatasetError(f"{path} must hold a list of class names, or pair names with numbers")
    return [name.strip() for name in content]
