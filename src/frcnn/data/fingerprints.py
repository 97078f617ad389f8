"""Knowing a photo again after it has been resized or saved anew, which changes its file's digest.

A fingerprint is a digest of the file's stem and a perceptual hash of its picture. Both must agree, since the
frames of a fixed camera all have much the same hash, and unrelated photos often have the same name.
"""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import scipy  # whose parts load on first use, so that no command waits for them to start

from frcnn.data.dataset import Sample
from frcnn.data.images import THUMBNAIL_SIDE, thumbnail
from frcnn.structures.boxes import Flags
from frcnn.structures.provenance import split_digests
from frcnn.utils.errors import ImageError
from frcnn.utils.iteration import grouped

_STEM_BYTES = 4
_FINGERPRINT_BYTES = _STEM_BYTES + 8
_MAX_DIFFERING_BITS = 6  # of 64; unrelated photos differ in about 32


def with_fingerprints_of(samples: Iterable[Sample], earlier: bytes) -> bytes:
    """The `earlier` fingerprints and those of checked samples, end to end."""
    fingerprints = {_stem_digest(s.path) + _perceptual_hash(s.thumbnail) for s in samples if s.thumbnail}
    return b"".join(sorted(fingerprints | split_digests(earlier, _FINGERPRINT_BYTES)))


def have_fingerprints(samples: Sequence[Sample], fingerprints: bytes) -> Flags:
    """Which samples are among the photos that have these fingerprints."""
    each = split_digests(fingerprints, _FINGERPRINT_BYTES)
    by_stem = grouped((one[:_STEM_BYTES], int.from_bytes(one[_STEM_BYTES:])) for one in each)

    def is_known(sample: Sample) -> bool:
        if known := by_stem.get(_stem_digest(sample.path)):
            with suppress(ImageError):  # which is reported when the image is needed
                own = int.from_bytes(_perceptual_hash(sample.thumbnail or thumbnail(sample.path)))
                return any((own ^ other).bit_count() <= _MAX_DIFFERING_BITS for other in known)
        return False

    return np.array(list(map(is_known, samples)), bool)


def _stem_digest(path: Path) -> bytes:
    return hashlib.sha256(path.stem.casefold().encode(errors="replace")).digest()[:_STEM_BYTES]


def _perceptual_hash(levels: bytes) -> bytes:
    """Which of the 64 lowest frequencies are above their median."""
    picture = np.frombuffer(levels, np.uint8).reshape(THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    lowest = scipy.fft.dctn(picture.astype(float))[:8, :8].round()
    return np.packbits(lowest > np.median(lowest)).tobytes()
