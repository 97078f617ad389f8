"""Images that are too alike to lie in different splits: copies, near duplicates and a video's frames.

They are found by their thumbnails, in a time that grows in line with their number. A model file keeps a
fingerprint of each photo that it learned from, to know it again after it has been resized or saved anew.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import scipy  # whose parts load on first use, so that no command waits for them to start
from numpy.typing import NDArray

from frcnn.data.dataset import Sample
from frcnn.data.files import numbered_name, roboflow_original
from frcnn.data.images import THUMBNAIL_SIDE as SIDE
from frcnn.data.images import thumbnail
from frcnn.structures.boxes import Flags, Ints
from frcnn.structures.provenance import file_digests, split_digests
from frcnn.utils.errors import ImageError
from frcnn.utils.iteration import grouped

NO_IMAGE = -1
_FRAMES_AHEAD = 3
# The correlations of detail at which images are alike. Unrelated photos stay under about 0.2.
_NEAR_DUPLICATE = 0.5
_OVERLAPPING = 0.3  # at the best of all shifts
_PLAIN = 0.9  # one object on a plain ground matches many another by chance, so it needs this much
_PLAIN_COVER = 0.2  # the fraction of such an image that its detail covers
_FULL_COVER = 0.45  # and of an ordinary photo
_EDGE_LEVELS = 4  # of 256; a stronger edge counts no more
_MAX_NEAR_DUPLICATES = 30  # a view that has more is that of a fixed camera
_MAX_EXHAUSTIVE = 4096
_HASH_TABLES = 8
_HASH_BITS = 16
_BUCKET = 512

Pairs = Ints
"""[P, 2] indices of images."""
NO_PAIRS: Pairs = np.zeros((0, 2), np.int64)
_STEM_BYTES = 4
_FINGERPRINT_BYTES = _STEM_BYTES + 8
_MAX_DIFFERING_BITS = 6  # of 64; unrelated photos differ in about 32


class Groups:
    """How the samples that `check_images` gave are related. Arrays have an entry for each sample."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples = samples
        self.digests = file_digests(sample.path for sample in samples)
        originals = [roboflow_original(sample.path) or sample.path.as_posix() for sample in samples]
        copies = [with_first_of_kind(np.array(keys)) for keys in (self.digests, originals)]
        details = ThumbnailDetails([sample.thumbnail for sample in samples])
        duplicates, views = details.alike()
        frames = details.overlapping(_named_in_sequence(samples))

        self.photos = _components(len(samples), copies)
        """Equal files, and Roboflow's augmented copies of one photo, have the same number."""
        self.labels = _components(len(samples), [*copies, views, frames])
        """Images that any chain of likenesses links have the same number."""
        self._links = np.concatenate([duplicates, frames])

    def twins(self, among: Flags) -> Ints:
        """For each image one of those `among` that it is directly like, or `NO_IMAGE`.

        A chain does not count, so a video that is cut in two has twins only at the cut.
        """
        of_photo = np.full(len(self.samples), NO_IMAGE)
        for images, others in (self._links.T, self._links.T[::-1]):
            of_photo[self.photos[images[among[others]]]] = others[among[others]]
        of_photo[self.photos[among]] = np.flatnonzero(among)
        return of_photo[self.photos]

    def are_like(self, among: Flags) -> Flags:
        return np.not_equal(self.twins(among), NO_IMAGE)


def _named_in_sequence(samples: Sequence[Sample]) -> Pairs:
    """The images whose names would make them neighbours, if they were frames. Most such are not."""
    names = [numbered_name(sample.path) for sample in samples]
    patterns = np.unique([name.pattern for name in names], return_inverse=True)[1]
    # A video's frames may have been dealt into the splits' folders, or each video may have a folder.
    across_folders = sorted(range(len(samples)), key=names.__getitem__)
    by_folder = sorted(across_folders, key=lambda image: samples[image].path.parts[:-1])
    pairs = [NO_PAIRS]
    for order in np.array([across_folders, by_folder], np.int64):
        pairs += [np.column_stack([order[:-gap], order[gap:]]) for gap in range(1, _FRAMES_AHEAD + 1)]
    distinct = np.unique(np.concatenate(pairs), axis=0)
    return distinct[patterns[distinct[:, 0]] == patterns[distinct[:, 1]]]


def _components(count: int, pairs: Sequence[Pairs]) -> Ints:
    rows, columns = np.concatenate(pairs).T
    graph = scipy.sparse.coo_array((np.ones(len(rows), bool), (rows, columns)), shape=(count, count))
    labels: Ints = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    return labels


class ThumbnailDetails:
    """The fine detail of some thumbnails, which a change of brightness, size or compression leaves alone."""

    def __init__(self, thumbnails: Sequence[bytes]) -> None:
        self._detail = np.zeros((len(thumbnails), SIDE, SIDE), np.int8)
        self._plainness = np.zeros(len(thumbnails), np.float32)
        for rows in _in_buckets(np.arange(len(thumbnails))):
            levels = np.frombuffer(b"".join(thumbnails[row] for row in rows), np.uint8)
            self._detail[rows] = _detail(levels.reshape(-1, SIDE, SIDE).astype(np.float32))
            peakedness = np.square(np.square(self._unit(rows))).sum(axis=(1, 2))
            cover = 1 / np.maximum(SIDE**2 * peakedness, 1)
            self._plainness[rows] = np.interp(cover, (_PLAIN_COVER, _FULL_COVER), (1, 0))

    def overlapping(self, pairs: Pairs) -> Pairs:
        """Those of the pairs that show one scene, although the camera may have moved."""
        kept = [NO_PAIRS]
        for part in _in_buckets(pairs):
            first, second = (scipy.fft.rfft2(self._unit(rows)) for rows in part.T)
            best = scipy.fft.irfft2(first * second.conj()).max(axis=(1, 2))
            kept.append(part[best >= self._needed(part, _OVERLAPPING).max(axis=1)])
        return np.concatenate(kept)

    def alike(self) -> tuple[Pairs, Pairs]:
        """The near duplicates, mirrored ones too, and pairs enough to link the images of each view."""
        duplicates = NO_PAIRS
        views = [NO_PAIRS]
        for buckets in self._hash_tables():
            found = [duplicates]
            for rows in buckets:
                matches = self._matches(rows)
                is_rare = matches.sum(axis=1) <= _MAX_NEAR_DUPLICATES
                found.append(rows[np.argwhere(np.triu(matches, 1) & is_rare & is_rare[:, None])])
                _, labels = scipy.sparse.csgraph.connected_components(
                    scipy.sparse.csr_array(matches), directed=False
                )
                views.append(rows[with_first_of_kind(labels)])
            duplicates = np.unique(np.concatenate(found), axis=0)
        return duplicates, np.concatenate(views)

    def _hash_tables(self) -> Iterator[list[Ints]]:
        """Ways to deal the images into buckets, in one of which two that are alike will probably meet."""
        images = np.arange(len(self._detail))
        if len(images) <= _MAX_EXHAUSTIVE:
            yield [images] if len(images) else []
            return
        # Locality-sensitive hashing. The planes are smooth and symmetric, to bear a shift and a mirror.
        planes = np.random.default_rng(0).standard_normal((_HASH_TABLES * _HASH_BITS, SIDE, SIDE), np.float32)
        planes = scipy.ndimage.gaussian_filter(planes + planes[..., ::-1], 1.5, axes=(1, 2))
        bits = [np.tensordot(self._unit(rows), planes, ((1, 2), (1, 2))) > 0 for rows in _in_buckets(images)]
        for table in np.split(np.concatenate(bits).T, _HASH_TABLES):
            yield _in_buckets(np.lexsort(table))

    def _matches(self, rows: Ints) -> NDArray[np.bool_]:
        unit = self._unit(rows)
        plain = unit.reshape(len(rows), -1)
        mirrored = unit[..., ::-1].reshape(len(rows), -1)
        correlations = np.maximum(plain @ plain.T, plain @ mirrored.T)
        needed = self._needed(rows, _NEAR_DUPLICATE)
        return np.logical_and(correlations >= needed, correlations >= needed[:, None])

    def _needed(self, rows: Ints, usual: float) -> NDArray[np.float32]:
        return usual + (_PLAIN - usual) * self._plainness[rows]

    def _unit(self, rows: Ints) -> NDArray[np.float32]:
        """[N, SIDE, SIDE] of length 1, or zeros for a blank image, which is then like no other."""
        detail = self._detail[rows].astype(np.float32)
        detail /= np.maximum(np.linalg.norm(detail, axis=(1, 2), keepdims=True), 1)
        return detail


def with_first_of_kind(kinds: NDArray[np.generic]) -> Pairs:
    """Each index with the first one that has the same value."""
    _, firsts, inverse = np.unique(kinds, return_index=True, return_inverse=True)
    return np.column_stack([np.arange(len(kinds)), firsts[inverse]])


def _detail(levels: NDArray[np.float32]) -> NDArray[np.int8]:
    detail = np.tanh((levels - scipy.ndimage.gaussian_filter(levels, 1, axes=(1, 2))) / _EDGE_LEVELS)
    # Unrelated photos share horizons, borders and the bars of a letterbox.
    detail -= detail.mean(axis=1, keepdims=True)
    detail -= detail.mean(axis=2, keepdims=True)
    return np.round(31 * detail).astype(np.int8)  # it lies between -4 and 4


def _in_buckets(rows: Ints) -> list[Ints]:
    return [rows[start : start + _BUCKET] for start in range(0, len(rows), _BUCKET)]


def with_fingerprints_of(samples: Iterable[Sample], earlier: bytes) -> bytes:
    """The `earlier` fingerprints and those of checked samples, end to end.

    A fingerprint is a digest of the file's stem and a perceptual hash of its picture. Both must agree, since
    the frames of a fixed camera have much the same hash, and unrelated photos often have the same name.
    """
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
    picture = np.frombuffer(levels, np.uint8).reshape(SIDE, SIDE)
    lowest = scipy.fft.dctn(picture.astype(float))[:8, :8].round()
    return np.packbits(lowest > np.median(lowest)).tobytes()
