"""Finding a dataset's images by the names that result files give them."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

from frcnn.data.dataset import Sample
from frcnn.data.files import folded, written_path
from frcnn.utils.iteration import grouped

# The names by which a sample can be looked up.
_KEYS: dict[str, Callable[[Sample], Iterable[str]]] = {
    "id": lambda sample: [str(sample.id)],
    "id as number": lambda sample: [_as_number(str(sample.id))],
    "stem": lambda sample: {sample.path.stem, sample.path.name},
    "stem as number": lambda sample: [_as_number(sample.path.stem)],
    "folded stem": lambda sample: [folded(sample.path.stem)],
    "folded path": lambda sample: _endings(folded(sample.path.absolute().as_posix())),
    "path": lambda sample: _endings(sample.path.absolute().as_posix()),
    "path to stem": lambda sample: _endings(f"{sample.path.absolute().parent.as_posix()}/{sample.path.stem}"),
}


class ImageIndex:
    """Each look-up gives the indices of all the samples that fit."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._by = cache(lambda kind: grouped((k, i) for i, s in enumerate(samples) for k in _KEYS[kind](s)))

    def with_id(self, name: str) -> list[int]:
        return self._by("id").get(name) or self._by("id as number").get(name.removesuffix(".0"), [])

    def with_stem(self, name: str) -> list[int]:
        """Also by the file's whole name."""
        return (
            self._by("stem").get(name)
            or self._by("stem as number").get(name.removesuffix(".0"))
            or self._by("folded stem").get(folded(name), [])
        )

    def at(self, path: str) -> list[int]:
        """By the longest ending that their paths share with this one, or else by its stem."""
        stem = written_path(path).stem
        return (
            _longest(self._by("path"), path)
            or self._by("id").get(stem)
            or self._by("stem").get(stem)
            or _longest(self._by("folded path"), folded(path))
            or self._by("folded stem").get(folded(stem), [])
        )

    def named_like(self, file: Path) -> list[int]:
        """For a file that has an image's stem. Its folders tell images with one stem apart."""
        matches = self.with_stem(file.stem) or self.with_id(file.stem)
        if len(matches) < 2:
            return matches
        return _longest(self._by("path to stem"), file.with_suffix("").as_posix()) or matches


def _as_number(name: str) -> str:
    """Scripts and spreadsheets turn 000042 into 42."""
    return name.lstrip("0") or "0"


def _longest(by_ending: dict[str, list[int]], path: str) -> list[int]:
    return next(filter(None, map(by_ending.get, _endings(path))), [])


def _endings(path: str) -> list[str]:
    parts = written_path(path).parts
    return ["/".join(parts[start:]) for start in range(len(parts))]
