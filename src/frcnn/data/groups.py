"""Images that are too alike to lie in different splits: copies, near duplicates and a video's frames."""

from collections.abc import Sequence

import numpy as np
import scipy  # whose parts load on first use, so that no command waits for them to start

from frcnn.data.dataset import Sample
from frcnn.data.files import numbered_name, roboflow_original
from frcnn.data.similarity import NO_PAIRS, Details, Pairs, with_first_of_kind
from frcnn.structures.boxes import Flags, Ints
from frcnn.structures.provenance import file_digests

NO_IMAGE = -1
_FRAMES_AHEAD = 3


class Groups:
    """How the samples that `check_images` gave are related. Arrays have an entry for each sample."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples = samples
        self.digests = file_digests(sample.path for sample in samples)
        originals = [roboflow_original(sample.path) or sample.path.as_posix() for sample in samples]
        copies = [with_first_of_kind(np.array(keys)) for keys in (self.digests, originals)]
        details = Details([sample.thumbnail for sample in samples])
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
