"""How a format says that a folder's files are its own: how sure it is, and why."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from frcnn.data.files import first_bytes, written_path
from frcnn.data.folder import Folder
from frcnn.data.images import is_image
from frcnn.data.tables import is_number, split_fields, to_number

RESEMBLES = 0.5
"""Below `POSSIBLE`, a claim serves only to explain a refusal, and the higher one does so better."""
POSSIBLE = 1.0
"""The files are read if no others are there."""
LIKELY = 2.0
CERTAIN = 3.0
"""A benchmark's layout, which is a special case of some general format."""

_KEY = re.compile(rb'"([\w-]{1,40})"\s*:\s*(\[?)')
# A file is searched for keys until one of these shows what it holds. An image may be embedded before them.
_TELLING_KEYS = frozenset(
    {"bbox", "class_id", "classTitle", "coordinates", "file_name", "im_name", "shapes", "shape_attributes"}
    | {"annotation_id", "inner_id", "original_width", "result"}
)
_CHUNK_BYTES = 1 << 16
_OVERLAP_BYTES = 100
_MAX_SEARCHED_BYTES = 100 * 10**6
_ROW_BYTES = 2000
_ROW_COUNT = 5
_ROW_FIELDS = 20


class Claim(NamedTuple):
    confidence: float
    reason: str
    """What speaks for the format, or for a mere resemblance, what is amiss. It names a file."""
    files: list[Path]


def most_confident(*claims: Claim | None) -> Claim | None:
    """The surest of one format's claims, with the files of all that are as sure."""
    made = list(filter(None, claims))
    if not made:
        return None
    best = max(made, key=lambda claim: claim.confidence)
    files = (path for claim in made if claim.confidence == best.confidence for path in claim.files)
    return best._replace(files=list(dict.fromkeys(files)))


def claim_files(files: list[Path], evidence: str, confidence: float = LIKELY) -> Claim | None:
    return Claim(confidence, f"{files[0]} {evidence}", files) if files else None


def claim_per_image(
    folder: Folder, suffix: str, fits: Callable[[Path], object], evidence: str
) -> Claim | None:
    """For a format with a file for each image.

    The files beside those that fit are claimed too, so that a damaged one is named.
    """
    candidates = folder.with_suffix(suffix)
    fitting = dict.fromkeys(filter(fits, candidates))
    if not fitting:
        return None
    homes = {path.parent for path in fitting}
    home_names = {home.name for home in homes}

    def belongs(path: Path) -> bool:
        image = folder.image_of(path)
        if path.parent in homes:
            return image is not None or not folder.images
        # Another split may hold only backgrounds, whose files show no format.
        if image is None or not folder.lies_with(path, image):
            return False
        return path.parent.name in home_names or not first_bytes(path, 100).strip()

    files = [path for path in candidates if path in fitting or belongs(path)]
    return Claim(LIKELY, f"{next(iter(fitting))} {evidence}", files)


def claim_rows(folder: Folder, pattern: str, row: str, loose_pattern: str) -> Claim | None:
    """For a format with a text file for each image. The patterns are those of `row_patterns`."""

    def having(shape: str) -> Callable[[Path], bool]:
        matches = re.compile(shape).fullmatch
        return lambda path: any(map(matches, folder.sniff(row_patterns, path)))

    claim = claim_per_image(folder, ".txt", having(pattern), f"has rows of `{row}`")
    if claim is None:
        similar = list(filter(having(loose_pattern), folder.with_suffix(".txt")))
        return claim_files(similar, f"has rows that are not quite `{row}`", RESEMBLES)
    if folder.images and not any(map(folder.image_of, claim.files)):
        return Claim(RESEMBLES + 0.1, f"{claim.reason}, but no image has its name", claim.files)
    return claim


def claim_keys(folder: Folder, needed: Sequence[str], usual: Sequence[str], *suffixes: str) -> Claim | None:
    """For JSON that has all the `needed` keys. A few of those or of the `usual` ones are a likeness."""
    files = folder.with_suffix(*suffixes or [".json"])
    fitting = [path for path in files if folder.sniff(json_keys, path).issuperset(needed)]
    return claim_files(fitting, f"has {_keys_text(needed)}") or resemblance(folder, needed, usual, *suffixes)


def claim_json_per_image(folder: Folder, needed: Sequence[str], usual: Sequence[str]) -> Claim | None:
    """Like `claim_keys`, for a format with a file for each image."""

    def fits(path: Path) -> bool:
        return folder.sniff(json_keys, path).issuperset(needed)

    claim = claim_per_image(folder, ".json", fits, f"has {_keys_text(needed)}")
    return claim or resemblance(folder, needed, usual)


def resemblance(folder: Folder, needed: Sequence[str], usual: Sequence[str], *suffixes: str) -> Claim | None:
    """The claim to the JSON file that has the most of a format's keys, if any has two."""
    wanted = {key for key in (*needed, *usual) if len(key) > 1}
    keys_in = {path: folder.sniff(json_keys, path) for path in folder.with_suffix(*suffixes or [".json"])}
    shared = ((path, sorted(wanted & keys)) for path, keys in keys_in.items() if keys & {"[", "{"})
    path, found = max(shared, key=lambda pair: len(pair[1]), default=(None, []))
    if path is None or len(found) < 2:
        return None
    lacking = _keys_text([key for key in needed if key not in found])
    fault = f"lacks {lacking}" if lacking else "is laid out otherwise"
    return Claim(RESEMBLES + len(found) / 100, f"{path} has {_keys_text(found)}, but {fault}", [path])


def _keys_text(keys: Iterable[str]) -> str:
    return quoted(key for key in keys if len(key) > 1)  # without the file's first character


def quoted(keys: Iterable[str]) -> str:
    return ", ".join(f"`{key}`" for key in keys)


def json_keys(path: Path) -> frozenset[str]:
    """A JSON file's first character and its keys at any depth. One that holds a list is also there as `key[`.

    Keys are sought, not parsed, so that a damaged file is refused by name rather than passed over.
    """
    keys: set[str] = set()
    with suppress(OSError), path.open("rb") as file:  # the error is reported if the file is needed
        text = file.read(_CHUNK_BYTES).replace(b"\0", b"")
        keys.add(text.lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")[:1].decode("latin-1"))
        while True:
            for key, bracket in set(_KEY.findall(text)):
                keys.update([key.decode(), (key + bracket).decode()])
            if keys & _TELLING_KEYS or file.tell() > _MAX_SEARCHED_BYTES:
                break
            if not (chunk := file.read(_CHUNK_BYTES)):
                break
            text = text[-_OVERLAP_BYTES:] + chunk.replace(b"\0", b"")
    return frozenset(keys)


def root_tag(path: Path) -> str:
    """The name of an XML file's first element, in lower case."""
    text = re.sub(rb"(?s)<!--.*?(-->|\Z)", b"", first_bytes(path))
    match = re.search(rb"<(?:[\w.-]+:)?([\w.-]+)", text)
    return match[1].decode().lower() if match else ""


def first_text(path: Path) -> str:
    return first_bytes(path, _ROW_BYTES).decode("utf-8-sig", "ignore")


def row_patterns(path: Path) -> frozenset[str]:
    """The shapes of a text file's first rows, with a letter for each field.

    `f` is a number of at most 2, as fractions of an image are, and `n` is any other. `k` is a key, as in
    `P2:`, `i` is an image's file name, and `w` is any other word. A comment has no shape.
    """
    lines = map(str.strip, first_text(path).splitlines())
    rows = [line for line in lines if line and not line.startswith("#")][:_ROW_COUNT]
    return frozenset("".join(map(_letter, split_fields(row, 5)[:_ROW_FIELDS])) for row in rows)


def _letter(field: str) -> str:
    if field.endswith(":"):
        return "k"
    if not is_number(field):
        return "i" if "." in field and is_image(written_path(field)) else "w"
    return "f" if to_number(field) <= 2 else "n"
