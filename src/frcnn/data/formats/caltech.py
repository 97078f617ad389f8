"""Caltech Pedestrian: a `.vbb` file for each video, or the toolkit's text file for each evaluated frame."""

import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import scipy  # whose parts load on first use

from frcnn.data.dataset import Dataset, Sample
from frcnn.data.files import first_bytes, outermost
from frcnn.data.folder import Folder
from frcnn.data.formats.claims import CERTAIN, Claim, claim_files
from frcnn.data.objects import Objects, make_objects
from frcnn.data.tables import read_rows
from frcnn.structures.boxes import Floats, Size
from frcnn.utils.errors import DatasetError

FRAME_STEP = 30
_SIZE = Size(640, 480)
_LABELS = ("person", "person?", "people", "ignore")
_DAMAGE = (zlib.error, OSError, ValueError, LookupError, TypeError, NotImplementedError)
_SETS = {"train": {f"set{n:02}" for n in range(6)}, "test": {f"set{n:02}" for n in range(6, 11)}}


def frame_id(video: str, frame: int) -> str:
    """The toolkit's name for a frame, counted from 1, of a video such as `set06_V000`."""
    return f"{video}_I{frame - 1:05}"


def claim(folder: Folder) -> Claim | None:
    texts = outermost(path for path in folder.with_suffix(".txt") if path.name.lower().startswith("set"))
    files = outermost(folder.with_suffix(".vbb")) or [
        path for path in texts if b"bbGt" in first_bytes(path, 64)
    ]
    return claim_files(files, "was written by Caltech's toolkit", CERTAIN)


def read(folder: Folder, files: list[Path]) -> Dataset:
    frames = [(path, *frame) for path in files for frame in _frames(path)]
    sets = {name.partition("_")[0] for _, name, _ in frames}
    # A few of a split's sets are not that split.
    split_of = {name: frozenset([split]) for split, names in _SETS.items() if names <= sets for name in names}
    samples = []
    for path, name, objects in frames:
        image = folder.find_image(name, path.parent) or folder.find_image(name.replace("_", "/"), folder.root)
        splits = split_of.get(name.partition("_")[0], frozenset())
        samples.append(Sample(name, image or folder.root / f"{name}.jpg", path, objects, _SIZE, splits))
    return Dataset(folder.root, ("person",), tuple(samples))


def _frames(path: Path) -> list[tuple[str, Objects]]:
    if path.suffix.lower() == ".txt":
        table = read_rows(path, "label x y w h occluded xv yv wv hv", optional="ignore angle")
        boxes = table.numbers("x", "y", "w", "h", "xv", "yv", "wv", "hv")
        return [(path.stem, _objects(table.columns["label"].tolist(), boxes))]
    try:
        return list(_video_frames(path))
    except (scipy.io.matlab.MatReadError, *_DAMAGE) as error:
        raise DatasetError(f"{path} cannot be read as a Caltech annotation: {error!r}") from error


def _video_frames(path: Path) -> Iterator[tuple[str, Objects]]:
    video = scipy.io.loadmat(path)["A"][0, 0]
    name = f"{path.absolute().parent.name}_{path.stem}"
    labels = video["objLbl"].ravel()
    frames = video["objLists"].ravel()
    for frame in range(FRAME_STEP, int(video["nFrame"].item()) + 1, FRAME_STEP):
        entries = frames[frame - 1].ravel()
        names = ["".join(labels[int(entry["id"].item()) - 1].ravel()) for entry in entries]
        boxes = [[*entry["pos"].ravel(), *np.resize(entry["posv"], 4)] for entry in entries]
        yield frame_id(name, frame), _objects(names, np.array(boxes, np.float64).reshape(-1, 8))


def _objects(labels: Sequence[str], boxes: Floats) -> Objects:
    """From each whole box and its visible part, both as x, y, width and height."""
    whole = boxes[:, :4]
    seen = boxes[:, 4:]
    with np.errstate(divide="ignore", invalid="ignore"):
        visible = np.where(seen.any(axis=1), seen[:, 2] * seen[:, 3] / (whole[:, 2] * whole[:, 3]), np.inf)
    objects = make_objects(whole, 0, xywh=True, visible=visible, crowd=[name != "person" for name in labels])
    return objects[np.array([name in _LABELS for name in labels], bool)]
