"""Which of a Label Studio task's images a shape is on.

A shape names only a tag of the project's form. The export does not say which of the task's data that shows.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from frcnn.data.class_names import CLASS_LISTS
from frcnn.data.files import read_xml, written_path
from frcnn.data.folder import Folder
from frcnn.data.images import is_image
from frcnn.utils.errors import DatasetError

_FORM = CLASS_LISTS["labelstudio"]
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_VAGUE_WORDS = frozenset({"image", "images", "img", "url", "label", "labels", "tag"})


class Shown(NamedTuple):
    key: str
    position: int | None
    """In the list under that key, if it holds one."""
    name: str


class Target(NamedTuple):
    image_tag: str
    """JSON-MIN does not keep it."""
    tool_tag: str
    position: int | None


def configured_keys(folder: Folder, export: Path) -> dict[str, str]:
    """For each tag of the form, if that was saved with the export, the data that it shows or draws on."""
    forms = [p for p in folder.with_suffix(".xml") if p.name.lower() == _FORM and p.parent in export.parents]
    try:
        tags = list(read_xml(forms[-1]).iter()) if forms else []
    except DatasetError:  # the tags' names may be enough
        return {}
    keys = {
        tag.get("name", ""): (tag.get("value") or tag.get("valuelist", "")).lstrip("$")
        for tag in tags
        if tag.tag == "image"
    }
    return keys | {
        tag.get("name", ""): keys[tag.attrib["toname"]] for tag in tags if tag.get("toname") in keys
    }


class TaskImages:
    """A `ValueError` says why a task has no image, or why a shape's is unknown."""

    def __init__(self, data: Mapping[str, object], configured: Mapping[str, str]) -> None:
        self._configured = configured
        texts = [Shown(key, *entry) for key, value in data.items() for entry in _texts(value)]
        images = [shown for shown in texts if is_image(written_path(shown.name))]
        # A task often repeats its image's name under another key.
        first_key = {written_path(shown.name).name: shown.key for shown in reversed(images)}
        self.shown = [
            shown
            for shown in images
            if "/" in shown.name or first_key[written_path(shown.name).name] == shown.key
        ] or [shown for shown in texts if shown.key == "image" and shown.name]
        if not self.shown:
            raise ValueError("it names no image")

    def find(self, target: Target) -> Shown:
        if len({shown.name for shown in self.shown}) == 1:
            return self.shown[0]
        tag = target.image_tag or target.tool_tag
        keys = list(dict.fromkeys(shown.key for shown in self.shown))
        written = re.fullmatch(r"([^\[]*)(?:\[(\d+)\])?.*", self._configured.get(tag, tag))
        assert written
        key = written[1] if written[1] in keys else _likest(tag, keys)
        # A Repeater numbers its tags, and a gallery of `valueList` gives each shape the position.
        numbers = [written[2]] if written[2] else re.findall(r"\d+$", tag)
        position = target.position if target.position is not None or not numbers else int(numbers[0])
        under_key = [shown for shown in self.shown if shown.key == key]
        found = under_key if len(under_key) < 2 else [s for s in under_key if s.position == position]
        if len(found) != 1:
            raise ValueError(
                f"nothing says which of its {len(self.shown)} images the tag {tag!r} is on; "
                f"export the full JSON, and save the project's labelling form beside it as {_FORM}"
            )
        return found[0]


def _texts(value: object) -> Iterator[tuple[int | None, str]]:
    """The paths that a value may hold, each with its position if they are in a list."""
    for position, entry in enumerate(value) if isinstance(value, list) else [(None, value)]:
        for text in entry.values() if isinstance(entry, dict) else [entry]:
            if isinstance(text, str):
                # Local storage gives the path in a query, and a signed link has a query after it.
                path = text.partition("?d=")[2] or text.partition("?")[0]
                yield position, unquote(path, errors="surrogateescape")


def _likest(tag: str, keys: list[str]) -> str | None:
    """The one key that is named like a tag, as `image_left` is like `img-left`."""
    if len(keys) == 1:
        return keys[0]
    alike = [key for key in keys if _words(key) == _words(tag)]
    alike = alike or [key for key in keys if _words(key) & _words(tag)]
    return alike[0] if len(alike) == 1 else None


def _words(name: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(name)} - _VAGUE_WORDS
