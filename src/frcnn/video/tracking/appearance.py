"""What each object looks like: a histogram of colours for each of four bands of its box, from top to bottom.

It needs only the frame, and so serves every model. It also tells people apart better than the network's
pooled features do.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from frcnn.structures.boxes import Floats, Size, clip
from frcnn.video.tracking.motion import Tracks

_PATCH = Size(16, 32)  # the pixels that are sampled from a box
_BANDS = 4
_LUMA_BINS = np.linspace(0, 255, 4, dtype=np.float32)
_CHROMA_BINS = np.linspace(114, 142, 5, dtype=np.float32)  # close around grey, as most things are
# The sides of a box are mostly background.
_COLUMN_WEIGHTS = np.exp(-0.5 * (np.linspace(-1, 1, _PATCH.width, dtype=np.float32) / 0.4) ** 2)
_LENGTH = _BANDS * len(_LUMA_BINS) * len(_CHROMA_BINS) ** 2

APPEARANCE = [
    ("colours", np.float32, _LENGTH),  # a running mean of its boxes' histograms
    ("usual_distance", float),  # of those from that mean
    ("histogram_count", np.int64),
]

_MIN_LEARNING_RATE = 0.05
_FIRST_DISTANCE = 0.08
_TOLERANCE = 1.5  # times the usual distance
_MIN_TOLERANCE = 0.06


def histograms(picture: Image.Image, boxes: Floats) -> Floats:
    """[N, D] unit vectors. Each is a square root, so that a dot product is Bhattacharyya's coefficient."""
    patches = Image.new("RGB", (_PATCH.width, _PATCH.height * len(boxes)))
    for row, box in enumerate(clip(boxes, Size(*picture.size)).tolist()):
        patches.paste(picture.resize(_PATCH, Image.Resampling.NEAREST, box), (0, row * _PATCH.height))
    band_pixels = _PATCH.width * _PATCH.height // _BANDS
    planes = patches.convert("YCbCr").split()
    luma, blue, red = (np.asarray(plane).reshape(-1, band_pixels) for plane in planes)
    lightness = _shares(luma, _LUMA_BINS) * np.resize(_COLUMN_WEIGHTS, band_pixels)
    hue = _shares(blue, _CHROMA_BINS)[:, None] * _shares(red, _CHROMA_BINS)
    hue = hue.reshape(len(_CHROMA_BINS) ** 2, -1, band_pixels)
    counts = lightness.transpose(1, 0, 2) @ hue.transpose(1, 2, 0)  # [bands, luma bins, chroma bins]
    return _unit(np.sqrt(counts.reshape(-1, _LENGTH)))


def likeness(tracks: Tracks, colours: Floats) -> Floats:
    """[tracks, boxes]: 1 for the same colours, and negative beyond a track's tolerance. Unknown is 0.

    Each track has its own tolerance, since in grey footage everything looks much alike.
    """
    distances = 1 - _unit(tracks["colours"]) @ colours.T
    tolerances = _MIN_TOLERANCE + _TOLERANCE * tracks["usual_distance"]
    return (1 - distances / tolerances[:, None]) * (tracks["histogram_count"] > 0)[:, None]


def learn(tracks: Tracks, colours: Floats) -> None:
    """Take in a histogram for each track."""
    distances = 1 - (_unit(tracks["colours"]) * colours).sum(axis=1)
    distances[tracks["histogram_count"] == 0] = _FIRST_DISTANCE
    tracks["histogram_count"] += 1
    rates = np.maximum(1 / tracks["histogram_count"], _MIN_LEARNING_RATE)
    tracks["usual_distance"] += rates * (distances - tracks["usual_distance"])
    tracks["colours"] += rates[:, None] * (colours - tracks["colours"])


def _shares(values: NDArray[np.uint8], bins: Floats) -> Floats:
    """[bins, bands, pixels]. A value is shared between its two nearest bins, so that noise cannot flip it."""
    distances = abs(values.clip(bins[0], bins[-1]) - bins[:, None, None])
    return np.maximum(1 - distances / (bins[1] - bins[0]), 0)


def _unit(vectors: Floats) -> Floats:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
