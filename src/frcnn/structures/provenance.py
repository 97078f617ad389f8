"""Which images a model has seen, so that it is never scored on them in silence."""

import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec import Struct, field

_DIGEST_BYTES = 8


class Provenance(Struct, frozen=True):
    """Each field is the digests of image files, end to end. They know a file under any name or path."""

    trained_on: bytes = b""
    held_out: bytes = b""
    leaked: bytes = b""
    """Validation and test images that it was not trained on, but that are too like some that it was."""
    fingerprints: bytes = field(default=b"", name="looks")
    """Not digests, but the `data.fingerprints` that know the training images once they are resized."""

    def with_run(
        self, trained_on: Sequence[Path], held_out: Sequence[Path], leaked: Sequence[Path] = ()
    ) -> "Provenance":
        """The provenance of a model that went on learning from these images."""
        trained = split_digests(self.trained_on) | set(file_digests(trained_on))
        held = set(file_digests(held_out)) - trained
        all_leaked = split_digests(self.leaked) | set(file_digests(leaked))
        return Provenance(_joined(trained), _joined(held), _joined(all_leaked - trained), self.fingerprints)


def file_digests(paths: Iterable[Path]) -> list[bytes]:
    """A file that cannot be read gets an empty digest."""

    def digest(path: Path) -> bytes:
        try:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()[:_DIGEST_BYTES]
        except OSError:
            return b""

    with ThreadPoolExecutor() as pool:
        return list(pool.map(digest, paths))


def split_digests(joined: bytes, length: int = _DIGEST_BYTES) -> set[bytes]:
    return {joined[start : start + length] for start in range(0, len(joined), length)}


def _joined(digests: set[bytes]) -> bytes:
    return b"".join(sorted(digests))
